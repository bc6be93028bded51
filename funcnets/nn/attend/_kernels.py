"""Which code computes attention: the user's, cuDNN, JAX's, or ours at once or in tiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ._cudnn import attend_by_cudnn, suits_cudnn
from ._derivatives import attend_in_tiles
from ._logits import Dropping, Heads, Reach, attend_at_once, seen
from ._tiles import suits_tiles


class Operands(NamedTuple):
    """Of attention, with one batch axis."""

    q: Float[Array, "batch q heads dim"]
    k: Float[Array, "batch kv_heads kv dim"]
    v: Float[Array, "batch kv_heads kv dim"]
    bias: Float[Array, "#batch #heads #q #kv"] | None
    mask: Bool[Array, "#batch #heads #q #kv"] | None
    segment_ids: Int[Array, "#batch q"] | None
    start: Int[Array, " #batch"]  # the first query's place among the keys
    filled: Bool[Array, "#batch kv"] | None = None  # which of a cache's slots hold a key

    def by_head(self) -> Heads:
        def grouped(x: Any) -> Any:
            if x is None:
                return None
            batch, heads, *rest = x.shape
            kv_heads = 1 if heads == 1 else self.k.shape[1]
            return x.reshape(batch, kv_heads, heads // kv_heads, *rest)

        arrays = jnp.swapaxes(self.q, 1, 2), self.k, self.v, self.bias, self.mask
        q, k, v, bias, mask = map(grouped, arrays)
        per_query = lambda x: x if x is None else x[:, None, None, :, None]
        per_key = lambda x: x if x is None else x[:, None, None, None, :]
        segments = per_query(self.segment_ids), per_key(self.segment_ids)
        offset = self.start[:, None, None, None, None]
        return Heads(q, k, v, bias, mask, *segments, per_key(self.filled), offset)


def attend(
    reach: Reach,
    x: Operands,
    dropout: Dropping,
    key: PRNGKeyArray | None,
    kernel: Callable[..., Array] | None,
) -> Float[Array, "batch q heads dim"]:
    heads, is_cached = x.by_head(), x.filled is not None
    needs_mask = is_cached or reach.window is not None or x.segment_ids is not None

    def by(kernel: Callable[..., Array]) -> Array:
        mask = jax.lax.collapse(seen(reach, heads), 1, 3) if needs_mask else x.mask
        options = {"scale": reach.scale, "is_causal": reach.is_causal and not is_cached}
        k, v = jnp.swapaxes(x.k, 1, 2), jnp.swapaxes(x.v, 1, 2)
        return kernel(x.q, k, v, bias=x.bias, mask=mask, **options)

    if kernel:
        return by(kernel)
    is_plain = not (dropout.is_active or reach.precision or reach.logit_cap)
    if is_plain and suits_cudnn(reach, heads):
        y = attend_by_cudnn(reach, heads, dropout)
    elif suits_tiles(x.q.shape[1], x.k.shape[2]):
        y = attend_in_tiles(reach, heads, dropout, key)
    elif is_plain and not needs_mask and x.q.dtype != jnp.float16:  # JAX's fails on a CPU there
        return by(jax.nn.dot_product_attention)
    else:
        y = attend_at_once(reach, heads, dropout, key)
    return jnp.swapaxes(jax.lax.collapse(y, 1, 3), 1, 2)


def one_batch_axis(x: Array, rank: int) -> Array:
    """Joins all axes before the last `rank`, of which there may be none."""
    cut = x.ndim - rank
    return x.reshape(math.prod(x.shape[:cut]), *x.shape[cut:])
