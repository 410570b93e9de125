import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import likelihax as lhx
from tests.cases import D8, SEPARATED, assert_d8, close, logistic_data, same, status
from tests.models.test_contract import COUNTS, LABELS, MODELS, REAL, VARIANTS, WEIGHTS, fitted


class Chunks:
    """The data, cut at these rows, with a count of the passes."""

    def __init__(self, data, cuts):
        self.data, self.spans, self.passes = data, list(zip([0, *cuts], [*cuts, None], strict=True)), 0

    def __call__(self):
        self.passes += 1
        for span in self.spans:
            if hasattr(self.data, "owners"):
                rows = self.data[slice(*span)]
                yield lhx.sequences(*zip(*rows, strict=True)) if self.data.labels is not None else lhx.sequences(rows)
            else:
                yield jax.tree.map(lambda leaf: leaf[slice(*span)], self.data)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in {*VARIANTS, "cox"}])
def test_a_stream_gives_the_fit_in_memory(name):
    model, data = MODELS[name]
    chunks = Chunks(data, [40, 41, 70])
    same(lhx.fit_stream(model, None, chunks, weights=WEIGHTS), fitted(name), rtol=1e-6)
    assert (chunks.passes == 1) == (name in ("hmm given its states",) or fitted(name).steps == 0)


def test_risk_sets_are_never_cut_into_chunks():
    model, data = MODELS["cox"]
    for call in (
        lambda: lhx.fit_stream(model, None, Chunks(data, [40])),
        lambda: lhx.fit(model, None, data, chunk_size=40),
        lambda: lhx.fit(model, None, data, method=lhx.minibatch(optax.sgd(0.1), 10)),
    ):
        with pytest.raises(ValueError, match="takes the rows apart"):
            call()


def test_newton_takes_one_pass_a_step_from_a_sample():
    data = logistic_data(0, 140_000)
    chunks = Chunks(data, [0, 50_000, 50_000, 139_999])
    result = lhx.fit_stream(lhx.Logistic(), None, chunks)
    same(result, lhx.fit(lhx.Logistic(), None, data))
    assert chunks.passes <= 5 < result.steps


def test_frames_whose_dtypes_change_and_a_failing_verdict():
    def frames(x, y):
        return lambda: [(pd.DataFrame({"dose": x[:4].astype(int)}), y[:4] > 0), (pd.DataFrame({"dose": x[4:]}), y[4:])]

    result = lhx.fit_stream(lhx.Logistic(), None, frames(*D8))
    assert_d8(result)
    assert result.names == ("coef[dose]", "intercept")
    close(lhx.fit_stream(lhx.Logistic(), None, frames(D8[0] / 2, D8[1])).params.coef, 2 * 2.197225, 2e-6)
    with pytest.warns(lhx.FitWarning, match=r"(?s)UNBOUNDED.*coef\[dose\]"):
        lhx.fit_stream(lhx.Logistic(), None, frames(*SEPARATED))


def test_classes_that_come_late_in_sparse_chunks():
    order = np.argsort(-LABELS, kind="stable")
    X, y = scipy.sparse.csr_array(COUNTS[order]), LABELS[order]
    model = lhx.NaiveBayes(lhx.Multinomial())
    same(lhx.fit_stream(model, None, Chunks((X, y), [30, 60])), lhx.fit(model, None, (X, y)))


def test_gaps_that_come_late_are_integrated_out():
    X = REAL.copy()
    X[3], X[80, 0], X[85, 1] = np.nan, np.nan, np.nan
    model = lhx.MultivariateGaussian(missing=True)
    same(lhx.fit_stream(model, None, Chunks(X, [30, 60])), lhx.fit(model, None, X), rtol=1e-6)


def test_rows_that_depend_on_each_other_keep_their_chunks():
    def autoregression(slope, x):
        return -jnp.sum((x[1:] - slope * x[:-1]) ** 2) / 2

    def series():
        return (jax.random.normal(jax.random.key(length), (length,)).cumsum() for length in (30, 17, 30))

    products, squares = sum(np.array([x[1:] @ x[:-1], x[:-1] @ x[:-1]]) for x in series())
    result = lhx.fit_stream(autoregression, 0.0, series)
    close([result.params, result.stderr], [products / squares, squares**-0.5], 1e-9)
    with pytest.raises(ValueError, match="over 8 shapes.*chunk_size"):
        lhx.fit_stream(autoregression, 0.0, lambda: map(np.ones, range(2, 11)))


@pytest.mark.parametrize("method", ["lbfgs", lhx.minibatch(optax.sgd(0.3), 20)], ids=["lbfgs", "minibatch"])
def test_gradient_methods_with_weights_for_each_chunk(method):
    x, weights = np.sort(REAL[:, 0]), Chunks(WEIGHTS, [45])
    result = lhx.fit_stream(
        lambda mean, x: -((x - mean) ** 2) / 2, 0.0, Chunks(x, [45]), weights=weights, method=method, chunk_size=64
    )
    assert status(result) == "CONVERGED"
    close([result.params, result.stderr], [np.average(x, weights=WEIGHTS), WEIGHTS.sum() ** -0.5])


def test_a_stream_that_changes_or_breaks_is_an_error():
    def later(then):
        passes = iter([lambda: [D8]] * 2)
        return lambda: next(passes, then)()

    for then in (lambda: [], lambda: [(D8[0] + 1, D8[1])], lambda: [(np.zeros(9), np.zeros(9))]):
        with pytest.raises(ValueError, match="other rows in a later pass"):
            lhx.fit_stream(lhx.Logistic(), None, later(then))
    with pytest.raises(ZeroDivisionError):
        lhx.fit_stream(lhx.Logistic(), None, later(lambda: 1 / 0))


@pytest.mark.parametrize(
    ("chunks", "options", "message"),
    [
        (iter([D8]), {}, "must be a function"),
        (list, {}, "no rows"),
        (lambda: [D8, ([0, np.nan], [0, 1])], {}, "In chunk 1: X holds NaN at row 1"),
        (lambda: [D8, (np.eye(2), [0, 1])], {}, "In chunk 1: it differs"),
        (lambda: [(pd.DataFrame(np.eye(2), columns=list(c)), [0, 1]) for c in ("ab", "ba")], {}, "same columns"),
        (lambda: [D8], {"weights": np.ones(9)}, "more weights"),
        (lambda: [D8, D8], {"weights": np.ones(9)}, "In chunk 1: weights has shape"),
        (lambda: [D8], {"penalty": lhx.firth()}, "use ridge"),
    ],
)
def test_bad_streams_name_their_cause(chunks, options, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_stream(lhx.Logistic(), None, chunks, **options)
