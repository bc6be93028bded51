"""Which keys a query sees, and with what logits."""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Reach(NamedTuple):
    """The settings of attention."""

    scale: float
    is_causal: bool = False
    window: int | None = None
    logit_cap: float | None = None
    precision: jax.lax.PrecisionLike = None


class Dropping(Protocol):
    """What attention needs of its Dropout."""

    @property
    def is_active(self) -> bool: ...

    @property
    def broadcast_dims(self) -> tuple[int, ...]: ...

    def __call__(self, x: Array, /, *, key: PRNGKeyArray | None = None) -> Array: ...


class Heads(NamedTuple):
    """The arrays of attention, or of one tile of it. A `group` of query heads shares its keys."""

    q: Float[Array, "batch heads group queries dim"]
    k: Float[Array, "batch heads 1 keys dim"]
    v: Float[Array, "batch heads 1 keys dim"]
    bias: Float[Array, "#batch #heads #group #queries #keys"] | None
    mask: Bool[Array, "#batch #heads #group #queries #keys"] | None
    q_segments: Int[Array, "batch 1 1 queries 1"] | None
    k_segments: Int[Array, "batch 1 1 1 keys"] | None
    filled: Bool[Array, "#batch 1 1 1 keys"] | None  # which of a cache's slots hold a key
    offset: Int[Array, "#batch 1 1 1 1"]  # the first query's position, less the first key's


def product(reach: Reach, spelling: str, a: Array, b: Array) -> Array:
    """An einsum within each batch and head, in float32 or wider. A group counts as more queries."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    left, right, out = (f"bh{part}" for part in spelling.split())
    options = {"precision": reach.precision, "preferred_element_type": wide}
    y = jnp.einsum(
        f"{left},{right}->{out}", *(jax.lax.collapse(x, 2, 4) for x in (a, b)), **options
    )
    return y.reshape(*a.shape[:4], -1) if "q" in out else y[:, :, None]


def capped_logits(reach: Reach, x: Heads) -> Float[Array, "batch heads group queries keys"]:
    logits = product(reach, "qd kd qk", x.q, x.k) * reach.scale
    cap = reach.logit_cap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def with_bias(logits: Array, x: Heads) -> Array:
    return logits if x.bias is None else logits + x.bias.astype(logits.dtype)


def seen(reach: Reach, x: Heads) -> Bool[Array, "#batch #heads #group queries keys"]:
    shape = 1, 1, 1, x.q.shape[-2], x.k.shape[-2]
    query, key = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (3, 4))
    back = x.offset + query - key
    tests = [jnp.ones(shape, bool), x.mask, x.filled]
    if reach.is_causal:
        tests.append(back >= 0)
    if reach.window is not None:
        tests.append(abs(back) < reach.window)
    if x.q_segments is not None:
        tests.append(x.q_segments == x.k_segments)
    return functools.reduce(jnp.logical_and, (test for test in tests if test is not None))


def attend_at_once(
    reach: Reach, x: Heads, dropout: Dropping, key: PRNGKeyArray | None
) -> Float[Array, "batch heads group queries dim"]:
    """A query that sees no key takes the mean of all the values, as in Flax."""
    logits = with_bias(capped_logits(reach, x), x)
    logits = jnp.where(seen(reach, x), logits, jnp.finfo(logits.dtype).min)
    weights = jax.nn.softmax(logits if x.filled is None else jnp.where(x.filled, logits, -jnp.inf))
    by_head = jax.lax.collapse(weights.astype(x.v.dtype), 1, 3)
    weights = dropout(by_head, key=key).reshape(weights.shape)
    return product(reach, "qk kd qd", weights, x.v).astype(x.q.dtype)
