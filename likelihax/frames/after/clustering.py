"""The clusters of a formula's fit, for robust errors and the bootstrap."""

from typing import Any

import numpy as np

from likelihax.frames.after.random_effects import all_effects
from likelihax.frames.record import FitRecord
from likelihax.support.inputs.frames import bad_rows, numbered


def cluster_labels(fitted: FitRecord, clusters: Any) -> Any:
    """The cluster of each of the model's terms, with a last axis if there are two ways; None if there are none.

    A term is a row, or in a mixed model a block of rows that share random effects.
    """
    labels = None if clusters is None else _of_rows(fitted, clusters)
    if fitted._mixed is not None:
        labels = _of_blocks(fitted._data("clusters=")[0][-1], labels)
    return labels if labels is None or labels.shape[-1] == 2 else labels[..., 0]


def _of_rows(fitted: FitRecord, clusters: Any) -> np.ndarray:
    """The rows' cluster codes, padded into a batch under `by`."""
    labels, grouping = fitted_labels(fitted, clusters), fitted._grouping
    return labels if grouping is None else labels[grouping.padded_rows(fitted._kept("").members)[0]]


def cluster_numbers(fitted: FitRecord, clusters: Any) -> list[np.ndarray]:
    """For each way of clustering, each fitted row's cluster number. No two groups of `by` share a number."""
    members = fitted._kept("clusters=").members
    ways: Any = [all_effects(fitted).blocks] if clusters is None else fitted_labels(fitted, clusters).T
    return [numbered(np.column_stack([members, labels])) for labels in ways]


def fitted_labels(fitted: FitRecord, clusters: Any) -> np.ndarray:
    """(n, ways): the codes of each fitted row's clusters."""
    names, kept = [clusters] if isinstance(clusters, str) else clusters, fitted._kept("clusters=")
    if (
        not isinstance(names, list | tuple)
        or not 0 < len(names) < 3
        or not all(isinstance(name, str) for name in names)
    ):
        raise ValueError("clusters must be the name of a column, or a list of two. Add the labels to the frame.")
    frame = kept.frame
    codes = np.column_stack([frame.categories(name).values for name in names])
    for name, column in zip(names, codes.T, strict=True):
        if (gaps := np.isnan(column) & np.isin(np.arange(len(column)), kept.rows.positions)).any():
            raise bad_rows(name, gaps, "missing", "Give those rows a cluster, or drop them and fit again.")
    return codes[kept.rows.positions].astype(int)


def _of_blocks(effects: Any, of_rows: np.ndarray | None) -> np.ndarray:
    """The cluster of each block of a mixed model's rows, from those of the rows. By default a block is a cluster."""
    if effects.sizes.shape[-1] < 2:
        raise ValueError(
            "Robust errors and the bootstrap need independent groups, and crossed random effects tie all these rows "
            "together. Use profile(), or refit what simulate() draws."
        )
    blocks = effects.blocks[..., None]
    of_rows = blocks if of_rows is None else of_rows
    labels = np.zeros((*effects.sizes.shape, of_rows.shape[-1]), int)
    np.put_along_axis(labels, blocks, of_rows, axis=-2)
    if np.any(np.take_along_axis(labels, blocks, axis=-2) != of_rows):
        raise ValueError("The clusters split rows that share a random effect. Leave them out, or pass coarser ones.")
    return labels
