"""A formula's random terms, and the mixed model and data that they make."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.engine.status import FitWarning
from likelihax.frames.design.predictor import Predictor
from likelihax.linalg.effects import Effects, arrange
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.mixed.accuracy import AUTO, check_nodes
from likelihax.models.regression.mixed.mixed import RANDOM, Mixed
from likelihax.support.display.group_labels import GroupLabels
from likelihax.support.inputs.arrays import Named
from likelihax.support.inputs.frames import numbered
from likelihax.support.trees import replaced
from likelihax.support.warning import warn

if TYPE_CHECKING:
    from likelihax.frames.design.design import Design, Rows


@dataclasses.dataclass
class RandomTerm:
    """One random term, (predictor | keys). Its fields are part of the saved format."""

    predictor: Predictor
    keys: tuple[str, ...]  # the columns whose combinations are its levels
    independent: bool  # whether it has ||, so that its columns' effects are uncorrelated
    group: str  # its name: "g", or in a later formula "sd: g"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.predictor.columns or ()


class RandomRows(NamedTuple):
    """A random term's data in each row: its columns, and the codes of its grouping columns."""

    z: Named
    codes: np.ndarray  # (n, keys)


def check_model(model: Any) -> None:
    if not isinstance(model, RegressionCore):
        raise ValueError(
            "Random terms such as (1 | g) need GLM, Logistic, Ordinal or Regression. For a likelihood of your own, use "
            "lhx.marginal; and for a fit in each group, by=."
        )
    if RANDOM in model._links:
        raise ValueError(f"The random terms' parameters are called {RANDOM!r}. Rename that of the family.")


def mixed_model(design: "Design", nodes: Any, reml: Any, is_censored: bool = False) -> Mixed | None:
    """The `Mixed` model of a design, once `nodes` and `reml` are checked; None if it has no random term."""
    if not isinstance(reml, bool | np.bool_):
        raise ValueError(f"reml must be True or False; got {reml!r}.")
    if not design.randoms:
        if reml or nodes not in (1, AUTO):
            raise ValueError('reml= and nodes= need a random term in the formula, as in "y ~ x + (1 | g)".')
        return None
    fixed, names = design.model, list(design.model._links)
    if fixed.quasi:
        raise ValueError(
            f"The response {design.response_name!r} is not whole, and a quasi-likelihood has no integral over random "
            'effects. Use a family such as "gamma" or "beta"; or absorb the factor, as in "y ~ x | g".'
        )
    terms = tuple(
        (names.index(term.predictor.parameter or names[0]), len(columns))
        for term, columns in correlated(design.randoms)
    )
    has_one_factor = len({frozenset(term.keys) for term in design.randoms}) == 1
    nodes = check_nodes(nodes, sum(size for _, size in terms))
    model = Mixed(replaced(fixed, penalty=None), terms, has_one_factor, nodes, bool(reml), fixed.penalty)
    is_exact = model.is_linear and not is_censored
    if reml and not (is_exact and fixed._links["sd"] == "log"):
        raise ValueError(
            "REML is for a Gaussian response that is not censored, with its default links and random effects in its "
            "mean. Leave out reml= for maximum likelihood."
        )
    if nodes not in (1, AUTO) and not has_one_factor:
        raise ValueError("Quadrature needs one grouping factor, so that each group has its own integral. Use nodes=1.")
    return replaced(model, nodes=1) if is_exact else model


def correlated(terms: Sequence[RandomTerm]) -> Iterator[tuple[RandomTerm, tuple[str, ...]]]:
    """Each set of columns that share a covariance matrix, with its term, in the order of the model's effects."""
    for term in terms:
        yield from (
            (term, columns) for columns in (zip(term.columns, strict=True) if term.independent else [term.columns])
        )


def entry_names(terms: Sequence[RandomTerm], as_factor: bool) -> list[str]:
    """The name of each entry of `random`: as part of a Cholesky factor, or as the standard deviation or correlation."""
    names = []
    for term, columns in correlated(terms):
        for row, column in zip(*np.tril_indices(len(columns)), strict=True):
            kind = "root" if as_factor and row else "sd" if row == column else "cor"
            names.append(f"{kind}({f'{columns[column]}, ' * (kind != 'sd')}{columns[row]} | {term.group})")
    return names


def check_columns(terms: Sequence[RandomTerm]) -> None:
    """Raise if a random term has no column, or two give a grouping factor the same effect."""
    seen = set()
    for term in terms:
        if not term.columns:
            raise ValueError(f"The random term of {term.group} has no column. For an intercept, write (1 | g).")
        for column in term.columns:
            if (key := (term.predictor.parameter, frozenset(term.keys), column)) in seen:
                raise ValueError(
                    f"Two random terms give {term.group} an effect of {column}. (x | g) has an intercept of its own, "
                    "so keep one; or for a slope alone, write (0 + x | g)."
                )
            seen.add(key)


def check_levels(design: "Design", rows: Sequence[RandomRows], members: np.ndarray, groups: GroupLabels | None) -> None:
    """Raise if, in any group of `by`, a grouping factor has too few levels or too many to estimate its variance."""
    n_rows, model = np.bincount(members), design.model
    is_noise_constant = not any(other.factors or other.offsets for other in design.predictors[1:])
    for term, term_rows in zip(design.randoms, rows, strict=True):
        firsts = np.unique(numbered(np.column_stack([members, term_rows.codes])), return_index=True)[1]
        n_levels = np.bincount(members[firsts])
        is_in_mean = model._family == GAUSSIAN and term.predictor.parameter in (None, "mean")
        faults = {
            "only one level, which cannot show how levels vary. Drop that term": n_levels < 2,
            "a level for each row, so its effects cannot be told from the Gaussian noise. Drop that term": (
                (n_levels == n_rows) & is_in_mean & is_noise_constant & ("Intercept" in term.columns)
            ),
        }
        for fault, found in faults.items():
            if found.any():
                where = "" if groups is None else f" in the group {groups.described(groups.keys[np.argmax(found)])}"
                raise ValueError(f"The grouping factor {term.group}{where} has {fault}.")


def warn_of_pure_levels(design: "Design", rows: "Rows", members: np.ndarray) -> None:
    """Warn if no level of a binomial's random intercept has both outcomes.

    The likelihood then rises without end in the variance, but its approximation has a maximum that looks sound.
    """
    y, trials = rows.data[1] if isinstance(rows.data[1], tuple) else (rows.data[1], 1)
    if design.model._family != BINOMIAL or not isinstance(y, np.ndarray):
        return
    for term, term_rows in zip(design.randoms, rows.random, strict=True):
        levels = numbered(np.column_stack([members, term_rows.codes]))
        has_both = (np.bincount(levels, y) > 0) & (np.bincount(levels, trials - y) > 0)
        if "Intercept" in term.columns and not np.bincount(members, has_both[levels]).all():
            warn(
                f"No level of {term.group}{' in some groups' * bool(members.any())} has both outcomes, so the data do "
                "not bound its deviation, and the estimate is the approximation's own. Drop that term.",
                FitWarning,
            )


def effects_of(
    terms: Sequence[RandomTerm], rows: Sequence[RandomRows], weights: np.ndarray, slots: Any = None, members: Any = 0
) -> Effects:
    """The random terms' columns and levels, laid out for the mixed model.

    With `slots` it is a batch. With `members` instead, the groups of `by` lie side by side in one problem.
    """
    names: dict[frozenset[str], str] = {}
    codes, factors = {}, []
    for term, term_rows in zip(terms, rows, strict=True):
        name = names.setdefault(frozenset(term.keys), ":".join(term.keys))
        if name not in codes:
            codes[name] = numbered(np.column_stack([np.broadcast_to(members, len(weights)), term_rows.codes]))
        factors += [list(codes).index(name)] * len(term.columns)
    return arrange(np.vstack([term_rows.z.values.T for term_rows in rows]), factors, codes, weights, slots)
