"""The adapter: what a model can do, read once from the hooks of `protocol.py`. Nothing else looks for them."""

import dataclasses
from typing import Any, NamedTuple

from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.penalties import Penalty, as_penalties
from likelihax.engine.status import Pseudo, Status
from likelihax.support.execution.tracing import has_user_code


def has(model: Any, *hooks: str) -> bool:
    return all(getattr(model, hook, None) is not None for hook in hooks)


def is_in_numpy(model: Any) -> bool:
    """A subclass inherits the flag, but not the promise. Derivatives from spoilt statistics would be wrong."""
    is_spoilt = getattr(model, "insufficient", None) and has(model, "total_change")
    return getattr(model, "in_numpy", False) and not is_spoilt and not has_user_code(model)


class Inputs(NamedTuple):
    """How a model takes its arguments. It is known before `bind`, unlike the rest."""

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
        offered = (has(model, hook) for hook in ("convert", "init", "n_rows", "bind", "check_data", "_search"))
        mergeable = has(model, "merge") or not (has(model, "statistics") or has(model, "expect"))
        return cls._make([*offered, bool(getattr(model, "independent_rows", False)), mergeable])


@dataclasses.dataclass(frozen=True)
class Hooks:
    """A flag that is named like a hook says that the model has it. Programs are keyed by this record."""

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
        read: dict[str, Any] = {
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
        read |= {name: has(model, name) for name in cls.__annotations__.keys() - read.keys()}
        return cls(**read)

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
    return as_penalties([getattr(model, "own_penalties", ()), added_penalties(model, given)])
