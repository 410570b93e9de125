"""The result of a fit, or of a batch of them."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.parameters.penalties import Penalty
from likelihax.engine.pipeline.passes import best_index
from likelihax.engine.results import report
from likelihax.engine.results.freedom import Freedom
from likelihax.engine.results.intervals import WaldScale, standard_errors
from likelihax.engine.results.labels import Labels
from likelihax.engine.status import FitError, Status, is_converged, is_likelihood
from likelihax.support.display import plots
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import without_compiling, xp
from likelihax.support.extras import optional
from likelihax.support.inputs.by_name import remembering
from likelihax.support.trees import Tree, is_traced, node, replaced, static

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


class Pearson(NamedTuple):
    """What is reported of a regression whose errors take the dispersion from its Pearson residuals."""

    scale: Any  # the factor on the covariance
    df: Any  # n − k
    dispersion: Any
    deviance: Any  # NaN unless the likelihood has a dispersion of its own that only scales the variance
    total: Any  # In least squares, the sum of squares about the mean, or about 0 without an intercept. Otherwise NaN.


@node
class Fit(Printed):
    """Estimates, their errors and the verdict: a pytree of arrays that holds no data and no function.

    In a batch every array has a leading axis, and `result[i]` is one member.

    >>> result = lhx.fit(lhx.Logistic(), None, ([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]))
    >>> result.names, result.stderr.coef.tolist(), bool(result.converged)
    (('coef[0]', 'intercept'), [1.633], True)
    """

    _params: tuple[Array, ...]
    _stderr: tuple[Array, ...]
    _flagged: tuple[Array, ...]
    cov: Array | None
    """The covariance in the order of `names`, in natural units; None if errors were not computed."""
    loglik: Array
    """The weighted sum of the terms, without the penalty."""
    objective: Array
    """`loglik` less the penalty: what was maximised."""
    n_obs: Array
    """The sum of the weights; NaN for a scalar log-likelihood."""
    n_free: Array
    """How many parameters are free. In a built-in regression, those of columns that repeat others do not count."""
    steps: Array
    """How many steps the method took."""
    status: Array
    """The verdict, as the value of a `Status`."""
    _penalised: Array
    _on_bound: Array
    _penalty: tuple[Penalty, ...]
    _at_supremum: Array  # There is no strict maximum, but `loglik` can rise no more, and `n_free` is the rank.
    _reachable: Any  # (2, p): the lower and upper bounds at which the likelihood is finite; or None
    _pseudo: Array  # a `Pseudo`
    _n_absorbed: Any  # how many of `n_free` are not among the parameters; or None
    _group: Any  # after `by=`, (2,) words that stand for the group's label
    _pearson: Pearson | None
    _freedom: Freedom | None  # None if tests and limits are normal ones
    _labels: Labels = static()

    @property
    def params(self) -> Tree:
        """The estimates. Those of a built-in model remember a frame's columns, so `predict` reads one by name."""
        return remembering(self._labels.layout.assemble(self._params), self._labels.columns)

    @property
    def stderr(self) -> Tree:
        """The standard errors, as a tree like `params`: NaN where one would mislead or was not computed; 0 if fixed."""
        return self._labels.layout.assemble(self._stderr)

    @property
    def flagged(self) -> Tree:
        """A tree like `params` of booleans: the entries that are on a bound, or to blame for a failed fit."""
        return self._labels.layout.assemble(self._flagged)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each entry, such as "coef[age]", in the order of `cov`."""
        return self._labels.layout.names

    @property
    def converged(self) -> Array:
        """Whether `status` is `CONVERGED`, `AT_BOUND` or `UNCERTIFIED`."""
        return without_compiling(is_converged, self.status)

    @property
    def status_name(self) -> Any:
        """`status` as text, such as "CONVERGED"; in a batch, an array of them."""
        names = np.array([status.name for status in Status])[np.asarray(self._concrete("status_name").status)]
        return names if names.ndim else str(names)

    @property
    def aic(self) -> Array:
        """2·n_free − 2·loglik; NaN under a penalty that has an effect, or where the sum is no likelihood."""
        return self._criterion(lambda n_obs: 2)

    @property
    def bic(self) -> Array:
        """log(n_obs)·n_free − 2·loglik; NaN under a penalty that has an effect, or where the sum is no likelihood."""
        return self._criterion(lambda n_obs: xp.log(n_obs))

    def _criterion(self, price: Callable[[Array], Any]) -> Array:
        """price(n_obs)·n_free − 2·loglik, or NaN where an information criterion would mislead."""

        def of(penalised: Array, pseudo: Array, n_obs: Array, n_free: Array, loglik: Array) -> Array:
            return xp.where(penalised | ~is_likelihood(pseudo), np.nan, price(n_obs) * n_free - 2 * loglik)

        return without_compiling(of, self._penalised, self._pseudo, self.n_obs, self.n_free, self.loglik)

    def _flat(self, leaves: tuple[Array, ...]) -> Any:
        """These leaves as one vector in the order of `names`, for each member of a batch."""

        def join(*leaves: Array) -> Array:
            batch = self.status.shape
            return xp.concatenate([leaf.reshape(*batch, math.prod(leaf.shape[len(batch) :])) for leaf in leaves], -1)

        return without_compiling(join, *leaves)

    @property
    def _rank(self) -> Any:
        """`n_free`, less the parameters that the model absorbed."""
        return self.n_free if self._n_absorbed is None else self.n_free - self._n_absorbed

    @property
    def _df(self) -> Any:
        """The degrees of freedom of each entry's t statistic; None if its tests are normal ones."""
        return self._freedom and without_compiling(Freedom.of_entries, self._freedom)

    @property
    def _is_adjusted(self) -> bool:
        """Whether its tests allow for small samples, and still trust the likelihood."""
        return self._freedom is not None and self._freedom.inflation is not None

    def _with_cov(self, cov: Array, errors: str, freedom: Freedom | None = None) -> "Fit":
        """The fit with another covariance and its standard errors. `errors` names their kind."""
        split = self._labels.layout.split
        stderr = without_compiling(lambda cov: split(standard_errors(xp.diagonal(cov, 0, -2, -1))), cov)
        labels = replaced(self._labels, errors=errors)
        return replaced(self, cov=cov, _stderr=stderr, _pearson=None, _freedom=freedom, _labels=labels)

    @property
    def _wald_scale(self) -> WaldScale:
        return WaldScale(self._labels.layout, self._reachable)

    def _flat_interval(self, level: float) -> tuple[Array, Array]:
        return self._wald_scale.limits(self._flat(self._params), self._flat(self._stderr), level, self._df)

    def conf_int(self, level: float = 0.95) -> tuple[Tree, Tree]:
        """Wald limits (low, high): h⁻¹(h(θ) ± z·h′(θ)·stderr), where h is the log or logit that frees the entry.

        After a formula, z may be a quantile of Student's t. A bound of the user's at which the likelihood is finite
        does not enter h, and a limit may lie on it.

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            The lower and the upper limits, each as a tree like `params`.

        >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, 0.0, [1.0, 2.0, 3.0, 6.0])
        >>> print("{:.2f} {:.2f}".format(*result.conf_int()))
        2.02 3.98
        """
        layout = self._labels.layout
        low, high = (without_compiling(layout.split, limit) for limit in self._flat_interval(level))
        return layout.assemble(low), layout.assemble(high)

    def summary(self, level: float = 0.95) -> Table:
        """The verdict, and each estimate with its error, test and Wald limits at `level`.

        It is text when printed, and a table in a notebook. For a batch it counts the verdicts, and gives the mean, the
        standard deviation and the quantiles of each entry over the fits.
        """
        return report.summary(self._concrete("summary"), level)

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":
        """A pandas frame with one row for each entry, and in a batch for each fit too.

        Its columns are name, estimate, stderr, z, pvalue, the Wald limits low and high at `level`, flagged and df. A
        batch adds fit and status.
        """
        return optional("pandas").DataFrame(report.columns(self._concrete("to_frame"), level))

    def plot(self, paths: str | Sequence[str] = "", level: float = 0.95, *, ax: "Axes | None" = None) -> "Axes":
        """The estimates under `paths`, such as "coef", with their Wald intervals. A flagged one is a cross.

        They share an axis if every interval can be seen on it, and otherwise each has a scale of its own.
        """
        chosen = self._to_plot("plot", paths)
        table = {name: np.asarray(column)[chosen] for name, column in report.columns(self, level).items()}
        return plots.coefficients(table, level, self.status_name, ax)

    def plot_correlations(self, paths: str | Sequence[str] = "", *, ax: "Axes | None" = None) -> "Axes":
        """The correlations of the estimates under `paths`, as a heat map. Fixed entries are left out."""
        chosen = self._to_plot("plot_correlations", paths)
        if self.cov is None:
            raise ValueError("plot_correlations needs the covariance, which was not computed. Fit with stderr=True.")
        chosen = chosen[np.diagonal(np.asarray(self.cov))[chosen] != 0]
        errors = np.sqrt(np.diagonal(cov := np.asarray(self.cov)[np.ix_(chosen, chosen)]))
        return plots.correlations(cov / errors / errors[:, None], [self.names[entry] for entry in chosen], ax)

    def _to_plot(self, method: str, paths: str | Sequence[str]) -> np.ndarray:
        """The flat positions of the entries under `paths`. It raises for a batch."""
        if self._concrete(method).status.ndim:
            raise ValueError(f"{method}() draws one fit. Take it with result[i], or plot the batch's to_frame().")
        return np.flatnonzero(self._labels.layout.mask([paths] if isinstance(paths, str) else paths, method))

    def check(self) -> "Fit":
        """The fit itself, if every member converged. Otherwise it raises `FitError`, with the cause and a remedy.

        >>> result = lhx.fit(lambda mean, y: -((y - mean) ** 2) / 2, 0.0, [1.0, 3.0])
        >>> print(f"{result.check().params:.1f}")
        2.0
        """
        if not is_converged(np.asarray(self._concrete("check").status)).all():
            raise FitError(report.failure(self))
        return self

    def best(self) -> "Fit":
        """The converged member of a batch with the highest `objective`.

        If none converged it raises `FitError`, or under `jit` returns a failed member.
        """
        len(self)  # which raises for a single fit
        if not is_traced(self) and not is_converged(np.asarray(self.status)).any():
            raise FitError(report.failure(self))
        return self[without_compiling(best_index, self.status, self.objective)]

    def _concrete(self, method: str) -> "Fit":
        """The fit itself. Under a trace it raises, and names the `method` that needs values."""
        if is_traced(self):
            raise TypeError(f"{method} needs concrete values. Return the Fit from jit or vmap, and ask for it there.")
        return self

    def __len__(self) -> int:
        if not self.status.ndim:
            raise TypeError("This is a single fit, not a batch. Its estimates are in .params.")
        return len(self.status)

    def __bool__(self) -> bool:
        raise TypeError("A Fit is neither true nor false. Test .converged instead.")

    def __iter__(self) -> Iterator["Fit"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Fit":
        """Members by position, slice, positions or mask. A traced position out of range gives a NONFINITE fit."""
        length = len(self)
        if not is_traced(index):
            positions = np.arange(length)[index if isinstance(index, slice) else np.asarray(index)]
            return without_compiling(lambda batch: jax.tree.map(operator.itemgetter(positions), batch), self)
        taken = jax.tree.map(lambda leaf: jnp.asarray(leaf).at[index].get(mode="fill"), self)
        inside = (index >= -length) & (index < length)
        return dataclasses.replace(taken, status=jnp.where(inside, taken.status, Status.NONFINITE.value))
