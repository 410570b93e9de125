"""Check a closed form against the optimum that optax finds from the log-likelihood alone."""

from typing import Any

import jax
import numpy as np
from jax import Array

from likelihax.engine.curvature.matrix_free import equilibrate
from likelihax.engine.data.problem import Problem
from likelihax.engine.objective.objective import Objective
from likelihax.engine.objective.start import first_theta
from likelihax.engine.pipeline.methods import METHODS, driven
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.dispatch import controlled
from likelihax.engine.run.fit import run_fit
from likelihax.engine.setup import validation
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.limits import MOST_FOR_NEWTON
from likelihax.engine.setup.user_code import examined
from likelihax.engine.solvers.driver import rounding_tolerance
from likelihax.engine.solvers.first_order import BacktrackingLbfgs
from likelihax.support.display.group_labels import batch_summary
from likelihax.support.display.tables import Printed, Table
from likelihax.support.execution.control import each, is_on_host, xp
from likelihax.support.execution.kernels import kernel
from likelihax.support.numerics.linalg import epsilon
from likelihax.support.numerics.special import scrambled
from likelihax.support.trees import node, replaced

_N_MOVES = 8  # random ones, from which the units of `param_gap` are estimated
_LBFGS = METHODS["lbfgs"]._replace(first_pass=driven(lambda _: BacktrackingLbfgs(), ends_by_newton=True), in_numpy=True)


@node
class MLECheck(Printed):
    """The result of `check_mle`: the two fits, and how far apart they are. It is true if `ok` is."""

    ok: Array
    """Both fits converged, and both gaps are down to rounding."""
    param_gap: Array
    """The largest difference between the estimates, in standard deviations of a single row's estimate."""
    loglik_gap: Array
    """The size of the difference between the penalised log-likelihoods, both summed row by row."""
    closed_form: Fit
    gradient: Fit

    def summary(self) -> Table:
        """The verdict, the gaps and the two fits: text when printed, a table in a notebook."""
        if np.ndim(self.ok):
            return batch_summary(
                "check_mle", {name: getattr(self, name) for name in ("ok", "param_gap", "loglik_gap")}, None
            )
        fits = {"closed form": self.closed_form, "optax L-BFGS": self.gradient}
        rows = [[name, f.status_name, f"{f.objective:.12g}", int(f.steps)] for name, f in fits.items()]
        heading = [
            "check_mle: ok" if self.ok else "check_mle: FAILED",
            f"parameter gap {self.param_gap:.2g}   log-likelihood gap {self.loglik_gap:.2g}",
        ]
        return Table.of(heading, ["fit", "status", "objective", "steps"], rows)

    def __bool__(self) -> bool:
        return bool(self.ok)


def check_mle(model: Any, data: Any, weights: Any = None) -> MLECheck:
    """Check a closed form: fit `model` by it, and again by L-BFGS on `model(params, data)` from a start away from it.

    Args:
        model: A model that has a closed form.
        data: As for `fit`.
        weights: As for `fit`.

    >>> check = lhx.check_mle(lhx.GDA(shrinkage=0.2), ([0, 2, 4, 7], [0, 0, 1, 1]))
    >>> bool(check.ok), bool(check.param_gap < 1e-6)
    (True, True)
    """
    closed = make_problem(model, None, data, weights=weights, method="closed_form")
    validation.check_data(closed)
    climbing = closed.with_method(_LBFGS).replanned(hessian=closed.transform.size <= MOST_FOR_NEWTON, stderr=False)
    climbing = examined(climbing)
    start, units = controlled(_start_away, climbing)
    exact, found = run_fit(closed), run_fit(replaced(climbing, start=climbing.layout.assemble(start)))
    estimates = (result._flat(result._params) for result in (exact, found))
    ok, param_gap, loglik_gap = controlled(_compare, climbing, *estimates, units, exact.converged, found.converged)
    return MLECheck(ok, param_gap, loglik_gap, exact, found)


@kernel
def _natural_moves(objective: Objective, u: Array, moves: Array) -> Array:
    """Each move of the free coordinates u as a move of the natural parameters, to first order."""
    if is_on_host():
        return moves @ objective.jacobian(u).T
    return each(lambda move: jax.jvp(objective.natural, (u,), (move,))[1], moves)


def _start_away(problem: Problem) -> tuple[tuple[Array, ...], Array]:
    """The model's own start, disturbed; and for each entry, how far one row's standard deviation moves it there."""
    objective, u = Objective.at(problem, first_theta(problem))
    scale = equilibrate(objective, u)
    scale = xp.where(problem.transform.bounded, xp.minimum(scale, 1), scale)
    uniforms = scrambled(scrambled(xp.arange(1, 1 + _N_MOVES * len(u), dtype=np.uint32))).astype(u.dtype) / 2.0**32
    moves = scale * (2 * uniforms.reshape(_N_MOVES, -1) - 1) * 3**0.5
    natural_moves = _natural_moves(objective, u, moves)
    return problem.layout.split(objective.natural(u + moves[0] / 4)), xp.sqrt(xp.mean(natural_moves**2, axis=0))


def _compare(
    problem: Problem, exact: Array, found: Array, units: Array, *converged: Array
) -> tuple[Array, Array, Array]:
    """The `ok`, `param_gap` and `loglik_gap` of the closed form's estimate, `exact`, and that of L-BFGS, `found`."""
    objective, u = Objective.at(problem, found)
    gap = xp.abs(xp.sum(objective.terms(u) - objective.terms(problem.transform.inside(objective.free(exact)))))
    eps, tolerance = epsilon(u), rounding_tolerance(objective.value(u), problem.tol)
    difference = xp.maximum(xp.abs(exact - found) - 4 * eps * xp.abs(found), 0)
    param_gap = xp.max(xp.where(difference == 0, 0, difference / units))
    ok = converged[0] & converged[1] & (gap <= 2 * tolerance) & (param_gap <= 10 * eps ** (1 / 3))
    return ok, param_gap, gap * objective.total_weight
