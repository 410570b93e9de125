"""Profiles of functions and joint regions, against published values, other parameters and geometry."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy
from jax.scipy.stats import norm

import likelihax as lhx
from tests.cases import close


def test_the_hundred_year_flood_at_port_pirie(data_folder):
    def extreme_value(p, x):
        t = 1 + p["shape"] * (x - p["loc"]) / p["scale"]
        return -jnp.log(p["scale"]) - (1 + 1 / p["shape"]) * jnp.log(t) - t ** (-1 / p["shape"])

    def return_level(p):
        return p["loc"] + p["scale"] / p["shape"] * ((-np.log(0.99)) ** -p["shape"] - 1)

    x = pd.read_csv(data_folder / "inference" / "portpirie.csv").iloc[:, -1]
    result = lhx.fit(extreme_value, {"loc": 4, "scale": 0.2, "shape": 0.1}, x, constraints={"scale": lhx.positive()})
    limits = lhx.profile(extreme_value, result, x, return_level)
    close([limits.estimate, limits.low, limits.high, result.loglik], [4.688404, 4.490437, 5.260705, 4.339058], 5e-6)
    assert limits.plot().get_xlabel() == "return_level"
    plt.close("all")


def test_a_function_of_one_entry_has_its_limits_alone_and_in_a_batch():
    model, x = lhx.Gaussian(), np.random.default_rng(0).normal(size=(3, 8))
    for result, data in ((lhx.fit(model, None, x[0]), x[0]), (lhx.fit_batch(model, None, x), x)):
        sd, var = (lhx.profile(model, result, data, what) for what in (lambda p: jnp.sqrt(p.var[0]), "var[0]"))
        close(np.square([sd.low, sd.estimate, sd.high]), [var.low, var.estimate, var.high])


def unit(p, x):
    return norm.logpdf(x, p)


@pytest.mark.parametrize("seen", [-1.0, 0.5, 1.9])
def test_a_function_stops_where_its_range_does(seen):
    result = lhx.fit(unit, 1.0, seen, constraints=lhx.positive())
    limits = lhx.profile(unit, result, seen, lambda mean: 3 + 2 * mean)
    close([limits.low, limits.high], [3, 3 + 2 * (seen + np.hypot(1.959964, min(seen, 0)))], 1e-5)


def test_an_edited_function_is_seen():
    result, factor = lhx.fit(unit, 1.0, 0.0), [1.0]

    def scaled(mean):
        return factor[0] * mean

    for factor[0] in (1.0, 2.0):
        close(lhx.profile(unit, result, 0.0, scaled).high, factor[0] * 1.959964, 1e-5)
    with pytest.raises(ValueError, match="must return one number"):
        lhx.profile(unit, result, 0.0, lambda mean: mean * jnp.ones(2))


def area(curve):
    return np.sum(curve[:-1, 0] * curve[1:, 1] - curve[1:, 0] * curve[:-1, 1]) / 2


NAMES, ROOTS = ("params[0]", "params[1]"), np.sqrt(scipy.stats.chi2.ppf([0.68, 0.95], 2))


def test_the_regions_of_a_normal_are_its_ellipses_with_the_third_entry_at_its_best():
    mixing, x = np.array([[1e-4, 0, 0], [30, 1, 0], [0.5, -2, 1]]) @ np.diag([1e2, 1, 1]), np.zeros(3)
    whitening = np.linalg.inv(mixing)

    def normal(p, x):
        return norm.logpdf(x - whitening @ p)

    found = lhx.contour(normal, lhx.fit(normal, np.ones(3), x), x, NAMES)
    for curve, root in zip(found.curves, ROOTS, strict=True):
        assert curve.shape == (41, 2) and np.array_equal(curve[0], curve[-1])
        close(np.linalg.norm(curve @ whitening[:2, :2].T, axis=1), root, 1e-5)
        close(area(curve), np.pi * root**2 * np.linalg.det(mixing[:2, :2]), 0, 0.01)
    assert list(found.to_frame()) == ["level", *NAMES] and "95%" in str(found) and len(found.plot().lines) == 3
    plt.close("all")


def test_a_bent_region_is_followed_to_its_tips():
    """From the estimate, no straight line reaches them."""

    def bent(p, x):
        return norm.logpdf(x - jnp.array([p[0], p[1] - p[0] ** 2]))

    x = np.zeros(2)
    (curve,) = lhx.contour(bent, lhx.fit(bent, np.ones(2), x), x, NAMES, 0.95, points=80).curves
    close(np.hypot(curve[:, 0], curve[:, 1] - curve[:, 0] ** 2), ROOTS[1], 2e-3)
    close(area(curve), np.pi * ROOTS[1] ** 2, 0, 0.01)


@pytest.mark.parametrize(("seen", "share"), [([1e-9, 9], 1 / 2), ([-1e-9, -1e-9], 1 / 4), ([1, 9], 0.752652)])
def test_a_region_runs_along_its_bounds(seen, share):
    result = lhx.fit(unit, np.ones(2), seen, constraints=lhx.positive())
    (curve,) = lhx.contour(unit, result, seen, NAMES, 0.95).curves
    assert curve.min() == 0
    close(area(curve), share * np.pi * ROOTS[1] ** 2, 0, 0.01)


def test_a_region_that_the_data_leave_open_says_so():
    data = [0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1]
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        result = lhx.fit(lhx.Logistic(), None, data)
    with pytest.warns(lhx.FitWarning, match="open"):
        assert "open" in str(lhx.contour(lhx.Logistic(), result, data, ("coef[0]", "intercept"), 0.9, points=12))


def test_each_interval_can_be_seen_and_the_correlations_are_drawn():
    def line(p, d):
        return norm.logpdf(d[1], p["$level$"] + p["slope"] * d[0], p["sd"])

    x = np.arange(20.0) * 1e3
    result = lhx.fit(line, {"$level$": 0, "slope": 0, "sd": 1}, (x, 500 + np.sin(x)), constraints={"sd": lhx.fixed()})
    ax = result.plot()
    assert all(
        np.ptp(ends[:, 0]) > np.ptp(ax.get_xlim()) / 2 for ends in np.array(ax.collections[-1].get_segments()[::2])
    )
    assert f"{result.params['$level$']:.5g}" in [text.get_text() for text in ax.texts]
    ax = result.plot_correlations()
    close(ax.images[0].get_array()[0, 1], -x.mean() / np.sqrt(np.mean(x**2)))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$level$", "slope"]
    plt.close("all")
