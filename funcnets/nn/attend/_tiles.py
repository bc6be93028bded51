"""Attention in memory that is linear in the length.

The logits exist for one tile of queries and keys at a time. For each tile of queries, a loop goes
over the tiles of keys that a causal mask or a window leaves in reach. It keeps each query's largest
logit so far, the sum of its weights, and its weighted values, and rescales the last two when the
first grows. The gradient computes each tile's weights again from the final largest logit and sum.

It holds that:

- No array is padded. A last tile starts early instead, and leaves out what the one before covered.
- Dropout depends only on the key, the tile's place and, unless heads share it, the head.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ...tracing import Arrays
from ._logits import Dropping, Heads, Reach, capped_logits, product, seen, with_bias

TILE = 512  # queries, and keys
_FEWEST_PAIRS = 512**2 + 1


class _Place(NamedTuple):
    """Of a tile, counted in tiles."""

    heads: Array
    queries: Array
    keys: Array | int


class _Softmax(NamedTuple):
    """For each query, over the keys so far."""

    values: Array  # weighted, and not yet divided by the sum
    largest: Array
    total: Array


class _Gradient(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None


def suits_tiles(queries: int, keys: int) -> bool:
    """With few of either, all the logits take linear memory too."""
    if not (isinstance(queries, int) and isinstance(keys, int)):  # symbolic, for `jax.export`
        return False
    return 4 * min(queries, keys) >= TILE and queries * keys >= _FEWEST_PAIRS


class _Axis(NamedTuple):
    """Queries or keys, in tiles of equal size."""

    length: int
    size: int
    tiles: int

    @classmethod
    def of(cls, length: int) -> "_Axis":
        tiles = math.ceil(length / TILE)
        return cls(length, min(length, 8 * math.ceil(length / tiles / 8)), tiles)

    def start(self, tile: ArrayLike) -> Array:
        return jnp.minimum(tile * self.size, self.length - self.size)

    def is_new(self, tile: ArrayLike, axis: int) -> Array | bool:
        """False for what the tile before covers too."""
        if self.length % self.size == 0:
            return True
        shape = [self.size if i == axis else 1 for i in range(5)]
        return self.start(tile) + lax.broadcasted_iota(jnp.int32, shape, axis) >= tile * self.size


class Tiling:
    """If it `is_smooth`, it skips no tile, and JAX can differentiate it.

    With `apart`, a tile has one head, and so stays in a CPU's cache. Other devices want them all.
    """

    def __init__(
        self,
        reach: Reach,
        x: Heads,
        dropout: Dropping,
        key: PRNGKeyArray | None,
        is_smooth: bool = False,
        apart: bool = False,
    ):
        self.is_smooth = is_smooth
        self.reach, self.x, self.dropout, self.key = reach, x, dropout, key
        batch, self.heads, _, queries, _ = x.q.shape
        self.queries, self.keys = _Axis.of(queries), _Axis.of(x.k.shape[-2])
        self.wide = jnp.promote_types(x.q.dtype, jnp.float32)
        self.apart = apart and jax.typeof(x.q).sharding.mesh.empty
        self.head_tiles = batch * self.heads if self.apart else 1

    def forward(self) -> Arrays:
        """The output, and each query's largest logit and sum of weights."""

        def queries(at: _Place) -> _Softmax:
            return self._over_keys(self._add_keys, self._empty(at), at)

        return self._for_all_queries(self._recomputed(queries))

    def backward(self, outputs: Arrays, cotangent: Array, needs_bias: bool) -> _Gradient:
        x, (y, largest, total) = self.x, outputs
        # Softmax takes from each logit's cotangent their weighted mean, which is this.
        mean = (cotangent.astype(self.wide) * y.astype(self.wide)).sum(-1, keepdims=True)
        share = (total > 0) / jnp.where(total == 0, 1, total)

        def queries(n: Array, sums: _Gradient) -> _Gradient:
            at = _Place(*divmod(n, self.queries.tiles), 0)
            rows = [self._slice(a, at, "q") for a in (cotangent, mean, largest, share)]

            def keys(sums: _Gradient, own: _Place) -> _Gradient:
                q, k, v, bias = self._pull_tile(own, *rows)
                k, v = self._add(sums.k, k, own, "k"), self._add(sums.v, v, own, "k")
                bias = None if sums.bias is None else self._add(sums.bias, bias, own, "qk")
                return _Gradient(sums.q + q, k, v, bias)

            first = sums._replace(q=zeros(self._slice(x.q, at, "q")))
            end = self._over_keys(keys, first, at)
            return end._replace(q=self._add(sums.q, end.q, at, "q"))

        zeros = lambda like: jnp.zeros(like.shape, self.wide)
        start = _Gradient(zeros(x.q), zeros(x.k), zeros(x.v), zeros(x.bias) if needs_bias else None)
        return lax.fori_loop(
            0, self.head_tiles * self.queries.tiles, self._recomputed(queries), start
        )

    def _over_keys[Sums](self, f: Callable[[Sums, _Place], Sums], sums: Sums, at: _Place) -> Sums:
        bounds = (0, self.keys.tiles) if self.is_smooth else self._in_reach(at)
        step = self._recomputed(lambda j, sums: f(sums, at._replace(keys=j)))
        return lax.fori_loop(*bounds, step, sums)

    def _recomputed[Sums](self, f: Callable[..., Sums]) -> Callable[..., Sums]:
        return jax.checkpoint(f, prevent_cse=False) if self.is_smooth else f

    def _add_keys(self, now: _Softmax, at: _Place) -> _Softmax:
        x, is_seen = self._tile(at)
        logits = jnp.where(is_seen, with_bias(capped_logits(self.reach, x), x), -jnp.inf)
        largest = lax.stop_gradient(jnp.maximum(now.largest, logits.max(-1, keepdims=True)))
        weights, shrink = jnp.exp(logits - largest), jnp.exp(now.largest - largest)
        values = product(self.reach, "qk kd qd", self._dropped(weights, at), x.v)
        total = shrink * now.total + weights.sum(-1, keepdims=True)
        return _Softmax(shrink * now.values + values, largest, total)

    def _pull_tile(
        self, at: _Place, cotangent: Array, mean: Array, largest: Array, share: Array
    ) -> _Gradient:
        (x, is_seen), reach = self._tile(at), self.reach
        capped, is_seen = capped_logits(reach, x), is_seen & self.queries.is_new(at.queries, 3)
        weights = jnp.exp(jnp.where(is_seen, with_bias(capped, x), -jnp.inf) - largest) * share
        of_weights = product(reach, "qd kd qk", cotangent, x.v)
        of_logits = weights * (self._dropped(of_weights, at, self.wide) - mean)
        slope = 1 if reach.logit_cap is None else 1 - (capped / reach.logit_cap) ** 2
        of_products = (of_logits * slope * reach.scale).astype(x.q.dtype)
        # With the narrow operand first, no tile of logits has to be transposed.
        over_queries = lambda rows, tile: product(reach, "qd qk dk", rows, tile).mT
        return _Gradient(
            product(reach, "qk kd qd", of_products, x.k),
            over_queries(x.q, of_products),
            over_queries(cotangent, self._dropped(weights, at)),
            of_logits,
        )

    def _for_all_queries(self, f: Callable[[_Place], _Softmax]) -> Arrays:
        def one(n: Array) -> Arrays:
            values, largest, total = f(_Place(*divmod(n, self.queries.tiles), 0))
            y = values / jnp.where(total == 0, 1, total)
            return [y.astype(self.x.q.dtype), largest, total]

        def joined(tiles: Array) -> Array:
            length, size, n = self.queries
            *leading, _, _ = self.x.q.shape
            tiles = tiles.reshape(self.head_tiles, n, *tiles.shape[1:])
            tiles = jnp.moveaxis(tiles, 1, -3)
            rows = (tiles if self.apart else tiles[0]).reshape(*leading, n * size, -1)
            last, twice = (n - 1) * size, n * size - length
            return jnp.concatenate([rows[..., :last, :], rows[..., last + twice :, :]], -2)

        return list(map(joined, lax.map(one, jnp.arange(self.head_tiles * self.queries.tiles))))

    def _empty(self, at: _Place) -> _Softmax:
        values = jnp.zeros_like(self._slice(self.x.q, at, "q"), self.wide)
        total = values[..., :1]
        return _Softmax(values, total + jnp.finfo(self.wide).min, total)

    def _in_reach(self, at: _Place) -> tuple[ArrayLike, ArrayLike]:
        """The first tile of keys that these queries may see, and the end."""
        window = self.reach.window
        first = self._slice(self.x.offset, at, "qk") + self.queries.start(at.queries)
        ahead = 0 if self.reach.is_causal else self.keys.length if window is None else window - 1
        end = (first.max() + self.queries.size - 1 + ahead) // self.keys.size + 1
        start = 0 if window is None else ((first.min() - window + 1) // self.keys.size).clip(0)
        return start, jnp.minimum(end, self.keys.tiles)

    def _tile(self, at: _Place) -> tuple[Heads, Array]:
        axes = "q", "k", "k", *["qk"] * 6
        parts = zip(self.x, axes, strict=True)
        tile = Heads._make(a if a is None else self._slice(a, at, own) for a, own in parts)
        moved = self.queries.start(at.queries) - self.keys.start(at.keys)
        tile = tile._replace(offset=tile.offset + moved)
        return tile, seen(self.reach, tile) & self.keys.is_new(at.keys, 4)

    def _window(self, a: Array, at: _Place, axes: str) -> tuple[Arrays, list[int]]:
        """The starts and sizes of a tile in an array whose last two axes start with `axes`."""
        spans = {"q": (self.queries, at.queries), "k": (self.keys, at.keys)}
        starts, sizes = [jnp.int32(0)] * 5, list(a.shape)
        own = {3 + i: spans[name] for i, name in enumerate(axes)}
        own = {i: (axis.start(tile), axis.size) for i, (axis, tile) in own.items()}
        if self.apart:
            own |= {0: (at.heads // self.heads, 1), 1: (at.heads % self.heads, 1)}
        for i, (start, size) in own.items():
            if a.shape[i] > 1:  # else it is broadcast
                starts[i], sizes[i] = jnp.int32(start), size
        return starts, sizes

    def _slice(self, a: Array, at: _Place, axes: str) -> Array:
        return lax.dynamic_slice(a, *self._window(a, at, axes), allow_negative_indices=False)

    def _add(self, a: Array, tile: Any, at: _Place, axes: str) -> Array:
        starts, sizes = self._window(a, at, axes)
        tile = tile.sum([i for i in range(5) if sizes[i] < tile.shape[i]], keepdims=True)
        tile += self._slice(a, at, axes)
        return lax.dynamic_update_slice(a, tile, starts, allow_negative_indices=False)

    def _dropped(self, tile: Array, at: _Place, dtype: Any = None) -> Array:
        """After dropout, and by default in the values' dtype."""
        tile = tile.astype(dtype or self.x.v.dtype)
        if not self.dropout.is_active:
            return tile
        if self.key is None:
            return self.dropout(tile)  # which says how to pass a key
        key = jax.random.fold_in(self.key, at.queries * self.keys.tiles + at.keys)
        if self.dropout.broadcast_dims:
            return self.dropout(lax.collapse(tile, 1, 3), key=key).reshape(tile.shape)
        one = lambda tile, head: self.dropout(tile, key=jax.random.fold_in(key, head))
        by_head = lax.collapse(tile, 0, 2)
        return jax.vmap(one)(by_head, at.heads + jnp.arange(len(by_head))).reshape(tile.shape)
