"""The outcome of a test, and its table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from likelihax.support.display.group_labels import GroupLabels, batch_table
from likelihax.support.execution.control import xp

if TYPE_CHECKING:
    import pandas


class _Figures(NamedTuple):
    statistic: Array
    df: Array
    pvalue: Array


class ChiSquaredTest(_Figures):
    """It unpacks as its three figures. After `with_errors("pearson")` it is an F test, and `df` is the numerator's."""

    statistic: Array
    df: Array
    pvalue: Array

    # These are no part of the pytree, so `jit` drops them.
    _name = "test"
    _groups: GroupLabels | None = None

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each fit, after the columns of `by`. A batch gains Benjamini and Hochberg's `qvalue`."""
        columns = self._asdict() | ({"qvalue": q_values(self.pvalue)} if np.ndim(self.pvalue) else {})
        return titled(batch_table(columns, self._groups), self._name)


def named(figures: tuple[Array, ...], name: str, is_f: bool, groups: GroupLabels | None) -> ChiSquaredTest:
    test = ChiSquaredTest(*figures)
    test._name, test._groups = f"{name} {'F ' * is_f}test", groups
    return test


def titled(table: "pandas.DataFrame", name: str) -> "pandas.DataFrame":
    """The name shows in the table's corner."""
    table.attrs["test"] = name
    return table.rename_axis(columns=name)


def figures(statistic: Array, df: Array, residual_df: Any = None) -> tuple[Array, Array, Array]:
    """Against χ²; or given the degrees of freedom of an estimated dispersion, statistic/df against F."""
    count = df.astype(statistic.dtype)
    if residual_df is None:
        return statistic, df, xp.where(xp.isnan(statistic), np.nan, xp.gammaincc(count / 2, statistic / 2))
    return statistic / count, df, xp.betainc(residual_df / 2, count / 2, residual_df / (residual_df + statistic))


def q_values(pvalues: Any) -> np.ndarray:
    """Among the tests that have a p-value."""
    pvalues = np.array(pvalues, float)
    order = np.argsort(pvalues, axis=None)[: np.sum(~np.isnan(pvalues))]
    rates = pvalues.flat[order] * len(order) / np.arange(1, len(order) + 1)
    pvalues.flat[order] = np.minimum.accumulate(rates[::-1])[::-1]
    return pvalues
