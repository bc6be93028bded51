"""What attention keeps between calls.

A `KVCache` holds position `p` in slot `p % room`. Only a windowed layer's has less room than
`max_length`, and so overwrites what has left the window.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import min_dim
from jaxtyping import Array, ArrayLike, Float, Int

from ...tree import check_index, choose, is_symbolic, is_traced, take


class KVCache(eqx.Module):
    """The keys and values of a sequence so far. Make one with `attention.init_cache`.

    `index` counts the positions so far: one number, or after a call with `lengths=`, one for each
    example.

    >>> attention = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0))
    >>> y, cache = attention(jnp.ones((3, 8)), cache=attention.init_cache((10, 8)))
    >>> cache.index.item(), cache.max_length
    (3, 10)
    """

    # Heads come before positions, so that attention reads them without a transpose.
    key: Float[Array, "*batch heads room head_dim"]
    value: Float[Array, "*batch heads room head_dim"]
    index: Int[Array, "*#batch"]
    limit: int | None = eqx.field(static=True, default=None)  # if it is more than the room

    @property
    def max_length(self) -> int:
        """How long the sequence may get."""
        return self.key.shape[-2] if self.limit is None else self.limit

    def take(self, examples: Int[ArrayLike, " picked"]) -> "KVCache":
        """The cache of these examples, along the first batch axis. Any may come several times.

        >>> cache = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0)).init_cache((2, 10, 8))
        >>> cache.take(jnp.array([1, 1, 0])).key.shape
        (3, 2, 10, 4)
        """
        key, value = _picked(self.key, self.value, examples)
        index = self.index[jnp.asarray(examples)] if self.index.ndim else self.index
        return KVCache(key, value, index, self.limit)

    def append(
        self,
        key: Float[Array, "*batch new heads dim"],
        value: Float[Array, "*batch new heads dim"],
        lengths: Int[ArrayLike, "*batch"] | None = None,
    ) -> "KVCache":
        """With further positions, of which each example takes its first `lengths`.

        Past the end, this raises, or for a traced index writes NaN.
        """
        *batch, new, heads, dim = key.shape
        check_fits(self, batch, heads, dim)
        known = lambda x: 0 if is_traced(x) else np.asarray(x)
        needed = (
            0
            if is_symbolic(new)
            else np.max(known(self.index) + known(new if lengths is None else lengths), initial=0)
        )
        if not is_symbolic(self.max_length) and needed > self.max_length:
            raise IndexError(
                f"The cache is full: it has room for {self.max_length} positions, but needs "
                f"{needed}. Make it longer in `init_cache`."
            )
        end = self.index + new
        if lengths is not None:
            lengths = jnp.asarray(lengths, jnp.int32)
            is_wrong = (lengths < 0) | (lengths > new)
            end = jnp.where(is_wrong, self.max_length + 1, self.index + lengths)

        def write(buffer: Array, rows: Array) -> Array:
            rows = choose(end > self.max_length, jnp.full_like(rows, jnp.nan), rows)
            return written(buffer, rows.swapaxes(-2, -3), self.index, lengths, bool(self.limit))

        return KVCache(write(self.key, key), write(self.value, value), end, self.limit)


class CrossCache(eqx.Module):
    """The keys and values of another sequence. Make one with `attention.init_cross_cache`.

    >>> attention = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0))
    >>> y, cache = attention(jnp.ones((1, 8)), attention.init_cross_cache(jnp.ones((30, 8))))
    >>> y.shape, cache.key.shape
    ((1, 8), (2, 30, 4))
    """

    key: Float[Array, "*batch heads length head_dim"]
    value: Float[Array, "*batch heads length head_dim"]

    def take(self, examples: Int[ArrayLike, " picked"]) -> "CrossCache":
        """As `KVCache.take`."""
        return CrossCache(*_picked(self.key, self.value, examples))


def check_fits(cache: KVCache | CrossCache, batch: Sequence[int], heads: int, dim: int) -> None:
    if (*batch, heads, cache.key.shape[-2], dim) != cache.key.shape:
        is_own = isinstance(cache, KVCache)
        call = "init_cache((*batch, max_length, features))" if is_own else "init_cross_cache"
        raise ValueError(
            f"The cache has shape {cache.key.shape}, but the input has batch shape "
            f"{tuple(batch)} and {heads} key heads of size {dim}. Make the cache with this "
            f"layer's `{call}`. For one token, use `x[..., None, :]`."
        )


def _picked(key: Array, value: Array, examples: ArrayLike) -> list[Array]:
    if key.ndim < 4:
        raise ValueError("The cache has no batch axis to take examples from. Make it with one.")
    n, what = key.shape[0], f"a cache of {key.shape[0]} examples"
    return take([key, value], check_index(examples, n, what), n, what)


def written(
    buffer: Float[Array, "*batch heads room dim"],
    rows: Float[Array, "*batch heads new dim"],
    index: Int[Array, "*#batch"],
    lengths: Int[Array, "*batch"] | None,
    wraps: bool,
) -> Array:
    """By one operation on `buffer`, which a loop can then do in place."""
    rows, room, new = rows.astype(buffer.dtype), buffer.shape[-2], rows.shape[-2]
    if not index.ndim and lengths is None and (new == 1 or not wraps):
        return jax.lax.dynamic_update_slice_in_dim(buffer, rows, index % room, -2)

    # Of more rows than there is room for, the last real ones. Padding writes back what it finds.
    batch, n = buffer.shape[:-3], min_dim(new, room)
    count = jnp.broadcast_to(jnp.array(new, jnp.int32) if lengths is None else lengths, batch)
    *examples, i = (
        jax.lax.broadcasted_iota(jnp.int32, (*batch, n), a) for a in range(count.ndim + 1)
    )
    rows = jnp.swapaxes(rows, -2, -3)
    if n != new:
        i += (count - n).clip(0, new - n)[..., None]
        rows = rows[*examples, i]
    slots = (jnp.broadcast_to(index, batch)[..., None] + i) % room
    place = buffer.at[*examples, :, slots]
    by_slot = (lambda x: x) if batch else lambda x: jnp.swapaxes(x, 0, 1)  # as NumPy orders axes
    rows = choose(i < count[..., None], rows, by_slot(place.get()))
    return place.set(by_slot(rows), unique_indices=True)
