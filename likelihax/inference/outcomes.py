"""The outcome of a test, and its table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.results.intervals import above_zero, pvalue_text
from likelihax.support.display.group_labels import GroupLabels, batch_summary, batch_table
from likelihax.support.display.tables import Printed, Table, captioned
from likelihax.support.execution.control import xp
from likelihax.support.trees import is_traced

if TYPE_CHECKING:
    import pandas


class _Figures(NamedTuple):
    statistic: Array
    df: Array
    pvalue: Array


class ChiSquaredTest(Printed, _Figures):
    """The result of a test, which unpacks as `statistic, df, pvalue`.

    Where a formula's fit has t tests it is an F test, and `df` is the numerator's.
    """

    statistic: Array
    df: Array
    pvalue: Array

    # These are no part of the pytree, so `jit` drops them.
    _name = "test"
    _groups: GroupLabels | None = None
    _residual_df: Any = None

    def summary(self) -> Table:
        """The name of the test and its figures: text when printed, a table in a notebook."""
        residual = {} if self._residual_df is None else {"df_residual": self._residual_df}
        columns = {"statistic": self.statistic, "df": self.df, **residual, "pvalue": self.pvalue}
        title = self._name[0].upper() + self._name[1:]
        return batch_summary(title, columns, self._groups, forms={"pvalue": pvalue_text})

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit, after the columns of `by`. A batch gains Benjamini and Hochberg's `qvalue`."""
        columns = self._asdict() | ({"qvalue": q_values(self.pvalue)} if np.ndim(self.pvalue) else {})
        return titled(batch_table(columns, self._groups), self._name)


def named(figures: tuple[Array, ...], name: str, residual_df: Any, groups: GroupLabels | None) -> ChiSquaredTest:
    """The figures as a `ChiSquaredTest` of this name. Any finite residual degrees of freedom make it an F test."""
    test = ChiSquaredTest(*figures)
    if residual_df is not None and not is_traced(residual_df) and np.isinf(residual_df).all():
        residual_df = None
    test._name = f"{name} test" if residual_df is None else f"{name} F test"
    test._groups, test._residual_df = groups, residual_df
    return test


def titled(table: "pandas.DataFrame", name: str) -> "pandas.DataFrame":
    """The table, with the name of the test as its caption."""
    table.attrs["test"] = name
    return captioned(table, name[0].upper() + name[1:])


def figures(statistic: Array, df: Array, residual_df: Any = None) -> tuple[Array, Array, Array]:
    """The statistic, its degrees of freedom and its p-value against χ².

    Given the finite `residual_df` of an estimated dispersion, they are instead those of statistic/df against F.
    """
    count = df.astype(statistic.dtype)
    if residual_df is None:
        pvalue = xp.where(xp.isnan(statistic), np.nan, xp.gammaincc(count / 2, statistic / 2))
        return statistic, df, above_zero(pvalue)
    is_normal = xp.isinf(residual_df)
    residual_df = xp.where(is_normal, 1, residual_df)
    pvalue = above_zero(xp.betainc(residual_df / 2, count / 2, residual_df / (residual_df + statistic)))
    return xp.where(is_normal, statistic, statistic / count), df, xp.where(is_normal, figures(statistic, df)[2], pvalue)


def q_values(pvalues: Any) -> np.ndarray:
    """Benjamini and Hochberg's adjusted p-values, among the tests that have a p-value."""
    pvalues = np.array(pvalues, float)
    order = np.argsort(pvalues, axis=None)[: np.sum(~np.isnan(pvalues))]
    rates = pvalues.flat[order] * len(order) / np.arange(1, len(order) + 1)
    pvalues.flat[order] = np.minimum.accumulate(rates[::-1])[::-1]
    return pvalues
