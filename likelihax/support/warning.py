"""Warnings that point at the user's line, and lists short enough for a message."""

import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the caller's own line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("likelihax.", "jax.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def shown(values: Collection[Any], most: int = 12, form: Callable[[Any], str] = repr) -> str:
    listed = ", ".join(map(form, list(values)[:most]))
    return listed if len(values) <= most else f"{listed} and {len(values) - most:,} more"
