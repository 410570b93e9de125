"""The classes' shares among unlabelled rows, by maximum likelihood."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from likelihax.engine.parameters.constraints import Constraint, simplex
from likelihax.engine.protocol import ColumnNames
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import fit, require_options_of_fit
from likelihax.engine.status import Status
from likelihax.models.classifier import ClassifierModel
from likelihax.models.supervised import numpy_if_few
from likelihax.support.execution.control import xp
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, node


class Densities(NamedTuple):
    """Each row's density in each class, (n, K), over the largest of them; and the log of that one."""

    relative: Any
    largest: Any

    @classmethod
    def of(cls, logs: Any) -> "Densities":
        largest = xp.max(logs, axis=-1)
        return cls(xp.exp(logs - largest[..., None]), largest)


@node
class Shares:
    """What `class_shares` returns. Once it has read the rows, it needs its classifier no more."""

    _classifier: Any = None
    _params: Tree = None
    _trained_prior: Any = None

    independent_rows: ClassVar[bool] = True
    in_numpy: ClassVar[bool] = True
    constraints: ClassVar[Mapping[str, Constraint]] = {"": simplex()}
    remedies: ClassVar[Mapping[Status, str]] = {
        Status.SINGULAR: "The features cannot tell the flagged classes apart. Merge those, or add a feature that can."
    }

    def __call__(self, shares: Array, data: Any) -> Array:
        """log Σₖ sharesₖ·p(x | k) for each row."""

        def terms(shares: Array, rows: Densities) -> Array:
            return xp.log(matmul(rows.relative, xp.asarray(shares, rows.relative.dtype))) + rows.largest

        return numpy_if_few(terms, np.array(shares) if isinstance(shares, list) else shares, self.convert(data)[0])

    def init(self, data: Any, weights: Any = None, key: Array | None = None) -> Array:
        """Equal shares. The likelihood is concave in them, so `key` changes nothing."""
        relative = self.convert(data)[0].relative
        return xp.full(relative.shape[-1], 1 / relative.shape[-1], relative.dtype)

    def convert(self, data: Any) -> tuple[Densities, ColumnNames]:
        if isinstance(data, Densities):
            return data, None
        logs = self._classifier._log_densities(self._params, data, self._trained_prior)
        return numpy_if_few(Densities.of, logs), None

    def n_rows(self, data: Densities) -> int:
        return data.relative.shape[0]

    def bind(self, data: Densities, used: Any, params: Tree) -> Self:
        return type(self)()

    def check_data(self, data: Densities, used: Any, columns: ColumnNames) -> None:
        for row in np.flatnonzero(~np.isfinite(data.largest) & used)[:1]:
            raise ValueError(
                f"Row {row} is impossible in every class. Give the model smoothing or shrinkage, or drop it."
            )

    def row_scores(self, shares: Array, data: Densities) -> Array:
        return data.relative / matmul(data.relative, shares)[:, None]

    def expansion(self, shares: Array, data: Densities, weights: Array, directions: Array) -> tuple[None, Array, Array]:
        scores = self.row_scores(shares, data)
        return None, matmul(weights, scores), matmul(matmul(directions, scores.T) * weights, scores)


def class_shares(model: Any, params: Tree, trained_prior: Any = None) -> Shares:
    """The likelihood log Σₖ sharesₖ·p(x | k) of unlabelled rows X, whose parameters are the classes' shares.

    It is what `estimate_prior` maximises, and what `profile`, `sandwich` and `bootstrap` then take. For a
    discriminative model, p(x | k) is p(k | x)/trained_priorₖ, up to a factor that all classes share.

    Args:
        model: A classifier.
        params: Its fitted parameters.
        trained_prior: For a discriminative model, the classes' shares among the rows that it was fitted to.

    >>> model, new = lhx.GDA(), [0, 1, 2, 1, 0, 3, 5, 6]
    >>> params = lhx.fit(model, None, ([0, 2, 4, 6], [0, 0, 1, 1])).params
    >>> limits = lhx.profile(lhx.class_shares(model, params), lhx.estimate_prior(model, params, new), new, "params[1]")
    >>> print(f"{limits.low:.3f} {limits.high:.3f}")
    0.054 0.652
    """
    if not isinstance(model, ClassifierModel):
        raise ValueError(f"This needs a classifier, such as lhx.GDA() or lhx.Logistic(); got {model!r}.")
    return Shares(model, params, trained_prior)


def estimate_prior(model: Any, params: Tree, X: Any, trained_prior: Any = None, **options: Any) -> Fit:
    """The classes' shares among unlabelled rows X: the `Fit` that maximises Σ log Σₖ sharesₖ·p(x | k).

    The classes' densities are taken as known, and as unchanged since training. Classes that the features cannot tell
    apart make it `SINGULAR`. Give its `params` to `predict` as `prior=`.

    Args:
        model: A classifier.
        params: Its fitted parameters.
        X: The unlabelled rows.
        trained_prior: For a discriminative model, the classes' shares among the rows that it was fitted to.
        **options: As for `fit`.

    >>> model = lhx.GDA()
    >>> params = lhx.fit(model, None, ([0, 2, 4, 6], [0, 0, 1, 1])).params
    >>> shares = lhx.estimate_prior(model, params, [0, 1, 2, 1, 0, 3, 5, 6])
    >>> print(f"{shares.params[1]:.6f} {shares.stderr[1]:.6f}")
    0.286676 0.171421
    """
    require_options_of_fit("estimate_prior", options)
    return fit(class_shares(model, params, trained_prior), None, X, **options)
