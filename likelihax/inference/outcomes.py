"""The outcome of a test, and its table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.engine.results.intervals import above_zero, pvalue_text
from likelihax.support.display.group_labels import GroupLabels, batch_summary, batch_table
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import xp

if TYPE_CHECKING:
    import pandas


class _Figures(NamedTuple):
    statistic: Array
    df: Array
    pvalue: Array


class ChiSquaredTest(Printed, _Figures):
    """It unpacks as its three figures. After `with_errors("pearson")` it is an F test, and `df` is the numerator's."""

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
    test = ChiSquaredTest(*figures)
    test._name = f"{name} test" if residual_df is None else f"{name} F test"
    test._groups, test._residual_df = groups, residual_df
    return test


def titled(table: "pandas.DataFrame", name: str) -> "pandas.DataFrame":
    """The name shows in the table's corner."""
    table.attrs["test"] = name
    return table.rename_axis(columns=name)


def figures(statistic: Array, df: Array, residual_df: Any = None) -> tuple[Array, Array, Array]:
    """Against χ²; or given the degrees of freedom of an estimated dispersion, statistic/df against F."""
    count = df.astype(statistic.dtype)
    if residual_df is None:
        pvalue = xp.where(xp.isnan(statistic), np.nan, xp.gammaincc(count / 2, statistic / 2))
        return statistic, df, above_zero(pvalue)
    pvalue = xp.betainc(residual_df / 2, count / 2, residual_df / (residual_df + statistic))
    return statistic / count, df, above_zero(pvalue)


def q_values(pvalues: Any) -> np.ndarray:
    """Among the tests that have a p-value."""
    pvalues = np.array(pvalues, float)
    order = np.argsort(pvalues, axis=None)[: np.sum(~np.isnan(pvalues))]
    rates = pvalues.flat[order] * len(order) / np.arange(1, len(order) + 1)
    pvalues.flat[order] = np.minimum.accumulate(rates[::-1])[::-1]
    return pvalues
