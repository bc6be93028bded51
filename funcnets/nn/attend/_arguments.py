"""Checks of the arrays that a call of attention is given."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ...tree import check_index


def misshapen(*shapes: tuple[int, ...]) -> ValueError:
    return ValueError(
        "Attention takes inputs of shape (*batch, length, features), with one batch shape and "
        f"as many keys as values, but got {' and '.join(map(str, shapes))}. For one token, "
        "use `x[..., None, :]`."
    )


def checked_lengths(lengths: Any, batch: tuple[int, ...], length: int) -> Array | None:
    if lengths is None:
        return None
    if jnp.shape(lengths) != batch:
        raise ValueError(f"`lengths` has shape {jnp.shape(lengths)}, but the batch has {batch}.")
    lengths = check_index(lengths, length + 1, f"`lengths` on {length} inputs")
    return jnp.asarray(lengths, jnp.int32)


def per_token(x: ArrayLike, name: str, tokens: tuple[int, ...]) -> Array:
    if jnp.shape(x) not in (tokens, tokens[-1:]):
        hint = " From an offset per example, use `offset[..., None] + jnp.arange(length)`."
        raise ValueError(
            f"`{name}` has shape {jnp.shape(x)}, but needs one per token: {tokens} or "
            f"{tokens[-1:]}.{hint if name == 'positions' else ''}"
        )
    return jnp.asarray(x)


def per_logit(x: object, name: str, shape: tuple[int, ...]) -> Array | None:
    """A mask or bias with exactly one batch axis."""
    if x is None:
        return None
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating) != (name == "bias"):
        raise TypeError(
            f"`{name}` is {x.dtype}. A mask is boolean, true where attention may go: convert a 0/1 "
            "mask with `mask > 0`. A bias is floating, and is added to the logits."
        )
    # With three axes or more, one axis too few would line the batch up with the heads.
    aligned = x.ndim <= 2 or x.ndim == len(shape)
    if not aligned or any(
        n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"`{name}` has shape {x.shape}, but must be (queries, keys) or have an axis for each "
            f"of (*batch, heads, queries, keys), which is {shape}. Use size 1 where it does not "
            "vary: a padding mask is `real[:, None, None, :]`. With a cache, pad it to "
            "`max_length`."
        )
    x = jax.lax.broadcast_to_rank(x, len(shape))
    if math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, (*shape[:-3], *x.shape[-3:]))
    return x.reshape(-1, *x.shape[-3:])
