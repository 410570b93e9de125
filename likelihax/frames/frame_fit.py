"""The fit of a formula, and what can be asked of it."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.hooks import has
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.engine.setup import validation
from likelihax.engine.status import Status
from likelihax.frames import summary
from likelihax.frames.after import (
    comparison,
    distribution,
    effects,
    errors,
    means,
    pictures,
    plain_predictions,
    predictions,
    proportionality,
    random_effects,
    resampling,
    residuals,
    smooths,
    terms,
)
from likelihax.frames.after.deviations import as_shown
from likelihax.frames.after.distribution import Distribution
from likelihax.frames.after.levels import absorbed_modes, of_member
from likelihax.frames.after.parts import in_parts, parts_of
from likelihax.frames.after.spreads import spread_of
from likelihax.frames.design.absorbed import set_aside
from likelihax.frames.design.assembly import assembled, members_of
from likelihax.frames.design.design import Rows
from likelihax.frames.design.groups import Grouping, distinct
from likelihax.frames.record import FitRecord, Modes
from likelihax.frames.snapshot import Snapshot
from likelihax.inference.profile import Profile, profile
from likelihax.inference.refit import OtherRows, refit
from likelihax.inference.spread import Spread
from likelihax.support.display.tables import Table
from likelihax.support.inputs.alignment import FrameRows, Origin, aligned
from likelihax.support.inputs.arrays import Named, as_array, rows_of
from likelihax.support.inputs.frames import Frame
from likelihax.support.trees import Tree, replaced
from likelihax.support.warning import shown

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


def weights_beside(frame: Any, weights: Any) -> np.ndarray | None:
    if weights is None:
        return None
    given = np.array(as_array(aligned(frame, weights, "weights"), "weights"), float)
    validation.check_weight_shape(given, len(frame))
    return given


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrameFit(FitRecord):
    """What `fit_frame` returns. It keeps a copy of the frame, which later edits do not reach.

    Tables are pandas frames, with the index of the rows that they describe. Where `frame` is None, those are the fitted
    rows. With `by=`, each row uses its group's fit, and a table starts with the columns of `by`.
    """

    @property
    def coef(self) -> "pandas.Series | pandas.DataFrame":
        """The coefficients, by the formula's own names. With `by=`, a frame that has a row for each group.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame).coef.to_dict()
        {'Intercept': 2.000, 'x': 4.000}
        """
        return summary.coefficients(self)

    @property
    def loglik(self) -> Any:
        """That of `result`: a float, or with `by=` an array. With smooths, it is the restricted marginal one."""
        return np.asarray(self.result.loglik if self._smoothness is None else self._smoothness.marginal)[()]

    @property
    def aic(self) -> Any:
        """That of `result`. With smooths, 2·edf − 2ℓ for the log-likelihood ℓ given the curves."""
        return np.asarray(self.result.aic)[()] if self._smoothness is None else smooths.criterion(self, 2)

    @property
    def bic(self) -> Any:
        """Likewise."""
        if self._smoothness is None:
            return np.asarray(self.result.bic)[()]
        return smooths.criterion(self, np.log(np.asarray(self.result.n_obs)))

    @property
    def categories(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each text or categorical input, in the order of their codes."""
        schema, names = (
            self._design.schema or {},
            [name for own in self._design.predictors for name in own.terms_of_inputs],
        )
        return {name: levels for name in names if (levels := schema.get(name))}

    @property
    def groups(self) -> list[Any] | None:
        """The value of `by` for each member of `result`; a tuple if `by` has several columns."""
        return None if self._grouping is None else self._grouping.labels

    @property
    def rows(self) -> np.ndarray:
        """The positions in the frame of the rows that were fitted, without those of weight 0 or that were set aside."""
        return self._kept("rows").rows.positions.copy()

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, the covariance of a level's effects, in the order of its terms' columns."""
        return random_effects.covariances(self)

    def __getitem__(self, label: Any) -> "FrameFit":
        """With `by=`, that group's fit."""
        if self._grouping is None:
            raise TypeError("This fit has no groups, since it was made without by=. Its estimates are in .result.")
        key = label if isinstance(label, tuple) else (label,)
        if (member := self._grouping.positions.get(key)) is None:
            raise KeyError(f"There is no group {label!r}. The groups are {shown(self._grouping.labels)}.")
        result, kept = self.result[member], self._snapshot and self._snapshot.of_member(member)
        spread = rows_of(self._aliases, member) if np.asarray(result.status) == Status.SINGULAR else None
        own = Grouping(self._grouping.names, [self._grouping.keys[member]])
        modes = of_member(self._modes(), member) if self._saved_modes or self._design.absorbed else None
        return dataclasses.replace(
            self,
            result=result,
            _grouping=None,
            _snapshot=kept,
            _aliases=spread,
            _member=own,
            _saved_modes=modes,
            _observed=None if self._observed is None else self._observed[member],
            _smoothness=self._smoothness and rows_of(self._smoothness, member),
            _baseline=self._baseline and self._baseline.of_member(member),
        )

    __iter__ = None  # Python would otherwise try the labels 0, 1, 2 ...

    def data(self, frame: Any, weights: Any = None) -> tuple[Tree, np.ndarray | None]:
        """`(data, weights)` of the frame that was fitted, for the functions that take arrays.

        A saved file lacks weights that were no column of the frame, so a loaded fit needs those as `weights`.
        """
        rows = self._read(frame, weights)
        if self._grouping is not None or self._design.groupings:
            return jax.tree.map(np.asarray, assembled(self._design, rows, self._grouping))
        origin = Origin(getattr(frame, "index", None), len(frame), rows.positions)
        data = jax.tree.map(lambda leaf: FrameRows.of(leaf, origin) if isinstance(leaf, Named) else leaf, rows.data)
        return data, rows.weights

    def predict(self, frame: Any, loss: Any = None, *, random: bool = True, prior: Any = None) -> np.ndarray:
        """For each row: a classifier's label, a GLM's mean, or a mixture's component. A row uses its group's fit.

        Random effects are at their modes, so each level must have been fitted; `random=False` sets them to 0.
        """
        return plain_predictions.predict(self, frame, loss, random, prior)

    def predict_proba(self, frame: Any, *, random: bool = True, prior: Any = None) -> np.ndarray:
        """(n, K): the probability of each of `classes`, or of each component.

        `prior` is the classes' shares among these rows, in that order or by label, if they have changed.
        """
        return np.exp(plain_predictions.log_proba(self, frame, random, prior=prior))

    def random_effects(self) -> "pandas.DataFrame":
        """`group, level, term, estimate, stderr`: each effect's mode and deviation, given the rows and the estimates.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"g": list("aabb"), "y": [0, 2, 4, 6]})
        >>> fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ (1 | g)", frame)
        >>> fitted.random_cov["g"].tolist(), fitted.random_effects().estimate.tolist()
        ([[3.000]], [-1.500, 1.500])
        """
        return random_effects.table(self)

    def simulate(self, key: Any, frame: Any = None) -> np.ndarray:
        """A new response for each row, with new random effects for every level, also one that was never fitted."""
        return distribution.simulate(self, key, frame)

    def with_errors(
        self, kind: str | None = None, *, clusters: str | Sequence[str] | None = None, lags: int | None = None
    ) -> "FrameFit":
        """The same fit with other errors, which whatever follows respects.

        Args:
            kind: "observed" inverts the information, with z and χ² tests. "adjusted", the default of `fit_frame` where
                it applies, takes the variances from the restricted likelihood, with t and F tests. "pearson" multiplies
                the covariance by Σ r²/(n − k), for the Pearson residuals r. "HC0" to "HC3" are as for `sandwich`.
                With clusters and no kind it is "CR2", with Bell and McCaffrey's degrees of freedom.
            clusters: A column, or two.
            lags: For Newey and West's errors, on rows in order.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> [fit.to_frame().stderr[0].item() for fit in (fitted, fitted.with_errors("observed"))]
        [2.2361, 1.5811]
        """
        return errors.with_errors(self, kind, clusters, lags)

    def predictions(
        self,
        frame: Any = None,
        of: str = "mean",
        level: float = 0.95,
        *,
        parameter: str | None = None,
        random: str = "average",
        at: Any = None,
    ) -> "pandas.DataFrame":
        """`estimate, stderr, low, high` for each row, with the limits link⁻¹(η ± z·stderr of η).

        A binary regression gives the probability of the second class, and another classifier a row for each `class`.

        Args:
            of: The distribution's "mean" or "median"; or "observation", for the interval of a new response.
                "survival" is P(Y > t), with a row for each `time` in `at`. The "mean" of `Cox` is the hazard over that
                of the mean fitted row.
            parameter: One of the family's, in place of those.
            random: In a mixed model, "average" is the mean over the population of groups, or a row of a new group.
                "zero" sets the effects to 0. "modes" is for the groups that were fitted, with their uncertainty.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> fitted.predictions().iloc[0].tolist()
        [2.0, 1.0, 0.7506, 5.3288]
        """
        return predictions.predictions(self, frame, of, level, parameter, random, at)

    def distribution(self, frame: Any = None, *, random: bool = True) -> Distribution:
        """Each row's, at the estimates: with `logpdf(y)`, `cdf(y)`, `quantile(q)` and `sample(key)`.

        `random` is as for `predict`.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> fitted.distribution().cdf(0).tolist()
        [0.1353, 0.1353, 0.0025, 0.0025]
        """
        return distribution.distribution(self, frame, random)

    def effects(
        self, frame: Any = None, *, by: str | Sequence[str] | None = None, random: str = "average"
    ) -> "pandas.DataFrame":
        """`term, contrast, estimate, stderr, pvalue, low, high` for each column, averaged over the rows; 95% limits.

        For a number it is Σ w·∂mean/∂x / Σ w, through every term that reads x. For a category or a boolean, it is the
        change in the mean from the first level. `by` averages within each level of those columns, and `random` is as
        for `predictions`.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", frame).effects().round(4).values[0, :4].tolist()
        ['arm', 'b - a', 4.0, 2.0]
        """
        return effects.effects(self, frame, by, random)

    def means(
        self, column: str | Sequence[str], by: str | Sequence[str] | None = None, level: float = 0.95
    ) -> "pandas.DataFrame":
        """Marginal means: the levels of `column` and `by`, then `estimate, stderr, df, low, high`.

        Each is link⁻¹ of the linear predictor with numbers at their means, averaged equally over the other categories.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", frame).means("arm").estimate.tolist()
        [2.000, 6.000]
        """
        return means.means(self, column, by, level)

    def contrasts(
        self,
        column: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        against: Any = None,
        adjust: str | None = "tukey",
        exponentiate: bool = False,
        level: float = 0.95,
    ) -> "pandas.DataFrame":
        """Differences of `means` on the link's scale: `by`, then `contrast, estimate, stderr, df, pvalue, low, high`.

        Args:
            against: The level that each other is compared with. By default all pairs are, the earlier less the later.
            adjust: "tukey", "holm" or None, for the p-values and limits within each level of `by`.
            exponentiate: Whether to give ratios of odds, rates or times.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", frame).contrasts("arm").round(4).values[0, :5].tolist()
        ['a - b', -4.0, 2.2361, 2.0, 0.2155]
        """
        return means.contrasts(self, column, by, against, adjust, exponentiate, level)

    def anova(self, type: int = 2) -> "pandas.DataFrame":
        """`term, statistic, df, df_residual, pvalue`: Wald's F for each term, or χ² where `df_residual` is infinite.

        Under `type` 2 a main effect weighs the levels of its interactions as the rows do, and under 3 equally.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", frame).anova().round(4).values.tolist()
        [['arm', 3.2, 1, 2.0, 0.2155]]
        """
        return terms.anova(self, type)

    def drop1(self) -> "pandas.DataFrame":
        """`term, df, statistic, pvalue, aic`: 2·(ℓ − ℓ without the term), for the terms that no higher one contains.

        With adjusted or other errors they are F or Wald tests, as the caption says. With `by=`, each has a `qvalue`.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", frame).drop1().statistic.tolist()
        [4.186]
        """
        return terms.drop1(self)

    def smooths(self) -> "pandas.DataFrame":
        """`term, edf, statistic, pvalue`: each curve's effective degrees of freedom, and Wood's test that it is 0.

        The statistic is F where a dispersion scales the variance, and otherwise χ².

        >>> import numpy as np, pandas as pd
        >>> x = np.linspace(0, 6, 60)
        >>> frame = pd.DataFrame({"x": x, "y": np.sin(x) + np.resize([-0.3, 0.3], 60)})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ s(x)", frame).smooths().edf.round().tolist()
        [6.0]
        """
        return smooths.table(self)

    def proportionality(self) -> "pandas.DataFrame":
        """`term, statistic, df, pvalue`, and a last row "all": the score test that `Cox`'s coefficients are constant.

        Its alternative is coef + slope·g(t), where g is 1 less the Kaplan–Meier curve of all the rows.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"x": [1, 0, 1, 0, 0, 1], "t": [1, 2, 3, 4, 5, 6]})
        >>> lhx.fit_frame(lhx.Cox(), "t ~ x", frame).proportionality().term.tolist()
        ['x', 'all']
        """
        return proportionality.proportionality(self)

    def residuals(self, kind: str = "quantile", key: Any = None) -> "pandas.Series":
        """The kind "quantile" is Φ⁻¹(P(Y ≤ y)), drawn within its step for a count or a censored row, by `key`.

        "response" is y − mean, "pearson" that over √variance, and "deviance" ±√(2·(the row's best ℓ − its ℓ)).
        The last two leave out the constant dispersion of a Gaussian, gamma or inverse Gaussian, as R does.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", pd.DataFrame({"y": [2, 6]}))
        >>> fitted.residuals("pearson").tolist()
        [-1.000, 1.000]
        """
        return residuals.residuals(self, kind, key)

    def leverage(self) -> "pandas.Series":
        """The diagonal of the hat matrix, wᵢ·xᵢ'(X'WX)⁻¹xᵢ, for each row's information wᵢ about its predictor.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"x": [0, 1, 2], "y": [1, 3, 4]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame).leverage().tolist()
        [0.8333, 0.3333, 0.8333]
        """
        return errors.leverage(self)

    def profile(self, name: Any, level: float = 0.95) -> Profile:
        """`lhx.profile` of one entry, or of a function of the parameters."""
        penalty, name = (
            self._kept("profile").function_penalty,
            f"random[{name}]" if f"random[{name}]" in as_shown(self).names else name,
        )
        if name not in self.result.names and name in as_shown(self).names:
            raise ValueError(
                f"{name} is made from several entries of a Cholesky factor, and a profile is of one. Put that column "
                "first in its random term, or use bootstrap()."
            )

        def of_part(part: Any) -> Profile:
            data, weights = part._data("profile")
            found = profile(self.model, part, data, name, level, weights=weights, penalty=penalty)
            return replaced(found, _groups=self._grouping)

        return in_parts(self, "profile", of_part)

    def bootstrap(
        self, key: Any, n_resamples: int = 1000, clusters: str | None = None, *, simulate: bool = False
    ) -> Fit:
        """`lhx.bootstrap` of the rows, or of a column's clusters. With `by=`, its axes are the groups and resamples.

        With `simulate`, the responses are drawn from the fit, with new random effects.
        """
        return resampling.bootstrap(self, key, n_resamples, clusters, simulate)

    def plot_residuals(self, key: Any = None, *, axes: Any = None) -> tuple["Axes", "Axes"]:
        """The quantile residuals against the normal's quantiles, and against the fitted values.

        A family that has no distribution function shows its deviance residuals.
        """
        return pictures.plot_residuals(self, key, axes)

    def plot_effect(
        self,
        column: str,
        of: str = "mean",
        level: float = 0.95,
        *,
        parameter: str | None = None,
        by: str | Sequence[str] | None = None,
        random: str = "average",
        ax: "Axes | None" = None,
    ) -> "Axes":
        """`predictions` along one column, with the others at their medians or commonest levels.

        `by` draws a line for each level of other columns, or for the quartiles of a number.
        """
        return pictures.plot_effect(self, column, of, level, parameter, by, random, ax)

    def plot_survival(
        self, frame: Any, level: float = 0.95, *, random: str = "average", ax: "Axes | None" = None
    ) -> "Axes":
        """`predictions(of="survival")` over time, with a curve for each of a few rows."""
        return pictures.plot_survival(self, frame, level, random, ax)

    def plot_random_effects(self, group: str | None = None, level: float = 0.95, *, axes: Any = None) -> list["Axes"]:
        """A caterpillar plot: the modes in order, with their limits, in a panel for each term of each `group`."""
        return pictures.plot_random_effects(self, group, level, axes)

    def to_frame(self, level: float = 0.95, *, exponentiate: bool = False) -> "pandas.DataFrame":
        """The table of `Fit.to_frame`, after the columns of `by`. One whose name is taken gets a final underscore.

        `exponentiate` gives odds, rate and time ratios with their limits, and multiplies their errors by them.
        """
        return summary.to_frame(self, level, exponentiate)

    def summary(self, level: float = 0.95) -> Table:
        return summary.summary(self, level)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _read(self, frame: Any, weights: Any) -> Rows:
        table, given = Frame(frame), weights_beside(frame, weights)
        if given is None and self._weights is not None and len(self._weights) == len(table):
            given = self._weights
        rows = self._design.read(table, given)
        rows = rows if self._member is None else self._of_member(rows)
        if not self._design.absorbed:
            return rows
        return set_aside(self._design.model, rows.with_weight(), members_of(rows.with_weight(), self._grouping))[0]

    def _of_member(self, rows: Rows) -> Rows:
        assert self._member is not None
        keys, owners = distinct(rows.keys)
        if self._member.keys[0] not in keys:
            raise ValueError(f"The frame has no row of the group {self._member.described(self._member.keys[0])}.")
        return rows.take(np.flatnonzero(owners == keys.index(self._member.keys[0])))

    def _with_rows(self, frame: Any, weights: Any) -> "FrameFit":
        """Of a loaded fit, once they are seen to give its log-likelihood."""
        kept = Snapshot.of(Frame(frame), self._read(frame, weights), self._grouping, {})
        layout = self.result._labels.layout
        if transform_of(layout).fixed.any() or not has(self.model, "init"):
            over = {} if self._grouping is None else {"over": ("data", "params")}
            kept = kept._replace(options={"params": self.result.params, **over})
        labels = replaced(self.result._labels, had_function_penalty=False)
        unpenalised = replaced(self.result, objective=np.full_like(self.result.objective, np.nan), _labels=labels)
        try:
            for _, part in parts_of(dataclasses.replace(self, result=unpenalised, _snapshot=kept), "load"):
                refit("load", self.model, part.result, *part._data("load"), None)
        except OtherRows as error:
            raise ValueError(
                f"These are not the rows that were fitted: they give {error.figures}. Pass the same frame, and any "
                "weights that were no column of it as weights=."
            ) from None
        return dataclasses.replace(self, _weights=weights_beside(frame, weights), _snapshot=kept)

    def _spread(self, caller: str) -> Spread:
        return spread_of(self, caller)

    def _beside(self, full: Any) -> tuple[Fit, Fit]:
        return comparison.comparable(self, full)

    def _modes(self) -> list[Modes]:
        return absorbed_modes(self) if self._design.absorbed else random_effects.random_modes(self)
