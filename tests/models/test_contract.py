"""What every model promises. A new model needs one line in MODELS."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.densities.families import FAMILIES
from likelihax.engine.hooks import is_in_numpy
from likelihax.engine.pipeline.passes import first_pass
from likelihax.engine.setup.arguments import make_problem
from likelihax.support.trees import trace
from tests.cases import close, flat, two_derivatives

RNG = np.random.default_rng(0)
N = 90
LABELS = np.arange(N) % 3
REAL = RNG.normal(size=(N, 2)) @ [[1, 0.5], [0, 2]] + LABELS[:, None]
BINARY = (RNG.random((N, 2)) < 0.3 + 0.2 * LABELS[:, None]).astype(float)
CODES = RNG.integers([3, 2], size=(N, 2)).astype(float)
COUNTS = RNG.poisson(2.0 + np.outer(LABELS, [0, 1, 2])).astype(float)
POSITIVE = RNG.gamma(3.0, 1 + LABELS[:, None] / [1, 2])
SPREAD_COUNTS = RNG.poisson(RNG.gamma(2.0, np.exp(0.3 * REAL[:, 0])))
MIXED = np.column_stack([BINARY[:, 0], POSITIVE[:, 0], CODES[:, 0], REAL[:, 0]])
PARTS = [(3, lhx.Gaussian()), (0, lhx.Bernoulli()), (1, lhx.Gamma()), (2, lhx.Categorical(3))]
APART = REAL + 4 * LABELS[:, None]
PATHS = [np.cumsum(RNG.choice(3, size=length, p=[0.6, 0.3, 0.1])) % 3 for length in 1 + np.arange(N) % 7]
STEPS = [RNG.normal(size=(len(path), 2)) + path[:, None] for path in PATHS]


def linear_features(x, y):
    return jnp.outer(y == jnp.arange(1, 3), jnp.append(x, 1)).ravel()


RESPONSES = {
    **dict.fromkeys(["gaussian", "student_t"], REAL[:, 1] + RNG.standard_t(2, N)),
    **dict.fromkeys(
        ["lognormal", "weibull", "loglogistic", "exponential", "gamma", "inverse_gaussian"], POSITIVE[:, 0]
    ),
    **dict.fromkeys(["poisson", "negative_binomial"], SPREAD_COUNTS),
    "binomial": BINARY[:, 0],
    "beta": POSITIVE[:, 0] / POSITIVE.sum(axis=1),
}
WITH_ZEROS = RNG.poisson(RNG.gamma(3.0, 2 * np.exp(0.3 * REAL[:, 0]))) * (RNG.random(N) < 0.7)
MODELS = {
    **{f"{name} regression": (lhx.Regression(name), (REAL, y)) for name, y in RESPONSES.items()},
    **{
        f"{wrap.__name__} regression": (lhx.Regression(wrap("negative_binomial")), (REAL, WITH_ZEROS))
        for wrap in (lhx.zero_inflated, lhx.hurdle)
    },
    "truncated regression": (lhx.Regression(lhx.truncated("gaussian", low=0)), (REAL, POSITIVE[:, 0] + 1)),
    "censored regression": (
        lhx.Regression("weibull"),
        ({"scale": REAL, "shape": BINARY}, lhx.censored(POSITIVE[:, 0], LABELS * 1.0 != 1)),
    ),
    "cox": (lhx.Cox(), (REAL, lhx.censored(COUNTS[:, 0] * 1.0, LABELS * 1.0 != 1))),
    "ordinal": (lhx.Ordinal(n_classes=3), (REAL, LABELS)),
    "logistic": (lhx.Logistic(), (REAL, BINARY[:, 0])),
    "logistic without intercept": (lhx.Logistic(intercept=False), (REAL, BINARY[:, 0])),
    "softmax": (lhx.Softmax(n_classes=3), (REAL, LABELS)),
    "maxent": (lhx.MaxEnt(linear_features, 3), (REAL, LABELS)),
    "gamma glm": (lhx.GLM("gamma"), (REAL, POSITIVE[:, 0])),
    "negative binomial glm": (lhx.GLM("negative_binomial"), (REAL, SPREAD_COUNTS)),
    "blend": (lhx.blend(lhx.GDA("tied_diag", n_classes=3), 0.5), (REAL, LABELS)),
    **{f"gda {kind}": (lhx.GDA(kind, n_classes=3), (REAL, LABELS)) for kind in ("full", "tied", "diag", "tied_diag")},
    "gaussian nb": (lhx.NaiveBayes(lhx.Gaussian(), n_classes=3), (REAL, LABELS)),
    "bernoulli nb": (lhx.NaiveBayes(lhx.Bernoulli(), n_classes=3), (BINARY, LABELS)),
    "categorical nb": (lhx.NaiveBayes(lhx.Categorical([3, 2]), n_classes=3), (CODES, LABELS)),
    "multinomial nb": (lhx.NaiveBayes(lhx.Multinomial(), n_classes=3), (COUNTS, LABELS)),
    "mixed nb": (lhx.NaiveBayes(lhx.Columns(PARTS), n_classes=3), (MIXED, LABELS)),
    "mixture": (lhx.Mixture(lhx.Gaussian(), 3), APART),
    "semi-supervised": (
        lhx.semi_supervised(lhx.GDA("diag", n_classes=3)),
        (REAL, np.where(np.arange(N) < 45, LABELS, -1)),
    ),
    "hmm": (
        lhx.HMM(lhx.Gaussian(), 2),
        lhx.sequences([x[:, 0] + 4 * (y > 0) for x, y in zip(STEPS, PATHS, strict=True)]),
    ),
    "hmm given its states": (lhx.HMM(lhx.Gaussian(), 3), lhx.sequences(STEPS, PATHS)),
    "crf": (lhx.CRF(3), lhx.sequences(STEPS, PATHS)),
    "poisson": (lhx.Poisson(), COUNTS),
    "exponential": (lhx.Exponential(), POSITIVE),
    "gamma": (lhx.Gamma(), POSITIVE),
    "columns": (lhx.Columns([(1, lhx.Poisson()), (0, lhx.Exponential())]), COUNTS[:, :2]),
    "gaussian": (lhx.Gaussian(), REAL),
    "multivariate gaussian": (lhx.MultivariateGaussian(), REAL),
    "bernoulli": (lhx.Bernoulli(), BINARY),
    "categorical": (lhx.Categorical([3, 2]), CODES),
    "multinomial": (lhx.Multinomial(), COUNTS),
}
# A whole fit is compiled once for each structure. These differ from another only in their rows' formulas.
VARIANTS = {f"{name} regression" for name in [*RESPONSES, "hurdle"] if name not in ("gaussian", "negative_binomial")}
VARIANTS |= {"gda tied", "gda diag", "poisson", "exponential", "gaussian", "bernoulli", "categorical", "multinomial"}
# "mixed nb", "gda full" and "truncated regression" hold the densities of these.
VARIANTS |= {"gaussian nb", "bernoulli nb", "gamma", "multivariate gaussian", "gaussian regression"}
SPARE = [7, 14]  # Like row 0, these are sequences of one step.
WEIGHTS = 1.0 + (np.arange(N) == 0) - np.isin(np.arange(N), SPARE)


@pytest.fixture(params=MODELS)
def case(request):
    return *MODELS[request.param], fitted(request.param)


@functools.cache
def fitted(name):
    model, data = MODELS[name]
    return lhx.fit(model, None, data, weights=WEIGHTS)


def weighted(model, data):
    """A risk set holds the weights of other rows."""
    return model.prepare(data, WEIGHTS) if isinstance(model, lhx.Cox) else data


def test_every_public_model_is_covered():
    public = {value for value in vars(lhx).values() if isinstance(value, type) and hasattr(value, "init")}
    assert RESPONSES.keys() == FAMILIES.keys()
    assert public <= {type(model) for model, _ in MODELS.values()}


@jax.jit
def rows_and_gradients(model, params, data):
    rows, pull_back = jax.vjp(lambda params: jax.vmap(model)(params, data), params)
    return rows, pull_back(jnp.ones_like(rows))


def test_shapes_jit_vmap_and_gradients(case):
    model, data, result = case
    assert result.status == lhx.Status.CONVERGED
    chex.assert_trees_all_equal_shapes(result.params, result.stderr, result.flagged, model.init(data))
    rows = model(result.params, data)
    chex.assert_shape(rows, (N,))
    close(model(result.params, weighted(model, data)) @ WEIGHTS, result.loglik, 1e-9)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (result.params, data))
    mapped, gradients = rows_and_gradients(model, *stacked)
    close(mapped, [rows, rows], 1e-12)
    chex.assert_tree_all_finite(gradients)
    if hasattr(model, "predict_proba"):
        proba = model.predict_proba(result.params, data[0])
        close(proba.sum(axis=1), np.ones(N), 1e-12)
        assert model.predict(result.params, data[0]).tolist() == proba.argmax(axis=1).tolist()


def as_frames(data, order):
    """With X as a frame whose columns are called a, b, ..., and are in this order. None if X has a single column."""
    if hasattr(data, "owners"):
        steps = as_frames(data.steps, order)
        return None if steps is None else lhx.sequences(steps, data.labels, lengths=np.bincount(data.owners))
    if isinstance(data, tuple):
        return as_frames(data[0], order), *data[1:]
    if isinstance(data, dict):
        return {name: as_frames(x, order) for name, x in data.items()}
    return pd.DataFrame(data, columns=list("abcd"[: data.shape[1]])).iloc[:, order] if data.ndim == 2 else None


def questions(model, data):
    """Each public method that takes rows, as a function of the parameters."""
    X = data[0] if isinstance(data, tuple) else data
    arguments = {"__call__": data, "deviance": data, "expectations": data, "posterior": data, "decode": data}
    arguments |= dict.fromkeys(["predict", "predict_proba", "entropy"], X)
    return [
        functools.partial(lambda ask, rows, params: ask(params, rows), getattr(model, name), rows)
        for name, rows in arguments.items()
        if hasattr(model, name)
    ]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "hmm"])
def test_a_frame_is_read_by_the_names_that_were_fitted(name):
    model, data = MODELS[name]
    params = lhx.fit(model, None, as_frames(data, slice(None)), weights=WEIGHTS).params
    assert jax.tree.structure(params) == jax.tree.structure(fitted(name).params)
    reversed_columns = as_frames(data, slice(None, None, -1))
    for by_position, by_name in zip(questions(model, data), questions(model, reversed_columns), strict=True):
        close(flat(by_name(params)), flat(by_position(params)), 1e-12)


def test_no_method_is_still_reading_its_arrays_when_it_returns(case, monkeypatch):
    """Work on so few rows is over at once, so the test is that it was waited for."""
    model, data, result = case
    waited = []
    monkeypatch.setattr(jax, "block_until_ready", lambda answer: waited.append(answer) or answer)
    for question in questions(model, data):
        assert question(result.params) is waited[-1]


def test_weight_two_is_the_row_twice_and_weight_zero_removes_nan(case):
    model, data, result = case
    spare = np.searchsorted(data.owners, SPARE) if hasattr(data, "owners") else SPARE

    def refill(leaf):
        leaf = np.array(leaf)
        leaf[spare[0]], leaf[spare[1]] = leaf[0], np.nan if leaf.dtype.kind == "f" else -99
        return leaf

    refilled = jax.tree.map(refill, data)
    if hasattr(data, "owners"):
        refilled = dataclasses.replace(refilled, owners=data.owners)
    repeated = lhx.fit(model, None, refilled, weights=np.arange(N) != SPARE[1])
    fields = [(fit.params, fit.cov, fit.loglik, fit.n_obs) for fit in (repeated, result)]
    chex.assert_trees_all_close(*fields, rtol=1e-7, atol=1e-12)


def in_float32(data, arrange=lambda leaf: leaf):
    rounded = jax.tree.map(lambda leaf: arrange(leaf).astype(np.float32), data)
    return dataclasses.replace(rounded, owners=rounded.owners.astype(int)) if hasattr(data, "owners") else rounded


@pytest.mark.parametrize("name", sorted(VARIANTS))
def test_a_variant_is_traced_in_float32(name):
    model, data = MODELS[name]
    outcome = trace(first_pass, make_problem(model, None, in_float32(data), weights=WEIGHTS))[1]
    chex.assert_type([outcome.theta, outcome.cov, outcome.loglik], jnp.float32)


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [(name, None) for name in MODELS if is_in_numpy(MODELS[name][0])]
    + [(name, 2) for name in MODELS if name not in VARIANTS],
)
def test_float32_in_a_batch(name, batch_size):
    """Without a `batch_size`, NumPy fits the members in turn."""
    (model, data), result = MODELS[name], fitted(name)
    stacked = in_float32(data, lambda leaf: np.stack([leaf, leaf]))
    rounded = lhx.fit_batch(model, None, stacked, weights=np.stack([WEIGHTS, WEIGHTS]), batch_size=batch_size)[1]
    assert rounded.status == lhx.Status.CONVERGED
    chex.assert_type(jax.tree.leaves((rounded.params, rounded.stderr, rounded.loglik)), jnp.float32)
    chex.assert_trees_all_close((rounded.params, rounded.stderr), (result.params, result.stderr), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("blend", "crf", "ordinal")])
def test_shortcuts_match_automatic_differentiation(name):
    model, data = MODELS[name]
    problem = make_problem(model, None, data)
    model, layout = problem.model, problem.layout
    theta = layout.ravel(model.init(data))
    theta = theta + 0.3 + np.sin(np.arange(len(theta))) / 9 if hasattr(model, "derivatives") else theta

    @jax.jit
    def both_ways(theta):
        def derivatives(total):
            return two_derivatives(total, theta)[1:]

        def by_rows(theta):
            return model(layout.unravel(theta), weighted(model, data)) @ WEIGHTS

        if hasattr(model, "derivatives"):
            plain, point = derivatives(by_rows), (layout.unravel(theta), data, WEIGHTS)
            return (*plain, jnp.diag(plain[1])), (*model.derivatives(*point), layout.ravel(model.curvatures(*point)))
        if getattr(model, "hidden", False):  # Fisher's identity: the score is that of the expected statistics.
            params = layout.unravel(theta)
            loglik, expected = model.expect(params, data, WEIGHTS, model.statistics(data, WEIGHTS))
            total = getattr(model, "model", model).total
            score = jax.grad(lambda theta: total(layout.unravel(theta), expected))(theta)
            return jax.value_and_grad(by_rows)(theta), (loglik, score)
        statistics = model.statistics(data, WEIGHTS)
        return derivatives(by_rows), derivatives(lambda theta: model.total(layout.unravel(theta), statistics))

    chex.assert_trees_all_close(*both_ways(theta), rtol=1e-9, atol=1e-9)


def test_the_parameters_are_recovered_from_a_sample(case):
    model, data, result = case
    key, n = jax.random.key(0), 20_000
    if isinstance(model, lhx.HMM):
        sample = model.sample(result.params, key, [10] * (n // 10), labels=data.labels is not None)
    elif isinstance(model, lhx.CRF):
        sample = model.sample(result.params, key, lhx.sequences(STEPS * 40))
    elif isinstance(model, lhx.Cox):
        X = np.resize(data[0], (n, 2))
        sample = X, jax.random.exponential(key, (n,)) / model.predict(result.params, X)
    elif hasattr(result.params, "coef") or isinstance(model, lhx.Regression):
        X = jax.tree.map(lambda x: np.resize(x, (n, 2)), data[0])
        sample = X, model.sample(result.params, key, X)
    else:
        sample = model.sample(result.params, key, n, **({"trials": 7} if "Multinomial(" in repr(model) else {}))
    again = lhx.fit(model, None, sample)
    assert (np.abs(flat(again.params) - flat(result.params)) <= 4 * flat(again.stderr)).all()
