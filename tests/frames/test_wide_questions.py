"""Predictions and effects of many classes or levels have quick ways, which are held to the plain ones."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.frames.after import narrowing, surfaces


def graded(n_rows, n_levels, n_firms=3):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=n_rows), "arm": rng.choice(list("abc"), n_rows)})
    frame["firm"], frame["site"] = pd.Categorical(np.arange(n_rows) % n_firms), rng.integers(12, size=n_rows)
    frame["y"] = frame.x + (frame.arm == "b") + frame.site / 6 + rng.logistic(size=n_rows)
    frame["count"], frame["w"] = rng.poisson(np.exp(2 + frame.x / 3)), rng.integers(1, 4, n_rows)
    return frame.assign(grade=pd.qcut(frame.y, n_levels, labels=False), lift=rng.normal(size=n_rows) / 5)


def assert_same(quick, plain):
    for one, other in zip(quick, plain, strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-6, atol=1e-300)


@pytest.mark.parametrize(
    "link, terms, options",
    [
        ("logit", "x * arm + offset(lift)", {"weights": "w"}),
        ("probit", "x + I(x**2) + arm", {}),
        ("cloglog", "x + arm", {"by": "firm"}),
        ("logit", "x + (1 | site)", {}),
    ],
)
def test_an_ordinals_gradients_are_the_automatic_ones(link, terms, options, monkeypatch):
    frame = graded(300, 5)
    fitted = lhx.fit_frame(lhx.Ordinal(link), f"grade ~ {terms}", frame, **options)
    new = frame[:6].assign(x=[-9, -2, 0, 1, 2, 9] if link == "probit" else [-3, -2, 0, 1, 2, 3])

    def answers():
        return fitted.predictions(new), fitted.effects(), fitted.with_errors("HC1", clusters="site").predictions(new)

    quick = answers()
    monkeypatch.setattr(surfaces, "OrdinalSurface", surfaces.ClassifierSurface)
    assert_same(quick, answers())


@pytest.mark.parametrize(
    "model, formula",
    [
        (lhx.GLM("poisson"), "count ~ x * arm + firm + offset(lift)"),
        (lhx.GLM("gaussian"), "y ~ x + I(x**2) + firm"),
        (lhx.GLM("poisson"), "count ~ x + C(firm.astype(int) < 9) + firm"),  # with an aliased column
        (lhx.Regression("gaussian"), ["y ~ x + firm", "sd ~ x"]),
    ],
    ids=["poisson", "least squares", "aliased", "two predictors"],
)
def test_a_rows_own_levels_give_what_all_of_them_do(model, formula, monkeypatch):
    frame = graded(2480, 2, n_firms=310)

    def answers():
        asked = [fitted.predictions(frame[:400], of=of) for of in ("mean", "median", "observation")]
        return *asked, fitted.predictions(frame[:0]), fitted.effects()

    with warnings.catch_warnings(action="ignore"):  # The factor has too many levels for effects of its own.
        fitted = lhx.fit_frame(model, formula, frame)
        quick = answers()
        assert narrowing._can_narrow(surfaces.surface_of(fitted, ""), fitted._snapshot.rows.data)
        monkeypatch.setattr(narrowing, "_can_narrow", lambda *_: False)
        assert_same(quick, answers())
    assert quick[0].stderr.gt(0).all() and quick[-1].stderr[0] > 0


def test_the_memory_for_many_classes_follows_the_table():
    fitted = lhx.fit_frame(lhx.Ordinal(), "grade ~ x", graded(2000, 200))
    tracemalloc.start()
    table, effects = fitted.predictions(), fitted.effects()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * table.memory_usage().sum()
    assert abs(effects.estimate.sum()) < 1e-12 and table.estimate.sum() == pytest.approx(2000)
