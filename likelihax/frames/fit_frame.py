"""Fit a formula to a data frame, whole or in groups."""

import dataclasses
import functools
import re
import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from likelihax.densities.censoring import Censored
from likelihax.engine.hooks import Inputs, added_penalties
from likelihax.engine.parameters.penalties import Firth, Ridge
from likelihax.engine.results.assembly import merged
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import fit_members, run_batch
from likelihax.engine.run.fit import fit, require_options_of_fit, run_fit, warn_unless_converged
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.method import can_eliminate
from likelihax.frames.after.errors import with_default_errors
from likelihax.frames.after.smooths import with_bayesian_errors
from likelihax.frames.design.absorbed import set_aside
from likelihax.frames.design.assembly import assembled, members_of
from likelihax.frames.design.design import Design, DesignRows, Roles
from likelihax.frames.design.groups import Grouping
from likelihax.frames.design.mixed import check_levels, mixed_model, warn_of_pure_levels
from likelihax.frames.design.random_terms import check_columns, entry_names
from likelihax.frames.design.smooths import curves_in
from likelihax.frames.design.wide import expanded
from likelihax.frames.formula import parse_all
from likelihax.frames.frame_fit import FrameFit, weights_beside
from likelihax.frames.naming import with_class_names, with_column_names
from likelihax.frames.snapshot import Snapshot
from likelihax.inference.weights import WEIGHT_KINDS
from likelihax.models.regression.absorbed import Absorbed
from likelihax.models.regression.mixed.accuracy import AUTO
from likelihax.models.regression.mixed.mixed import RANDOM, Mixed
from likelihax.models.smoothing.prior import Wiggliness
from likelihax.models.smoothing.search import Smoothness, with_smoothness
from likelihax.support.inputs.frames import Frame
from likelihax.support.inputs.settings import one_of
from likelihax.support.inputs.values import RowError
from likelihax.support.trees import Tree, replaced


def fit_frame(
    model: Any,
    formula: str | Sequence[str],
    frame: Any,
    by: str | Sequence[str] | None = None,
    missing: str = "raise",
    *,
    weights: Any = None,
    weight_kind: str = "auto",
    offset: str | None = None,
    trials: str | None = None,
    params: Tree = None,
    reml: bool = False,
    nodes: int | str = AUTO,
    **options: Any,
) -> "FrameFit":
    """Fit a model to a pandas or polars frame, by a formula.

    It returns a `FrameFit`, which holds the `Fit` as `.result`, and predicts from new frames. A formula is code, so
    never pass one from a source that you do not trust.

    Args:
        model: A built-in model, or a function of (X, y) whose X has a column of ones for the intercept.
        formula: Such as "y ~ x + C(g)"; for a density or a mixture, "~ x1 + x2". For a `Regression`, it may be
            a list, whose later formulas are of other parameters: ["y ~ x", "sd ~ x"]. A regression may have
            random terms: (1 | g), (x | g), (0 + x | g), (x || g), (1 | a/b) and (1 | a:b). Or it may absorb the
            factors after a bar, whose levels are then in no table: "y ~ x | firm + year:region".
            s(x), s(x, k=10) and s(x, by=g) are smooths, and strata(g) is for `Cox`.
        frame: The data, with a row for each observation.
        by: One column or several. Each group gets its own fit, in one batch, in sorted order.
        missing: "raise", or "drop" to leave out the rows that miss a value that the fit needs.
        weights: A column's name, or one weight for each row.
        weight_kind: "frequency" counts a row so many times. Under "sampling" each row is one observation, and errors
            are HC1. "precision" divides a row's dispersion. "auto" is "frequency" if all are whole, else "sampling".
        offset: The column that a regression adds to its linear predictor, as does a term `offset(...)`.
        trials: The column out of which a binomial response counts its successes.
        params: The starting values, if they are not the model's own.
        reml: Whether a linear mixed model maximises the restricted likelihood.
        nodes: For the random effects of one grouping factor. 1 is Laplace's approximation, and more is quadrature.
            "auto" takes what brings the log-likelihood within 0.1 of the exact integral.
        **options: As for `fit`, or with `by` for `fit_batch`.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"arm": list("aaaabbbb"), "cured": ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]})
    >>> fitted = lhx.fit_frame(lhx.Logistic(), "cured ~ arm", frame)
    >>> fitted.result.names, fitted.predict(pd.DataFrame({"arm": ["b"]})).tolist()
    (('coef[arm[T.b]]', 'intercept'), ['yes'])
    """
    if isinstance(model, type) or not callable(model):
        raise ValueError(f"model must be a model such as lhx.Logistic(), or a log-likelihood; got {model!r}.")
    for role, name in (("offset", offset), ("trials", trials)):
        if not isinstance(name, str | None):
            raise ValueError(f"{role} must be the name of a column. Add the values to the frame, and pass that name.")
    table = Frame(frame)
    groupers = () if by is None else tuple(map(str, by if isinstance(by, list | tuple) else [by]))
    roles = Roles(weights if isinstance(weights, str) else None, offset, trials, groupers)
    caller = sys._getframe(1)  # A formula may name the caller's variables and functions.
    namespace = ChainMap(caller.f_locals, caller.f_globals)
    parsed, others = parse_all(formula, table.names, [*roles.numeric, *roles.by], namespace)
    drops = one_of("missing", missing, ("raise", "drop")) == "drop"
    design = Design.of(model, parsed, roles, drops, others, table)
    given_weights = None if roles.weights is not None else weights_beside(frame, weights)
    one_of("weight_kind", weight_kind, WEIGHT_KINDS)
    if weights is None and weight_kind != "auto":
        raise ValueError("weight_kind= says what the weights are. Pass those too, as weights=.")
    design.weight_kind = weight_kind
    rows = design.read(table, given_weights)
    if not _keeps_codes(model, options):
        rows = rows._replace(data=expanded(rows.data, only_with_room=True))
    design.model = _bound_and_checked(design, rows, None if design.groupings else params)

    grouping = Grouping.of(rows.keys) if groupers else None
    if grouping is not None and rows.n_dropped:
        grouping.warn_of_emptied(table)
    aside = None
    if design.absorbed:
        _refuse_firth(design.model, options, "absorbed factors")
        rows, aside = set_aside(design.model, rows.with_weight(), members_of(rows.with_weight(), grouping))
    snapshot = Snapshot.of(table, rows, grouping, {**options, "params": params})
    mixed = _mixed_and_checked(design, snapshot, grouping, nodes, reml)
    if mixed is not None:
        options["names"] = {RANDOM: entry_names(design.randoms, as_factor=True), **(options.get("names") or {})}

    full_model = mixed or (Absorbed(design.model) if design.absorbed else design.model)
    smoothness = None
    if design.smooths:
        result, smoothness = _fit_smooths(full_model, params, design, snapshot, grouping, options)
    elif grouping is None:
        data, weights = assembled(design, rows, None)
        result = fit(full_model, params, data, weights=weights, **options)
    else:
        result = _fit_groups(full_model, params, design, snapshot, grouping, options)

    if not Inputs.of(model).declared and isinstance(result.params, jax.Array):
        result = with_column_names(result, jax.tree.leaves(rows.data)[0].columns)
    if design.classes is not None:
        result = with_class_names(result, design.model, design.classes)
    if grouping is not None:
        result = grouping.marked(result)
    formula = formula if isinstance(formula, str) else list(formula)
    mixed = mixed and mixed.chosen(result._labels.choice)
    fitted = FrameFit(
        result, formula, rows.n_dropped, design, grouping, given_weights, snapshot, _mixed=mixed, _aside=aside
    )
    if smoothness is not None:
        fitted = with_bayesian_errors(dataclasses.replace(fitted, _smoothness=smoothness))
        warn_unless_converged(fitted.result, groups=grouping)
    return with_default_errors(fitted)


def _refuse_firth(model: Any, options: Mapping[str, Any], what: str) -> None:
    if any(isinstance(penalty, Firth) for penalty in added_penalties(model, options.get("penalty"))):
        raise ValueError(f"firth() is not for a model with {what}. Use lhx.ridge.")


def _fit_groups(
    model: Any, params: Tree, design: Design, snapshot: Snapshot, grouping: Grouping, options: Mapping[str, Any]
) -> Fit:
    """The batch of all the groups, which are fitted in sets of like sizes."""

    def fit_set(model: Any, chosen: np.ndarray) -> tuple[Fit, str]:
        """The batch of the `chosen` groups, and the reason to give if it fails."""
        part = grouping.part(chosen)
        data, weights = assembled(design, snapshot.of_members(chosen).rows, part)
        return fit_members(part, model, params, data, weights=weights, **options)

    sets = snapshot.size_classes(design, grouping)
    results, reasons = map(list, zip(*(fit_set(model, chosen) for chosen in sets), strict=True))
    if choices := [result._labels.choice for result in results if result._labels.choice]:
        # A batch has one number of nodes: the most that any of its sets needs.
        finest = max(choices)._replace(is_accurate=all(choice.is_accurate for choice in choices))
        caveat = max(result._labels.caveat for result in results)
        for number, chosen in enumerate(sets):
            if choices[number].setting < finest.setting:
                results[number], reasons[number] = fit_set(model.chosen(finest), chosen)
            results[number] = replaced(
                results[number], _labels=replaced(results[number]._labels, choice=finest, caveat=caveat)
            )
    result = merged(list(zip(sets, results, strict=True)))
    warn_unless_converged(result, next(filter(None, reasons), ""), grouping)
    return result


def _fit_smooths(
    model: Any, params: Tree, design: Design, snapshot: Snapshot, grouping: Grouping | None, options: Mapping[str, Any]
) -> tuple[Fit, Smoothness]:
    """The fit of a model with smooths, and the strengths that were chosen for their penalties."""
    options, parts = {"method": "newton", **options, "stderr": True}, []
    batching: Any = {name: options.pop(name) for name in ("batch_size", "progress") if grouping and name in options}
    require_options_of_fit("fit_frame", options)
    given = added_penalties(None, options.pop("penalty", None))
    if not all(isinstance(penalty, Ridge) for penalty in added_penalties(model, given)) or getattr(
        model, "reml", False
    ):
        raise ValueError(
            "A smooth is fitted by the restricted likelihood already. Leave out reml= and any penalty but ridge."
        )
    run = run_fit if grouping is None else functools.partial(run_batch, **batching | {"progress": False})
    for chosen in [np.zeros(1, int)] if grouping is None else snapshot.size_classes(design, grouping):
        subset = snapshot if grouping is None else snapshot.of_members(chosen)
        data, weights = assembled(design, subset.rows, grouping and grouping.part(chosen))
        penalty, over = (*given, Wiggliness(np.ones((3, 1)))), None if grouping is None else "data"
        problem = make_problem(model, params, data, weights=weights, penalty=penalty, over=over, **options)
        validation.check_start(problem)
        parts.append((chosen, with_smoothness(problem, curves_in(problem.naming.layout, design.smooths), run)))
    return parts[0][1] if len(parts) == 1 else merged(parts)


def _keeps_codes(model: Any, options: Mapping[str, Any]) -> bool:
    """Whether a wide factor stays as codes, to be eliminated. Other methods do better on a dense, centred table."""
    given = options.get("constraints") or {}
    constraints = given.values() if isinstance(given, Mapping) else [given]
    return can_eliminate(options.get("method", "auto"), constraints, added_penalties(model, options.get("penalty")))


def _mixed_and_checked(
    design: Design, snapshot: Snapshot, grouping: Grouping | None, nodes: Any, reml: Any
) -> Mixed | None:
    """The model with the formula's random effects, or None if it has none. Raises for options that it cannot take."""
    check_columns(design.randoms)
    mixed = mixed_model(design, nodes, reml, bool(design.randoms) and isinstance(snapshot.rows.data[1], Censored))
    if mixed is None:
        return None
    check_levels(design, snapshot.rows.random, snapshot.members, grouping)
    warn_of_pure_levels(design, snapshot.rows, snapshot.members)
    penalties, constraints = (
        added_penalties(mixed, snapshot.options.get("penalty")),
        snapshot.options.get("constraints") or {},
    )
    _refuse_firth(mixed, snapshot.options, "random effects")
    constrains_fixed_effects = not isinstance(constraints, Mapping) or any(
        re.match(r"$|mean|coef|intercept", str(path)) for path in constraints
    )
    if reml and (penalties or constrains_fixed_effects):
        raise ValueError(
            "REML integrates over the fixed effects, so they take no penalty or constraint. Leave out reml=."
        )
    return mixed


def _bound_and_checked(design: Design, rows: DesignRows, params: Tree) -> Any:
    """The model, bound to all the rows. A bad value is an error in any group, and names its row in the user's frame."""
    if not Inputs.of(design.model).check_data:
        return design.model
    try:
        problem = make_problem(design.model, params, rows.data, weights=rows.weights, stderr=False)
        validation.check_data(problem)
    except RowError as error:
        message = str(error).replace(f"row {error.row}", f"row {rows.positions[error.row]}", 1)
        if design.response is not None:
            message = re.sub(r"^(y|successes)\b", lambda _: f"The response {design.response_name!r}", message)
        raise ValueError(message) from None
    return problem.model
