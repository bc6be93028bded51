import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..containers.stack import Stack
from ..engine import check_key
from ._cache import KVCache
from ._common import LECUN_NORMAL, DType, Initializer, optional_dtype, promote, to_rank, widened
from ._dropout import Dropout
from ._linear import Linear


class MultiHeadAttention(eqx.Module):
    """Dot-product attention over inputs of shape `(*batch, length, features)`.

    With `num_kv_heads`, groups of query heads share their keys and values. With `rotary_base`
    (10,000 is usual), queries and keys are rotated by position, pairing feature `i` of a head with
    feature `i + head_dim / 2`. `dropout_rate` drops attention weights.

    >>> attention = fn.nn.MultiHeadAttention(4, 16, num_kv_heads=2, key=jax.random.key(0))
    >>> attention(jnp.ones((2, 5, 16)), is_causal=True).shape
    (2, 5, 16)
    """

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    dropout: Dropout
    num_kv_heads: int = eqx.field(static=True)
    head_dim: int = eqx.field(static=True)
    rotary_base: float | None = eqx.field(static=True)
    dtype: DType = eqx.field(static=True)
    precision: jax.lax.PrecisionLike = eqx.field(static=True)

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        rotary_base: float | None = None,
        dropout_rate: float = 0.0,
        broadcast_dropout: bool = True,
        use_bias: bool = True,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = initializers.zeros,
        out_bias_init: Initializer | None = None,
        key: PRNGKeyArray,
    ):
        check_key(key, "MultiHeadAttention")
        width, kv_heads = qkv_features or in_features, num_kv_heads or num_heads
        if width % num_heads or num_heads % kv_heads:
            raise ValueError(
                f"`num_heads` is {num_heads}, but must divide the {width} features and be a "
                f"multiple of `num_kv_heads`, {kv_heads}."
            )
        dim = width // num_heads
        if rotary_base is not None and dim % 2:
            raise ValueError(f"Rotary positions need heads of even size, but theirs is {dim}.")
        shared: Any = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype}
        linear = functools.partial(Linear, precision=precision, **shared)
        project = functools.partial(linear, kernel_init=kernel_init, bias_init=bias_init)
        keys = jax.random.split(key, 4)
        self.query = project(in_features, (num_heads, dim), key=keys[0])
        self.key = project(in_kv_features or in_features, (kv_heads, dim), key=keys[1])
        self.value = project(in_kv_features or in_features, (kv_heads, dim), key=keys[2])
        inits = {
            "kernel_init": out_kernel_init or kernel_init,
            "bias_init": out_bias_init or bias_init,
        }
        self.out = linear((num_heads, dim), out_features or in_features, key=keys[3], **inits)
        self.dropout = Dropout(dropout_rate, broadcast_dims=(0, 1) if broadcast_dropout else ())
        self.num_kv_heads, self.head_dim = kv_heads, dim
        self.rotary_base = rotary_base
        self.dtype, self.precision = optional_dtype(dtype), precision

    def init_cache(self, input_shape: Sequence[int], dtype: DType = None) -> KVCache:
        """An empty cache for inputs that add up to `(*batch, max_length, features)`.

        Its dtype is by default the one that the layer computes in.

        >>> fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0)).init_cache((5, 10, 8)).key.shape
        (5, 2, 10, 4)
        """
        *batch, max_length, features = input_shape
        if features != (expected := getattr(self.query, "in_features", features)):
            raise ValueError(
                f"`init_cache` takes (*batch, max_length, {expected}), not {input_shape}."
            )
        # An adapter's arrays are wider than what it computes in.
        projected = getattr(self.key, "dtype", None) or jax.tree.leaves(self.key)[0].dtype
        dtype = dtype or self.dtype or projected
        empty = lambda: jnp.zeros((*batch, self.num_kv_heads, max_length, self.head_dim), dtype)
        return KVCache(empty(), empty(), jnp.int32(0))

    def __call__(
        self,
        inputs_q: Float[ArrayLike, "*batch q features"],
        inputs_k: Float[ArrayLike, "*batch kv kv_features"] | KVCache | None = None,
        inputs_v: Float[ArrayLike, "*batch kv kv_features"] | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #heads #q #kv"] | None = None,
        bias: Float[ArrayLike, "*#batch #heads #q #kv"] | None = None,
        is_causal: bool = False,
        positions: Int[ArrayLike, "*#batch q"] | None = None,
        cache: KVCache | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, or without it to itself.

        Attention goes where `mask` is true, and `bias` is added to the logits. `positions` are for
        rotary self-attention; by default they count from the start of the sequence.

        With a `cache`, the inputs continue its sequence causally, the result is `(y, cache)`, and
        the last axis of `mask` and `bias` is the cache's `max_length`.
        """
        if isinstance(inputs_k, KVCache):  # as `stack.thread` passes it
            inputs_k, cache = None, inputs_k
        if isinstance(inputs_k, Stack) or isinstance(cache, Stack):
            raise TypeError("Each layer needs its own cache: use `stack.thread(x, caches)`.")
        if inputs_k is not None and (cache is not None or positions is not None):
            raise ValueError(
                "`cache` and `positions` are for self-attention. Leave `inputs_k` out."
            )
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        _check_sequences(inputs_q, inputs_k, inputs_v)
        q, k, v = promote(
            self.dtype, self.query(inputs_q), self.key(inputs_k), self.value(inputs_v)
        )
        *batch, length, heads, _ = q.shape
        if is_causal and length != k.shape[-3]:
            raise ValueError(
                f"`is_causal` cannot tell how {length} queries line up with {k.shape[-3]} keys. "
                "Pass a `mask`, or to continue a sequence, a `cache`."
            )
        if positions is not None:
            _check_positions(jnp.shape(positions), (*batch, length), self.rotary_base)
        start = 0 if cache is None else cache.index
        if self.rotary_base is not None:
            q, k = (_rotate(x, start, positions, self.rotary_base) for x in (q, k))
        if cache is not None:
            cache = cache.append(k, v)

        logits_shape = *batch, heads, length, k.shape[-3] if cache is None else cache.max_length
        flat = lambda x: jax.lax.collapse(x[None], 0, len(batch) + 1)
        mask, bias = (
            _per_logit(x, name, logits_shape) for x, name in ((mask, "mask"), (bias, "bias"))
        )
        mask = None if mask is None else mask.astype(bool)
        if cache is None and not self.dropout.is_active and self.precision is None:
            y = jax.nn.dot_product_attention(
                flat(q), flat(k), flat(v), bias, mask, is_causal=is_causal
            )
        else:
            if is_causal or cache is not None:
                past = jnp.arange(logits_shape[-1])[None] <= start + jnp.arange(length)[:, None]
                mask = past[None, None] if mask is None else mask & past[None, None]
            kv = (cache.key, cache.value) if cache else (jnp.swapaxes(x, -2, -3) for x in (k, v))
            k, v = (flat(x).astype(q.dtype) for x in kv)
            y = self._attend(flat(q), k, v, mask, bias, key)
        y = self.out(y.reshape(q.shape))
        return y if cache is None else (y, cache)

    def _attend(
        self,
        q: Float[Array, "batch q heads dim"],
        k: Float[Array, "batch kv_heads kv dim"],
        v: Float[Array, "batch kv_heads kv dim"],
        mask: Array | None,
        bias: Array | None,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch q heads dim"]:
        """What `jax.nn.dot_product_attention` lacks: dropout, precision and the cache's layout."""
        batch, length, heads, dim = q.shape
        wide = widened(q.dtype)
        einsum = functools.partial(jnp.einsum, precision=self.precision)
        grouped = jnp.swapaxes(q, 1, 2).reshape(batch, self.num_kv_heads, -1, dim)
        logits = einsum("bhqd,bhkd->bhqk", grouped, k, preferred_element_type=wide)
        logits = logits.reshape(batch, heads, length, -1) / math.sqrt(dim)
        if bias is not None:
            logits += bias.astype(wide)
        if mask is not None:
            logits = jnp.where(mask, logits, jnp.finfo(wide).min)
        weights = self.dropout(jax.nn.softmax(logits).astype(v.dtype), key=key)
        y = einsum("bhqk,bhkd->bhqd", weights.reshape(*grouped.shape[:-1], -1), v)
        return jnp.swapaxes(y.reshape(batch, heads, length, dim), 1, 2)


def _check_sequences(*inputs: PyTree) -> None:
    q, k, v = map(jnp.shape, inputs)
    if min(len(q), len(k)) < 2 or q[:-2] != k[:-2] or k[:-1] != v[:-1]:
        raise ValueError(
            "Attention takes inputs of shape (*batch, length, features), with one batch shape and "
            f"as many keys as values, but got {q}, {k} and {v}. For one token, "
            "use `x[..., None, :]`."
        )


def _check_positions(shape: tuple[int, ...], tokens: tuple[int, ...], base: float | None) -> None:
    if base is None:
        raise ValueError(
            "`positions` are for rotary attention. Build the layer with `rotary_base=`."
        )
    if shape not in (tokens, tokens[-1:]):
        raise ValueError(
            f"`positions` has shape {shape}, but needs one per token: {tokens} or {tokens[-1:]}. "
            "From an offset per example, use `offset[..., None] + jnp.arange(length)`."
        )


def _per_logit(x: object, name: str, shape: tuple[int, ...]) -> Array | None:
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
    x = to_rank(x, len(shape))
    if math.prod(x.shape[:-3]) > 1:
        x = jnp.broadcast_to(x, (*shape[:-3], *x.shape[-3:]))
    return x.reshape(-1, *x.shape[-3:])


def _rotate(
    x: Float[Array, "*batch length heads dim"], start: Any, positions: Any, base: float
) -> Array:
    wide, half = widened(x.dtype), x.shape[-1] // 2
    positions = start + jnp.arange(x.shape[-3]) if positions is None else positions
    frequencies = to_rank(base ** (-jnp.arange(half, dtype=wide) / half), x.ndim)
    angles = to_rank(jnp.asarray(positions, wide)[..., None, None], x.ndim) * frequencies
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x.astype(wide), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
