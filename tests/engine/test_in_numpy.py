"""A small fit of a built-in model compiles nearly nothing, and its derived derivatives are the automatic ones."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.engine.objective.objective import Objective
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.run import route
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.support.execution.control import in_numpy, on_host
from tests.cases import D8, close, compilations, flat, logistic_data, quietly, same, status, two_derivatives
from tests.models.test_contract import APART, BINARY, COUNTS, LABELS, MODELS, POSITIVE, REAL, WEIGHTS

GAPS = np.where(np.random.default_rng(0).random(REAL.shape) < 0.1, np.nan, REAL)
CASES = {name: (model, data, {}) for name, (model, data) in MODELS.items() if getattr(model, "in_numpy", False)}
CASES |= {
    "shrunk gda": (lhx.GDA("full", 0.3), (REAL, LABELS), {}),
    "shrunk gaussian with gaps": (lhx.Gaussian(0.3, missing=True), GAPS, {}),
    "shrunk mixture": (lhx.Mixture(lhx.MultivariateGaussian(0.1, tied=True), 3), APART, {}),
    "ridge on a centred intercept": (lhx.Softmax(), (REAL + 5, LABELS), {"penalty": lhx.ridge(2.0, on="")}),
    "held and bounded": (
        lhx.GLM("gaussian"),
        (REAL, POSITIVE[:, 0]),
        {"constraints": {"coef[0]": lhx.fixed(), "coef[1]": lhx.interval(-2, 3)}},
    ),
    "probit with trials": (lhx.GLM("binomial", "probit"), (REAL, (COUNTS[:, 0], COUNTS.sum(axis=1))), {}),
    "cloglog": (lhx.GLM("binomial", "cloglog"), (REAL, BINARY[:, 0]), {}),
    "inverse gaussian": (lhx.GLM("inverse_gaussian", intercept=False), (REAL, POSITIVE[:, 0], REAL[:, 0] / 9), {}),
    "poisson glm": (lhx.GLM("poisson"), (REAL, COUNTS[:, 0]), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_derived_derivatives_are_the_automatic_ones(name):
    model, data, options = CASES[name]
    problem = make_problem(model, None, data, weights=WEIGHTS, **options)
    assert route.suits_numpy(problem)
    theta, size = np.asarray(problem.layout.ravel(problem.model.init(data))), problem.transform.size
    move, *directions = np.random.default_rng(0).normal(size=(3, size)) / 5
    hooks = problem.plan.hooks

    def automatic(problem):
        objective, u = Objective.at(problem, theta)
        value, gradient, information = two_derivatives(objective.value, u + move)
        return [
            value,
            gradient,
            information,
            np.array(directions) @ information,
            jax.jacfwd(objective.natural)(u + move),
            hooks.row_scores and objective.likelihood.scores(u + move),
        ]

    with on_host(np.float64):  # It has no way to run a kernel.
        objective, u = Objective.at(in_numpy(problem), theta)
        objective, u = objective.by_differences() if hooks.hidden else objective, u + move
        derived = [*objective.gradient(u), objective.derivatives(u)[2], objective.products(u, np.array(directions))]
        derived += [objective.jacobian(u), hooks.row_scores and objective.likelihood.scores(u)]
    chex.assert_trees_all_close(derived, jax.jit(lambda: automatic(problem))(), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("constraints", "start"),
    [
        ({"": lhx.positive()}, [1.0, 2]),
        ({"": lhx.interval(-np.inf, 3)}, [1.0, 2]),
        ({"": lhx.interval(0, 3)}, [1.0, 2]),
        ({"": lhx.simplex(), "[0,1]": lhx.fixed()}, [[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]]),
        ({"": lhx.sum_to_zero(0), "[0,1]": lhx.fixed()}, [[1.0, 2], [2, -3], [-3, 1]]),
        ({"": lhx.ordered()}, [[1.0, 2, 4], [-1, 0, 3]]),
        ({"": lhx.positive_definite()}, [np.eye(3) + 1, np.eye(3) + 0.2]),
    ],
)
def test_the_chain_rule_of_each_constraint(constraints, start):
    layout = Layout.of(np.array(start))
    transform = transform_of(Layout(layout.structure, layout.statics, layout.leaves, tuple(constraints.items())))
    anchor, rng = np.ravel(start), np.random.default_rng(0)
    u, gradient = rng.normal(size=transform.size), rng.normal(size=layout.size)
    with on_host(np.float64):
        jacobian, bending = transform.jacobian(u, anchor), transform.bending(u, anchor, gradient)
    close(jacobian, jax.jit(jax.jacfwd(transform.to_natural))(u, anchor), 1e-13)
    close(bending, jax.jit(jax.hessian(lambda u: gradient @ transform.to_natural(u, anchor)))(u), 1e-13)


@pytest.mark.parametrize("name", CASES)
def test_a_fit_in_numpy_is_the_compiled_one_and_leaves_its_data_alone(name, pin):
    model, data, options = CASES[name]
    before = jax.tree.map(np.copy, data)
    assert route.choose(examined(make_problem(model, None, data, weights=WEIGHTS, **options))).in_numpy
    found = lhx.fit(model, None, data, weights=WEIGHTS, **options)
    chex.assert_trees_all_equal(jax.tree.map(np.nan_to_num, data), jax.tree.map(np.nan_to_num, before))
    if name not in MODELS:  # test_stream.py holds the compiled kernels of those to NumPy's.
        pin("over compiled kernels")
        same(found, lhx.fit(model, None, data, weights=WEIGHTS, **options), rtol=1e-6)


def test_a_mixture_far_from_zero_has_the_errors_that_it_has_near_it():
    near, far = (lhx.fit(lhx.Mixture(lhx.Gaussian(), 3), None, APART[:, 0] + offset) for offset in (0, 2.0**33))
    close(flat(far.stderr), flat(near.stderr), 0, 2e-5)


@pytest.mark.parametrize("model", [lhx.Logistic(), lhx.GLM("poisson"), lhx.GLM("negative_binomial")], ids=repr)
def test_a_new_term_name_dtype_or_subset_compiles_nothing(model):
    X, y = logistic_data(1, 3000)
    if isinstance(model, lhx.GLM):
        y = np.random.default_rng(0).negative_binomial(2, 0.4 + y / 5)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, g=np.arange(3000) % 3, twice=2 * X[:, 0])
    null = lhx.fit_frame(model, "y ~ a", frame)
    with compilations() as seen, quietly():
        full = lhx.fit_frame(model, "y ~ a * b + C(g)", frame)
        lhx.fit_frame(model, "y ~ z", frame.rename(columns={"a": "z"}).astype({"y": "int8", "z": "float32"})[:777])
        assert status(lhx.fit_frame(model, "y ~ a + twice", frame).result) == "SINGULAR"
        full.summary(), full.predict(frame[:9]), lhx.lr_test(null.result, full.result)
        fit = full.model, full.result, full.data(frame)[0]
        lhx.sandwich(*fit), lhx.sandwich(*fit, frame.g), lhx.influence(*fit), lhx.profile(*fit, "coef[a]")
    assert not seen


def test_closed_forms_their_predictions_and_a_short_comparison_compile_nothing():
    X, y = logistic_data(2, 131)
    with compilations() as seen:
        for model in (lhx.GDA("tied"), lhx.GDA(shrinkage=0.1), lhx.NaiveBayes(lhx.Gaussian()), lhx.Softmax()):
            params = lhx.fit(model, None, (X, y)).params
            model.predict_proba(params, X), model.predict(params, X, loss=[[0, 1], [2, 0]])
            lhx.compare(X, y, {"model": model}, train_sizes=[50, 90], splits=3)
    assert not seen


def test_hidden_models_compile_only_their_draws_and_their_recursions():
    steps = lhx.sequences([APART[:83, 0]])
    with compilations() as seen:
        model = lhx.Mixture(lhx.Gaussian(), 3)
        model.decode(lhx.fit(model, None, APART[:83]).params, APART)
        model = lhx.HMM(lhx.Gaussian(), 3)
        model.posterior(lhx.fit(model, None, steps).params, steps)
    assert len(seen) <= 3


def test_a_few_fits_in_turn_are_those_of_the_compiled_batch():
    X, y = logistic_data(3, 40)
    responses = np.stack([y, X[:, 0] > 0, np.where(np.arange(40) == 3, np.nan, y), 7 * y])
    with quietly():
        in_turn, compiled = (
            lhx.fit_batch(lhx.Logistic(), None, (X, responses), over="data[1]", batch_size=size) for size in (None, 4)
        )
    assert in_turn.status.tolist() == compiled.status.tolist()
    assert list(map(status, in_turn)) == ["CONVERGED", "UNBOUNDED", "NONFINITE", "NONFINITE"]
    same(in_turn[0], compiled[0])


def test_a_subclass_gets_jax_arrays():
    class Watched(lhx.Logistic):
        def __call__(self, params, data):
            assert isinstance(params.coef, jax.Array)
            return super().__call__(params, data)

    same(lhx.fit(Watched(), None, D8), lhx.fit(lhx.Logistic(), None, D8))


def test_importing_leaves_out_what_few_fits_need():
    program = (
        "import sys, likelihax; print({'optax', 'scipy.linalg', 'scipy.sparse', 'scipy.special'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip() == "set()"
