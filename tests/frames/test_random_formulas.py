"""Seeded properties of random formulas."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import likelihax as lhx
from tests.cases import close, quietly

N, NORMAL = 70, lhx.GLM("gaussian")
NUMBERS = ["{}", "center({})", "scale({})", "standardize({})", "log({})", "I({}**2)", "poly({}, 2)", "bs({}, df=4)"]
NUMBERS += ["bs({}, df=3, degree=1, include_intercept=True)", "cr({}, df=3, constraints='center')", "cc({}, df=3)"]
NUMBERS += ["center(log({}))", "scale(bs({}, df=3, degree=2))", "poly({}, 2, raw=True)", "I({} > 3)"]
CATEGORIES = ["{}", "C({})", "C({}, contr.sum)", "C({}, contr.helmert)", "C({}, contr.poly)", "C({}, contr.SAS)"]
SEEDS = pytest.mark.parametrize("seed", range(30))


def draw(seed, gaps=False):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.uniform(1, 6, N), "k": rng.integers(1, 30, N), "y": rng.normal(size=N)})
    frame = frame.assign(g=rng.choice(list("abc"), N), h=rng.choice(["no", "yes"], N), w=rng.integers(0, 4, N))
    factors = [rng.choice(NUMBERS).format(name) for name in "xk"] + [
        rng.choice(CATEGORIES).format(name) for name in "gh"
    ]
    terms = [rng.choice([":", ":", "*"]).join(rng.choice(factors, rng.integers(1, 4), False)) for _ in range(3)]
    if gaps:
        frame = frame.mask((rng.random(frame.shape) < 0.03) & (frame.columns != "w"))
    return f"y ~ {rng.choice(['0', '1', '1'])} + {' + '.join(terms)}", frame, rng


def fit(formula, frame, **options):
    """Under a ridge the fit depends on every centre, scale and knot, and not only on what the columns span."""
    with quietly():
        return lhx.fit_frame(NORMAL, formula, frame, missing="drop", penalty=lhx.ridge(30.0), **options)


def assert_same(one, other):
    assert one.result.names == other.result.names and one.result.converged
    close(one.result.params.coef, other.result.params.coef, 1e-7)


@SEEDS
def test_the_matrix_is_formulaics(seed):
    formula, frame, _ = draw(seed)
    fitted, expected = fit(formula, frame), formulaic.model_matrix(formula, frame.astype({"k": float})).rhs
    expected = expected.drop(columns="Intercept", errors="ignore")
    assert fitted.result.names[: expected.shape[1]] == tuple(f"coef[{name}]" for name in expected)
    close(fitted.data(frame)[0][0], expected.to_numpy(float), 1e-11, 1e-11)


@SEEDS
def test_weights_are_repeated_rows(seed):
    formula, frame, _ = draw(seed, gaps=True)
    assert_same(fit(formula, frame, weights="w"), fit(formula, frame.loc[frame.index.repeat(frame.w)]))


@SEEDS
def test_the_order_of_rows_and_the_kind_of_frame_change_nothing(seed):
    formula, frame, rng = draw(seed, gaps=True)
    shuffled = frame.iloc[rng.permutation(N)]
    for other in (shuffled, pl.from_arrow(pa.Table.from_pandas(shuffled, preserve_index=False))):
        assert_same(fit(formula, frame, weights="w"), fit(formula, other, weights="w"))


@SEEDS
def test_predicting_some_rows_is_selecting_from_all_even_after_saving(seed, tmp_path):
    formula, frame, rng = draw(seed)
    fitted = fit(formula, frame)
    lhx.save(tmp_path / "fit.npz", fitted)
    whole = fitted.predict(frame)
    for rows in (rng.choice(N, 1), rng.choice(N, 5), np.flatnonzero(frame.g == "b"), []):
        close(lhx.load(tmp_path / "fit.npz").predict(frame.iloc[rows]), whole[rows], 1e-10)
