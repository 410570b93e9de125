"""How the test rows may differ from the training rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.status import Status
from likelihax.models.classifier import as_prior
from likelihax.models.shares import Densities, Shares
from likelihax.support.execution.control import on_host, xp
from likelihax.support.inputs.settings import setting
from likelihax.support.inputs.sparse import is_scipy_sparse, is_sparse

PLAIN = "plain"


@dataclasses.dataclass(frozen=True, eq=False)
class Shift:
    """A test for `compare`, on rows that are unlike the training rows.

    Args:
        missing: The share of the cells to hide. A generative model integrates them out, and any other gets the
            training rows' means or commonest levels.
        prior: The classes' shares, as a list in their order or a dict by label. Row i is weighted by its class's
            share over that class's share among the test rows.
        adapt: Whether each model with probabilities first estimates the shares from the test rows, without labels.

    >>> lhx.Shift(prior=[0.95, 0.05], adapt=True)
    Shift(missing=0.0, prior=[0.95, 0.05], adapt=True)
    """

    missing: float = 0.0
    prior: Any = None
    adapt: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", float(setting("missing", self.missing, below=1)))


class Test(NamedTuple):
    """A `Shift`, made ready for one set of rows."""

    hidden: np.ndarray | None  # (n, columns): a mask of the cells to hide
    prior: np.ndarray | None
    adapt: bool

    def weights(self, y: np.ndarray, tested: np.ndarray) -> np.ndarray:
        """(splits, n): row weights of mean 1 over each split's test rows, and 0 elsewhere, that give the `prior`.

        A class that has no test rows is left out.
        """
        if self.prior is None:
            return tested * 1.0
        counts = tested @ np.eye(len(self.prior))[y]
        weights = tested * (self.prior / np.maximum(counts, 1))[:, y]
        with np.errstate(invalid="ignore"):
            return weights * (tested.sum(axis=1) / weights.sum(axis=1))[:, None]


def as_tests(given: Any, classes: np.ndarray, X: Any, seed: int) -> dict[str, Test]:
    """The plain test, and then the user's. A cell is hidden for every model and split alike, so they stay paired."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(k, str) and isinstance(v, Shift) for k, v in given.items()):
        raise ValueError('tests must map names to shifts, as in {"gaps": lhx.Shift(missing=0.3)}.')
    if PLAIN in given:
        raise ValueError(
            f"The name {PLAIN!r} is that of the unchanged test rows, which are always scored. Use another."
        )
    draws = None
    if any(shift.missing for shift in given.values()):
        if is_sparse(X) or is_scipy_sparse(X):
            raise ValueError("Hiding cells makes a sparse matrix dense. Pass X.toarray(), or leave out missing=.")
        if not hasattr(X, "columns") and np.asarray(X).dtype.kind not in "biuf":
            raise ValueError(
                "X holds documents, which have no cells to hide. Pass their counts, or leave out missing=."
            )
        draws = np.random.default_rng([seed, 1]).random(np.shape(X))
    return {PLAIN: Test(None, None, False)} | {
        name: Test(
            draws.reshape(len(draws), -1) < shift.missing if shift.missing and draws is not None else None,
            None if shift.prior is None else as_prior(shift.prior, len(classes), "prior", classes),
            bool(shift.adapt),
        )
        for name, shift in given.items()
    }


def adapted(log_proba: np.ndarray, trained: np.ndarray, weights: np.ndarray, repeats: int) -> np.ndarray:
    """(splits, n, K): each fit's posterior under the shares that it estimates from its weighted test rows."""
    with on_host(float):
        logs = np.where(trained[:, None] > 0, log_proba - np.log(trained)[:, None], -np.inf)
        is_defined = np.isfinite(np.max(logs, axis=2))
        rows = Densities.of(np.where(is_defined[..., None], logs, 0))
    batch = make_problem(Shares(), None, rows, over="data", weights=np.nan_to_num(weights) * is_defined, stderr=False)
    result = run_batch(batch, progress=False, repeats=repeats)
    # Where the rows say nothing of the shares, the training ones stay.
    has_estimate = np.asarray(result.status) <= Status.AT_BOUND
    with on_host(float):
        logs = logs + np.log(np.where(has_estimate[:, None], np.asarray(result.params), trained))[:, None]
        return xp.log_softmax(logs, axis=2)
