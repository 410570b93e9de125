"""Random terms in formulas, against dense algebra, automatic derivatives, integration and the fits of single groups."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.flatten_util import ravel_pytree
from scipy import integrate, optimize, stats

import likelihax as lhx
from likelihax.linalg import cross_block
from likelihax.models.regression.mixed import mixed
from likelihax.support.execution.control import on_host
from tests.cases import close, compilations, flat, quietly, same, status

GAUSSIAN, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")


def rows(n=240, seed=0, n_levels=20):
    rng = np.random.default_rng(seed)
    g, h = np.minimum(rng.integers(n_levels + 3, size=n), n_levels - 1), rng.integers(9, size=n)
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "g": g, "h": h, "top": g // 4})
    level, slope, other, top = rng.normal(size=(4, max(n_levels, 9)))
    eta = (
        0.5 + 0.4 * frame.x + 0.6 * level[g] + 0.4 * frame.x * (slope + level / 2)[g] + 0.5 * other[h] + top[g // 4] / 2
    )
    frame = frame.assign(y=eta + rng.normal(size=n) / 2, count=rng.poisson(np.exp(eta)), w=rng.integers(3, size=n))
    frame["patchy"] = frame["count"] * (rng.logistic(size=n) > 1.5 * other[h] - 1)
    frame["time"], frame["arm"] = np.exp(eta) * rng.weibull(2, n), rng.choice(["a", "b"], n)
    return frame.assign(flag=np.where(frame.y > 0.5, "yes", "no"), g=[f"g{own:02}" for own in g])


def dense_columns(frame, fitted):
    """Z, and the covariance of its effects."""
    blocks, covs = [], []
    for group, cov in fitted.random_cov.items():
        levels = pd.get_dummies(frame[group.split(":")].astype(str).agg(":".join, axis=1)).to_numpy(float)
        terms = fitted.random_effects().query("group == @group").term.unique()
        z = np.column_stack([np.ones(len(frame)) if own == "Intercept" else frame[own] for own in terms])
        blocks.append((levels[:, :, None] * z[:, None]).reshape(len(frame), -1))
        covs.append(np.kron(np.eye(levels.shape[1]), cov))
    return np.hstack(blocks), np.asarray(jax.scipy.linalg.block_diag(*covs))


TERMS = ["(1 | g)", "(x | g)", "(0 + x | g)", "(x || g)", "(1 | top/g)", "(1 | g:h)", "(x | g) + (z | h) + (1 | top)"]


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("term", TERMS)
def test_a_linear_mixed_model_is_the_multivariate_normal(term, reml):
    frame = rows()
    fitted = lhx.fit_frame(GAUSSIAN, f"y ~ x + {term}", frame, reml=reml).with_errors("observed")
    (Z, G), params, X = dense_columns(frame, fitted), fitted.result.params, np.column_stack([frame.x, frame.x**0])
    V = Z @ G @ Z.T + params.dispersion * np.eye(len(frame))
    information, mean = X.T @ np.linalg.solve(V, X), X @ np.r_[params.coef, params.intercept]
    loglik = (
        stats.multivariate_normal(mean, V).logpdf(frame.y) - reml * np.linalg.slogdet(information / 2 / np.pi)[1] / 2
    )
    close(fitted.result.loglik, loglik)
    close(fitted.result.cov[:2, :2], np.linalg.inv(information), 1e-9)
    modes = G @ Z.T @ np.linalg.solve(V, frame.y - mean)
    close(fitted.predict(frame), mean + Z @ modes)
    close(fitted.predict(frame.drop(columns=["g", "h"]), random=False), mean)
    deviations = np.sqrt(np.maximum(np.diagonal(G - G @ Z.T @ np.linalg.solve(V, Z @ G)), 0))
    close(np.sort(fitted.random_effects().stderr), np.sort(deviations))
    assert fitted.result.n_obs == len(frame) and fitted.result.names[:2] == ("coef[x]", "intercept")
    assert "||" not in term or fitted.random_cov["g"][0, 1] == 0


WRITTEN_OUT = {
    "slopes": (POISSON, "count ~ x + (x | g)", {}),
    "a dispersion": (lhx.GLM("gamma"), "time ~ x + (1 | top/g)", {}),
    "crossed": (lhx.GLM("binomial", "probit"), "flag ~ x + (1 | g) + (1 | h)", {"weights": "w"}),
    "ordered": (lhx.Ordinal("cloglog"), "w ~ x + offset(z) + (1 | g)", {}),
    "quadrature": (lhx.GLM("negative_binomial"), "count ~ x + (x | g)", {"nodes": 2}),
    "quadrature in two predictors": (lhx.Regression("gaussian"), ["y ~ (1 | g)", "sd ~ z + (1 | g)"], {"nodes": 3}),
    "REML": (lhx.Regression("gaussian"), ["y ~ x + (x || g) + (1 | top)", "sd ~ z"], {"reml": True}),
    "two predictors": (lhx.Regression("gaussian"), ["y ~ x + (1 | g)", "sd ~ z + (1 | g)"], {}),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_the_written_derivatives_are_the_automatic_ones(name):
    (model, formula, options), frame = WRITTEN_OUT[name], rows(90)
    fitted = lhx.fit_frame(model, formula, frame, **{"nodes": 1} | options)
    (theta, unravel), data = ravel_pytree(fitted.result.params), fitted.data(frame)[0]
    theta, weights = theta + 0.05, 1.0 + np.arange(len(data[-1].sizes)) % 3
    model, directions = fitted.model, np.random.default_rng(0).normal(size=(2, len(theta)))

    def total(theta):
        return weights @ model(unravel(theta), model.prepare(data, jnp.asarray(weights)))

    gradient, params = jax.jit(jax.value_and_grad(total)), jax.device_get(unravel(theta))
    bends = [(gradient(theta - 1e-5 * own)[1] - gradient(theta + 1e-5 * own)[1]) / 2e-5 for own in directions]
    with on_host(float):
        prepared = model.prepare(data, weights)
        found, scores = model.expansion(params, prepared, weights, directions), model.row_scores(params, prepared)
    close(flat(found[:2]), flat(gradient(theta)), 1e-7, 1e-7)
    close(found[2], bends, 1e-5, 1e-6)
    # REML's part belongs to no group, and moves only the variances.
    are_scored = np.arange(len(theta)) < (2 if model.reml else len(theta))
    assert np.isclose(weights @ scores, found[1], 0, 1e-9).tolist() == are_scored.tolist()


def test_laplaces_approximation_with_effects_in_two_predictors():
    frame, family = rows(), lhx.zero_inflated("poisson")
    fitted = lhx.fit_frame(lhx.Regression(family), ["patchy ~ x + (1 | g)", "zero ~ (1 | h)"], frame)
    params, codes = fitted.result.params, frame.g.str[1:].astype(int).to_numpy()
    sds = [np.sqrt(fitted.random_cov[own][0, 0]) for own in ("g", "zero: h")]

    def loss(u):
        mean = jnp.exp(params["mean"].intercept + params["mean"].coef * frame.x.to_numpy() + sds[0] * u[codes])
        zero = jax.nn.sigmoid(params["zero"].intercept + sds[1] * u[20 + frame.h.to_numpy()])
        return u @ u / 2 - family.logpdf(frame.patchy, mean=mean, zero=zero).sum()

    hessian = jax.jit(jax.hessian(loss))
    best = optimize.minimize(
        jax.jit(jax.value_and_grad(loss)), np.zeros(29), jac=True, hess=hessian, method="trust-exact", tol=1e-10
    )
    assert status(fitted.result) == "CONVERGED"
    close(fitted.result.loglik, -best.fun - np.linalg.slogdet(hessian(best.x))[1] / 2)
    close(fitted.random_effects().estimate, best.x * np.repeat(sds, [20, 9]))


def test_quadrature_is_the_integral_for_a_censored_response():
    frame = rows().assign(seen=lambda own: own.time < 3, time=lambda own: own.time.clip(upper=3))
    fitted = lhx.fit_frame(lhx.Regression("weibull"), "censored(time, seen) ~ x + (1 | g)", frame, nodes=21)
    params, sd = jax.device_get(fitted.result.params), fitted.random_cov["g"][0, 0] ** 0.5

    def joint(u, own):
        life = stats.weibull_min(
            np.exp(params["shape"].intercept),
            0,
            np.exp(params["scale"].intercept + params["scale"].coef * own.x.to_numpy() + sd * u[:, None]),
        )
        return np.exp(np.where(own.seen, life.logpdf(own.time), life.logsf(own.time)).sum(axis=1)) * stats.norm.pdf(u)

    u = np.linspace(-7, 7, 2001)
    close(fitted.result.loglik, sum(np.log(integrate.trapezoid(joint(u, own), u)) for _, own in frame.groupby("g")))


def test_a_users_family_has_random_effects():
    def poisson(y, mean):
        return jax.scipy.stats.poisson.logpmf(y, mean)

    family, frame = lhx.family(poisson, {"mean": "log"}, discrete=True, mean=lambda mean: mean), rows()
    own, built_in = (
        lhx.fit_frame(lhx.Regression(one), "count ~ x + (1 | g) + (1 | h)", frame, nodes=1)
        for one in (family, "poisson")
    )
    same(own.result, built_in.result, 1e-5)
    close(own.predict(frame), built_in.predict(frame))


def test_large_bins_are_the_same_by_every_route(monkeypatch):
    frame = rows(900, n_levels=150).assign(h=np.random.default_rng(1).integers(60, size=900))
    monkeypatch.setattr(cross_block, "_DENSE_SPEED", np.inf)
    dense = lhx.fit_frame(POISSON, "count ~ x + (1 | g) + (x || h)", frame).result
    monkeypatch.setattr(cross_block, "_DENSE_SPEED", 0)
    same(plain := lhx.fit_frame(POISSON, "count ~ x + (1 | g) + (x || h)", frame).result, dense)
    monkeypatch.setattr(mixed, "_LARGEST_BIN_WITH_EXACT_STEPS", 50)
    monkeypatch.setattr(cross_block, "_MOST_PAIRS", 0)
    monkeypatch.setattr(cross_block, "_NUMBERS_AT_ONCE", 4096)
    same(lhx.fit_frame(POISSON, "count ~ x + (1 | g) + (x || h)", frame, max_steps=999).result, plain, 1e-5)


@pytest.mark.parametrize(("model", "response"), [(GAUSSIAN, "y"), (POISSON, "count")])
def test_a_variance_of_0_is_on_its_bound_and_the_rest_is_the_plain_fit(model, response):
    frame = pd.concat([rows(30).assign(g=level) for level in "abcdef"], ignore_index=True)
    plain = lhx.fit_frame(model, f"{response} ~ x", frame)
    for term in ("(1 | g)", "(x | g)"):
        fitted = lhx.fit_frame(model, f"{response} ~ x + {term}", frame)
        assert status(fitted.result) == "AT_BOUND" and not fitted.random_cov["g"].any()
        close(fitted.to_frame().iloc[:2, 1:3], plain.to_frame().iloc[:2, 1:3])
        assert fitted.to_frame().flagged.tolist() == ["random" in name for name in fitted.result.names]
        close(lhx.lr_test(plain, fitted).statistic, 0)
        close(fitted.effects().stderr, plain.effects().stderr)
    limits = lhx.fit_frame(model, f"{response} ~ x + (1 | g)", frame).profile("random[sd(Intercept | g)]")
    assert limits.low == 0 < limits.high < 1


def test_a_correlation_of_1_is_on_its_bound_and_the_deviations_keep_their_errors():
    base = rows(12)
    frame = pd.concat([base.assign(g=k, y=base.y + (k - 3) * (1 + base.x / 2)) for k in range(7)], ignore_index=True)
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (x | g)", frame)
    table = fitted.to_frame().set_index("name")
    assert status(fitted.result) == "AT_BOUND" and list(table.index[table.flagged]) == ["random[cor(Intercept, x | g)]"]
    close(table.estimate["random[cor(Intercept, x | g)]"], 1, 1e-12)
    assert table.stderr.isna().equals(table.flagged)
    assert "combination of the others" in " ".join(fitted.summary().split()) and "no sign" not in fitted.summary()


def test_the_deviations_and_correlations_have_the_delta_methods_errors():
    fitted = lhx.fit_frame(
        GAUSSIAN,
        "y ~ x + (x + z | g)",
        rows(600).assign(y=lambda own: own.y + own.z * own.g.str[1:].astype(int).mod(3)),
    )

    def shown(params):
        factor = jnp.zeros((3, 3)).at[np.tril_indices(3)].set(params.random)
        sd = jnp.linalg.norm(factor, axis=1)
        return (factor @ factor.T / sd / sd[:, None] + jnp.diag(sd - 1))[np.tril_indices(3)]

    derived = lhx.delta(fitted, shown)
    close(fitted.to_frame().iloc[3:, 1:3].T, [derived.value, derived.stderr])
    with pytest.raises(ValueError, match="several entries"):
        fitted.profile("random[sd(x | g)]")


@pytest.mark.parametrize(("shift", "unit", "size"), [(2000, 1, 1), (0, 1e5, 1e-4), (0, 1e-4, 1e6)])
def test_raw_units_change_nothing(shift, unit, size):
    frame = rows()
    plain = lhx.fit_frame(GAUSSIAN, "y ~ x + (x | g)", frame)
    raw = frame.assign(x=shift + unit * frame.x, y=size * (100 + frame.y))
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (x | g)", pl.from_pandas(raw[::-1]))
    assert status(fitted.result) == "CONVERGED"
    close(fitted.result.loglik + len(frame) * np.log(size), plain.result.loglik)
    close(fitted.predict(raw) / size - 100, plain.predict(frame))
    close(fitted.result.stderr.coef * unit / size, plain.result.stderr.coef)


@pytest.mark.parametrize("options", [{"model": GAUSSIAN, "reml": True}, {"model": POISSON}])
def test_a_weight_is_the_row_repeated_within_its_group(options):
    frame, options = rows(), {"formula": "count ~ x + (1 | g) + (1 | h)", **options}
    weighted = lhx.fit_frame(frame=frame.assign(x=frame.x.where(frame.w > 0)), weights="w", **options)
    same(weighted.result, lhx.fit_frame(frame=frame.loc[frame.index.repeat(frame.w)], **options).result, 1e-6)


def test_the_tests_of_random_and_fixed_terms():
    frame = rows()
    none, level, slope = (lhx.fit_frame(GAUSSIAN, f"y ~ x + z{own}", frame) for own in ("", " + (1 | h)", " + (z | h)"))
    first, second = lhx.lr_test(none, level), lhx.lr_test(level.result, slope.result)
    close(first.pvalue, stats.chi2.sf(first.statistic, 1) / 2, 0, 1e-9)
    close(second[1:], [2, stats.chi2.sf(second.statistic, [1, 2]).mean()])
    smaller, restricted = (lhx.fit_frame(GAUSSIAN, f"y ~ x{own} + (1 | h)", frame, reml=True) for own in ("", " + z"))
    ratio = lhx.lr_test(lhx.fit_frame(GAUSSIAN, smaller.formula, frame), level.with_errors("observed"))
    for fitted in (level, restricted):
        table = fitted.with_errors("observed").drop1()
        close(table.loc[1, ["statistic", "df", "pvalue"]].to_numpy(float), ratio)
    assert lhx.lr_test(restricted, lhx.fit_frame(GAUSSIAN, slope.formula, frame, reml=True)).df == 2
    for null, message in ((smaller, "fixed effects differ"), (none, "REML fit with a maximum")):
        with pytest.raises(ValueError, match=message):
            lhx.lr_test(null, restricted)


def test_a_profile_is_where_a_held_fit_has_dropped():
    frame = rows()
    fitted = lhx.fit_frame(POISSON, "count ~ x + (1 | g)", frame).with_errors("observed")
    for name, field in (("coef[x]", "coef"), ("random[sd(Intercept | g)]", "random")):
        limits = fitted.profile(name)
        for value in (limits.low, limits.high):
            start = fitted.result.params._replace(**{field: value[None]})
            held = lhx.fit_frame(POISSON, fitted.formula, frame, params=start, constraints={name: lhx.fixed()})
            close(2 * (fitted.result.loglik - held.result.loglik), stats.chi2.ppf(0.95, 1))


def test_robust_errors_and_the_bootstrap_go_by_group():
    frame = rows(600, n_levels=60)
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (1 | g)", frame)
    (Z, G), params, X = dense_columns(frame, fitted), fitted.result.params, np.column_stack([frame.x, frame.x**0])
    whitened = np.linalg.solve(Z @ G @ Z.T + params.dispersion * np.eye(len(frame)), X)
    bread = np.linalg.inv(X.T @ whitened)
    for clusters, count in ((None, 60), ("top", 15)):
        scores = pd.DataFrame(
            whitened
            * fitted.residuals("response")
            .add(fitted.predict(frame) - fitted.predict(frame, random=False))
            .to_numpy()[:, None]
        )
        sums = scores.groupby(frame[clusters or "g"]).sum().to_numpy()
        robust = fitted.with_errors("HC0", clusters=clusters)
        close(robust.result.cov[:2, :2], bread @ sums.T @ sums @ bread * count / (count - 1), 1e-9)
    close(fitted.bootstrap(0, 300).params.coef.std(), fitted.with_errors("HC0").result.stderr.coef, 0, 0.15)
    with pytest.raises(ValueError, match="split rows"):
        fitted.with_errors("HC1", clusters="h")
    with pytest.raises(ValueError, match="crossed"):
        lhx.fit_frame(GAUSSIAN, "y ~ x + (1 | g) + (1 | h)", frame).bootstrap(0)


@pytest.mark.parametrize("reml", [False, True])
def test_aliased_columns_count_by_their_rank(reml):
    frame = rows().assign(twice=lambda own: 2 * own.x)
    model, response = (GAUSSIAN, "y") if reml else (POISSON, "count")
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):
        fitted = lhx.fit_frame(model, f"{response} ~ x + z + twice + (1 | g)", frame, reml=reml)
    sound = lhx.fit_frame(model, f"{response} ~ x + z + (1 | g)", frame, reml=reml)
    close([fitted.result.loglik, fitted.result.n_free], [sound.result.loglik, sound.result.n_free])
    close(fitted.predictions(), sound.predictions(), 1e-5)


def test_what_the_rows_cannot_tell_apart_or_bound_is_not_converged():
    frame = rows().assign(copy=lambda own: own.g, rare=lambda own: own["count"] * (own.arm == "a"))
    for model, formula, verdict in [
        (GAUSSIAN, "y ~ x + (1 | g) + (1 | copy)", "SINGULAR"),
        (POISSON, "count ~ x + (1 | g) + (1 | copy)", "SINGULAR"),
        (POISSON, "rare ~ arm + (1 | g)", "UNBOUNDED"),
    ]:
        with pytest.warns(lhx.FitWarning):
            assert status(lhx.fit_frame(model, formula, frame).result) == verdict


@pytest.mark.parametrize(("formula", "n_sets"), [("count ~ x + (1 | top/g)", 40), ("y ~ x + (x | g) + (1 | h)", 3)])
def test_each_group_of_by_gets_its_own_fit(formula, n_sets, tmp_path):
    frames = [rows(100 + seed, seed, 12 + seed % 7).assign(set=f"s{seed:02}") for seed in range(n_sets)]
    frame, model = (
        pd.concat(frames, ignore_index=True).sample(frac=1, random_state=0),
        POISSON if n_sets > 3 else GAUSSIAN,
    )
    fitted = lhx.fit_frame(model, formula, frame, by="set", nodes=1)
    lhx.save(tmp_path / "fit.npz", fitted)
    loaded, effects = lhx.load(tmp_path / "fit.npz"), fitted.random_effects()
    for number, own in enumerate(frames):
        alone, label = lhx.fit_frame(model, formula, own), own.set[0]
        same(fitted.result[number], alone.result, 1e-5)
        close(effects[effects.set == label].iloc[:, 4:], alone.random_effects().iloc[:, 3:])
        for other in (fitted, fitted[label], loaded, loaded[label])[: 4 if number < 3 else 0]:
            close(other.predict(own), alone.predict(own))
    assert fitted.random_cov["g" if n_sets == 3 else "top:g"].shape[0] == n_sets
    if n_sets == 3:
        close(fitted.drop1().statistic.iloc[-1], alone.drop1().statistic)


def test_a_saved_fit_is_whole(tmp_path):
    frame = rows()
    fitted = lhx.fit_frame(lhx.Logistic(), "flag ~ x + (x | g) + (1 | h)", frame)
    lhx.save(tmp_path / "fit.npz", fitted)
    for other in (lhx.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fitted))):
        assert other.summary() == fitted.summary() and other.random_effects().equals(fitted.random_effects())
        assert np.array_equal(other.predict(frame), fitted.predict(frame)) and set(other.predict(frame)) == {
            "no",
            "yes",
        }
    close(lhx.load(tmp_path / "fit.npz", frame=frame).drop1().statistic, fitted.drop1().statistic)


def test_predictions_say_what_they_do_with_the_effects():
    frame = rows()
    fitted = lhx.fit_frame(POISSON, "count ~ x + offset(z / 10) + (1 | top/g)", frame)
    close(fitted.predictions(random="zero").estimate, fitted.predict(frame, random=False))
    close(fitted.residuals("response"), frame["count"] - fitted.predict(frame))
    close(fitted.distribution(frame).cdf(2), stats.poisson(fitted.predict(frame)).cdf(2))
    assert all(
        "random effects set to 0" in str(own)
        for own in (fitted.predictions(random="zero"), fitted.effects(random="zero"))
    )
    for new, message in [
        ({"g": "g99"}, "never saw the level '.:g99' of top:g"),
        ({"g": "g00", "top": 3}, "3:g00"),
        ({"g": None}, "missing"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*random=False"):
            fitted.predict(frame.assign(**new))


def test_simulation_draws_new_effects_with_the_fitted_covariance():
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (x | g)", rows())
    new = pd.DataFrame({"g": np.repeat(np.arange(20_000), 2), "x": [0, 1] * 20_000})
    draws, z = fitted.simulate(jax.random.key(0), new).reshape(-1, 2), np.array([[1, 0], [1, 1]])
    close(np.cov(draws.T), z @ fitted.random_cov["g"] @ z.T + fitted.result.params.dispersion * np.eye(2), 0, 0.04)
    close(draws.mean(axis=0), fitted.predict(new[:2], random=False), 0.03)
    assert len(fitted.simulate(1)) == 240


def test_the_caterpillars_are_the_modes_in_order():
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (x | g) + (1 | h)", rows())
    panels, slopes = fitted.plot_random_effects(), fitted.random_effects().query("term == 'x'").sort_values("estimate")
    assert len(panels) == 3 and [own.get_text() for own in panels[1].get_yticklabels()] == list(slopes.level)
    close(panels[1].collections[1].get_offsets()[:, 0], slopes.estimate)
    assert (
        "random effects set to 0" in fitted.plot_effect("x", random="zero").get_title()
        and len(fitted.plot_residuals()) == 2
    )
    plt.close("all")


def test_bad_formulas_and_options_are_refused():
    frame = rows().assign(one="a", row=np.arange(240))
    for model, formula, options, message in [
        (GAUSSIAN, "y ~ x + (1 | one)", {}, "only one level"),
        (GAUSSIAN, "y ~ x + (1 | g)", {"by": "g"}, "in the group g = 'g00' has only one level"),
        (GAUSSIAN, "y ~ x + (1 | row)", {}, "a level for each row"),
        (GAUSSIAN, "y ~ x + (1 | g) | h", {}, "no factor can be absorbed"),
        (POISSON, "time ~ x + (1 | g)", {}, "not whole"),
        (POISSON, "count ~ x + (1 | g)", {"nodes": "many"}, '"auto" or a whole number'),
        (GAUSSIAN, "y ~ x * (1 | g)", {}, "added in brackets"),
        (GAUSSIAN, "y ~ x + (1 | log(z))", {}, "columns right of it"),
        (GAUSSIAN, "y ~ x + (1 | gg)", {}, "no column 'gg'"),
        (GAUSSIAN, "y ~ x + (0 | g)", {}, "has no column"),
        (GAUSSIAN, "y ~ (1 | g) + (x | g)", {}, "Two random terms"),
        (GAUSSIAN, "y ~ x", {"reml": True}, "need a random term"),
        (GAUSSIAN, "y ~ x + (1 | g)", {"reml": True, "penalty": lhx.ridge(1.0)}, "no penalty"),
        (POISSON, "count ~ x + (1 | g)", {"reml": True}, "REML is for a Gaussian"),
        (POISSON, "count ~ (1 | g) + (1 | h)", {"nodes": 5}, "one grouping factor"),
        (POISSON, "count ~ (x + z | g)", {"nodes": 50}, "too many"),
        (POISSON, "y ~ x + (1 | g)", {}, "The response 'y'"),
        (lhx.Softmax(), "flag ~ x + (1 | g)", {}, "lhx.marginal"),
    ]:
        with pytest.raises(ValueError, match=message):
            lhx.fit_frame(model, formula, frame, **options)
    assert lhx.fit_frame(POISSON, "count ~ x + (1 | row)", frame).result.converged
    wide = pd.DataFrame(np.random.default_rng(0).integers(7000, size=(40_000, 3)), columns=["y", "a", "b"])
    with pytest.raises(ValueError, match="the limit is 5,000"):
        lhx.fit_frame(GAUSSIAN, "y ~ (1 | a) + (1 | b)", wide)


def test_many_nested_levels_are_past_no_limit_and_a_fit_compiles_nothing():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": np.arange(36_000) // 6, "b": np.arange(36_000) // 2 % 3})
    frame["y"] = rng.normal(size=6000)[frame.a] + np.repeat(rng.normal(size=18_000), 2) / 2 + rng.normal(size=36_000)
    with compilations() as seen, quietly():
        fitted = lhx.fit_frame(GAUSSIAN, "y ~ (1 | a/b)", frame)
        fitted.summary(), fitted.random_effects(), fitted.predict(frame[:5])
    close([fitted.random_cov["a"], fitted.random_cov["a:b"]], [1, 0.25], 0.06)
    assert not seen


@pytest.mark.parametrize("formula", ["count ~ x + (x | g)", "y ~ x + (1 | g) + (1 | h)"])
def test_in_float32(formula):
    model, frame = POISSON if "count" in formula else GAUSSIAN, rows()
    exact = lhx.fit_frame(model, formula, frame).result
    with jax.enable_x64(False), pytest.MonkeyPatch.context() as patch:
        patch.setattr("likelihax.support.inputs.arrays._warn_of_rounding", lambda: None)
        result = lhx.fit_frame(model, formula, frame).result
    assert status(result) == "CONVERGED" and result.loglik.dtype == np.float32
    close(flat(result.params), flat(exact.params), 1e-3)
    close(flat(result.stderr), flat(exact.stderr), 0, 1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_levels_that_differ_by_a_million_times_the_noise(seed):
    frame = rows()
    levels = 1e6 * np.random.default_rng(seed).normal(size=20)
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (1 | g)", frame.assign(y=frame.z + levels[frame.g.str[1:].astype(int)]))
    assert status(fitted.result) == "CONVERGED"
    close([fitted.random_cov["g"][0, 0], fitted.result.stderr.intercept**2], [levels.var(), levels.var() / 19], 0, 1e-5)


def test_a_binary_response_that_is_the_same_within_each_level_is_warned_of():
    with pytest.warns(lhx.FitWarning, match="has no error"), pytest.warns(lhx.FitWarning, match="both outcomes"):
        lhx.fit_frame(lhx.Logistic(), "I(top > 1) ~ x + (1 | g)", rows(), nodes=1)


@pytest.mark.parametrize("term", ["(x | g)", "(x + z | g)"])
def test_an_intercept_without_variance_beside_slopes_that_have_some(term):
    base, slopes = rows(12), np.random.default_rng(0).normal(size=(9, 2))
    base[["x", "z"]] -= base[["x", "z"]].mean()
    frame = pd.concat(
        [base.assign(g=k, y=base.y + base[["x", "z"]] @ own) for k, own in enumerate(slopes)], ignore_index=True
    )
    fitted, without = (
        lhx.fit_frame(GAUSSIAN, f"y ~ x + z + {own}", frame) for own in (term, term.replace("(", "(0 + "))
    )
    assert status(fitted.result) == "AT_BOUND" and not fitted.random_cov["g"][0].any()
    close(fitted.random_cov["g"][1:, 1:], without.random_cov["g"])
    close(fitted.to_frame().set_index("name").loc[without.to_frame().name].stderr, without.to_frame().stderr, 1e-5)
    close(fitted.with_errors("HC0").result.stderr.coef, without.with_errors("HC0").result.stderr.coef, 1e-5)
