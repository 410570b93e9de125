"""Which rows train, and which test."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from likelihax.support.inputs.settings import whole_number

MOST_POSITIONS = 2**28  # splits times rows


class Splits(NamedTuple):
    """The training and test rows of every split."""

    sizes: np.ndarray
    train: np.ndarray  # (splits, largest size): a smaller training set is a prefix
    test: np.ndarray  # (splits, n) booleans
    pool: np.ndarray  # (splits, n): all the training rows, with those that have no label
    n_labelled: int

    def pooled(self, part: np.ndarray) -> np.ndarray:
        """For each of these splits the positions of its pool, filled up with other rows to the largest."""
        return np.argsort(~self.pool[part], axis=1, kind="stable")[:, : self.pool.sum(axis=1).max()]


def make_splits(y: np.ndarray, train_sizes: Any, splits: Any, seed: int) -> Splits:
    """The splits that `compare` was asked for. A row with a negative code has no label, and is only in the `pool`."""
    n_classes = int(y.max()) + 1
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    known = np.flatnonzero(y >= 0)
    if hasattr(splits, "get_n_splits"):
        unknown = np.flatnonzero(y < 0)
        splits = [(np.append(known[train], unknown), known[test]) for train, test in splits.split(known, y[known])]
    if not isinstance(splits, numbers.Number):
        return _from_pairs(y, n_classes, train_sizes, list(splits), rng)
    if whole_number("splits", splits, 1) * len(y) > MOST_POSITIONS:
        raise ValueError(
            f"{splits:,} splits of {len(y):,} rows are too many (the limit is {MOST_POSITIONS:,} in all). "
            "Use fewer splits, or a sample of the rows."
        )
    sizes = _sizes(train_sizes, len(known), n_classes, 4 * len(known) // 5, len(known) - 1)
    train = np.stack([known[_stratified_order(y[known], rng)[: sizes[-1]]] for _ in range(splits)])  # type: ignore[call-overload]
    test = np.tile(y >= 0, (len(train), 1))
    np.put_along_axis(test, train, False, axis=1)
    return Splits(sizes, train, test, ~test, len(known))


def _stratified_order(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A shuffle that starts with one row of each class, and then keeps every prefix in the classes' proportions."""
    shuffled, counts = rng.permutation(len(y)), np.bincount(y)
    rows = shuffled[np.argsort(y[shuffled], kind="stable")]
    ranks = np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    turns = (ranks + np.repeat(rng.random(len(counts)), counts)) / np.repeat(counts, counts)
    return rows[np.argsort(turns - (ranks == 0), kind="stable")]


def _from_pairs(y: np.ndarray, n_classes: int, train_sizes: Any, pairs: list[Any], rng: np.random.Generator) -> Splits:
    """The splits from the user's pairs of (train, test) positions."""
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError("splits must be a number, a scikit-learn splitter, or a list of (train, test) positions.")
    pool, test = np.zeros((2, len(pairs), len(y)), bool)
    for number, pair in enumerate(pairs):
        rows = np.concatenate(pair)
        valid = rows.dtype.kind in "iu" and all(map(len, pair)) and rows.min() >= 0 and rows.max() < len(y)
        valid = valid and all(np.any(y[side] >= 0) for side in map(np.asarray, pair))
        if not valid or len(np.unique(rows)) < len(rows):
            raise ValueError(
                f"Split {number} must hold positions from 0 to {len(y) - 1}, at least one on each side and none twice."
            )
        pool[number, pair[0]], test[number, pair[1]] = True, True
    trains = [rows[y[rows] >= 0] for rows in (np.asarray(train) for train, _ in pairs)]
    largest = min(map(len, trains))
    sizes = _sizes(train_sizes, int(np.sum(y >= 0)), n_classes, largest, largest)
    orders = np.stack([_shuffled(train, y, rng)[: sizes[-1]] for train in trains])
    return Splits(sizes, orders, test & (y >= 0), pool, int(np.sum(y >= 0)))


def _shuffled(train: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The training rows in an order whose prefixes are fair samples. One that is already a shuffle stays.

    Most of scikit-learn's splitters give them sorted by position, even with `shuffle=True`.
    """
    is_by_position = len(np.unique(np.sign(np.diff(train.astype(int))))) < 2
    is_by_class = np.count_nonzero(np.diff(y[train])) < len(np.unique(y[train]))
    return train[_stratified_order(y[train], rng)] if is_by_position or is_by_class else train


def _sizes(train_sizes: Any, n_rows: int, n_classes: int, usual: int, largest: int) -> np.ndarray:
    """The checked training sizes as sorted numbers of rows; by default ten, in geometric steps up to `usual`."""
    if train_sizes is None:
        usual = max(usual, n_classes)
        train_sizes = np.geomspace(max(min(5 * n_classes, usual // 2), n_classes), usual, 10).round()
    given = np.ravel(train_sizes)
    if given.dtype.kind not in "iuf" or not given.size or not np.all((given < 1) | (given % 1 == 0)):
        raise ValueError(f"train_sizes must be numbers of rows, or fractions below 1; got {train_sizes!r}.")
    sizes = np.unique(np.where(given < 1, np.round(given * n_rows), given))
    if sizes[0] < n_classes or sizes[-1] > largest:
        raise ValueError(
            f"train_sizes runs from {sizes[0]:g} to {sizes[-1]:g} rows, but must lie between {n_classes}, which is one "
            f"for each class, and {largest}, which leaves rows to test on."
        )
    return sizes.astype(int)
