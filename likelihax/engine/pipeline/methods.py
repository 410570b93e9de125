"""The table of methods, and the passes of each. The closed form, EM and a wide factor have files of their own."""

import functools
from collections.abc import Callable

from likelihax.engine.data.problem import Method, Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.closed_form import solve_in_closed_form
from likelihax.engine.pipeline.hidden import solve_by_em
from likelihax.engine.pipeline.judging import judge_carefully, judge_quickly, quick_verdict
from likelihax.engine.pipeline.rivals import beside_rival
from likelihax.engine.pipeline.wide import solve_by_elimination
from likelihax.engine.solvers import subsample
from likelihax.engine.solvers.driver import Stepper, drive
from likelihax.engine.solvers.first_order import Bfgs, Lbfgs, Optax
from likelihax.engine.solvers.minibatch import Epochs
from likelihax.engine.solvers.newton import newton
from likelihax.engine.solvers.proximal import Fista, ProximalNewton
from likelihax.engine.solvers.truncated_newton import TruncatedNewton
from likelihax.engine.status import PENDING, Status
from likelihax.engine.verdict.careful import careful
from likelihax.engine.verdict.outcome import Outcome, conclude
from likelihax.support.execution.control import may_hold, select, xp
from likelihax.support.numerics.linalg import epsilon


def _plain_newton(problem: Problem) -> Outcome:
    """Newton's first pass: plain steps and the quick test."""
    objective, start = Objective.at(problem, first_theta(problem))
    search = subsample.newton_from_subsample if subsample.is_worthwhile(objective) else newton
    end = search(objective, start, problem.tol, problem.max_steps, from_init=problem.start is None)
    verdict = quick_verdict(objective, end)
    # Plain steps across a convex stretch tend to land in a poor basin, and those to a bound in a formula's noise, so
    # the second pass then starts over.
    keeps = end.accepted | end.is_sound | (end.steps >= problem.max_steps)
    if may_hold(~keeps):
        theta, steps = select(keeps, (verdict.theta, end.steps), (objective.natural(start), 0 * end.steps))
        verdict = verdict._replace(theta=theta, steps=steps)
    outcome = conclude(problem, objective, select(keeps, end.u, start), verdict, problem.plan.seeks_rival)
    if not problem.plan.hooks.inputs.searches:
        return outcome
    # The steps followed one mode of the latent variables. They prove nothing unless a fresh search finds it.
    rounding = epsilon(start) ** 0.5 * (1 + xp.abs(end.value))
    agrees = xp.abs(outcome.objective - end.value) <= 4 * end.decrement + rounding
    return outcome._replace(status=xp.where(agrees, outcome.status, PENDING))


def _damped_newton(problem: Problem, first: Outcome) -> Outcome:
    """Newton's second pass: damped steps and the careful test."""
    # The first pass may have taken its steps without evaluating F, so go on from its end only if that beats the start.
    theta = first_theta(problem)
    objective, start = Objective.at(problem, theta)
    advanced = first.objective / objective.total_weight >= objective.value(start)
    objective, start = objective.moved_to(xp.where(advanced, first.theta, theta))
    steps = xp.where(advanced | (problem.tol == 0), first.steps, 0)
    judge = problem.plan.hooks.careful_test or careful
    judge = functools.partial(beside_rival, problem, judge) if problem.plan.seeks_rival else judge
    verdict = judge(objective, start, problem.max_steps - steps)
    # A climb that stalls on the edge of a support must not be rounded over it on the way back to natural units.
    retreat = verdict.theta + epsilon(theta) ** 0.75 * (theta - verdict.theta)
    theta = xp.where(verdict.status == Status.STALLED, retreat, verdict.theta)
    return conclude(problem, *objective.moved_to(theta), verdict._replace(theta=theta, steps=steps + verdict.steps))


def driven(stepper_for: Callable[[Problem], Stepper], ends_by_newton: bool = False) -> Callable[[Problem], Outcome]:
    """The first pass of a method that the driver runs. With a Hessian, Newton's steps only judge it."""

    def first_pass(problem: Problem) -> Outcome:
        objective, start = Objective.at(problem, first_theta(problem))
        limits = problem.tol, problem.max_steps, ends_by_newton and not problem.plan.hessian
        return judge_quickly(problem, objective, drive(objective, stepper_for(problem), start, *limits))

    return first_pass


def _proximal(problem: Problem) -> Stepper:
    return ProximalNewton() if problem.plan.hessian else Fista()


def _epochs(problem: Problem) -> Stepper:
    return Epochs(problem.optimizer, problem.rows, problem.key, problem.plan.batch_size or 1)


_finish_carefully = functools.partial(judge_carefully, finishes=True)
_TABLE = (
    Method("closed_form", 1, solve_in_closed_form, judge_carefully, on_statistics=True, iterative=False, in_numpy=True),
    Method("em", 5000, solve_by_em, _finish_carefully, by_closed_form=True, in_numpy=True),
    Method("newton", 1000, _plain_newton, _damped_newton, on_statistics=True, takes_hessian=True, in_numpy=True),
    Method("proximal", 5000, driven(_proximal), judge_carefully, on_statistics=True),
    Method("lbfgs", 5000, driven(lambda _: Lbfgs(), ends_by_newton=True), judge_carefully),
    Method("bfgs", 5000, driven(lambda _: Bfgs()), judge_carefully, dense=True),
    Method("optax", 20000, driven(lambda problem: Optax(problem.optimizer)), judge_carefully),
    Method("minibatch", 20000, driven(_epochs), judge_carefully),
)
METHODS = {method.name: method for method in _TABLE}
ELIMINATION = Method("newton", 1000, solve_by_elimination, judge_carefully, in_numpy=True, eliminates=True)
TRUNCATED_NEWTON = Method("newton-cg", 200, driven(lambda _: TruncatedNewton(), True), judge_carefully, in_numpy=True)
