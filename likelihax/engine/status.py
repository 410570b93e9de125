"""The status of a fit, with the cause and the remedy that the user is told."""

import enum
from typing import Any


class Status(enum.IntEnum):
    """What the likelihood says about the point that a fit returned. The first three count as converged.

    Attributes:
        CONVERGED: A strict local maximum.
        AT_BOUND: A maximum on the edge of a constraint. The entries on it are flagged.
        UNCERTIFIED: The gradient vanishes, but there are too many parameters to check the Hessian.
        UNBOUNDED: The likelihood keeps rising, as under separation or when a variance collapses.
        SINGULAR: The likelihood is flat in some direction, so not every parameter is identified.
        MAX_STEPS: The method ran out of steps.
        STALLED: No step improves the likelihood, yet this is no smooth maximum.
        NONFINITE: The objective or its derivatives are NaN or infinite at the start.

    >>> lhx.Status(0).name
    'CONVERGED'
    """

    CONVERGED = 0
    AT_BOUND = 1
    UNCERTIFIED = 2
    UNBOUNDED = 3
    SINGULAR = 4
    MAX_STEPS = 5
    STALLED = 6
    NONFINITE = 7


# Between the two passes, the status of a fit that the quick test could not accept. It never reaches a user.
PENDING = -1


def is_converged(status: Any) -> Any:
    """Whether each status is `CONVERGED`, `AT_BOUND` or `UNCERTIFIED`."""
    return (status >= Status.CONVERGED.value) & (status <= Status.UNCERTIFIED.value)


class Pseudo(enum.IntEnum):
    """Why the sum of the terms is no log-likelihood, if it is none. It then has no AIC, profile or ratio test."""

    NO = 0
    MEAN = 1
    COMPOSITE = 2
    SAMPLING_WEIGHTS = 3
    QUASI = 4


def is_likelihood(pseudo: Any) -> Any:
    """Whether each `Pseudo` code says that the sum of the terms is a true log-likelihood."""
    return pseudo == Pseudo.NO.value


WHY_PSEUDO = {
    Pseudo.MEAN: (
        "loglik divides by the number of rows, so its curvature is that of a single row. The estimates hold, but there "
        "are no standard errors, AIC or tests. Return the term of each row, without the mean."
    ),
    Pseudo.COMPOSITE: (
        "A blend with alpha between 0 and 1 is no likelihood, so it has sandwich errors and no AIC. "
        "For tests and limits, use lhx.wald_test, conf_int() or lhx.bootstrap."
    ),
    Pseudo.QUASI: (
        "The response is not whole, so this is a quasi-likelihood: it models the mean alone, and has robust errors and "
        "no AIC. For tests and limits, use lhx.wald_test or conf_int()."
    ),
    Pseudo.SAMPLING_WEIGHTS: (
        "The weights are not counts, so each row is one draw, and their weighted sum is no likelihood and has no AIC. "
        "For tests and limits, use lhx.wald_test or conf_int()."
    ),
}


class FitWarning(UserWarning):
    """A fit did not converge or cannot be trusted, or a prediction is undefined."""


class FitError(RuntimeError):
    """`Fit.check()` found a fit that did not converge."""


CAUSES = {
    Status.CONVERGED: "a strict local maximum",
    Status.AT_BOUND: "a maximum on the edge of a constraint",
    Status.UNCERTIFIED: "the gradient vanishes, but there are too many parameters to check the Hessian",
    Status.UNBOUNDED: "the likelihood keeps rising from here without reaching a maximum",
    Status.SINGULAR: "the likelihood is flat in some direction, so the data do not identify every parameter",
    Status.MAX_STEPS: "the method ran out of steps before it reached a maximum",
    Status.STALLED: "no step improves the likelihood, yet this is no smooth maximum",
    Status.NONFINITE: "the objective or its derivatives are NaN or infinite at the start",
}

REMEDIES = {
    Status.UNBOUNDED: (
        "Check the sign: loglik is maximised, so it must not be a loss. "
        "If the data set no limit to a flagged estimate, add penalty=lhx.ridge(1.0). "
        "If a scale is collapsing to zero, give it a floor with lhx.interval(floor, math.inf). "
        "If a maximum should exist elsewhere, try starts=10."
    ),
    Status.SINGULAR: (
        "Drop a redundant column or parameter, hold one with lhx.fixed(), or add penalty=lhx.ridge(1.0)."
    ),
    Status.MAX_STEPS: 'Raise max_steps, start nearer the maximum, or use method="newton".',
    Status.STALLED: (
        'The start may be too far off: give one on the scale of the data, and use method="newton". If that stalls too, '
        "look for a kink (abs, clip), for the edge of a support that should be a constraint, or for an unstable "
        "formula: write log_sigmoid(-z) for log(1 - sigmoid(z))."
    ),
    Status.NONFINITE: (
        "Remove NaN, infinity and values that the model does not allow from the data and the weights, "
        "and start inside the constraints, where every row is possible."
    ),
}
