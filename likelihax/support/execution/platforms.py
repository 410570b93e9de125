"""The device that JAX would use, and the options with which to compile for it."""

from typing import Any

import jax
import jaxlib

# These compile five times as fast, and run two to five times as slowly. Later versions of XLA lack the second.
CHEAPLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jaxlib.__version__.startswith("0.10."):
    CHEAPLY["xla_cpu_use_fusion_emitters"] = False
# XLA's library is slower over a short sum than its own loop.
FOR_SHORT_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def current_device() -> Any:
    """Where an array goes if nothing places it. Unlike `jax.default_backend`, this heeds `jax.default_device`."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def current_settings() -> tuple[Any, ...]:
    """JAX's settings in this thread that decide an array's precision and place. They belong in a cache's key."""
    return jax.enable_x64.value, jax.default_device.value, jax.sharding.get_abstract_mesh()


def name_of(device: Any) -> str:
    return device.platform


def is_on_cpu() -> bool:
    return name_of(current_device()) == "cpu"


def cheap_options() -> dict[str, Any] | None:
    """Compiler options for a program of little work; None off a CPU, the only device on which they were measured."""
    return CHEAPLY if is_on_cpu() else None
