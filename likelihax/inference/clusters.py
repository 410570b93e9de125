"""Labels of clusters, of any kind, as codes below the number of rows."""

from typing import Any

import jax
import numpy as np

from likelihax.engine.data import members
from likelihax.engine.data.parts import Parts
from likelihax.inference.refit import Refit
from likelihax.support.execution.control import xp
from likelihax.support.inputs.alignment import aligned
from likelihax.support.inputs.arrays import is_frame
from likelihax.support.inputs.labels import as_labels
from likelihax.support.trees import is_traced


def cluster_codes(clusters: Any, data: Any, again: Refit) -> Any:
    """The cluster of each row: (1, n) for one column of labels, and for two (3, n), the third being their cells.

    A batch's axis comes first.
    """
    n_rows, batch = again.problem.rows.count or 1, again.result.status.shape
    if (parts := again.problem.rows.parts) is not None:
        clusters = _of_parts(parts, clusters)
    if is_frame(clusters):
        ways = [aligned(data, clusters[name], "clusters") for name in clusters.columns]
    else:
        clusters = aligned(data, clusters, "clusters")
        labels = clusters if hasattr(clusters, "dtype") and not hasattr(clusters, "to_list") else as_labels(clusters)
        has_two = labels.shape in ((n_rows, 2), (*batch, n_rows, 2)) and labels.shape != (*batch, n_rows)
        ways = [labels[..., 0], labels[..., 1]] if has_two else [labels]
    if not 0 < len(ways) < 3 or any(np.shape(way) not in ((n_rows,), (*batch, n_rows)) for way in ways):
        raise ValueError(
            f"clusters has shape {np.shape(clusters)}, but there are {n_rows} rows. Give each row a label, or two."
        )
    if is_traced(ways):
        return _with_cells([_compact(xp.broadcast_to(way, (*batch, n_rows))) for way in ways], _compact, xp)
    weights = members.unmarked(again.problem.rows.weights)
    used = np.broadcast_to(np.asarray(1 if weights is None or is_traced(weights) else weights) != 0, (*batch, n_rows))
    return _with_cells([_ranks(_numbered(way, used)) for way in ways], _ranks, np)


def _of_parts(parts: Parts, clusters: Any) -> np.ndarray:
    """A label for each term of a likelihood in parts. A scalar part is in no cluster, and its label is never read."""
    given = zip(*parts, parts.by_name(clusters, "clusters"), strict=True)
    labels = []
    for name, length, part in (part for part in given if part[1] is not None):
        if np.shape(part) != (length,):
            raise ValueError(f"clusters needs a label for each of the {length} rows of the part {name}.")
        labels += as_labels(part).tolist()
    return np.array(labels, object)[np.maximum(np.cumsum(parts.are_rows) - 1, 0)]


def _with_cells(ways: list[Any], compact: Any, library: Any) -> Any:
    """The codes of each way of clustering, stacked; after two ways come the codes of the cells where they cross."""
    cells = [compact(ways[0] * ways[0].shape[-1] + ways[1])] if len(ways) == 2 else []
    return library.stack([*ways, *cells], axis=-2).astype(np.int32)


def _compact(labels: Any) -> Any:
    """The rank of each label among the distinct ones, along the last axis."""
    return jax.vmap(_compact)(labels) if labels.ndim > 1 else xp.unique(labels, False, True, size=len(labels))[1]


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """`_compact` in NumPy."""
    order = np.argsort(numbers, axis=-1)
    ordered, ranks = np.take_along_axis(numbers, order, -1), np.empty(numbers.shape, np.int64)
    np.put_along_axis(ranks, order, np.cumsum(np.diff(ordered, prepend=ordered[..., :1]) != 0, axis=-1), -1)
    return ranks


def _numbered(labels: Any, used: np.ndarray) -> np.ndarray:
    """A number for each label, equal where the labels are. A row that is not used may hold anything."""
    labels, seen = as_labels(labels), dict[Any, int]()
    numbers = np.array([seen.setdefault(label, len(seen)) for label in labels.ravel().tolist()]).reshape(labels.shape)
    is_missing = np.array([label is None or str(label) in ("<NA>", "NaT") or label != label for label in seen])
    numbers = np.broadcast_to(numbers, used.shape)
    if (rows := np.nonzero(is_missing[numbers] & used)[-1]).size:
        raise ValueError(f"clusters has a missing label at row {rows[0]}. Give that row a cluster, or drop it.")
    if len(np.unique(numbers[used])) < 2:
        raise ValueError("clusters holds a single label, which would make every error 0. There must be at least two.")
    return numbers
