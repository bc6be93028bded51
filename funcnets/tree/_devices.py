"""Moves arrays between devices, processes and the host."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from ._index import is_traced


def named_sharding(x: object) -> NamedSharding | None:
    sharding = None if is_traced(x) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def platform_of(arrays: Iterable[object]) -> str:
    """Where work on these arrays runs, outside `jit`, by the name that lowering uses."""
    known = (x for x in arrays if isinstance(x, jax.Array) and not is_traced(x))
    placed = (device for x in known if x.committed for device in x.devices())
    device = next(placed, None) or jax.config.values["jax_default_device"]
    client = getattr(device, "client", None) or jax.local_devices(backend=device)[0].client
    return "cuda" if "cuda" in client.platform_version else client.platform


def axes_dividing(n: int, axes: tuple[str, ...], sizes: Mapping[str, int]) -> tuple[str, ...]:
    """As many of a mesh's axes, from the first on, as split `n` examples evenly."""
    while axes and n % math.prod(sizes[name] for name in axes):
        axes = axes[:-1]
    return axes


def put(x: Any, sharding: Any) -> Array:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)  # pyright: ignore[reportReturnType]
    if is_traced(x):
        return jax.lax.with_sharding_constraint(x, sharding)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):  # JAX spreads no key over processes
        return jax.random.wrap_key_data(put(jax.random.key_data(x), sharding), dtype=x.dtype)
    return jax.device_put(x, sharding)


def put_share(x: Any, sharding: NamedSharding) -> Array:
    """`put`, for an array that all processes have. JAX's own would gather it, to compare them."""
    is_local = isinstance(x, (np.ndarray, np.generic)) or x.is_fully_addressable
    if (
        sharding.is_fully_addressable
        or not is_local
        or jnp.issubdtype(x.dtype, jax.dtypes.extended)
    ):
        return put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def copy_array(x: Array) -> Array:
    # `device_put` needs no compiling, but cannot copy what is spread over processes.
    return jax.device_put(x, may_alias=False) if x.is_fully_addressable else x.copy()


def on_host(x: object) -> np.ndarray:
    """All of an array, also one that is spread over processes. Each of them must call this."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = jax.device_put(x, x.sharding.update(spec=jax.P()))  # pyright: ignore
    return np.asarray(x)


def within(mesh: Mesh | None) -> Any:
    """A context in which a mesh that the user has set, with explicit axes, is out of the way."""
    if mesh is None or not jax.sharding.get_abstract_mesh().explicit_axes:
        return contextlib.nullcontext()
    return jax.set_mesh(mesh)
