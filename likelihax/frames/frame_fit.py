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
from likelihax.frames.after.covariances import covariance_of
from likelihax.frames.after.deviations import as_shown
from likelihax.frames.after.distribution import Distribution
from likelihax.frames.after.levels import absorbed_modes, of_member
from likelihax.frames.after.parts import in_parts, parts_of
from likelihax.frames.design.absorbed import set_aside
from likelihax.frames.design.assembly import assembled, members_of
from likelihax.frames.design.design import DesignRows
from likelihax.frames.design.groups import Grouping, distinct
from likelihax.frames.record import FitRecord, Modes
from likelihax.frames.snapshot import Snapshot
from likelihax.inference.covariance import Covariance
from likelihax.inference.profile import Profile, profile
from likelihax.inference.refit import OtherRows, refit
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
    """The weights that were passed beside the frame, as one float for each of its rows; or None."""
    if weights is None:
        return None
    given = np.array(as_array(aligned(frame, weights, "weights"), "weights"), float)
    validation.check_weight_shape(given, len(frame))
    return given


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrameFit(FitRecord):
    """The fit of a formula to a data frame, as `fit_frame` returns it.

    It keeps a copy of the frame, which later edits do not reach, so its methods need no data. Its tables are pandas
    frames, with the index of the rows that they describe. Where a method's `frame` is None, those are the fitted rows.
    With `by=`, each row uses its own group's fit, a table starts with the columns of `by`, and `fitted[label]` is one
    group's fit.

    Attributes:
        result: The underlying `Fit`. With `by=`, it is a batch with a member for each group.
        formula: The formula, or the list of them, as it was given.
        n_dropped: How many rows were left out for missing values.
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
        """The maximised log-likelihood: a float, or with `by=` an array with one for each group.

        With smooths, it is the restricted marginal log-likelihood.
        """
        return np.asarray(self.result.loglik if self._smoothness is None else self._smoothness.marginal)[()]

    @property
    def aic(self) -> Any:
        """Akaike's criterion, 2k − 2ℓ, for k free parameters and the log-likelihood ℓ.

        With smooths, k is the effective degrees of freedom, and ℓ is conditional on the fitted curves.
        """
        return np.asarray(self.result.aic)[()] if self._smoothness is None else smooths.criterion(self, 2)

    @property
    def bic(self) -> Any:
        """The Bayesian information criterion, k·log(n) − 2ℓ, for n observations and with k and ℓ as for `aic`."""
        if self._smoothness is None:
            return np.asarray(self.result.bic)[()]
        return smooths.criterion(self, np.log(np.asarray(self.result.n_obs)))

    @property
    def categories(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each text or categorical input, in the order of their codes."""
        schema = self._design.schema or {}
        names = [name for predictor in self._design.predictors for name in predictor.terms_of_inputs]
        return {name: levels for name in names if (levels := schema.get(name))}

    @property
    def groups(self) -> list[Any] | None:
        """The label of each group of `by=`, in the order of `result`: a tuple if `by` has several columns."""
        return None if self._grouping is None else self._grouping.labels

    @property
    def rows(self) -> np.ndarray:
        """The positions in the frame of the rows that were fitted, without those of weight 0 or that were set aside."""
        return self._kept("rows").rows.positions.copy()

    @property
    def random_cov(self) -> dict[str, np.ndarray]:
        """For each grouping factor, the covariance matrix of one level's random effects.

        Its rows and columns are in the order of the columns left of the bars. With `by=`, the groups are a first axis.
        """
        return random_effects.covariances(self)

    def __getitem__(self, label: Any) -> "FrameFit":
        """The fit of the group of `by=` that has this label."""
        if self._grouping is None:
            raise TypeError("This fit has no groups, since it was made without by=. Its estimates are in .result.")
        key = label if isinstance(label, tuple) else (label,)
        if (member := self._grouping.positions.get(key)) is None:
            raise KeyError(f"There is no group {label!r}. The groups are {shown(self._grouping.labels)}.")
        result, kept = self.result[member], self._snapshot and self._snapshot.of_member(member)
        covariance = rows_of(self._aliases, member) if np.asarray(result.status) == Status.SINGULAR else None
        group = Grouping(self._grouping.names, [self._grouping.keys[member]])
        modes = of_member(self._modes(), member) if self._saved_modes or self._design.absorbed else None
        return dataclasses.replace(
            self,
            result=result,
            _grouping=None,
            _snapshot=kept,
            _aliases=covariance,
            _member=group,
            _saved_modes=modes,
            _observed=None if self._observed is None else self._observed[member],
            _smoothness=self._smoothness and rows_of(self._smoothness, member),
            _baseline=self._baseline and self._baseline.of_member(member),
            _class_shares=None if self._class_shares is None else self._class_shares[member, None],
        )

    __iter__ = None  # Python would otherwise try the labels 0, 1, 2 ...

    def data(self, frame: Any, weights: Any = None) -> tuple[Tree, np.ndarray | None]:
        """The `(data, weights)` that the formula makes of a frame, for the functions that take arrays.

        Args:
            frame: The frame that was fitted.
            weights: For a loaded fit, any weights that were no column of the frame, since a file lacks those.
        """
        rows = self._read(frame, weights)
        if self._grouping is not None or self._design.groupings:
            return jax.tree.map(np.asarray, assembled(self._design, rows, self._grouping))
        origin = Origin(getattr(frame, "index", None), len(frame), rows.positions)
        data = jax.tree.map(lambda leaf: FrameRows.of(leaf, origin) if isinstance(leaf, Named) else leaf, rows.data)
        return data, rows.weights

    def predict(self, frame: Any, loss: Any = None, *, random: bool = True, prior: Any = None) -> np.ndarray:
        """A prediction for each row: a classifier's label, a regression's mean, or a mixture's component.

        Args:
            frame: The rows, with the columns that the formula's terms read.
            loss: For a classifier, the matrix loss[true, chosen]. The label is then that of least expected loss.
            random: Whether random effects are at their conditional modes, so that each level must have been fitted.
                If False, they are 0.
            prior: As for `predict_proba`.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> fitted.predict(pd.DataFrame({"x": [2]})).tolist()
        [10.000]
        """
        return plain_predictions.predict(self, frame, loss, random, prior)

    def predict_proba(self, frame: Any, *, random: bool = True, prior: Any = None) -> np.ndarray:
        """An array (n, K): each row's probability of each of `classes`, or of each component of a mixture.

        Args:
            frame: The rows, with the columns that the formula's terms read.
            random: As for `predict`.
            prior: The classes' shares among these rows, if they differ from those in the fit: in the order of
                `classes`, or by label.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aaaabbbb"), "y": [0, 0, 0, 1, 0, 1, 1, 1]})
        >>> lhx.fit_frame(lhx.Logistic(), "y ~ arm", frame).predict_proba(frame[:1]).tolist()
        [[0.750, 0.250]]
        """
        return np.exp(plain_predictions.log_proba(self, frame, random, prior=prior))

    def random_effects(self) -> "pandas.DataFrame":
        """The predicted random effects, in a table of `group, level, term, estimate, stderr`.

        Each has its conditional mode and standard deviation, given the responses and the estimated parameters.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"g": list("aabb"), "y": [0, 2, 4, 6]})
        >>> fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ (1 | g)", frame)
        >>> fitted.random_cov["g"].tolist(), fitted.random_effects().estimate.tolist()
        ([[3.000]], [-1.500, 1.500])
        """
        return random_effects.table(self)

    def simulate(self, key: Any, frame: Any = None) -> np.ndarray:
        """A response for each row, drawn from the fitted model.

        Random effects are drawn anew for every level, so a level need not have been fitted.

        Args:
            key: A JAX key or an integer seed.
            frame: The rows; by default those that were fitted.
        """
        return distribution.simulate(self, key, frame)

    def with_errors(
        self, kind: str | None = None, *, clusters: str | Sequence[str] | None = None, lags: int | None = None
    ) -> "FrameFit":
        """A copy of the fit with another kind of standard error, which all its tables and tests then use.

        Args:
            kind: One of those below. With `clusters` or `lags` it may be left out, and is then "CR2" where that
                applies, and otherwise "HC1".

                - "observed" inverts the observed information, with z and χ² tests.
                - "adjusted" takes the variances from the restricted likelihood, with t and F tests. It is the default
                  of `fit_frame` where it applies.
                - "pearson" multiplies the covariance by Σ r²/(n − k), for the Pearson residuals r.
                - "HC0" to "HC3" are the robust errors of `sandwich`.
                - "CR2" is cluster-robust, with Bell and McCaffrey's correction and degrees of freedom.
            clusters: The column that labels the clusters, or two columns for two-way clustering.
            lags: The number of lags for Newey and West's errors. The rows must be in order of time.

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
        """Predictions with their uncertainty, in a table of `estimate, stderr, low, high` for each row.

        A mean's confidence limits are link⁻¹(η ± z·stderr(η)), for the linear predictor η. A binary regression gives
        the probability of the second class, and any other classifier a row for each `class`.

        Args:
            frame: The rows; by default those that were fitted.
            of: The distribution's "mean" or "median"; "observation", for the prediction interval of a new response; or
                "survival", for P(Y > t). The "mean" of `Cox` is the hazard relative to that of the mean fitted row.
            level: The confidence level of the limits.
            parameter: The name of one of the family's parameters, to predict that instead.
            random: In a mixed model, "average" is the mean over the population of groups, or a row of a new group.
                "zero" sets the effects to 0. "modes" is for the groups that were fitted, with their uncertainty.
            at: The times t for "survival". The table has a row for each row and `time`.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> fitted.predictions().iloc[0].tolist()
        [2.0, 1.0, 0.7506, 5.3288]
        """
        return predictions.predictions(self, frame, of, level, parameter, random, at)

    def distribution(self, frame: Any = None, *, random: bool = True) -> Distribution:
        """The distribution of each row's response, with `logpdf(y)`, `cdf(y)`, `quantile(q)` and `sample(key)`.

        The parameters are taken as known, at their estimates. `random` is as for `predict`.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 4, 8]}))
        >>> fitted.distribution().cdf(0).tolist()
        [0.1353, 0.1353, 0.0025, 0.0025]
        """
        return distribution.distribution(self, frame, random)

    def effects(
        self, frame: Any = None, *, by: str | Sequence[str] | None = None, random: str = "average"
    ) -> "pandas.DataFrame":
        """Average marginal effects, in a table of `term, contrast, estimate, stderr, pvalue, low, high`.

        For a numeric column x, the effect is Σ w·∂mean/∂x / Σ w, over the rows with their weights w, and through every
        term that reads x. For a category or a boolean, it is the average change in the mean from the first level. The
        limits are for 95%.

        Args:
            frame: The rows to average over; by default those that were fitted.
            by: Columns within each of whose levels to average.
            random: As for `predictions`.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", frame).effects().round(4).values[0, :4].tolist()
        ['arm', 'b - a', 4.0, 2.0]
        """
        return effects.effects(self, frame, by, random)

    def means(
        self, column: str | Sequence[str], by: str | Sequence[str] | None = None, level: float = 0.95
    ) -> "pandas.DataFrame":
        """Estimated marginal means: the levels of `column` and `by`, then `estimate, stderr, df, low, high`.

        Each is link⁻¹ of the linear predictor, with the numeric columns at their means, and averaged equally over the
        levels of the other categorical ones.

        Args:
            column: The categorical column, or several, for whose levels to give means.
            by: Further categorical columns, within each of whose levels to give them.
            level: The confidence level of the limits.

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
        """Differences between the `means` of a column's levels, on the scale of the link.

        The table has the columns of `by`, and then `contrast, estimate, stderr, df, pvalue, low, high`.

        Args:
            column: The categorical column, or several, whose levels to compare.
            by: Further categorical columns, within each of whose levels to compare them.
            against: The level that each other is compared with. By default all pairs are, the earlier less the later.
            adjust: "tukey", "holm" or None: the adjustment for multiple comparisons within each level of `by`. Under
                "holm" the limits are Bonferroni's.
            exponentiate: Whether to give ratios of odds, rates or times.
            level: The confidence level of the limits.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", frame).contrasts("arm").round(4).values[0, :5].tolist()
        ['a - b', -4.0, 2.2361, 2.0, 0.2155]
        """
        return means.contrasts(self, column, by, against, adjust, exponentiate, level)

    def anova(self, type: int = 2) -> "pandas.DataFrame":
        """A Wald test of each term, in a table of `term, statistic, df, df_residual, pvalue`.

        The statistic is F, or χ² where `df_residual` is infinite.

        Args:
            type: 2 or 3, for tests of type II or III. Under 2, a main effect weighs the levels of its interactions as
                the rows do. Under 3, it weighs them equally.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ arm", frame).anova().round(4).values.tolist()
        [['arm', 3.2, 1, 2.0, 0.2155]]
        """
        return terms.anova(self, type)

    def drop1(self) -> "pandas.DataFrame":
        """A likelihood-ratio test for dropping each term, in a table of `term, df, statistic, pvalue, aic`.

        The statistic is 2·(ℓ − ℓ without the term), and `aic` is that of the fit without it. Only the terms that no
        interaction contains are dropped. With adjusted or other errors the tests are F or Wald tests, as the table's
        caption says. With `by=`, each also has a `qvalue`, for the false discovery rate over the groups.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"arm": list("aabb"), "y": [1, 3, 4, 8]})
        >>> lhx.fit_frame(lhx.GLM("poisson"), "y ~ arm", frame).drop1().statistic.tolist()
        [4.186]
        """
        return terms.drop1(self)

    def smooths(self) -> "pandas.DataFrame":
        """A test of each smooth, in a table of `term, edf, statistic, pvalue`.

        `edf` is the curve's effective degrees of freedom, and the test is Wood's, that the curve is 0. The statistic is
        F where a dispersion scales the variance, and otherwise χ².

        >>> import numpy as np, pandas as pd
        >>> x = np.linspace(0, 6, 60)
        >>> frame = pd.DataFrame({"x": x, "y": np.sin(x) + np.resize([-0.3, 0.3], 60)})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ s(x)", frame).smooths().edf.round().tolist()
        [6.0]
        """
        return smooths.table(self)

    def proportionality(self) -> "pandas.DataFrame":
        """Grambsch and Therneau's test of proportional hazards, for a fit of `Cox`.

        The table has `term, statistic, df, pvalue` for each term, and a last row "all". Each is the score test of a
        constant coefficient against coef + slope·g(t), where g is 1 less the Kaplan–Meier curve of all the rows.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"x": [1, 0, 1, 0, 0, 1], "t": [1, 2, 3, 4, 5, 6]})
        >>> lhx.fit_frame(lhx.Cox(), "t ~ x", frame).proportionality().term.tolist()
        ['x', 'all']
        """
        return proportionality.proportionality(self)

    def residuals(self, kind: str = "quantile", key: Any = None) -> "pandas.Series":
        """A residual for each fitted row.

        Pearson and deviance residuals leave out the constant dispersion of a Gaussian, gamma or inverse Gaussian, as
        R's do.

        Args:
            kind: One of these.

                - "quantile" is Φ⁻¹(P(Y ≤ y)), which is standard normal if the model is right. For a count or a censored
                  row, the probability is drawn at random from the range that the row spans.
                - "response" is y − mean.
                - "pearson" is (y − mean)/√variance.
                - "deviance" is ±√(2·(the row's greatest possible log-likelihood − its fitted one)).
            key: A JAX key or an integer seed for those draws; by default 0.

        >>> import pandas as pd
        >>> fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ 1", pd.DataFrame({"y": [2, 6]}))
        >>> fitted.residuals("pearson").tolist()
        [-1.000, 1.000]
        """
        return residuals.residuals(self, kind, key)

    def leverage(self) -> "pandas.Series":
        """Each fitted row's leverage: the diagonal of the hat matrix, wᵢ·xᵢ'(X'WX)⁻¹xᵢ.

        The weight wᵢ is the row's information about its linear predictor.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"x": [0, 1, 2], "y": [1, 3, 4]})
        >>> lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame).leverage().tolist()
        [0.8333, 0.3333, 0.8333]
        """
        return errors.leverage(self)

    def profile(self, name: Any, level: float = 0.95) -> Profile:
        """Profile-likelihood limits, as `lhx.profile` gives them, from the fitted rows.

        Args:
            name: The name of one entry, as in `to_frame()`, or a function of the parameters.
            level: The confidence level of the limits.
        """
        penalty = self._kept("profile").function_penalty
        if f"random[{name}]" in as_shown(self).names:
            name = f"random[{name}]"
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
        """The batch of fits to resamples of the fitted rows, as `lhx.bootstrap` gives it.

        With `by=`, the batch has an axis for the groups, and then one for the resamples.

        Args:
            key: A JAX key or an integer seed.
            n_resamples: How many resamples to fit.
            clusters: The column that labels clusters, which are then resampled whole.
            simulate: Whether it is a parametric bootstrap: the responses are drawn from the fit, with new random
                effects.
        """
        return resampling.bootstrap(self, key, n_resamples, clusters, simulate)

    def plot_residuals(self, key: Any = None, *, axes: Any = None) -> tuple["Axes", "Axes"]:
        """Plot the quantile residuals against normal quantiles and against the fitted values, and return both axes.

        A family that has no distribution function shows its deviance residuals. `key` is as for `residuals`.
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
        """Plot `predictions` along one column, with the others at their medians or commonest levels.

        `by` draws a line for each level of other columns, or for the quartiles of a numeric one. `of`, `level`,
        `parameter` and `random` are as for `predictions`. It returns the axes.
        """
        return pictures.plot_effect(self, column, of, level, parameter, by, random, ax)

    def plot_survival(
        self, frame: Any, level: float = 0.95, *, random: str = "average", ax: "Axes | None" = None
    ) -> "Axes":
        """Plot the survival curve of each of a few rows, with its confidence limits, and return the axes.

        The curves are those of `predictions(frame, of="survival")`.
        """
        return pictures.plot_survival(self, frame, level, random, ax)

    def plot_random_effects(self, group: str | None = None, level: float = 0.95, *, axes: Any = None) -> list["Axes"]:
        """Draw a caterpillar plot of the random effects' conditional modes, in order, with their limits.

        Each term of each grouping factor, or of `group` alone, has a panel. It returns the panels' axes.
        """
        return pictures.plot_random_effects(self, group, level, axes)

    def to_frame(self, level: float = 0.95, *, exponentiate: bool = False) -> "pandas.DataFrame":
        """The estimates with their errors, tests and limits, as in `Fit.to_frame`.

        With `by=`, those columns come first. One whose name the table already has gets a final underscore.

        Args:
            level: The confidence level of the limits.
            exponentiate: Whether to give exp(coef), an odds, rate or time ratio, with its limits. Its standard error
                is exp(coef) times that of coef.
        """
        return summary.to_frame(self, level, exponentiate)

    def summary(self, level: float = 0.95) -> Table:
        """A report of the fit, with limits at this confidence `level`: text when printed, a table in a notebook."""
        return summary.summary(self, level)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _read(self, frame: Any, weights: Any) -> DesignRows:
        """The rows of a frame that this fit would use: those of its own group, without any that are set aside."""
        table, given = Frame(frame), weights_beside(frame, weights)
        if given is None and self._weights is not None and len(self._weights) == len(table):
            given = self._weights
        rows = self._design.read(table, given)
        rows = rows if self._member is None else self._of_member(rows)
        if not self._design.absorbed:
            return rows
        return set_aside(self._design.model, rows.with_weight(), members_of(rows.with_weight(), self._grouping))[0]

    def _of_member(self, rows: DesignRows) -> DesignRows:
        assert self._member is not None
        keys, owners = distinct(rows.keys)
        if self._member.keys[0] not in keys:
            raise ValueError(f"The frame has no row of the group {self._member.described(self._member.keys[0])}.")
        return rows.take(np.flatnonzero(owners == keys.index(self._member.keys[0])))

    def _with_rows(self, frame: Any, weights: Any) -> "FrameFit":
        """A loaded fit with its rows restored, once they are seen to give its log-likelihood."""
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

    def _covariance(self, caller: str) -> Covariance:
        return covariance_of(self, caller)

    def _beside(self, full: Any) -> tuple[Fit, Fit]:
        return comparison.comparable(self, full)

    def _modes(self) -> list[Modes]:
        return absorbed_modes(self) if self._design.absorbed else random_effects.random_modes(self)
