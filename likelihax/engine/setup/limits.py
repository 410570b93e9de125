"""What is affordable: Hessians, chunks of rows, and the memory of a batch."""

import math
from typing import Any

import numpy as np

from likelihax.engine.data.problem import Method
from likelihax.engine.data.rows import Rows
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.parameters.penalties import Firth, Penalty
from likelihax.engine.parameters.transform import transform_of
from likelihax.support.execution.platforms import current_device

# Numbers of free parameters
MOST_FOR_NEWTON = 300
MOST_FOR_CLOSED_FORM_ERRORS = 1000
MOST_FOR_ANY_HESSIAN = 5000
MOST_BESIDE_A_FACTOR = 1000  # whose block is eliminated

MOST_COVARIANCE_ENTRIES = 2**28  # in a whole batch
MOST_NUMBERS_UNCHUNKED = 2**22
FEW_NUMBERS = 2**17  # Work on these takes less time than optimising a program for it does.
_NARROWEST_ROW = 8  # A narrower row counts as this wide.
_FEWEST_CHUNKS = 4  # Rows that would make fewer are evaluated whole.
_BYTES_UNCHECKED = 2**30  # Any machine is taken to have this much memory.


def choose_hessian(
    layout: Layout, method: Method, stderr: Any, penalties: tuple[Penalty, ...], n_fits: int
) -> tuple[bool, bool]:
    """Whether the verdict forms a Hessian, and whether the result keeps the covariance."""
    if not (isinstance(stderr, bool | np.bool_) or stderr == "auto"):
        raise ValueError(f'stderr must be True, False or "auto"; got {stderr!r}.')
    demanded, n_free = stderr != "auto" and bool(stderr), transform_of(layout).size
    storable = n_fits * layout.size**2 <= MOST_COVARIANCE_ENTRIES
    dense = method.dense or method.takes_hessian or demanded or any(isinstance(term, Firth) for term in penalties)
    if dense and n_free > MOST_FOR_ANY_HESSIAN:
        raise ValueError(
            f"With {n_free:,} free parameters a dense Hessian is too large (the limit is {MOST_FOR_ANY_HESSIAN:,}). "
            'Use method="auto" and stderr="auto", and a penalty other than firth().'
        )
    if demanded and not storable:
        raise ValueError(
            f"{n_fits:,} covariance matrices of {layout.size:,} parameters are too large to hold (the limit is "
            f"{MOST_COVARIANCE_ENTRIES:,} entries). Pass stderr=False, or fit the batch in parts."
        )
    wanted = demanded or (stderr == "auto" and storable)
    if method.eliminates:
        return False, wanted and n_free <= MOST_FOR_ANY_HESSIAN
    affordable = n_free <= (MOST_FOR_CLOSED_FORM_ERRORS if wanted and not method.iterative else MOST_FOR_NEWTON)
    hessian = affordable or demanded or method.takes_hessian
    return hessian, hessian and wanted


def rows_at_once(width: int, platform: str) -> int:
    """A chunk's length, for rows of `width` numbers: to stay in a CPU's cache, or to fill a GPU's cores."""
    n_numbers = 2**18 if platform == "cpu" else 2**24
    return max(256, 2 ** int(np.log2(max(1, n_numbers // max(width, _NARROWEST_ROW)))))


def sample_size(width: int) -> int:
    """How many rows of `width` numbers are sampled from tall data, to find a start."""
    return int(np.clip(2**23 // max(width, 1), 8, 2**15))


def choose_chunks(rows: Rows, width: int, asked: int | None, n_devices: int, platform: str) -> Rows:
    """Independent, dense rows of `width` numbers, in chunks and shards if they are tall or on several devices."""
    n_rows = rows.count or 1
    n_shards = math.gcd(n_rows, n_devices)
    size = asked or rows_at_once(width, platform)
    is_large = n_rows * max(width, _NARROWEST_ROW) >= MOST_NUMBERS_UNCHUNKED
    is_tall = size < n_rows if asked else is_large and n_rows >= _FEWEST_CHUNKS * size
    if not is_tall and n_shards == 1:
        return rows
    return rows.in_chunks(size, n_shards, n_shards * min(n_rows // n_shards, sample_size(width) // n_shards or 1))


def device_memory() -> int:
    """The bytes of memory on the current device, or on the machine for a CPU, which reports none."""
    import psutil

    return (current_device().memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Raise if `what` needs more bytes than the device has."""
    if needed > _BYTES_UNCHECKED and needed > (total := device_memory()):
        raise ValueError(f"{what} would take about {needed / 1e9:,.0f} GB, and there are {total / 1e9:,.0f}. {remedy}")
