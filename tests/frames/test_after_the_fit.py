"""What follows a fit, against automatic derivatives, SciPy, statsmodels, refits and the fits of single groups."""

import pickle
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, stats

import likelihax as lhx
from tests.cases import close, compilations, quietly, status


def gumbel(y, location, scale):
    z = (y - location) / scale
    return -z - jnp.exp(-z) - jnp.log(scale)


LINKS = {"location": "identity", "scale": "log"}
GUMBEL = lhx.family(
    gumbel,
    LINKS,
    logcdf=lambda y, location, scale: -jnp.exp((location - y) / scale),
    mean=lambda location, scale: location + np.euler_gamma * scale,
    variance=lambda location, scale: (np.pi * scale) ** 2 / 6,
)
# Each has its SciPy distribution, from the parameters in their order.
FAMILIES = {
    "gaussian": ("gaussian", stats.norm, 0.7),
    "student_t": ("student_t", lambda at, scale, df: stats.t(df, at, scale), 0.7, 4),
    "lognormal": ("lognormal", lambda median, sigma: stats.lognorm(sigma, 0, median), 0.5),
    "weibull": ("weibull", lambda scale, shape: stats.weibull_min(shape, 0, scale), 1.5),
    "loglogistic": ("loglogistic", lambda scale, shape: stats.fisk(shape, 0, scale), 5),
    "exponential": ("exponential", lambda mean: stats.expon(0, mean)),
    "poisson": ("poisson", stats.poisson),
    "gamma": ("gamma", lambda mean, phi: stats.gamma(1 / phi, 0, mean * phi), 0.3),
    "inverse_gaussian": ("inverse_gaussian", lambda mean, phi: stats.invgauss(mean * phi, 0, 1 / phi), 0.2),
    "negative_binomial": ("negative_binomial", lambda mean, phi: stats.nbinom(1 / phi, 1 / (1 + mean * phi)), 0.5),
    "beta": ("beta", lambda mean, size: stats.beta(mean * size, (1 - mean) * size), 8),
    "truncated": (lhx.truncated("gaussian", low=0), lambda at, sd: stats.truncnorm(-at / sd, np.inf, at, sd), 0.7),
    "a user's": (GUMBEL, stats.gumbel_r, 0.7),
}


def rows(n=150, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(1, 3, n), "z": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    eta = 0.3 + 0.4 * frame.x + 0.2 * frame.z * (frame.g == "b")
    frame = frame.assign(eta=eta, count=rng.negative_binomial(3, 3 / (3 + np.exp(eta))), y=eta + rng.normal(size=n))
    frame["stage"] = pd.cut(frame.y, [-np.inf, 0.7, 1.5, np.inf], labels=["low", "middle", "high"])
    frame["flag"], frame["site"] = np.where(frame.y > 1, "yes", "no"), rng.choice(["north", "south", "east"], n)
    frame["unit"], frame["w"] = rng.integers(12, size=n), rng.integers(1, 4, n)
    return frame.set_axis(1000 - 3 * np.arange(n))


def fit_family(name):
    (family, scipy, *others), frame = FAMILIES[name], rows()
    model = lhx.Regression(family)
    first = {"identity": lambda eta: eta, "log": np.exp, "logit": stats.logistic.cdf}[next(iter(model._links.values()))]
    frame["y"] = scipy(first(frame.eta), *others).rvs(len(frame), random_state=1)
    return lhx.fit_frame(model, "y ~ log(x) + z * g", frame), frame


def in_scipy(name, fitted, frame):
    """From the flat parameters to each row's distribution."""
    X, layout = fitted.data(frame)[0][0], fitted.result._labels.layout
    links = {"identity": lambda eta: eta, "log": np.exp, "logit": stats.logistic.cdf}

    def distribution(theta):
        params = layout.unravel(theta)
        etas = {own: part.intercept + (X[own] @ part.coef if own in X else 0) for own, part in params.items()}
        return FAMILIES[name][1](*(links[link](etas[own]) for own, link in fitted.model._links.items()))

    return distribution, np.asarray(fitted.result._flat(fitted.result._params))


def by_differences(function, theta, cov):
    slopes = np.stack([(function(theta + h) - function(theta - h)) / 2e-4 for h in 1e-4 * np.eye(len(theta))], -1)
    return np.stack([function(theta), np.sqrt(np.sum(slopes @ np.asarray(cov) * slopes, -1))], -1)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_agrees_with_scipy(name):
    fitted, frame = fit_family(name)
    (of, theta), y, cov = in_scipy(name, fitted, frame), frame.y.to_numpy(), fitted.result.cov
    theirs, ours, discrete = of(theta), fitted.distribution(), fitted.model.family.discrete
    close(ours.logpdf(frame.y).sum(), fitted.result.loglik)
    close(ours.cdf(y), theirs.cdf(y))
    close(ours.quantile([[0.01], [0.6]]), theirs.ppf([[0.01], [0.6]]), 1e-7)
    assert stats.ks_2samp(ours.sample(jax.random.key(0)), theirs.rvs(random_state=0)).pvalue > 0.01

    for what in ("mean", "median")[: 2 - discrete]:
        table = fitted.predictions(of=what)
        assert table.index.equals(frame.index) and ((table.low < table.estimate) & (table.estimate < table.high)).all()
        close(table.iloc[:, :2], by_differences(lambda own: getattr(of(own), what)(), theta, cov), 0, 1e-5)
    new = fitted.predictions(of="observation", level=0.8)
    assert (new.low <= theirs.ppf(0.1)).all() and (new.high >= theirs.ppf(0.9)).all()
    assert discrete or 0.8 < np.mean(theirs.cdf(new.high) - theirs.cdf(new.low)) < 0.84

    def mean(theta, **changes):
        return in_scipy(name, fitted, pd.concat([frame.assign(**changes), frame]))[0](theta).mean()[: len(y)].mean()

    effects = fitted.effects().set_index(["term", "contrast"])[["estimate", "stderr"]]
    slope = by_differences(lambda own: (mean(own, x=frame.x + 1e-3) - mean(own, x=frame.x - 1e-3)) / 2e-3, theta, cov)
    close(effects.loc["x", "slope"], slope, 0, 1e-4)
    close(effects.loc["g", "c - a"], by_differences(lambda own: mean(own, g="c") - mean(own, g="a"), theta, cov))

    close(fitted.residuals("response"), y - theirs.mean())
    shares = stats.norm.cdf(fitted.residuals())
    assert np.all((theirs.cdf(y - discrete) - 1e-9 <= shares) & (shares <= theirs.cdf(y) + 1e-9))
    assert stats.kstest(shares, "uniform").pvalue > 0.05
    if name not in ("gaussian", "gamma", "inverse_gaussian"):
        close(fitted.residuals("pearson"), (y - theirs.mean()) / theirs.std())
    close(fitted.leverage().sum(), 7)
    null = lhx.fit_frame(lhx.Regression(FAMILIES[name][0]), "y ~ log(x) + z + g", frame)
    fitted = fitted.with_errors("observed")
    close(fitted.drop1().iloc[1, 1:].to_numpy(float), [2, *lhx.lr_test(null, fitted)[::2], null.result.aic])


@pytest.mark.parametrize("name", ["weibull", "student_t", "beta", "a user's"])
def test_a_deviance_residual_is_of_the_rows_own_best_first_parameter(name):
    fitted, frame = fit_family(name)
    first, *others = (fitted.predictions(parameter=own).estimate.to_numpy() for own in fitted.model.family.links)
    bounds = {"beta": (0, 1), "weibull": (0, 20)}.get(name, (-5, 10))
    for row in range(5):

        def loss(value):
            return -FAMILIES[name][1](value, *(own[row] for own in others)).logpdf(frame.y.iloc[row])

        best = optimize.minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-9})
        expected = np.sign(best.x - first[row]) * np.sqrt(2 * (loss(first[row]) - best.fun))
        close(fitted.residuals("deviance").iloc[row], expected, 1e-5)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian", "poisson"])
def test_a_glm_agrees_with_statsmodels(family):
    frame = fit_family(family)[1]
    peer = getattr(sm.families, family.title().replace("_", ""))(sm.families.links.Log())
    null, full = (smf.glm(own, frame, family=peer).fit(scale="X2", tol=1e-13) for own in ("y ~ x", "y ~ x + g"))
    fitted = lhx.fit_frame(lhx.GLM(family, "log"), "y ~ x + g", frame)
    close(fitted.residuals("pearson"), full.resid_pearson)
    close(fitted.residuals("deviance"), full.resid_deviance)
    close(fitted.leverage(), full.get_hat_matrix_diag(observed=False))
    ratio = (null.deviance - full.deviance) / 2 / full.scale
    table = fitted.with_errors("pearson").drop1()
    close(table.iloc[1, 1:4].to_numpy(float), [2, ratio, stats.f.sf(ratio, 2, full.df_resid)])
    assert "F test" in str(table) and np.isnan(table.aic).all() == (family == "poisson")

    names = {"coef[g[T.b]]": lhx.fixed(), "coef[g[T.c]]": lhx.fixed()}
    held = lhx.fit_frame(lhx.GLM(family, "log"), "y ~ x + g", frame, constraints=names)
    rao = null.model.score_test(null.params, exog_extra=full.model.exog[:, 1:3], observed=False)[0]
    dispersion = held.result.params.dispersion or 1
    close(
        lhx.score_test(held.model, held, held.data(frame)[0]).statistic,
        rao * null.scale / dispersion,
    )


def test_a_family_of_one_function_gets_what_that_allows():
    frame = fit_family("a user's")[1]
    bare, whole = (lhx.fit_frame(lhx.Regression(own), "y ~ x", frame) for own in (lhx.family(gumbel, LINKS), GUMBEL))
    close(bare.predictions(parameter="location"), whole.predictions(parameter="location"))
    close(bare.with_errors("HC3").drop1().pvalue, whole.with_errors("HC3").drop1().pvalue)
    assert bare.plot_residuals()[0].get_ylabel() == "deviance residual"
    assert bare.plot_effect("x").get_ylabel().startswith("location")
    for ask, needed in ((bare.predictions, "mean="), (bare.effects, "mean="), (bare.residuals, "logcdf=")):
        with pytest.raises(ValueError, match=needed):
            ask()
    plt.close("all")


def test_censored_rows_have_quantile_residuals_that_are_normal():
    rng = np.random.default_rng(0)
    x, entry = rng.normal(size=3000), rng.uniform(0, 0.7, 3000)
    life = np.exp(x / 2) * rng.weibull(1.5, 3000)
    frame = pd.DataFrame({"x": x, "entry": entry, "time": np.minimum(life, 1.2), "died": life < 1.2})[life > entry]
    fitted = lhx.fit_frame(lhx.Regression("weibull"), "censored(time, died, entry=entry) ~ x", frame)
    assert stats.kstest(fitted.residuals(), "norm").pvalue > 0.05
    assert np.array_equal(np.isclose(fitted.residuals(), fitted.residuals(key=1), 1e-12), frame.died)
    assert (fitted.residuals("deviance")[~frame.died] > 0).all()
    for ask in (lambda: fitted.residuals("pearson"), lambda: fitted.with_errors("pearson")):
        with pytest.raises(ValueError, match="censored"):
            ask()


def test_a_parameter_on_its_bound_leaves_the_mean_its_error():
    frame = rows().assign(count=lambda own: 1 + own.unit % 3)
    plain = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x", frame)
    for model in (lhx.Regression(lhx.zero_inflated("poisson")), lhx.GLM("negative_binomial")):
        fitted = lhx.fit_frame(model, "count ~ x", frame).with_errors("observed")
        assert status(fitted.result) == "AT_BOUND"
        close(fitted.predictions(), plain.predictions(), 1e-5)
        close(fitted.predictions(of="observation"), plain.predictions(of="observation"), 1e-5)
        close(fitted.effects().iloc[:, 2:], plain.effects().iloc[:, 2:], 1e-5)
        assert fitted.predictions(parameter="dispersion" if isinstance(model, lhx.GLM) else "zero").stderr.isna().all()


@pytest.mark.parametrize(
    "model", [lhx.Softmax(), lhx.Ordinal(), lhx.GDA("tied"), lhx.NaiveBayes(lhx.Gaussian())], ids=str
)
def test_a_classifier_gives_its_class_probabilities_and_their_slopes(model):
    frame = rows()
    fitted = lhx.fit_frame(model, "stage ~ x + z", frame)
    X, table = jnp.asarray(frame[["x", "z"]]), fitted.predictions()
    assert table.index.equals(frame.index.repeat(3)) and list(table["class"][:3]) == ["low", "middle", "high"]
    proba = lhx.delta(fitted, lambda p: fitted.model.predict_proba(p, X), lhx.interval(0, 1))
    close(table.iloc[:, 1:], np.reshape([proba.value, proba.stderr, *proba.conf_int()], (4, -1)).T)
    slopes = lhx.delta(
        fitted, lambda p: jax.jacfwd(lambda h: fitted.model.predict_proba(p, X + h).mean(0))(jnp.zeros(2)).T
    )
    close(fitted.effects()[["estimate", "stderr"]], np.reshape([slopes.value, slopes.stderr], (2, -1)).T)
    own = fitted.predict_proba(frame)[np.arange(len(frame)), frame.stage.cat.codes]
    close(fitted.distribution().logpdf(frame.stage), np.log(own))
    assert set(fitted.distribution().sample(0)) == {"low", "middle", "high"}
    if isinstance(model, lhx.Ordinal):
        assert stats.kstest(fitted.residuals(), "norm").pvalue > 0.05
    else:
        with pytest.raises(ValueError, match="no order"):
            fitted.residuals()
    if isinstance(model, lhx.Softmax | lhx.Ordinal):
        test = lhx.lr_test(lhx.fit_frame(model, "stage ~ z", frame), fitted)
        close(fitted.drop1().loc[0, ["statistic", "df", "pvalue"]].to_numpy(float), test)
        close(fitted.leverage().sum(), fitted.result.n_free)
    else:
        with pytest.raises(TypeError, match="of the columns too"):
            fitted.drop1()


def everything(fitted):
    """Each answer as numbers."""
    robust, scaled, name = fitted.with_errors("HC3"), fitted.with_errors("pearson"), fitted.result.names[0]
    tables = {
        "predictions": robust.predictions(),
        "observations": scaled.predictions(of="observation"),
        "medians": fitted.predictions(of="median").drop(columns="stderr"),
        "effects": scaled.effects(),
        "clustered": fitted.with_errors("HC1", clusters=["unit", "w"]).to_frame(),
        "ratios": scaled.to_frame(exponentiate=True),
        "profile": scaled.profile(name).to_frame(),
        "wald": lhx.wald_test(scaled, [name]).to_frame(),
        "leverage": fitted.leverage().to_frame(),
        "residuals": fitted.residuals("deviance").to_frame(),
    }
    tables["drop1"] = fitted.drop1()
    # Tests under other errors have no AIC.
    tables |= {f"drop1 {number}": own.drop1().drop(columns="aic") for number, own in enumerate([robust, scaled])}
    return {name: table.drop(columns=["fit", "qvalue"], errors="ignore") for name, table in tables.items()}


def numbers(table):
    return table.select_dtypes("number")


def test_each_group_gets_what_its_own_fit_would():
    frame = rows(240)
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + g", frame, by="site")
    with quietly():
        grouped = everything(fitted)
    for site, own in frame.groupby("site"):
        with quietly():
            alone, member = everything(lhx.fit_frame(fitted.model, fitted.formula, own)), everything(fitted[site])
        for name, table in grouped.items():
            part = table[table.site == site] if "site" in table else table.loc[own.index]
            for ours in (part, member[name]):  # In a small group, two-way clustering can give a negative variance.
                close(numbers(ours), numbers(alone[name]), equal_nan=name == "clustered")
        close(fitted[site].residuals(), fitted.residuals()[own.index])
        assert np.array_equal(fitted[site].data(frame)[0][1], own["count"]) and site in fitted[site].summary()


def test_many_groups_are_one_batch_with_q_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"gene": np.repeat([f"gene {i}" for i in range(300)], 12), "arm": list("ab") * 1800})
    frame["count"] = rng.poisson(20 + 15 * (frame.arm == "b") * (frame.index < 360))
    frame.loc[frame.gene == "gene 77", "arm"] = "a"
    with pytest.warns(lhx.FitWarning, match="gene = 'gene 77'"):
        null, full = (lhx.fit_frame(lhx.GLM("poisson"), own, frame, by="gene") for own in ("count ~ 1", "count ~ arm"))
    table = lhx.lr_test(null, full).to_frame()
    assert list(table) == ["gene", "statistic", "df", "pvalue", "qvalue"] and list(table.gene) == full.groups
    assert list(table.gene[table.qvalue.isna()]) == ["gene 77"]
    close(table.qvalue.dropna(), stats.false_discovery_control(table.pvalue.dropna()))
    with pytest.warns(lhx.FitWarning, match="1 of the tests are NaN.*gene 77"):
        close(full.drop1().qvalue, table.qvalue, equal_nan=True)
    limits, own = full.profile("intercept").to_frame().set_index("gene"), full["gene 10"].profile("intercept")
    close(limits.loc["gene 10", ["low", "high"]].to_numpy(float), [own.low, own.high])
    close(full.with_errors("HC2")["gene 10"].result.cov, full["gene 10"].with_errors("HC2").result.cov)
    with pytest.raises(KeyError, match="no group 'gene10'"):
        full["gene10"]


def test_a_weight_is_the_row_repeated():
    frame = rows().assign(k=lambda own: own.unit % 3)
    with quietly():
        weighted = everything(lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + g", frame, weights="k"))
        repeated = everything(
            lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + g", frame.loc[frame.index.repeat(frame.k)])
        )
    for name, table in weighted.items():
        close(numbers(table), numbers(repeated[name][~repeated[name].index.duplicated()]))


def test_the_frame_is_kept_and_a_file_gets_it_back(tmp_path):
    frame = rows()
    frame.iloc[[3, 10], 0] = np.nan
    given, fitted = frame.copy(), lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + g", frame, missing="drop")
    assert np.array_equal(fitted.rows, np.flatnonzero(frame.x.notna()))
    with quietly():
        before = everything(fitted)
        assert before["predictions"].index.equals(frame.dropna().index)
        frame.loc[:, ["x", "unit"]] = 0
        lhx.save(path := tmp_path / "fit.npz", fitted)
        in_polars = lhx.fit_frame(fitted.model, fitted.formula, pl.from_pandas(given), missing="drop")
        for other in (fitted, lhx.load(path, frame=given), pickle.loads(pickle.dumps(fitted)), in_polars):
            for name, table in everything(other).items():
                close(numbers(table), numbers(before[name]))
    assert list(in_polars.residuals().index) == list(fitted.rows)
    with pytest.raises(ValueError, match="frame=frame"):
        lhx.load(path).residuals()
    with pytest.raises(ValueError, match="not the rows that were fitted"):
        lhx.load(path, frame=given[1:])
    for other in (fitted.with_errors("pearson"), fitted.with_errors("HC1", clusters="unit")):
        lhx.save(path, other)
        assert lhx.load(path).summary() == other.summary()
        close(lhx.load(path).predictions(given[:3]), other.predictions(given[:3]))
        close(lhx.load(path, frame=given).with_errors("pearson").result.cov, fitted.with_errors("pearson").result.cov)


@pytest.mark.parametrize("kind", [None, "pearson", "HC2"])
@pytest.mark.parametrize("empty", [("a", "east"), ("c", "south")])
def test_with_an_empty_cell_whatever_is_estimable_has_its_error(empty, kind, tmp_path):
    whole = rows(300).assign(cell=lambda own: own.g + own.site)
    frame = whole[whole.cell != "".join(empty)]
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):
        fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + g * site", frame)
    sound = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + cell", frame)
    fitted, sound = (own if kind is None else own.with_errors(kind) for own in (fitted, sound))
    assert status(fitted.result) == "SINGULAR"
    close(fitted.predictions(), sound.predictions())
    close(fitted.leverage(), sound.leverage())
    lhx.save(tmp_path / "fit.npz", fitted)
    with pytest.warns(lhx.FitWarning, match="do not determine"):
        table = lhx.load(tmp_path / "fit.npz").predictions(whole)
    assert table.isna().all(axis=1).equals(whole.cell == "".join(empty))
    with pytest.warns(lhx.FitWarning, match="do not determine"):
        fitted.predict(whole)
    with pytest.warns(lhx.FitWarning, match="do not determine"):
        effects = fitted.effects().set_index("contrast")
    close(effects.iloc[0, 1:].to_numpy(float), sound.effects().iloc[0, 2:].to_numpy(float))
    assert np.isnan(effects.estimate["c - a"]) and np.isnan(effects.estimate["b - a"]) == (empty[0] == "a")
    assert list(fitted.drop1().df) == [1, 3]
    close(fitted.drop1().pvalue[0], sound.drop1().pvalue[0])
    X = fitted.data(frame)[0][0][:3]
    close(lhx.delta(fitted, lambda p: jnp.exp(X @ p.coef + p.intercept)).stderr, sound.predictions().stderr[:3])


def test_an_effect_goes_through_every_term_that_reads_the_column():
    frame = rows().assign(year=lambda own: 2000 + own.unit, big=lambda own: own.z > 0, tiny=lambda own: own.x / 1e9)
    formula = "y ~ bs(x, df=4) + x:z + year + I(year**2) + big + C(w) + log(tiny):z"
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), formula, frame)
    effects = fitted.effects().set_index(["term", "contrast"]).estimate

    def mean(**changes):
        return fitted.predict(frame.assign(**changes)).mean()

    close(effects["year", "slope"], (mean(year=frame.year + 1) - mean(year=frame.year - 1)) / 2)
    close(effects["big", "True - False"], mean(big=True) - mean(big=False))
    close(effects["w", "3 - 1"], mean(w=3) - mean(w=1))
    close(effects["tiny", "slope"], (mean(tiny=frame.tiny + 1e-13) - mean(tiny=frame.tiny - 1e-13)) / 2e-13, 0, 1e-5)
    ends = [np.clip(frame.x + step, frame.x.min(), frame.x.max()) for step in (-1e-6, 1e-6)]
    low, high = (fitted.predict(frame.assign(x=own)) for own in ends)
    close(effects["x", "slope"], np.mean((high - low) / (ends[1] - ends[0])))
    row = frame[:1]
    slope = (fitted.predict(row.assign(z=row.z + 1)) - fitted.predict(row))[0]
    close(fitted.effects(row).set_index("term").estimate["z"], slope)


@pytest.mark.parametrize(
    "term", ["I(unit > 5)", "unit + I(unit > 5)", "pd.cut(unit, [-1, 3, 12])", "I(unit - unit.mean())"]
)
def test_a_column_without_a_slope_says_why(term):
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), f"y ~ x + {term}", rows())
    with pytest.warns(UserWarning, match="effect of 'unit' is NaN"):
        assert fitted.effects().estimate.isna().tolist() == [False, True]


def test_several_formulas_have_their_terms_tested_apart():
    model, frame = lhx.Regression("gaussian"), rows()
    fitted = lhx.fit_frame(model, ["y ~ x + g", "sd ~ x"], frame)
    table = fitted.drop1()
    assert table[["parameter", "term"]].values.tolist() == [["mean", "x"], ["mean", "g"], ["sd", "x"]]
    close(table.statistic[2], lhx.lr_test(lhx.fit_frame(model, "y ~ x + g", frame), fitted).statistic)
    sd = lhx.delta(fitted, lambda p: jnp.exp(p["sd"].intercept + p["sd"].coef * frame.x.to_numpy()), lhx.positive())
    close(fitted.predictions(parameter="sd").T, [sd.value, sd.stderr, *sd.conf_int()])


def test_a_hand_written_likelihood_has_errors_tests_and_leverage():
    def poisson(coef, data):
        return jax.scipy.stats.poisson.logpmf(data[1], jnp.exp(data[0] @ coef))

    frame = rows()
    own, built_in = lhx.fit_frame(poisson, "count ~ x + z", frame, params=jnp.zeros(3)), lhx.GLM("poisson")
    built_in = lhx.fit_frame(built_in, "count ~ x + z", frame)
    close(own.leverage(), built_in.leverage())
    close(own.with_errors("HC3").result.stderr[1:], built_in.with_errors("HC3").result.stderr.coef)
    close(numbers(own.drop1()), numbers(built_in.drop1()))
    with pytest.raises(TypeError, match="lhx.family"):
        own.predictions()


def test_the_bootstrap_of_clusters_has_the_clustered_spread():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"firm": np.repeat(np.arange(80), 6), "x": np.repeat(rng.normal(size=80), 6), "half": [0, 1] * 240}
    )
    frame["y"] = frame.x + np.repeat(rng.normal(size=80), 6) + rng.normal(size=480) / 3
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame)
    spreads = [fitted.bootstrap(jax.random.key(0), 500, own).params.coef.std() for own in (None, "firm")]
    close(spreads, [fitted.with_errors("HC0", clusters=own).result.stderr.coef[0] for own in (None, "firm")], 0, 0.1)
    grouped = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame, by="half")
    close(grouped.bootstrap(0, 500).params.coef.std(axis=1), grouped.with_errors("HC0").result.stderr.coef, 0, 0.1)


def test_binomial_rows_have_counts_out_of_their_trials():
    frame = rows().assign(size=lambda own: 12 + own.w)
    fitted = lhx.fit_frame(lhx.GLM("binomial"), "unit ~ x", frame, trials="size")
    theirs = stats.binom(frame["size"], fitted.predict(frame))
    close(fitted.distribution(frame).cdf(frame.unit), theirs.cdf(frame.unit))
    close(fitted.predictions(of="median").estimate, theirs.median())
    close(fitted.predictions(of="observation").estimate, theirs.mean())
    with pytest.raises(ValueError, match="no column 'size'"):
        fitted.distribution(frame[["x"]])


def test_what_has_no_meaning_is_refused():
    frame = rows()
    fitted = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame.assign(gap=frame.unit.where(frame.unit != 3)))
    null, robust = lhx.fit_frame(lhx.GLM("gaussian"), "y ~ 1", frame), fitted.with_errors("HC1")
    refusals = {
        "kind must be one of": lambda: fitted.with_errors("HC4"),
        "trusts the likelihood": lambda: lhx.lr_test(null, robust),
        "Wald limits": lambda: robust.profile("intercept"),
        "corrects single rows": lambda: fitted.with_errors("HC3", clusters="unit"),
        "not both": lambda: fitted.with_errors("HC1", clusters="unit", lags=2),
        "independent": lambda: fitted.with_errors("pearson", lags=2),
        "Did you mean 'unit'": lambda: fitted.with_errors("HC1", clusters="units"),
        "'gap' has missing": lambda: fitted.with_errors("HC1", clusters="gap"),
        "Only one of the fits": lambda: lhx.lr_test(null.result, fitted.with_errors("pearson")),
        "no ratio": lambda: fitted.to_frame(exponentiate=True),
        "'mean', 'sd'": lambda: fitted.predictions(parameter="shape"),
        "level must": lambda: fitted.predictions(level=95),
        "no term": null.drop1,
        "no column on its right": null.effects,
        "different pandas indexes": lambda: fitted.distribution().cdf(frame.y[::-1]),
        "there are 150 rows": lambda: fitted.distribution().quantile([0.1, 0.9]),
        "penalised": lhx.fit_frame(lhx.GLM("gaussian"), "y ~ x", frame, penalty=lhx.ridge(1.0)).drop1,
        "label has no interval": lambda: lhx.fit_frame(lhx.Logistic(), "flag ~ x", frame).predictions(of="observation"),
        "weights count rows": lambda: lhx.fit_frame(null.model, "y ~ x", frame, weights="w").with_errors("HC0", lags=1),
    }
    for message, ask in refusals.items():
        with pytest.raises(ValueError, match=message):
            ask()
    with pytest.warns(lhx.FitWarning, match="leverage 1"):
        alone = lhx.fit_frame(null.model, "y ~ first", frame.assign(first=frame.index == 1000)).with_errors("HC3")
    assert np.isnan(alone.result.cov).all()
    assert "Wald" in str(robust.drop1())


def test_nothing_is_compiled_after_a_small_fit():
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + z + g", rows(97))
    with compilations() as found, quietly():
        everything(fitted)
    assert not found


def test_memory_grows_with_rows_times_parameters():
    def peak(n):
        fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ x + z + g", rows(n))
        tracemalloc.start()
        with quietly():
            everything(fitted), fitted.with_errors("HC0", lags=3), fitted.residuals()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(12_000) < 4.5 * peak(3000)


def test_in_float32():
    frame = fit_family("a user's")[1].assign(count=rows()["count"])
    for model, formula in ((lhx.GLM("poisson"), "count ~ x + g"), (lhx.Regression(GUMBEL), "y ~ x + g")):
        exact = lhx.fit_frame(model, formula, frame)
        with jax.enable_x64(False), warnings.catch_warnings(action="ignore", category=UserWarning):
            fitted = lhx.fit_frame(model, formula, frame)
            found = fitted.with_errors("HC3").predictions(), fitted.effects(), fitted.drop1()
        for ours, theirs in zip(
            found, (exact.with_errors("HC3").predictions(), exact.effects(), exact.drop1()), strict=True
        ):
            close(numbers(ours), numbers(theirs), 2e-3, 5e-3)


def test_the_pictures_show_the_numbers_and_plain_text():
    frame = rows().rename(columns={"x": "$x$"})
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "count ~ `$x$` + g", frame)
    left, right = fitted.plot_residuals()
    close(left.collections[1].get_offsets()[:, 1], np.sort(fitted.residuals()))
    close(right.collections[0].get_offsets(), np.column_stack([fitted.predict(frame), fitted.residuals()]))
    ax = fitted.plot_effect("$x$")
    grid, curve = ax.lines[0].get_data()
    close(curve, fitted.predict(pd.DataFrame({"$x$": grid, "g": frame.g.mode()[0]})))
    assert ax.get_xlabel() == "$x$" and not ax.xaxis.label.get_parse_math()
    assert [own.get_text() for own in fitted.plot_effect("g").get_xticklabels()] == list("abc")
    assert len(lhx.fit_frame(lhx.Softmax(), "stage ~ z", frame, by="site").plot_effect("z").lines) == 9
    plt.close("all")
