"""What a `Fit` knows beside its arrays."""

import dataclasses
from typing import NamedTuple

from likelihax.engine.parameters.layout import Layout
from likelihax.engine.status import Status

ERRORS = {
    "observed": "from the observed information",
    "unadjusted": "from the observed information",  # where `fit` gave others
    "firth": "from the observed information",
    "gls": "by generalised least squares, for the fixed effects",
    "bayesian": "Bayesian, given the smoothness",
    "lasso": "none",
    "sandwich": "robust (sandwich)",
    "clustered": "robust (sandwich), by cluster",
    "adjusted": "adjusted for small samples by the restricted likelihood, with t tests",
    "pearson": "scaled by the Pearson dispersion, with t tests",
    "none": "none",
}


class Choice(NamedTuple):
    """A setting that the model chose for one fit, or one batch."""

    setting: int
    is_automatic: bool  # whether the user left it open
    is_accurate: bool  # whether it was seen to be
    note: str  # for the summary


@dataclasses.dataclass(frozen=True)
class Labels:
    """What a `Fit` knows that is not an array."""

    layout: Layout
    method: str
    errors: str  # how the standard errors were made: a key of `ERRORS`, or the words for robust ones
    chunk_size: int | None  # set if the caller declared the rows independent
    had_function_penalty: bool
    remedies: tuple[tuple[Status, str], ...]
    is_restricted: bool = False  # whether the likelihood is REML's
    columns: tuple[str, ...] | None = None  # of the frame that was fitted
    choice: Choice | None = None
    caveat: str = ""  # why entries of a converged fit are flagged, if they are on no bound
    # What is wrong, if more is known than the status. It is not compared, so that such a fit stacks with the others.
    diagnosis: str = dataclasses.field(default="", compare=False)

    @property
    def has_own_errors(self) -> bool:
        """Whether the standard errors are those that `fit` gave, and not another kind that replaced them."""
        return not self.is_robust and self.errors not in ("adjusted", "pearson", "unadjusted")

    @property
    def is_robust(self) -> bool:
        """Whether a kind of error was chosen that does not trust the likelihood."""
        return self.errors not in ERRORS
