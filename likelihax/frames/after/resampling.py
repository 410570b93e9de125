"""The bootstrap of a formula's fit."""

from typing import Any

import jax
import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.run.fit import warn_unless_converged
from likelihax.engine.setup.limits import require_memory
from likelihax.engine.status import FitWarning
from likelihax.frames.after.clustering import cluster_labels
from likelihax.frames.after.parts import in_parts
from likelihax.frames.after.surfaces import require_distribution
from likelihax.frames.record import FitRecord
from likelihax.inference.bootstrap import UNDERSTATED, resampled
from likelihax.inference.clusters import cluster_codes
from likelihax.inference.refit import refit
from likelihax.inference.toys import require_single_rows, simulated_fits
from likelihax.support.inputs.arrays import rows_of
from likelihax.support.inputs.settings import as_key, whole_number
from likelihax.support.trees import Tree
from likelihax.support.warning import shown, warn


def bootstrap(fitted: FitRecord, key: Any, n_resamples: int, clusters: Any, simulate: bool) -> Fit:
    """A batch of fits to resampled rows or clusters, or to simulated data. With `by=` it is (groups, resamples)."""
    kept, grouping = fitted._kept("bootstrap"), fitted._grouping
    progress = "auto" if grouping is None else False
    if simulate and clusters is not None:
        raise ValueError("A simulation draws no clusters. Give clusters= or simulate=, not both.")
    if simulate:
        require_distribution(fitted, "A simulation")
        require_single_rows(kept.weights)

    def labels_of(part: FitRecord) -> Any:
        return None if simulate else cluster_labels(part, clusters)

    def of_fit(result: Fit, given: tuple[Tree, Any, Any], key: Any) -> Fit:
        data, weights, labels = given
        again = refit("bootstrap", fitted.model, result, data, weights, kept.function_penalty)
        if simulate:
            return simulated_fits(again, simulate, key, whole_number("n_resamples", n_resamples, 1), progress)
        codes = None if labels is None else cluster_codes(labels, None, again)
        return resampled(again, key, n_resamples, codes, progress, kept.weight_kind(fitted._design))

    if grouping is None:
        resamples = of_fit(fitted.result, (*fitted._data("bootstrap"), labels_of(fitted)), key)
        warn_unless_converged(resamples, UNDERSTATED)
        return resamples
    count, size = len(grouping.keys), sum(leaf.nbytes for leaf in jax.tree.leaves(fitted.result))
    n_bytes = 2 * whole_number("n_resamples", n_resamples, 1) * size
    require_memory(n_bytes, f"{n_resamples:,} resamples of {count:,} groups", "Take some, as fitted[label].")
    keys = list(jax.random.split(as_key(key), count))

    def of_part(part: Any) -> Fit:
        """The resamples of some groups. They are padded alike, so one program serves each in turn, without copies."""
        result, given = jax.device_get(part.result), (*part._data("bootstrap"), labels_of(part))
        fits = (of_fit(result[at], rows_of(given, at), keys[part._grouping.position(at)]) for at in range(len(result)))
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *fits))

    resamples = in_parts(fitted, "bootstrap", of_part)
    if (failed := np.sum(~np.asarray(resamples.converged), axis=1)).any():
        groups = shown([label for label, n_failed in zip(grouping.labels, failed, strict=True) if n_failed])
        warn(f"{failed.sum():,} resamples did not converge, in the groups {groups}.{UNDERSTATED}", FitWarning)
    return resamples
