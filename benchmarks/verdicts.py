"""How often the verdict is right, beside the peers' own flags."""

import os
import warnings

import numpy as np
import scipy.optimize

import likelihax as lhx
from benchmarks import nist as nist_problems
from benchmarks.separation import draw_sets, exact_status, verdicts
from benchmarks.timing import check


def separation():
    """1,000 small logistic sets in units from 1e-6 to 1e6, against a linear programme"""
    plain, rescaled = draw_sets(1000, seed=2)
    truth = np.array([exact_status(*data) for data in plain])
    separated = truth == lhx.Status.UNBOUNDED
    print(f"  {separated.sum()} are separated")
    met = True
    for name, hand_written in (("Logistic()", False), ("by hand", True)):
        with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
            result, rounded = verdicts(rescaled, hand_written), verdicts(rescaled, hand_written, np.float32)
        met &= check(f"{name}, share that agrees", np.mean(result.status == truth), at_least=0.99)
        met &= check(f"{name}, separated yet called converged", np.sum(result.converged & separated), at_most=0)
        print(f"  in float32: {np.mean(rounded.status == truth):.3f} and {np.sum(rounded.converged & separated)}")
    return met


def _peer_fits(problem, start):
    """(log-likelihood, the peer's own success flag), with the variance as its log."""
    from iminuit import Minuit

    def loss(x):
        value = -problem.loglik({"b": x[:-1], "var": np.exp(x[-1])}, problem.y, np).sum()
        return value if np.isfinite(value) else 1e300

    x = np.append(start["b"], np.log(start["var"]))
    minuit = Minuit(loss, x)
    minuit.errordef, minuit.tol = Minuit.LIKELIHOOD, 1e-3
    minuit.migrad(ncall=100_000)
    bfgs = scipy.optimize.minimize(loss, x, method="BFGS")
    squares = scipy.optimize.least_squares(
        lambda b: problem.y - problem.mean(b, np), start["b"], method="lm", max_nfev=100_000
    )
    at_squares = -loss(np.append(squares.x, np.log(np.mean(squares.fun**2))))
    return {
        "iminuit": (-minuit.fval, minuit.valid),
        "SciPy BFGS": (-bfgs.fun, bfgs.success),
        "SciPy least_squares, which knows the residuals": (at_squares, squares.success),
    }


def nist():
    """NIST's nonlinear regressions, 26 problems from both starts"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    runs = {}
    for problem in nist_problems.load(os.environ["LIKELIHAX_DATA"], "nonlinear").values():
        for start in ("start1", "start2"):
            with warnings.catch_warnings(action="ignore"):
                result = problem.fit(problem.entry[start])
                peers = _peer_fits(problem, problem.start(problem.entry[start]))
            for name, (loglik, claimed) in {"likelihax": (result.loglik, result.converged), **peers}.items():
                runs.setdefault(name, []).append((abs(loglik - problem.certified_loglik) < 1e-4, claimed))
    for name, outcomes in runs.items():
        reached, claimed = np.array(outcomes, bool).T
        print(
            f"  {name}: {np.sum(reached & claimed)} solved, {np.sum(reached & ~claimed)} reached but not claimed, "
            f"{np.sum(~reached & claimed)} claimed elsewhere"
        )
    return check("runs that likelihax solves, of 52", np.all(runs["likelihax"], axis=1).sum(), at_least=51)
