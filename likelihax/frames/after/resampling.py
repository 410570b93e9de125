"""The bootstrap of a formula's fit."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import warn_unless_converged
from likelihax.engine.setup.limits import require_memory
from likelihax.engine.status import FitWarning
from likelihax.frames.after.clustering import cluster_labels
from likelihax.inference.bootstrap import UNDERSTATED, resampled
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.refit import refit
from likelihax.support.arrays import as_key, rows_of, warn, whole_number
from likelihax.support.frames import shown
from likelihax.support.trees import Tree

if TYPE_CHECKING:
    from likelihax.frames.frame_fit import FrameFit


def bootstrap(fitted: "FrameFit", key: Any, n_resamples: int, clusters: Any) -> Fit:
    kept, grouping = fitted._kept("bootstrap"), fitted._grouping
    (data, weights), labels = fitted._data("bootstrap"), cluster_labels(fitted, clusters)

    def of_fit(result: Fit, data: Tree, weights: Any, labels: Any, key: Any) -> Fit:
        again = refit("bootstrap", fitted.model, result, data, weights, kept.function_penalty)
        codes = None if labels is None else cluster_codes(labels, None, again)
        return resampled(again, key, n_resamples, codes, "auto" if grouping is None else False)

    if grouping is None:
        resamples = of_fit(fitted.result, data, weights, labels, key)
        warn_unless_converged(resamples, UNDERSTATED)
        return resamples
    # The groups are padded alike, so one program serves them in turn, and no group's rows are copied for each resample.
    result, count = jax.device_get(fitted.result), len(grouping.keys)
    n_bytes = 2 * whole_number("n_resamples", n_resamples, 1) * sum(leaf.nbytes for leaf in jax.tree.leaves(result))
    require_memory(n_bytes, f"{n_resamples:,} resamples of {count:,} groups", "Take some, as fitted[label].")
    parts = [
        of_fit(result[member], rows_of(data, member), rows_of(weights, member), rows_of(labels, member), own_key)
        for member, own_key in enumerate(jax.random.split(as_key(key), count))
    ]
    resamples = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *parts))
    if (failed := np.sum(~np.asarray(resamples.converged), axis=1)).any():
        groups = shown([label for label, own in zip(grouping.labels, failed, strict=True) if own])
        warn(f"{failed.sum():,} resamples did not converge, in the groups {groups}.{UNDERSTATED}", FitWarning)
    return resamples
