import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import likelihax as lhx
from tests.cases import D8, G4, LINE, assert_d8, close, compilations, logistic, normal

X, Y = D8
FORMS = {
    "lists": (X.astype(int).tolist(), Y.astype(int).tolist()),
    "booleans": (X == 1, Y == 1),
    "bytes": (X.astype(np.uint8)[:, None], Y.astype(np.int8)),
    "objects": (X.astype(object), tuple(Y)),
    "pandas": (pd.DataFrame({"x": X}).astype("Int64"), pd.Series(Y == 1, dtype="boolean")),
    "polars": (pl.DataFrame({"x": X == 1}), pl.Series(Y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_have_it(form):
    result = lhx.fit(lhx.Logistic(), None, FORMS[form])
    assert_d8(result)
    assert result.names[0] == ("coef[x]" if form in ("pandas", "polars") else "coef[0]")


def test_a_frame_alone_is_a_dict_of_columns():
    result = lhx.fit(lambda p, frame: logistic(p, (frame["x"], frame["y"])), LINE, pd.DataFrame({"x": X, "y": Y}))
    close(result.params["slope"], 2.197225)


def fit_d8(data=D8, params=None, **options):
    return lhx.fit(lhx.Logistic(), params, data, **options)


def total(p, x):
    return normal(p, x).sum()


START = {"mean": 0, "var": 1}
BAD = {
    "-1 at row 0.*0 and 1.*np.unique": lambda: fit_d8((X, 2 * Y - 1)),
    "2 at row 3.*0 and 1": lambda: fit_d8((X, Y + 1)),
    "text 'no' at row 0": lambda: fit_d8((X, np.where(Y, "yes", "no"))),
    "np.ravel": lambda: fit_d8((X, Y[:, None])),
    "8 rows but y has 7": lambda: fit_d8((X, Y[1:])),
    "pair": lambda: fit_d8(X),
    "no rows": lambda: fit_d8((X[:0], Y[:0])),
    "different lengths": lambda: fit_d8(([[1, 2], [3]], [0, 1])),
    "NaN at row 1, column 'b'": lambda: fit_d8((pd.DataFrame({"a": [1, 2], "b": pd.array([True, None])}), [0, 1])),
    "column 'a' of X holds the text '1'": lambda: fit_d8((pd.DataFrame({"a": ["1", "2"]}), [0, 1])),
    "NaN at row 2": lambda: fit_d8((np.ma.array(X, mask=np.arange(8) == 2), Y)),
    "different pandas indexes": lambda: fit_d8((pd.DataFrame(X), pd.Series(Y)[::-1])),
    "-1 at row 0. Weights": lambda: fit_d8(weights=X - 1),
    "Every weight is 0": lambda: fit_d8(weights=0 * X),
    "one weight each": lambda: fit_d8(weights=[1, 2]),
    "Did you mean 'coef'": lambda: fit_d8(constraints={"coeff": lhx.positive()}),
    "no entry '3'": lambda: fit_d8(constraints={"coef[3]": lhx.positive()}),
    "map paths to calls": lambda: fit_d8(constraints={"coef": lhx.positive}),
    "one distinct label": lambda: fit_d8(names={"coef": ["a", "b"]}),
    "does not match this model": lambda: fit_d8(params={"w": 0.0}),
    "method must be": lambda: fit_d8(method="irls"),
    "model has none": lambda: fit_d8(method="closed_form"),
    "proximal": lambda: fit_d8(penalty=lhx.lasso(1), method="lbfgs"),
    "at least 0": lambda: lhx.ridge(-1),
    'over="penalty"': lambda: fit_d8(penalty=lhx.ridge([1, 2])),
    "no probabilities": lambda: fit_d8(penalty=lhx.pseudocounts(1)),
    "too large": lambda: fit_d8((np.zeros((2, 6000)), [0, 1]), method="newton"),
    "no row of class 0": lambda: lhx.fit(lhx.GDA(), None, (X, Y + 1)),
    "0.5 at row 3": lambda: lhx.fit(lhx.GDA(), None, (X, Y / 2)),
    "at most 10,000": lambda: lhx.fit(lhx.GDA(), None, (X, Y * 1e9)),
    "n_classes=": lambda: jax.jit(lambda y: lhx.fit(lhx.GDA(), None, (X, y)))(Y),
    "2 at row 4, column 0.*Bernoulli": lambda: lhx.fit(lhx.NaiveBayes(lhx.Bernoulli()), None, (2 * X, Y)),
    "-1 at row 4, column 0": lambda: lhx.fit(lhx.Multinomial(), None, -X),
    "starts var at -1": lambda: lhx.fit(normal, {"mean": 0, "var": -1}, X, constraints={"var": lhx.positive()}),
    "has no init": lambda: lhx.fit(normal, None, X),
    r"returned \(8, 8\)": lambda: lhx.fit(logistic, LINE, (X, Y[:, None])),
    "weights= needs one term for each row": lambda: lhx.fit(total, START, G4[0], weights=[1, 1, 1, 1]),
    "one entry for each fit": lambda: lhx.fit_batch(lhx.Logistic(), None, (X, np.stack([Y, Y]))),
    "over must be": lambda: lhx.fit_batch(lhx.Logistic(), None, D8, over="rows"),
    "no array was given": lambda: lhx.fit_batch(lhx.Logistic(), None, D8, over="weights"),
    "same columns": lambda: lhx.pad([np.zeros((2, 2)), np.zeros((3, 1))]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_anything_compiles(message):
    with compilations() as compiled, pytest.raises(ValueError, match=message):
        BAD[message]()
    assert not compiled
