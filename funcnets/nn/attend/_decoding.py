"""Attention to a cache, at a cost that follows its filled part.

Shapes are fixed while tracing, so there is one branch for each power of two, which reads only that
many slots, and the one that runs is the smallest that holds the longest example. Each branch writes
the new keys into its own copy of those slots. So it reads the cache as it came in, which a Stack
can leave where it lies.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ...tracing import Arrays, by_shortcut, suits_op
from ...tree import choose, fingerprint, split
from ._cache import KVCache, written
from ._kernels import Operands, attend, one_batch_axis
from ._logits import Dropping, Reach
from ._tiles import suits_tiles

FEWEST_SLOTS = 128


def attend_with_cache(
    reach: Reach,
    x: Operands,
    cache: KVCache,
    lengths: Int[Array, "*batch"] | None,
    dropout: Dropping,
    key: PRNGKeyArray | None,
    kernel: Callable[..., Array] | None,
) -> Float[Array, "batch q heads dim"]:
    """`x` has the new keys and values, which the cache does not hold yet."""
    new, room = x.q.shape[1], cache.key.shape[-2]
    if cache.limit and (reach.window or cache.limit) > room:
        raise ValueError(
            f"The cache keeps the last {room} positions, but this layer sees more. Make the cache "
            "with this layer's `init_cache`."
        )
    lengths = None if lengths is None else one_batch_axis(lengths, 0)
    arrays, skeleton = split((x, cache, lengths))

    def reading(slots: int | None, *arrays: Array) -> Arrays:
        x, cache, lengths = skeleton.fill(arrays)
        if slots is None and cache.limit:
            x = _in_order(x, cache, lengths)
        else:
            x = _first_slots(x, cache, lengths, slots or room)
        return [attend(reach, x, dropout, key, kernel)]

    # Dropout's numbers depend on the shape, and tiles skip the unfilled part by themselves.
    is_fixed = isinstance(room, int) and isinstance(new, int) and suits_op(arrays)
    if not is_fixed or kernel or dropout.is_active or suits_tiles(new, room):
        return reading(None, *arrays)[0]
    powers = (FEWEST_SLOTS * 2**i for i in range(room.bit_length()))
    sizes = [size for size in powers if new <= size < room]
    longest = (x.start + (new if lengths is None else lengths)).max(initial=0)
    ways = [functools.partial(reading, size) for size in (*sizes, None)]
    which = sum(jnp.int32(longest > size) for size in sizes)
    return by_shortcut(which, ways, arrays, ("cache", reach, fingerprint(skeleton), *sizes))[0]


def _first_slots(x: Operands, cache: KVCache, lengths: Array | None, slots: int) -> Operands:
    """For a cache that has overwritten nothing, and fits in these slots."""
    index = x.start if cache.index.ndim else cache.index

    def keys(buffer: Array, rows: Array) -> Array:
        buffer = one_batch_axis(buffer[..., :slots, :], 3)
        return written(buffer, rows, index, lengths, wraps=False).astype(rows.dtype)

    columns = lambda a: a if a is None else a[..., :slots]
    filled = jnp.arange(slots)[None] < _end(x, lengths)
    x = x._replace(k=keys(cache.key, x.k), v=keys(cache.value, x.v), filled=filled)
    return x._replace(bias=columns(x.bias), mask=columns(x.mask))


def _in_order(x: Operands, cache: KVCache, lengths: Array | None) -> Operands:
    """The keys of a cache that wraps around, from the oldest on, and then the new ones."""
    room = cache.key.shape[-2]
    positions = x.start[:, None] - room + jnp.arange(room + x.q.shape[1], dtype=jnp.int32)[None]

    def keys(buffer: Array, rows: Array) -> Array:
        slots = positions[:, None, :room, None] % room
        old = jnp.take_along_axis(one_batch_axis(buffer, 3), slots, 2, mode="clip")
        return jnp.concatenate([old, rows.astype(old.dtype)], 2).astype(rows.dtype)

    def columns(a: Array | None) -> Array | None:
        if a is None or a.shape[-1] == 1:
            return a
        return jnp.take_along_axis(a, positions[:, None, None].clip(0), -1, mode="clip")

    filled = (positions >= 0) & (positions < _end(x, lengths))
    x = x._replace(k=keys(cache.key, x.k), v=keys(cache.value, x.v), filled=filled)
    return x._replace(
        bias=columns(x.bias), mask=columns(x.mask), start=jnp.full(1, room, jnp.int32)
    )


def _end(x: Operands, lengths: Array | None) -> Int[Array, "#batch 1"]:
    """At least 1, so that an example that is still empty has a finite softmax."""
    return (x.start + (x.q.shape[1] if lengths is None else lengths)).clip(1)[:, None]


def without_padding(x: Any, lengths: Int[Array, "*batch"] | None) -> Array:
    """Zeros past each example's length."""
    if lengths is None:
        return x
    positions = jnp.broadcast_to(jnp.arange(x.shape[lengths.ndim]), x.shape[: lengths.ndim + 1])
    return choose(positions < lengths[..., None], x, jnp.zeros_like(x))
