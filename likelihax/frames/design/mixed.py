"""The mixed model of a design with random terms, and checks that the rows can determine its variances."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.engine.status import FitWarning
from likelihax.frames.design.design import Design, DesignRows
from likelihax.frames.design.random_terms import RandomRows, correlated
from likelihax.models.regression.mixed.accuracy import AUTO, check_nodes
from likelihax.models.regression.mixed.mixed import Mixed
from likelihax.support.display.group_labels import GroupLabels
from likelihax.support.inputs.frames import numbered
from likelihax.support.trees import replaced
from likelihax.support.warning import warn


def mixed_model(design: Design, nodes: Any, reml: Any, is_censored: bool = False) -> Mixed | None:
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


def check_levels(design: Design, rows: Sequence[RandomRows], members: np.ndarray, groups: GroupLabels | None) -> None:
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


def warn_of_pure_levels(design: Design, rows: DesignRows, members: np.ndarray) -> None:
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
