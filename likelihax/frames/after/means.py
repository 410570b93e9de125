"""Estimated marginal means, and the contrasts between them."""

import itertools
import math
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from likelihax.engine.results.intervals import above_zero, critical_value, normal_quantile
from likelihax.frames.after.estimates import Estimates, Uncertainty, limits_through, warn_of_arbitrary
from likelihax.frames.after.reference import as_names, fitted_variations
from likelihax.frames.after.variations import Variations
from likelihax.frames.after.working import first_coefficients, first_matrix
from likelihax.frames.design.wide import Wide
from likelihax.frames.encoding import is_regression, require_room
from likelihax.frames.record import FitRecord
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.data import parts
from likelihax.models.survival.cox import Cox
from likelihax.support.display.group_labels import with_groups
from likelihax.support.display.tables import captioned
from likelihax.support.execution.control import on_host
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import Frame
from likelihax.support.numerics import studentized_range
from likelihax.support.numerics.links import LINKS
from likelihax.support.warning import shown

if TYPE_CHECKING:
    import pandas

RATIO_LINKS = ("log", "logit", "cloglog")
_MOST_CONTRASTS = 20_000  # for each fit


class _Grid(NamedTuple):
    """The reference grid: the first predictor for each fit, combination of `by`, and level that is compared."""

    within: dict[str, tuple[Any, ...]]  # the columns of `by`, with their levels
    compared: dict[str, tuple[Any, ...]]  # likewise those of `column`
    averaged: list[str]  # the other categorical columns
    eta: np.ndarray  # (fits, within, compared)
    gradient: np.ndarray  # with a last axis for the flat parameters
    estimates: Estimates

    @classmethod
    def of(cls, fitted: FitRecord, column: Any, by: Any, caller: str) -> "_Grid":
        design = fitted._design
        if not isinstance(design.model, RegressionCore | Cox):
            raise TypeError(f"{caller} needs GLM, Logistic, Ordinal, Regression or Cox. For this model, see effects().")
        variations, estimates = fitted_variations(fitted, caller), Estimates.of(fitted, caller, True, True)
        levels = {name: variations.levels(name) for name in design.scope.columns_in(*design.inputs)}
        factors = {name: found for name in design.predictors[0].terms_of_inputs if (found := levels[name])}
        for name in (*as_names(column, "column"), *as_names(by, "by")):
            if name not in factors:
                remedy = (
                    f"Write it as C({name}), or see effects()"
                    if name in levels
                    else f"Those are {shown(list(factors)) or 'none'}"
                )
                raise ValueError(
                    f"{caller} compares the levels of the formula's categories, and {name!r} is not one. {remedy}."
                )
        compared, within = ({name: factors[name] for name in as_names(names, "")} for names in (column, by))
        if not compared or compared.keys() & within.keys():
            raise ValueError(f"{caller} needs a column to compare, which by= does not name too.")
        held = {name: found[0] if found else _mean(fitted, variations, name) for name, found in levels.items()}
        offset, gradient = _cells(fitted, within | compared, factors, held, estimates.theta.shape)
        shape = len(estimates.theta), math.prod(map(len, within.values())), -1
        eta = np.sum(np.where(gradient == 0, 0, gradient * estimates.theta[:, None]), axis=-1) + offset
        averaged = [name for name in factors if name not in within | compared]
        return cls(
            within, compared, averaged, eta.reshape(shape), gradient.reshape(*shape, gradient.shape[-1]), estimates
        )

    def estimated(
        self, eta: np.ndarray, gradient: np.ndarray, sizes: np.ndarray, what: str
    ) -> tuple[np.ndarray, Uncertainty]:
        """The estimates and their uncertainty, with NaN for any that is not estimable.

        `sizes` are those of the terms that were summed to make the gradients, by which rounding is judged.
        """
        members, shape = np.arange(len(eta)), (len(eta), -1, gradient.shape[-1])
        arbitrary = self.estimates.is_arbitrary(gradient.reshape(shape), members, sizes.reshape(shape))
        warn_of_arbitrary(arbitrary, what, f"at row {np.argmax(arbitrary)}")
        stderr, df = self.estimates._replace(null_space=None).uncertainty(gradient.reshape(shape), members)
        eta, stderr, df = (
            np.where(arbitrary.reshape(eta.shape), np.nan, part.reshape(eta.shape)) for part in (eta, stderr, df)
        )
        return eta, Uncertainty(stderr, df)

    def table(
        self, fitted: FitRecord, labels: dict[str, Any], figures: dict[str, np.ndarray], caption: str
    ) -> "pandas.DataFrame":
        """A table of the `labels`, repeated for each fit, and the `figures`. Its caption says what was averaged."""
        count, size = len(self.eta), next(iter(figures.values()))[0].size
        columns = {name + "_" * (name in figures): list(values) * count for name, values in labels.items()}
        table = optional("pandas").DataFrame(columns | {name: values.ravel() for name, values in figures.items()})
        caption += f", averaged over {', '.join(self.averaged)}" * bool(self.averaged)
        caption += ", with the random effects set to 0" * (fitted._mixed is not None and not fitted._mixed.is_linear)
        return captioned(with_groups(table, fitted._grouping, np.repeat(np.arange(count), size)), caption)


def _mean(fitted: FitRecord, variations: Variations, column: str) -> np.ndarray:
    """A numeric column's weighted mean in each fit."""
    kept, series = fitted._kept(""), variations.series(column)
    if series.dtype.kind not in "iuf":
        raise ValueError(
            f"{column!r} holds {series.dtype} values, which have no mean. Add a column of numbers, and fit that."
        )
    values = series.to_numpy(float, na_value=np.nan)[kept.rows.positions]
    weights = kept.weights * np.isfinite(values)
    return np.bincount(kept.members, weights * np.nan_to_num(values)) / np.bincount(kept.members, weights)


def _cells(
    fitted: FitRecord, in_grid: dict[str, Any], factors: dict[str, Any], held: dict[str, Any], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The first predictor's offset, (fits, cells), and its gradient, in each cell of the columns `in_grid`.

    Each term is averaged over only those other categorical `factors` that it reads, which keeps the grid small. `held`
    has the value of each column that does not vary.
    """
    design, (count, size), (coef, rise) = fitted._design, shape, first_coefficients(fitted)
    predictor, n_cells = design.predictors[0], math.prod(map(len, in_grid.values()))
    require_room(count * n_cells, size, "These means")
    # An ordinal model's latent response is measured from the mean of its thresholds.
    gradient, offset = np.tile(rise / max(np.sum(rise**2), 1), (count, n_cells, 1)), np.zeros((count, n_cells))
    owners = np.array([owner for owner in predictor.owners or () if predictor.terms[owner].factors], int)
    reads = [design.scope.columns_in(*term.factors) for term in predictor.terms]
    extras = [tuple(name for name in factors if name in names and name not in in_grid) for names in reads]
    for extra in dict.fromkeys([(), *extras]):
        crossed = in_grid | {name: factors[name] for name in extra}
        require_room(count * math.prod(map(len, crossed.values())), len(coef), "These means")
        cells = list(itertools.product(*crossed.values()))
        frame = {
            name: np.repeat(value, len(cells)) if isinstance(value, np.ndarray) else [value] * (count * len(cells))
            for name, value in held.items()
        }
        frame |= {name: list(values) * count for name, values in zip(crossed, zip(*cells, strict=True), strict=True)}
        inputs = design.new_inputs(Frame(optional("pandas").DataFrame(frame)))[0]
        x, in_pass = first_matrix(fitted, inputs), np.array([extras[owner] == extra for owner in owners], bool)
        x = scipy.sparse.csc_array(x.values)[:, in_pass].toarray() if isinstance(x, Wide) else np.asarray(x)[:, in_pass]
        gradient[..., coef[in_pass]] = x.reshape(count, n_cells, len(cells) // n_cells, in_pass.sum()).mean(axis=2)
        if not extra:
            offsets = parts(design.model._base_family, (inputs[0], None, *inputs[1:]))[2]
            offset += np.resize(offsets.get(next(iter(design.model._links)), 0), offset.shape)
    return offset, gradient


def _link_of(fitted: FitRecord) -> str:
    model = fitted._design.model
    return next(iter(model._links.values())) if is_regression(model) else model.link


def means(fitted: FitRecord, column: Any, by: Any, level: float) -> "pandas.DataFrame":
    if fitted._design.absorbed:
        raise ValueError("A mean depends on the absorbed levels. Use contrasts(), or write that factor as a term.")
    grid, model = _Grid.of(fitted, column, by, "means"), fitted._design.model
    link: Any = LINKS[_link_of(fitted) if is_regression(model) else "identity"]
    with on_host(float):
        eta, uncertainty = grid.estimated(grid.eta, grid.gradient, np.abs(grid.gradient), "means")
        low, high = limits_through(link, eta, uncertainty.margins(level))
        stderr = np.abs(link.slope(eta)) * uncertainty.stderr
        figures = dict(estimate=np.asarray(link.value(eta)), stderr=stderr, df=uncertainty.df, low=low, high=high)
    names = [*grid.within, *grid.compared]
    cells = dict(zip(names, zip(*itertools.product(*(grid.within | grid.compared).values()), strict=True), strict=True))
    first = next(iter(model._links)) if is_regression(model) else "latent response"
    subject = "Means" if first == "mean" else f"Means of the {first}"
    return grid.table(fitted, {name: cells[name] for name in (*grid.compared, *grid.within)}, figures, subject)


def contrasts(
    fitted: FitRecord, column: Any, by: Any, against: Any, adjust: str | None, exponentiate: bool, level: float
) -> "pandas.DataFrame":
    if adjust not in ("tukey", "holm", None):
        raise ValueError(f'adjust must be "tukey", "holm" or None; got {adjust!r}.')
    grid, link = _Grid.of(fitted, column, by, "contrasts"), _link_of(fitted)
    if exponentiate and link not in RATIO_LINKS and not is_logged(fitted):
        raise ValueError(f"Under the {link} link, the exponential of a difference is no ratio. Leave out exponentiate.")
    cells = list(itertools.product(*grid.compared.values()))
    if against is None:
        first, second = np.triu_indices(len(cells), 1)
    else:
        options = [cell if len(cell) > 1 else cell[0] for cell in cells]
        if against not in options:
            raise ValueError(f"against must be one of the levels {shown(options)}; got {against!r}.")
        second = np.full(len(cells) - 1, options.index(against))
        first = np.delete(np.arange(len(cells)), second[:1])
    if not 0 < (count := len(first) * grid.eta.shape[1]) <= _MOST_CONTRASTS:
        raise ValueError(f"There may be 1 to {_MOST_CONTRASTS:,} contrasts, not {count:,}. Name a level as against=.")
    require_room(grid.eta[..., 0].size * len(first), grid.gradient.shape[-1], "These contrasts")
    ahead, behind = grid.gradient[:, :, first], grid.gradient[:, :, second]
    with on_host(float):
        difference = grid.eta[..., first] - grid.eta[..., second]
        estimate, uncertainty = grid.estimated(difference, ahead - behind, np.abs(ahead) + np.abs(behind), "contrasts")
        pvalue, cutoffs = _adjusted_for_multiplicity(estimate, uncertainty, adjust, len(cells), level)
        stderr, low, high = uncertainty.stderr, *(estimate + side * cutoffs * uncertainty.stderr for side in (-1, 1))
        if exponentiate:
            estimate, stderr, low, high = np.exp(estimate), np.exp(estimate) * stderr, np.exp(low), np.exp(high)
    texts = [" ".join(map(str, cell)) for cell in cells]
    pairs = [f"{texts[one]} - {texts[other]}" for one, other in zip(first, second, strict=True)]
    names = [*(name + "_" * (name == "contrast") for name in grid.within), "contrast"]
    labels = dict(zip(names, zip(*itertools.product(*grid.within.values(), pairs), strict=True), strict=True))
    figures = dict(estimate=estimate, stderr=stderr, df=uncertainty.df, pvalue=pvalue, low=low, high=high)
    scale = "Ratios" if exponentiate else "Differences" + f" on the {link} scale" * (link != "identity")
    is_adjusted = adjust is not None and len(first) > 1
    method = f", with {str(adjust).title()}'s adjustment for {len(first)} tests" * is_adjusted
    return grid.table(fitted, labels, figures, scale + method)


def is_logged(fitted: FitRecord) -> bool:
    """Whether the response is written as a log, under the identity link, so that exp(coef) is a ratio."""
    is_identity = is_regression(fitted._design.model) and _link_of(fitted) == "identity"
    return is_identity and bool(re.fullmatch(r"(np\.)?log\([^()]*\)", fitted._design.response_name))


def _adjusted_for_multiplicity(
    estimate: np.ndarray, uncertainty: Uncertainty, adjust: str | None, n_means: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The p-values and the critical values of the limits, adjusted for the comparisons along the last axis."""
    pvalues, count = uncertainty.pvalues(estimate), estimate.shape[-1]
    if adjust is None or count == 1:
        return pvalues, uncertainty.cutoffs(level)
    if adjust == "tukey":
        pvalues = studentized_range.tail(np.sqrt(2) * np.abs(estimate / uncertainty.stderr), n_means, uncertainty.df)
        normal_quantile(level)  # It raises for a level that is no probability.
        return above_zero(pvalues), studentized_range.quantile(level, n_means, uncertainty.df) / np.sqrt(2)
    order, count = np.argsort(pvalues, axis=-1), np.maximum(np.sum(~np.isnan(pvalues), axis=-1, keepdims=True), 1)
    stepped = np.maximum.accumulate(
        np.take_along_axis(pvalues, order, -1) * (count - np.arange(order.shape[-1])), axis=-1
    )
    np.put_along_axis(pvalues, order, np.minimum(stepped, 1), -1)
    return pvalues, critical_value(1 - (1 - level) / order.shape[-1], uncertainty.df)  # Bonferroni's
