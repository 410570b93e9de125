"""A mixed model's predictions, effects and residuals: over the population of groups, and for known ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import likelihax as lhx
from tests.cases import close

LINE, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")


def grouped(size, n_rows=1200):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(n_rows // size), size)
    frame = pd.DataFrame({"g": g, "x": rng.normal(size=n_rows), "u": rng.normal(0, 1.2, n_rows)[g]})
    frame = frame.assign(y=frame.x + 2 * frame.u + rng.normal(0, 0.5, n_rows), count=rng.poisson(np.exp(1 + frame.u)))
    eta = 0.3 + frame.u + (0.5 + rng.normal(size=n_rows)[g]) * frame.x
    return frame.assign(
        flag=rng.logistic(size=n_rows) < eta, arm=rng.choice(["a", "b"], n_rows), h=rng.integers(5, size=n_rows)
    )


def test_a_mixed_model_predicts_for_the_population():
    frame = grouped(4)
    limits = lhx.fit_frame(LINE, "y ~ x + (1 | g)", frame).predictions(of="observation")
    assert 0.92 < ((limits.low < frame.y) & (frame.y < limits.high)).mean() < 0.98
    fitted = lhx.fit_frame(POISSON, "count ~ 1 + (1 | g)", frame)
    level, sd = fitted.coef.Intercept, fitted.random_cov["g"].item() ** 0.5
    close(fitted.predictions(frame[:1]).estimate, np.exp(level + sd**2 / 2), 0, 1e-6)
    close(fitted.predictions(frame[:1], random="zero").estimate, np.exp(level))
    assert abs(fitted.predictions().estimate.mean() / frame["count"].mean() - 1) < 0.15
    new, rates = (
        fitted.predictions(frame[:1], "observation").iloc[0],
        np.exp(level + sd * special.ndtri(np.arange(0.5, 4000) / 4000)),
    )
    close(stats.poisson.sf(new.high, rates).mean(), 0.025, 0.003)
    close(new.stderr, np.sqrt(rates.mean() + np.exp(2 * level + sd**2) * np.expm1(sd**2)), 0, 0.01)


def test_averages_over_random_slopes_have_the_values_and_errors_of_automatic_differentiation():
    frame = grouped(20, 600)
    fitted = lhx.fit_frame(lhx.Logistic(), "flag ~ x + arm + (x | g)", frame, nodes=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)

    def mean(p, x, is_b):
        sd = jnp.hypot(p.random[0] + p.random[1] * x, p.random[2] * x)
        return jax.nn.sigmoid(p.intercept + p.coef[0] * x + p.coef[1] * is_b + sd * nodes) @ weights / weights.sum()

    @jax.jit
    def wanted(p):
        x, is_b, rows = frame.x.to_numpy(), frame.arm.eq("b").to_numpy(float), lambda f: jax.vmap(f, (None, 0, 0))
        change = rows(mean)(p, x, 1 + 0 * x) - rows(mean)(p, x, 0 * x)
        return jnp.array([rows(jax.grad(mean, 1))(p, x, is_b).mean(), change.mean(), *rows(mean)(p, x[:3], is_b[:3])])

    ours, right = pd.concat([fitted.effects(), fitted.predictions(frame[:3])]), lhx.delta(fitted, wanted)
    close(ours.estimate, right.value, 1e-5)
    close(ours.stderr, right.stderr, 0, 1e-3)


def test_known_groups_have_the_errors_of_hendersons_equations():
    frame = grouped(10, 120).assign(y=lambda rows: rows.y + rows.h)
    fitted = lhx.fit_frame(LINE, "y ~ x + (x || g) + (1 | h)", frame, reml=True)
    frame["y"] += np.sin(frame.g) * frame.x
    fitted = lhx.fit_frame(LINE, fitted.formula, frame, reml=True)

    def columns(rows):
        g, h = np.eye(12)[rows.g], np.eye(5)[rows.h]
        return np.column_stack([rows.x, np.ones(len(rows)), g, g * rows.x.to_numpy()[:, None], h])

    variances = [np.inf] * 2 + [*np.repeat(np.diag(fitted.random_cov["g"]), 12)] + [fitted.random_cov["h"].item()] * 5
    noise = float(fitted.result.params.dispersion)
    cov = np.linalg.inv(columns(frame).T @ columns(frame) / noise + np.diag(1 / np.array(variances)))
    new = pd.DataFrame({"x": [3.0, -1, 0], "g": [0, 5, 11], "h": [4, 0, 2]})
    slope = (columns(frame.assign(x=1.0)) - columns(frame.assign(x=0.0))).mean(axis=0, keepdims=True)
    tables = [
        fitted.predictions(random="modes"),
        fitted.predictions(new, random="modes"),
        fitted.effects(random="modes"),
    ]
    for table, rows in zip(tables, [columns(frame), columns(new), slope], strict=True):
        close(table.estimate, rows @ cov @ columns(frame).T @ frame.y / noise, 1e-5)
        close(table.stderr, np.sqrt(np.sum(rows @ cov * rows, axis=1)), 1e-5)
    with pytest.raises(ValueError, match='never saw the level .99. .*random="average"'):
        fitted.predictions(new.assign(g=99), random="modes")


@pytest.mark.parametrize("random", ["average", "modes"])
def test_groups_of_by_predict_as_their_own_fits(random):
    frame = grouped(10, 300).assign(set=lambda rows: rows.g % 2)
    batch = lhx.fit_frame(POISSON, "count ~ x + arm + (1 | g)", frame, by="set", nodes=1)
    for ask in (
        lambda fitted: fitted.predictions(random=random),
        lambda fitted: fitted.effects(by="arm", random=random),
    ):
        close(ask(batch).query("set == 1").iloc[:, -4:], ask(batch[1]).iloc[:, -4:])


def test_an_ordinal_model_averages_each_class():
    frame = grouped(10, 300).assign(grade=lambda rows: np.digitize(rows.y + 4 * np.sin(rows.index), [-1, 1]))
    fitted = lhx.fit_frame(lhx.Ordinal(), "grade ~ x + (1 | g)", frame, nodes=1)
    p, effects = fitted.result.params, special.ndtri(np.arange(0.5, 20_000) / 20_000)
    below = special.expit(np.asarray(p.thresholds - p.coef * frame.x[0])[:, None] - float(p.random[0]) * effects).mean(
        axis=1
    )
    close(fitted.predictions(frame[:1]).estimate, np.diff([0, *below, 1]), 1e-5)


@pytest.mark.parametrize(("model", "formula"), [(LINE, "y ~ x + (1 | g)"), (POISSON, "count ~ 1 + (1 | g)")])
def test_the_quantile_residuals_of_a_true_mixed_model_are_standard_normal(model, formula):
    assert 0.93 < lhx.fit_frame(model, formula, grouped(2)).residuals().std() < 1.07


def test_the_effect_of_binomial_rows_is_that_of_their_trials():
    frame = pd.DataFrame(
        {"arm": list("abab"), "device": list("ddtt"), "s": [1000, 1200, 15, 3], "n": [10000, 10000, 30, 30]}
    )
    fitted = lhx.fit_frame(lhx.GLM("binomial"), "s ~ arm * device", frame, trials="n")
    close(fitted.effects().estimate[0], (20000 * 0.02 - 60 * 0.4) / 20060)
    within = fitted.effects(by="device")
    assert within.device.tolist() == ["d", "t"] and within.term.tolist() == ["arm"] * 2
    close(within.estimate, [0.02, -0.4])


def test_a_picture_has_a_line_for_each_level():
    fitted = lhx.fit_frame(POISSON, "count ~ x * arm + (1 | g)", grouped(10, 300), nodes=1)
    ax = fitted.plot_effect("x", by="arm")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["arm: a", "arm: b"]
    x, y = ax.lines[1].get_data()
    close(y, fitted.predictions(pd.DataFrame({"x": x, "arm": "b"})).estimate)
    assert len(fitted.plot_effect("arm", by="x", random="modes").lines) == 3
