"""What must hold for any data. The shapes are fixed, so that each property compiles once."""

import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import likelihax as lhx
from likelihax.engine.setup.arguments import make_problem
from likelihax.frames.naming import with_names
from tests.cases import close, flat, quietly, same

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

N = 60
MODELS = {"logistic": lhx.Logistic(), "gda": lhx.GDA("full", shrinkage=0.1)}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
counts = arrays(int, N, elements=st.integers(0, 2), fill=st.nothing())


@st.composite
def data_sets(draw):
    """The first six rows put both classes on three points, so no set is separated or degenerate."""
    rng, slope = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.floats(-3, 3))
    X = rng.standard_t(draw(st.sampled_from([2, 30])), size=(N, 2))
    y = (rng.logistic(size=N) < slope * X[:, 0]).astype(int)
    X[:6], y[:6] = np.repeat([[0, 0], [1, 0], [0, 1]], 2, axis=0), [0, 1] * 3
    return X, y


def fit(model, data, weights=None):
    return lhx.fit(model, None, data, weights=np.ones(len(data[1])) if weights is None else weights)


@each_model
@given(data_sets(), st.permutations(range(N)))
def test_row_order(model, data, order):
    same(fit(model, [array[order] for array in data]), fit(model, data), rtol=1e-6)


@each_model
@given(data_sets(), arrays(float, 2, elements=st.floats(-8, 8)), arrays(float, 2, elements=st.floats(-1e4, 1e4)))
def test_column_units(model, data, exponents, shifts):
    (X, y), moved = data, (data[0] + shifts) * 10**exponents
    plain, rescaled = fit(model, data), fit(model, (moved, y))
    assert rescaled.status == plain.status
    close(model.predict_proba(rescaled.params, moved), model.predict_proba(plain.params, X), 1e-8)


@each_model
@given(data_sets(), counts)
def test_weights_against_padded_repeats(model, data, weights):
    weights[:6] = 1
    rows = np.repeat(np.arange(N), weights)
    (X, y), padding = lhx.pad([[array[rows] for array in data], [np.repeat(array, 2, axis=0) for array in data]])
    X[0, len(rows) :] = np.nan
    same(fit(model, (X[0], y[0]), padding[0]), fit(model, data, weights), rtol=1e-6)


@each_model
@given(st.lists(st.tuples(data_sets(), st.integers(6, N)), min_size=2, max_size=2), data_sets())
def test_a_padded_batch_against_single_fits(model, shortened, whole):
    sets = [[array[:length] for array in data] for data, length in [*shortened, (whole, N)]]
    data, weights = lhx.pad(sets)
    for member, (own, length) in zip(
        lhx.fit_batch(model, None, data, weights=weights), [*shortened, (whole, N)], strict=True
    ):
        same(member, fit(model, own, np.arange(N) < length), rtol=1e-6)


@each_model
@given(data_sets())
def test_relabelled_classes(model, data):
    X, y = data
    plain, swapped = fit(model, data), fit(model, (X, 1 - y))
    close(swapped.loglik, plain.loglik, 1e-9)
    close(model.predict_proba(swapped.params, X)[:, ::-1], model.predict_proba(plain.params, X), 1e-9)


CONSTRAINED = {
    "positive": (lhx.positive(), np.ones(3), lambda x: (x > 0).all()),
    "interval": (lhx.interval(-2, 5), np.ones(3), lambda x: ((x > -2) & (x < 5)).all()),
    "simplex": (lhx.simplex(0), np.full((2, 3), 0.5), lambda x: (x > 0).all() and np.allclose(x.sum(axis=0), 1)),
    "sum_to_zero": (lhx.sum_to_zero(), np.zeros(4), lambda x: abs(x.sum()) < 1e-12),
    "ordered": (lhx.ordered(), np.arange(3.0), lambda x: (np.diff(x) > 0).all()),
    "positive_definite": (lhx.positive_definite(), np.eye(2), lambda x: (np.linalg.eigvalsh(x) > 0).all()),
}


@pytest.mark.parametrize(("constraint", "start", "holds"), CONSTRAINED.values(), ids=CONSTRAINED)
@given(arrays(float, 3, elements=st.floats(-4, 4)))
def test_constraint_round_trips(constraint, start, holds, u):
    transform = make_problem(lambda p, _: p.sum(), start, None, constraints=constraint).transform
    theta = transform.to_natural(u, start.ravel())
    assert holds(np.reshape(theta, start.shape))
    close(transform.to_free(theta, start.ravel()), u, 1e-8)


PARTS = [lhx.Gaussian(missing=True), lhx.MultivariateGaussian(tied=True), lhx.MultivariateGaussian(), lhx.Gamma()]
PARTS += [lhx.Bernoulli(), lhx.Categorical(3), lhx.Multinomial(), lhx.Poisson(), lhx.Exponential()]
EVERY_DENSITY = lhx.NaiveBayes(lhx.Columns([([2 * j, 2 * j + 1], part) for j, part in enumerate(PARTS)]), n_classes=3)


@jax.jit
def merged_and_whole(data, one, other):
    statistics = functools.partial(EVERY_DENSITY.statistics, data)
    nothing = jax.tree.map(jax.numpy.zeros_like, statistics(one))
    return functools.reduce(EVERY_DENSITY.merge, [nothing, statistics(one), statistics(other)]), statistics(one + other)


@given(st.integers(0, 2**32), counts, st.integers(0, N))
def test_merged_statistics_against_whole_ones(seed, weights, cut):
    rng, y = np.random.default_rng(seed), np.arange(N) // 20
    X = np.hstack([1e3 + rng.normal(size=(N, 6)), rng.gamma(2, size=(N, 2)), rng.integers(2, size=(N, 10))])
    X[1::7, 0], weights[::20] = np.nan, 1
    first = np.arange(N) < cut
    merged, whole = merged_and_whole((X, y), 1.0 * weights * first, 1.0 * weights * ~first)
    chex.assert_trees_all_close(merged, whole, rtol=1e-9, atol=1e-9)


@given(data_sets(), st.lists(st.text(), min_size=2, max_size=2, unique=True), st.floats(0, 1e6), st.booleans())
def test_saving_and_loading(tmp_path_factory, data, names, strength, spoiled):
    with quietly():
        result = lhx.fit(lhx.Logistic(), None, data, penalty=lhx.ridge(strength), max_steps=1 if spoiled else 99)
    path = tmp_path_factory.getbasetemp() / "property.npz"
    result = with_names(result, {"coef": names})
    lhx.save(path, result)
    loaded = lhx.load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(result) and flat(loaded).tobytes() == flat(result).tobytes()
