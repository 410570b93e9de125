"""Optional dependencies, which are imported when they are first used."""

import importlib
from typing import Any

_EXTRAS = {"formulaic": "frames", "narwhals": "frames", "pandas": "frames", "matplotlib": "plots", "sklearn": "sklearn"}


def optional(module: str) -> Any:
    """The imported module, or an `ImportError` that says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f'This needs {package}: pip install "likelihax[{_EXTRAS[package]}]".') from error
