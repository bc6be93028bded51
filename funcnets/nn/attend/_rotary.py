"""Rotary positions. Feature `i` of a head is paired with feature `i + dim / 2`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...tree import is_traced


def checked_frequencies(base: float | None, given: object, dim: int) -> tuple[float, ...] | None:
    if (base is not None or given is not None) and dim % 2:
        raise ValueError(f"Rotary positions need heads of even size, but theirs is {dim}.")
    if given is None:
        return None
    if base is not None or is_traced(given) or np.shape(np.asarray(given)) != (dim // 2,):
        raise ValueError(
            f"`rotary_frequencies` takes the place of `rotary_base`, and must be {dim // 2} "
            "numbers in a list or a NumPy array: one for each pair of a head's features."
        )
    return tuple(np.asarray(given, float).tolist())


def rotate(
    x: Float[Array, "*batch length heads dim"],
    positions: Int[Array, "*#batch length"],
    base: float | None,
    frequencies: tuple[float, ...] | None,
) -> Array:
    wide, half = jnp.promote_types(x.dtype, jnp.float32), x.shape[-1] // 2
    lifted = lambda y: jax.lax.broadcast_to_rank(y, x.ndim)
    if base is None:
        speeds = jnp.array(frequencies, wide)
    else:
        speeds = base ** (-jnp.arange(half, dtype=wide) / half)
    angles = lifted(positions.astype(wide)[..., None, None]) * lifted(speeds)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x.astype(wide), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
