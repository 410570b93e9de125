"""Check the numbers, choices and keys that users pass as options."""

import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from likelihax.support.execution.draws import as_threefry
from likelihax.support.inputs.arrays import as_array
from likelihax.support.trees import is_array, is_traced


def setting(name: str, value: Any, below: float = np.inf) -> Any:
    """A numeric setting such as a strength, as floats, checked to lie in [0, below) if it is concrete."""
    array = as_array(value, name)
    if is_traced(array):
        return array
    values = np.array(array, float)
    if not np.all((values >= 0) & (values < below)):
        limit = "a finite number" if below == np.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, but it is {value}.")
    return values if values.ndim else float(values)


def whole_number(name: str, value: Any, least: int) -> int:
    """The option as an int, checked to be whole and at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, but it is {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """The option, checked to be among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def as_key(key: Any) -> jax.Array:
    """A Threefry random key, from any JAX key or an integer seed."""
    if isinstance(key, numbers.Integral):
        return as_threefry(int(key))
    if not is_array(key):
        raise ValueError(f"key must be a JAX random key such as jax.random.key(0); got {key!r}.")
    return as_threefry(key)
