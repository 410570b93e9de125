"""Which of the optional hooks in `protocol.py` a model has, read once. The engine looks for them only here."""

import dataclasses
from typing import Any, NamedTuple

from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.penalties import Penalty, as_penalties
from likelihax.engine.status import Pseudo, Status
from likelihax.support.execution.tracing import has_user_code


def has(model: Any, *hooks: str) -> bool:
    """Whether the model has every one of these hooks. One that is set to None counts as absent."""
    return all(getattr(model, hook, None) is not None for hook in hooks)


def is_in_numpy(model: Any) -> bool:
    """Whether the model can run in NumPy. Only our own classes can: a user's subclass may need JAX arrays."""
    # The written-out derivatives read the statistics, and are wrong where those are not sufficient.
    has_wrong_derivatives = getattr(model, "insufficient", None) and has(model, "total_change")
    return getattr(model, "in_numpy", False) and not has_wrong_derivatives and not has_user_code(model)


class Inputs(NamedTuple):
    """The hooks by which a model takes its arguments. They are known before `bind`, unlike the rest of `Hooks`."""

    # As in the built-in models: it converts its own data, `params` must have the shapes of `init` (so a list is a
    # vector), and its settings that are named like strengths are strengths.
    declared: bool
    init: bool
    n_rows: bool
    bind: bool
    check_data: bool
    searches: bool  # for latent variables
    independent_rows: bool
    mergeable: bool  # whether all that it computes from rows can be put together from parts of them

    @classmethod
    def of(cls, model: Any) -> "Inputs":
        flags = (has(model, hook) for hook in ("convert", "init", "n_rows", "bind", "check_data", "_search"))
        mergeable = has(model, "merge") or not (has(model, "statistics") or has(model, "expect"))
        return cls._make([*flags, bool(getattr(model, "independent_rows", False)), mergeable])


@dataclasses.dataclass(frozen=True)
class Hooks:
    """What a model offers: a flag for each optional method, and the values of its attributes. It keys the programs."""

    # The model and its data
    inputs: Inputs
    constraints: tuple[tuple[str, Constraint], ...]
    remedies: tuple[tuple[Status, str], ...]
    nuisance: tuple[str, ...]
    dispersions: tuple[str, ...]
    n_obs: bool
    column_labels: bool
    prepare: bool
    in_numpy: bool
    most_in_turn: float
    is_restricted: bool
    pseudo: Pseudo
    n_absorbed: bool
    # Penalties
    unpenalised: tuple[str, ...]
    freed_by_lasso: tuple[str, ...]
    add_counts: bool
    # A closed form
    statistics: bool
    closed_form: bool
    total: bool
    degenerate: bool
    insufficient: str | None
    # Hidden variables
    hidden: bool
    expect: bool
    redundant: bool
    # Curvature
    may_cancel: bool  # The built-in formulas are known to keep their digits towards a bound, and a user's are not.
    derivatives: bool
    has_inner_search: bool
    row_scores: bool
    information_rows: bool
    expansion: bool
    linearised: bool
    roughly: bool
    wide_entries: bool
    is_near_zero: bool
    errors: Any
    restated: Any
    careful_test: Any
    total_change: bool
    curvatures: bool
    rays: bool
    concave: bool
    refine: bool
    first_stride: bool
    rival: bool
    choose: bool
    # Centring: the paths that it moves, and none if the model cannot centre its data
    intercepts: tuple[str, ...]

    @classmethod
    def of(cls, model: Any) -> "Hooks":
        fields: dict[str, Any] = {
            "inputs": Inputs.of(model),
            "may_cancel": has_user_code(model),
            "choose": has(model, "choose", "chosen"),
            "in_numpy": is_in_numpy(model),
            "insufficient": getattr(model, "insufficient", None),
            "intercepts": tuple(model.intercepts) if has(model, "centre", "shift") else (),
            **{name: tuple(getattr(model, name, {}).items()) for name in ("constraints", "remedies")},
            **{name: tuple(getattr(model, name, ())) for name in ("unpenalised", "freed_by_lasso")},
            **{name: tuple(getattr(model, f"_{name}", ())) for name in ("nuisance", "dispersions")},
            **{name: getattr(model, f"_{name}", None) for name in ("errors", "restated", "careful_test")},
            **{name: getattr(model, f"_{name}", 0) for name in ("most_in_turn", "is_restricted", "has_inner_search")},
            "pseudo": getattr(model, "_pseudo", Pseudo.NO),
            **{name: bool(getattr(model, name, False)) for name in ("hidden", "concave")},
        }
        fields |= {name: has(model, name) for name in cls.__annotations__.keys() - fields.keys()}
        return cls(**fields)

    @property
    def is_plain_function(self) -> bool:
        """Whether the model has no hook at all."""
        return self == Hooks.of(lambda: None)

    @property
    def sufficient(self) -> bool:
        """Whether the statistics alone give the log-likelihood."""
        return self.statistics and self.total and self.insufficient is None and not self.hidden


def added_penalties(model: Any, given: Any) -> tuple[Penalty, ...]:
    """The model's `penalty` and the caller's. They hold numbers, so they are read from the model as it is traced."""
    return as_penalties([getattr(model, "penalty", None), given])


def all_penalties(model: Any, given: Any) -> tuple[Penalty, ...]:
    """The model's `own_penalties`, and then the added ones."""
    return as_penalties([getattr(model, "own_penalties", ()), added_penalties(model, given)])
