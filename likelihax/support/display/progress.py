"""A progress bar that stays out of logs."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_DELAY = 2  # seconds


@contextlib.contextmanager
def progress_bar(total: int | None, progress: bool | str) -> Iterator[Callable[[int], Any]]:
    """A function that counts finished fits. "auto" shows the bar on long work, in a terminal or a notebook."""
    if progress not in (True, False, "auto"):
        raise ValueError(f'progress must be True, False or "auto"; got {progress!r}.')
    if progress is False or (progress == "auto" and not (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit="fit", delay=_DELAY if progress == "auto" else 0, leave=progress is True) as bar:
        yield bar.update
