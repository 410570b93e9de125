"""Each row of switching.md, run as it is written, against a peer in Python or against the definition."""

import pathlib
import re
import tempfile

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import discriminant_analysis, linear_model, mixture, model_selection, naive_bayes
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import likelihax as lhx
from likelihax import GLM, Regression, fit, fit_frame
from tests.cases import close, flat

RNG = np.random.default_rng(0)
N = 200
X, GROUP = RNG.normal(size=(N, 2)), np.arange(N) // 10
FRAME = pd.DataFrame(
    {
        "x": X[:, 0],
        "z": X[:, 1],
        "g": GROUP,
        "y": X[:, 0] + RNG.normal(size=20)[GROUP] + RNG.normal(size=N),
        "yes": 1.0 * (RNG.logistic(size=N) < X[:, 0]),
        "count": RNG.poisson(RNG.gamma(3, np.exp(0.3 * X[:, 0]))) * (RNG.random(N) < 0.8),
        "n": 40,
        "share": RNG.beta(3, 4, N),
        "grade": np.digitize(X[:, 0] + RNG.logistic(size=N), [-1, 1]),
        "t": RNG.weibull(2, N),
        "w": RNG.integers(1, 4, N),
    }
)
DESIGN, YES, GRADE = sm.add_constant(FRAME[["x"]], prepend=False), FRAME.yes.to_numpy(), FRAME.grade.to_numpy()
COUNTS, TIGHT = RNG.poisson(2, (N, 3)), {"tol": 1e-12, "max_iter": 100_000}
FAMILY = sm.families


def line(formula="y ~ x", **options):
    return fit_frame(GLM("gaussian"), formula, FRAME, **options)


def counts(formula="count ~ x", **options):
    return fit_frame(GLM("poisson"), formula, FRAME, **options)


def ols(**options):
    return sm.OLS(FRAME.y, DESIGN).fit(**options)


def glm(y="count", family=FAMILY.Poisson, given=None, **options):
    return sm.GLM(FRAME[y] if isinstance(y, str) else y, DESIGN, family(), **given or {}).fit(tol=1e-12, **options)


def table(fitted):
    return fitted.to_frame()[["estimate", "stderr"]][:2].T


def same_table(fitted, peer):
    return table(fitted), [peer.params[:2], peer.bse[:2]]


def maximum(model, formula, peer):
    return fit_frame(model, formula, FRAME).result.loglik, peer.fit(method="bfgs", gtol=1e-8, maxiter=999, disp=0).llf


def proba(model, peer, X=X, y=GRADE):
    return model.predict_proba(fit(model, None, (X, y)).params, X), peer.fit(X, y).predict_proba(X)


def negative_binomial():
    ours = fit_frame(GLM("negative_binomial"), "count ~ x", FRAME)
    size = 1 / ours.result.params.dispersion
    return ours.result.loglik, scipy.stats.nbinom.logpmf(
        FRAME["count"], size, size / (size + ours.predict(FRAME))
    ).sum()


def zero_inflated():
    peer = sm.ZeroInflatedPoisson(FRAME["count"], DESIGN, sm.add_constant(FRAME.z))
    return maximum(Regression(lhx.zero_inflated("poisson")), ["count ~ x", "zero ~ z"], peer)


def hurdle():
    zero = fit_frame(Regression(lhx.hurdle("poisson")), ["count ~ x", "zero ~ x"], FRAME).result.params["zero"]
    return flat(zero), -glm(1.0 * (FRAME["count"] > 0), FAMILY.Binomial).params


def survreg():
    """Its model is log t = x·coef + scale·(the log of a unit exponential)."""
    result = fit_frame(Regression("weibull"), "censored(t, yes) ~ x", FRAME).result
    scale = 1 / np.exp(result.params["shape"].intercept)
    z = np.asarray((np.log(FRAME.t.to_numpy()) - DESIGN.to_numpy() @ flat(result.params["scale"])) / scale)
    return result.loglik, np.sum(YES * (z - np.log(float(scale) * FRAME.t)) - np.exp(z))


def straight_smooth():
    """One that the data do not bend is its line."""
    y = FRAME.x + np.resize([1, -1], N)[np.argsort(np.argsort(FRAME.x))]
    return fit_frame(GLM("gaussian"), "y ~ s(x)", FRAME.assign(y=y)).predict(FRAME), sm.OLS(y, DESIGN).fit().predict()


def proportional_hazards():
    frame = FRAME.assign(t=FRAME.t.round(1))
    peer = sm.PHReg(frame.t, frame[["x", "z"]], YES, ties="efron").fit()
    return same_table(fit_frame(lhx.Cox(), "censored(t, yes) ~ x + z", frame), peer)


def beta_and_ordinal():
    beta = maximum(Regression("beta"), "share ~ x", BetaModel(FRAME.share, DESIGN))
    ordinal = maximum(lhx.Ordinal(), "grade ~ x", OrderedModel(GRADE, FRAME[["x"]], distr="logit"))
    return np.transpose([beta, ordinal])


def mixed(reml):
    return line("y ~ x + (1 | g)", reml=reml), smf.mixedlm("y ~ x", FRAME, groups="g").fit(reml=reml, gtol=1e-9)


def mixed_likelihoods():
    return np.transpose([(ours.result.loglik, peer.llf) for ours, peer in map(mixed, (False, True))])


def random_effects():
    ours, peer = mixed(True)
    modes = [mode.item() for mode in peer.random_effects.values()]
    return [ours.random_cov["g"].item(), *ours.random_effects().estimate], [peer.cov_re.iloc[0, 0], *modes]


def ratios():
    peer = ols().compare_lr_test(smf.ols("y ~ 1", FRAME).fit())[0]
    return [lhx.lr_test(line("y ~ 1"), line()).statistic, line().drop1().statistic[0]], [peer, ols().fvalue]


def polynomial_contrasts():
    formula = "y ~ C(grade, Poly)"
    return line(formula).result.params.coef, smf.ols(formula, FRAME).fit().params[1:]


def of_balanced_groups():
    """A treatment of whole groups is tested on their means."""
    frame = FRAME.assign(arm=GROUP % 2 == 1)
    table = fit_frame(GLM("gaussian"), "y ~ arm + (1 | g)", frame).anova(type=3)
    peer = smf.ols("y ~ arm", frame.groupby("g").mean()).fit()
    return table.loc[0, ["statistic", "df_residual", "pvalue"]], [peer.fvalue, peer.df_resid, peer.f_pvalue]


def means_and_pairs():
    fitted, peer = line("y ~ C(w)"), scipy.stats.tukey_hsd(*(own for _, own in FRAME.y.groupby(FRAME.w)))
    ours = [*fitted.means("w").estimate, *fitted.contrasts("w").pvalue]
    return ours, [*FRAME.y.groupby(FRAME.w).mean(), *peer.pvalue[np.triu_indices(3, 1)]]


def by_cr2():
    """For equal clusters and a constant, it is the error of their means."""
    return line("y ~ 1").with_errors(clusters="g").result.stderr.intercept, FRAME.y.groupby(GROUP).mean().sem()


def clustered():
    """R's sandwich has the factor (n − 1)/(n − k) after `lm` alone, and statsmodels after both."""
    by_group = {"cov_type": "cluster", "cov_kwds": {"groups": GROUP}}
    ours = line().with_errors("HC1", clusters="g"), counts().with_errors("HC0", clusters="g")
    return [table(own).iloc[1] for own in ours], [ols(**by_group).bse, glm(**by_group).bse * ((N - 2) / (N - 1)) ** 0.5]


def newey_west():
    peers = (ols(cov_type="HAC", cov_kwds={"maxlags": 3, "use_correction": adjust}) for adjust in (False, True))
    return [table(line().with_errors(kind, lags=3)).iloc[1] for kind in ("HC0", "HC1")], [peer.bse for peer in peers]


def natural_spline():
    """R's has a knot at each quartile, and at both ends."""
    knots = np.quantile(FRAME.x, np.linspace(0, 1, 5))
    basis = scipy.interpolate.CubicSpline(knots, np.eye(5), bc_type="natural")(FRAME.x)
    return line('y ~ cr(x, df=4, constraints="center")').predict(FRAME), sm.OLS(FRAME.y, basis).fit().fittedvalues


def profile_and_slopes():
    fitted, peer = counts(), glm()
    limits = fitted.profile("coef[x]")
    held = [
        sm.GLM(FRAME["count"], np.ones(N), FAMILY.Poisson(), offset=float(end) * FRAME.x).fit()
        for end in (limits.low, limits.high)
    ]
    ours = [*(2 * (peer.llf - own.llf) for own in held), fitted.effects().estimate[0]]
    return ours, [3.841459, 3.841459, peer.params.x * peer.mu.mean()]


def three_models():
    ours = fit(lhx.Softmax(reference=0), None, (FRAME.x, GRADE)).loglik, line().result.loglik
    nb = maximum(GLM("negative_binomial"), "count ~ x", sm.NegativeBinomial(FRAME["count"], DESIGN))
    return [*ours, nb[0]], [sm.MNLogit(GRADE, DESIGN).fit(disp=0).llf, ols().llf, nb[1]]


def normal(p, y):
    return jax.scipy.stats.norm.logpdf(y, p["a"], p["b"])


def by_hand(loglik=normal, constraints=None):
    return fit(loglik, {"a": 1, "b": 2}, FRAME.y, constraints=constraints)


def attributes():
    result, peer = counts().result, glm()
    return flat((result.params, result.stderr, result.cov, result.loglik)), flat(
        (peer.params, peer.bse, peer.cov_params(), peer.llf)
    )


def minos():
    """With the deviation held, the limits are one standard error away."""
    limits = lhx.profile(normal, by_hand(constraints={"b": lhx.fixed()}), FRAME.y, "a", level=0.6827)
    return [limits.low, limits.high], FRAME.y.mean() + np.array([-2, 2]) / N**0.5


def mncontour():
    curve = lhx.contour(normal, result := by_hand(), FRAME.y, ("a", "b"), 0.68).curves[0]
    falls = [result.loglik - normal({"a": a, "b": b}, FRAME.y.to_numpy()).sum() for a, b in curve]
    return np.round(falls, 3), np.full(len(curve), np.round(-np.log(0.32), 3))


def constrained():
    def loglik(p, y):
        return {"rows": normal(p, y), "a": jax.scipy.stats.norm.logpdf(3, p["a"], 0.2)}

    return by_hand(loglik, {"b": lhx.fixed()}).params["a"], (FRAME.y.sum() / 4 + 3 * 25) / (N / 4 + 25)


def binned():
    def loglik(mean, n):
        return jax.scipy.special.xlogy(n, mean) - mean - jax.scipy.special.gammaln(n + 1)

    result = fit(loglik, 1.0, [0.5, 2.25, 0], constraints=lhx.positive())
    return [result.params, result.stderr], [2.75 / 3, 2.75**0.5 / 3]


def saved():
    with tempfile.TemporaryDirectory() as folder:
        lhx.save(f"{folder}/fit.npz", estimator := lhx.Classifier(lhx.GDA()).fit(X, GRADE))
        return lhx.load(f"{folder}/fit.npz").predict_proba(X), estimator.predict_proba(X)


def learning_curve():
    peer, folds = naive_bayes.GaussianNB(), model_selection.KFold(4)
    curves = lhx.compare(X, GRADE, {"ours": lhx.NaiveBayes(lhx.Gaussian())}, train_sizes=[150], splits=folds)
    return curves.to_frame().error, 1 - model_selection.learning_curve(peer, X, GRADE, train_sizes=[150], cv=folds)[2]


def gaussian_mixture():
    apart, model = X + 8 * YES[:, None], lhx.Mixture(lhx.MultivariateGaussian(), 2)
    peer = mixture.GaussianMixture(2, n_init=10, reg_covar=0, random_state=0, **TIGHT).fit(apart)
    return fit(model, None, apart, starts=10).loglik, N * peer.score(apart)


def lasso():
    peer = linear_model.LogisticRegression(C=0.1, l1_ratio=1, solver="saga", random_state=0, **TIGHT)
    return proba(lhx.Logistic(penalty=lhx.lasso(1 / 0.1)), peer, y=YES)


def discriminants():
    """Ours divide by n. scikit-learn's LDA does so with this solver, and its QDA is checked by the covariances."""
    ours, peer = proba(lhx.GDA("tied"), discriminant_analysis.LinearDiscriminantAnalysis("lsqr"))
    covariances = [np.cov(X[label == GRADE].T, bias=True) for label in range(3)]
    return flat((ours, fit(lhx.GDA("full"), None, (X, GRADE)).params.cov)), flat((peer, covariances))


def counting_bayes():
    cases = [
        (lhx.Multinomial(), naive_bayes.MultinomialNB, COUNTS),
        (lhx.Bernoulli(), naive_bayes.BernoulliNB, COUNTS > 1),
        (lhx.Categorical(), naive_bayes.CategoricalNB, COUNTS),
    ]
    pairs = [proba(lhx.NaiveBayes(density, smoothing=0.5), peer(alpha=0.5), rows) for density, peer, rows in cases]
    return np.swapaxes(pairs, 0, 1)


MOMENTS = FRAME.y.mean(), FRAME.y.std(ddof=0)
# By the first name in the row's first cell, under each heading: ours, and what it should be.
ROWS = {
    "R": {
        "lm": lambda: same_table(line(), ols()),
        "glm": lambda: same_table(counts(), glm()),
        "gam": straight_smooth,
        "coxph": proportional_hazards,
        "An ordered factor": polynomial_contrasts,
        "cbind(s, n - s) ~ x": lambda: same_table(
            fit_frame(GLM("binomial"), "count ~ x", FRAME, trials="n"),
            glm(np.column_stack([FRAME["count"], FRAME.n - FRAME["count"]]), FAMILY.Binomial),
        ),
        "weights=": lambda: same_table(counts(weights="w"), glm(given={"freq_weights": FRAME.w})),
        "quasipoisson": lambda: same_table(counts().with_errors("pearson"), glm(scale="X2")),
        "glm.nb": negative_binomial,
        "zeroinfl(y ~ x \\| z)": zero_inflated,
        "hurdle": hurdle,
        "survreg(Surv(t, d) ~ x)": survreg,
        "betareg": beta_and_ordinal,
        "lmer": mixed_likelihoods,
        "lmerTest's `summary` and `anova`": of_balanced_groups,
        "emmeans": means_and_pairs,
        "clubSandwich's CR2": by_cr2,
        "VarCorr": random_effects,
        "anova(a, b)": ratios,
        "vcovHC": lambda: same_table(line().with_errors("HC3"), ols(cov_type="HC3")),
        "vcovCL": clustered,
        "NeweyWest(lag=3, prewhite=FALSE)": newey_west,
        "ns(x, df=4)": natural_spline,
        'predict(type="response", se.fit=TRUE)': lambda: (
            counts().predictions(FRAME),
            glm().get_prediction().summary_frame(),
        ),
        "confint": profile_and_slopes,
        "residuals": lambda: (counts().residuals("deviance"), glm().resid_deviance),
        "fepois(y ~ x \\| firm)": lambda: (
            counts("count ~ x | g").predict(FRAME),
            smf.poisson("count ~ x + C(g)", FRAME).fit(disp=0).predict(),
        ),
    },
    "statsmodels": {
        "Logit(y, add_constant(X)).fit()": lambda: same_table(
            fit(lhx.Logistic(), None, (FRAME.x, YES)), sm.Logit(YES, DESIGN).fit(disp=0)
        ),
        'smf.glm("y ~ x", frame, family=Poisson(), offset=...)': lambda: same_table(
            counts(offset="share"), glm(given={"offset": FRAME.share})
        ),
        "MNLogit": three_models,
        "ZeroInflatedPoisson": lambda: np.column_stack([zero_inflated(), beta_and_ordinal()]),
        "GenericLikelihoodModel": lambda: (flat(by_hand().params), MOMENTS),
        "params": attributes,
        "freq_weights=": lambda: same_table(counts(weights=FRAME.w), glm(given={"freq_weights": FRAME.w})),
        'cov_type="HC0"': lambda: np.concatenate(
            [
                same_table(line().with_errors("HC0"), ols(cov_type="HC0")),
                same_table(
                    line().with_errors("HC1", clusters="g"), ols(cov_type="cluster", cov_kwds={"groups": GROUP})
                ),
            ],
            axis=1,
        ),
        "wald_test": lambda: (
            lhx.wald_test(counts(), "coef[x]").statistic,
            glm().wald_test("x", scalar=True).statistic,
        ),
    },
    "scikit-learn": {
        "LogisticRegression(C=c)": lambda: proba(
            lhx.Softmax(penalty=lhx.ridge(1 / 0.1)), linear_model.LogisticRegression(C=0.1, **TIGHT)
        ),
        "The same with an L1 penalty": lasso,
        "LinearDiscriminantAnalysis": discriminants,
        "GaussianNB": lambda: proba(lhx.NaiveBayes(lhx.Gaussian()), naive_bayes.GaussianNB()),
        "MultinomialNB(alpha=a)": counting_bayes,
        "GaussianMixture(k, n_init=10)": gaussian_mixture,
        "partial_fit": lambda: (lhx.fit_stream(lhx.Gaussian(), None, lambda: np.split(X, 2)).params.var, X.var(axis=0)),
        "learning_curve": learning_curve,
        "Pipelines and searches": lambda: [
            model_selection.cross_val_score(estimator, X, FRAME.y)
            for estimator in (lhx.Regressor(GLM("gaussian")), linear_model.LinearRegression())
        ],
        "joblib.dump": saved,
    },
    "iminuit": {
        "Minuit(nll, a=1, b=2).migrad().hesse()": lambda: (flat(by_hand().params), MOMENTS),
        "errordef": lambda: (
            by_hand(lambda p, y: -(((y - p["a"]) / 3) ** 2) / 2, {"b": lhx.fixed()}).stderr["a"],
            3 / N**0.5,
        ),
        'limits["a"] = (0, None)': lambda: (
            flat(by_hand(constraints={"a": lhx.positive(), "b": lhx.fixed()}).params),
            [max(MOMENTS[0], 0), 2],
        ),
        "values": lambda: (by_hand().cov, np.diag([1, 0.5]) * MOMENTS[1] ** 2 / N),
        "valid": lambda: ([(result := by_hand()).converged, result.status], [True, lhx.Status.CONVERGED]),
        'minos("a")': minos,
        'mncontour("a", "b", cl=0.68)': mncontour,
        "NormalConstraint": constrained,
        "ExtendedBinnedNLL": binned,
        "A loop over toys": lambda: (lhx.fit_batch(lhx.Gaussian(), None, X.T).params.mean, X.mean(axis=0)),
    },
}


def test_every_row_of_the_page_is_run():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "switching.md").read_text("utf-8")
    sections = (section.split("\n", 1) for section in page.split("\n## ")[1:])
    cells = {
        heading: re.findall(r"^\| (?:`([^`]+)`|([^|]+?) \|)", text, re.MULTILINE)[2:] for heading, text in sections
    }
    assert {heading: list(map("".join, own)) for heading, own in cells.items()} == {
        heading: list(rows) for heading, rows in ROWS.items()
    }


@pytest.mark.parametrize(("peer", "there"), [(peer, there) for peer, rows in ROWS.items() for there in rows])
def test_what_is_written_here_gives_what_was_computed_there(peer, there):
    ours, theirs = ROWS[peer][there]()
    close(np.asarray(ours, float), np.asarray(theirs, float), 1e-5)
