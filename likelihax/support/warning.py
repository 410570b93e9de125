"""Warnings that point at the user's line, and lists short enough for a message."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the caller's own line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("likelihax.", "jax.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


_RECORDING = threading.RLock()


@contextlib.contextmanager
def warnings_of_this_thread() -> Iterator[list[str]]:
    """The texts of the warnings that another library issues in the block. Those of other threads are shown as usual.

    The filters belong to the process, and two blocks that overlapped would leave the first one's in force for good. So
    threads take turns. Our own code needs none of this: it takes a flag that says whether to warn.
    """
    texts: list[str] = []
    with _RECORDING, warnings.catch_warnings(action="always"):
        thread, show = threading.current_thread(), warnings.showwarning

        def record(message: Any, *details: Any, **options: Any) -> None:
            if threading.current_thread() is thread:
                texts.append(str(message))
            else:
                show(message, *details, **options)

        warnings.showwarning = record
        yield texts


def shown(values: Collection[Any], most: int = 12, form: Callable[[Any], str] = repr) -> str:
    """The first `most` values as a list in words, with a count of the others."""
    listed = ", ".join(map(form, list(values)[:most]))
    return listed if len(values) <= most else f"{listed} and {len(values) - most:,} more"
