"""The solvers and the parts of the verdict, each on a function whose answer is known, in both kinds of control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import likelihax as lhx
from likelihax.engine.curvature.matrix_free import equilibrate, newton_step
from likelihax.engine.curvature.quadratic import examine
from likelihax.engine.objective.differentiation import by_differences
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from likelihax.engine.solvers.damped_newton import climb
from likelihax.engine.solvers.driver import drive
from likelihax.engine.solvers.first_order import Bfgs, Lbfgs, Optax
from likelihax.engine.solvers.newton import newton
from likelihax.engine.solvers.proximal import Fista, ProximalNewton
from likelihax.engine.verdict import probes
from tests.cases import close

pytestmark = pytest.mark.usefixtures("either_way")

ROOT = np.random.default_rng(0).normal(size=(6, 4))
INFORMATION, PEAK = ROOT.T @ ROOT, np.array([1.0, -2, 0.05, 3])
TOL, STEPS = np.float64(1e-16), np.int32(5000)


def parabola(p):
    return -(p - PEAK) @ INFORMATION @ (p - PEAK) / 2


def run(work, function, start, **options):
    """`work(objective, u)` at the start."""
    problem = examined(make_problem(lambda p, _: function(p), np.array(start, float), None, **options))
    return controlled(lambda problem: work(*Objective.at(problem, first_theta(problem))), problem)


def test_newton_solves_a_parabola_and_inverts_its_information():
    end = run(lambda objective, u: newton(objective, u, TOL, STEPS), parabola, np.zeros(4))
    assert end.accepted and end.is_sound and end.steps == 2
    close(end.u, PEAK, 1e-13)
    close(end.inverse.matrix, np.linalg.inv(INFORMATION), 1e-12)


@pytest.mark.parametrize(
    "function", [lambda p: -jnp.exp(-p), lambda p: p**2, lambda p: -(p**4)], ids=["asymptote", "minimum", "flat top"]
)
def test_the_quick_test_refuses_a_vanishing_gradient_alone(function):
    assert not run(lambda objective, u: newton(objective, u, np.float64(1e-3), STEPS), function, 1e-3).accepted


def test_damped_steps_follow_a_valley_and_stop_at_a_collapse():
    def work(objective, u):
        return climb(objective, u, STEPS)

    end = run(work, lambda p: -((1 - p[0]) ** 2) - 100 * (p[1] - p[0] ** 2) ** 2, [-1.2, 1])
    close(end.local.u, [1, 1], 1e-9)
    assert not end.collapsed and run(work, lambda p: -p[1] - (2 - p[0]) ** 2 * jnp.exp(-p[1]), [1, 0]).collapsed


@pytest.mark.parametrize("stepper", [Lbfgs(), Bfgs(), Optax(optax.sgd(0.05, 0.9))], ids=["lbfgs", "bfgs", "momentum"])
def test_the_driver_stops_on_the_true_decrement(stepper):
    end = run(lambda objective, u: drive(objective, stepper, u, np.float64(1e-9), STEPS), parabola, np.zeros(4))
    assert 0 < end.steps < STEPS and end.decrement <= 1e-9
    close(end.decrement, -parabola(np.asarray(end.u)), 1e-15)


@pytest.mark.parametrize("stepper", [ProximalNewton(), Fista()], ids=["proximal newton", "fista"])
def test_proximal_steps_match_a_bounded_programme(stepper):
    end = run(lambda objective, u: drive(objective, stepper, u, TOL, STEPS), parabola, np.ones(4), penalty=lhx.lasso(6))
    parts = scipy.optimize.minimize(
        lambda z: 6 * z.sum() - parabola(z[:4] - z[4:]), np.ones(8), bounds=[(0, None)] * 8, tol=1e-15
    ).x
    close(end.u, parts[:4] - parts[4:], 1e-5)
    assert np.array_equal(end.u == 0, parts[:4] == parts[4:]) and (end.u == 0).any()


def test_conjugate_gradients_give_the_newton_step_in_any_units():
    units = 10.0 ** np.array([-6, 0, 3, 6])

    def work(objective, u):
        return newton_step(objective, u, objective.gradient(u)[1], equilibrate(objective, u), np.float64(1e9))

    step, decrement = run(work, lambda p: parabola(p * units), np.zeros(4))
    close([*(step * units), decrement], [*PEAK, -parabola(np.zeros(4))])


def test_a_soft_axis_is_measured_below_the_rounding_of_the_matrix():
    local = run(examine, lambda p: -((p[0] + p[1]) ** 2 + 1e-18 * (p[0] - p[1]) ** 2) / 2, [0, 0])
    close(local.curvatures, [2e-18, 2], atol=0, rtol=1e-9)


def test_differences_of_the_gradient_match_the_hessian_in_any_units():
    def function(p):
        return -jnp.exp(1e5 * p[0]) - jnp.cosh(1e-5 * p[1] + 1e5 * p[0])

    def work(objective, u):
        return [by_differences(objective.gradient, u, axis, np.zeros(2, bool)) for axis in np.eye(2)]

    close(run(work, function, [1e-5, 0]), -jax.hessian(function)(np.array([1e-5, 0])), atol=0, rtol=1e-7)


def test_a_walk_tells_a_bound_from_an_escape_and_from_a_bad_start():
    def function(p):
        return -p[0] - 1 / p[1] - (p[2] - 1) ** 2

    def work(objective, u):
        return probes.walk_edges(objective, examine(objective, u))

    edges = run(work, function, [1e-20, 1e20, 1e-20], constraints=lhx.positive())
    assert edges.on_bound.tolist() == [True, False, False] and edges.escaped.tolist() == [False, True, False]
    assert edges.better.increase > 0 and edges.better.u[2] > np.log(1e-20)


def test_probes_flag_what_a_standard_error_would_misstate():
    def work(objective, u):
        local = examine(objective, u)
        flagged = probes.try_errors(objective, local, probes.walk_edges(objective, local)).flagged
        return flagged, probes.runs_away(objective, local, flagged)[0]

    for function, start, expected in (
        (lambda p: -(p[0] ** 2) - (p[1] - p[2]) ** 2, [0, 1, 1], ([False, True, True], False)),
        (lambda p: -(p[0] ** 2) - jnp.exp(-p[1]), [0, 40], ([False, True], True)),
        (parabola, PEAK, ([False] * 4, False)),
    ):
        flagged, recedes = run(work, function, start)
        assert (flagged.tolist(), bool(recedes)) == expected
