import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..containers.stack import Stack
from ..engine import check_count, check_key
from ._cache import KVCache
from ._common import LECUN_NORMAL, DType, Initializer, optional_dtype, promote, to_rank
from ._dropout import Dropout
from ._linear import Linear
from ._norm import LayerNorm
from .attend import (
    Heads,
    Reach,
    attend_at_once,
    attend_in_tiles,
    checked_frequencies,
    rotate,
    seen,
    suits_tiles,
)


class MultiHeadAttention(eqx.Module):
    """Dot-product attention over inputs of shape `(*batch, length, features)`.

    With `num_kv_heads`, groups of query heads share their keys and values. With `rotary_base`
    (10,000 is usual), queries and keys are rotated by position, pairing feature `i` of a head with
    feature `i + head_dim / 2`. `rotary_frequencies` gives those angles per position in its place.

    With `window`, a query sees only keys less than that far away. Logits are scaled by
    `logit_scale`, by default `head_dim ** -0.5`, and with `logit_cap` become `cap * tanh(x / cap)`.
    `normalize_qk` is True for a LayerNorm on each head's queries and keys, or makes another norm
    from the head's size. `dropout_rate` drops attention weights.

    Long inputs take memory linear in their length. To use another kernel, pass an `attention_fn`
    that is called as `jax.nn.dot_product_attention` is.

    >>> attention = fn.nn.MultiHeadAttention(4, 16, num_kv_heads=2, key=jax.random.key(0))
    >>> attention(jnp.ones((2, 5, 16)), is_causal=True).shape
    (2, 5, 16)
    """

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    dropout: Dropout
    query_ln: Callable[[Array], Array] | None
    key_ln: Callable[[Array], Array] | None
    num_kv_heads: int = eqx.field(static=True)
    head_dim: int = eqx.field(static=True)
    rotary_base: float | None = eqx.field(static=True)
    rotary_frequencies: tuple[float, ...] | None = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    logit_scale: float | None = eqx.field(static=True)
    logit_cap: float | None = eqx.field(static=True)
    attention_fn: Callable[..., Array] | None = eqx.field(static=True)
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
        rotary_frequencies: Sequence[float] | ArrayLike | None = None,
        window: int | None = None,
        logit_scale: float | None = None,
        logit_cap: float | None = None,
        normalize_qk: bool | Callable[[int], Callable[[Array], Array]] = False,
        attention_fn: Callable[..., Array] | None = None,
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
        self.rotary_base = rotary_base
        self.rotary_frequencies = checked_frequencies(rotary_base, rotary_frequencies, dim)
        if logit_cap is not None and not logit_cap > 0:
            raise ValueError(f"`logit_cap` must be positive, or None, but is {logit_cap}.")
        if attention_fn and (logit_cap or dropout_rate or precision):
            raise ValueError(
                "`attention_fn` gets no `logit_cap`, `dropout_rate` or `precision`. Leave those "
                "out, and bind them in the function."
            )
        if window is not None:  # positions are added to it in 32 bits
            window = min(check_count(window, "window", lowest=1), 2**30)
        self.window = window
        self.logit_scale = None if logit_scale is None else float(logit_scale)
        self.logit_cap, self.attention_fn = logit_cap and float(logit_cap), attention_fn
        norm = cast(Any, normalize_qk)
        if normalize_qk is True:
            norm = functools.partial(
                cast(Any, LayerNorm), use_bias=False, dtype=dtype, param_dtype=param_dtype
            )
        self.query_ln, self.key_ln = (norm(dim), norm(dim)) if normalize_qk else (None, None)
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
        segment_ids: Int[ArrayLike, "*#batch q"] | None = None,
        cache: KVCache | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, or without it to itself.

        Attention goes where `mask` is true, and `bias` is added to the logits. `positions` are for
        rotary self-attention; by default they count from the start of the sequence. Given
        `segment_ids`, a token sees only those with its own id.

        With a `cache`, the inputs continue its sequence causally, the result is `(y, cache)`, and
        the last axis of `mask` and `bias` is the cache's `max_length`.
        """
        if isinstance(inputs_k, KVCache):  # as `stack.thread` passes it
            inputs_k, cache = None, inputs_k
        if isinstance(inputs_k, Stack) or isinstance(cache, Stack):
            raise TypeError("Each layer needs its own cache: use `stack.thread(x, caches)`.")
        for_self = cache, positions, segment_ids, self.window
        if inputs_k is not None and any(x is not None for x in for_self):
            raise ValueError(
                "`cache`, `positions`, `segment_ids` and `window` are for self-attention. Leave "
                "`inputs_k` out."
            )
        if cache is not None and segment_ids is not None:
            raise ValueError(
                "A cache holds one sequence for each example. Leave `segment_ids` out."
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
        if self.query_ln is not None and self.key_ln is not None:
            q, k = self.query_ln(q).astype(v.dtype), self.key_ln(k).astype(v.dtype)
        start = jnp.int32(0) if cache is None else cache.index
        if self.rotary_base is not None or self.rotary_frequencies is not None:
            given = None if positions is None else _per_token(positions, "positions", q.shape[:-2])
            at = lambda x: start + jnp.arange(x.shape[-3]) if given is None else given
            q, k = (rotate(x, at(x), self.rotary_base, self.rotary_frequencies) for x in (q, k))
        elif positions is not None:
            raise ValueError(
                "`positions` are for rotary attention. Build the layer with `rotary_base=`."
            )
        flat = lambda x: jax.lax.collapse(x[None], 0, len(batch) + 1)
        if cache is None:
            k, v = (jnp.swapaxes(flat(x), 1, 2) for x in (k, v))
        else:
            cache = cache.append(k, v)
            k, v = (flat(x).astype(q.dtype) for x in (cache.key, cache.value))

        logits_shape = *batch, heads, length, k.shape[-2]
        mask, bias = _per_logit(mask, "mask", logits_shape), _per_logit(bias, "bias", logits_shape)
        mask, ids = None if mask is None else mask.astype(bool), None
        if segment_ids is not None:
            ids = _per_token(segment_ids, "segment_ids", (*batch, length)).reshape(-1, length)
        inputs = _Inputs(flat(q), k, v, bias, mask, ids, start)
        y = self.out(self._attend(inputs, is_causal, cache is not None, key).reshape(q.shape))
        return y if cache is None else (y, cache)

    def _attend(
        self, x: "_Inputs", is_causal: bool, is_cached: bool, key: PRNGKeyArray | None
    ) -> Float[Array, "batch q heads dim"]:
        scale = x.q.shape[-1] ** -0.5 if self.logit_scale is None else self.logit_scale
        reach = Reach(scale, is_causal or is_cached, self.window, self.logit_cap, self.precision)
        heads, is_long = x.by_head(), suits_tiles(x.q.shape[1], x.k.shape[2])
        needs_mask = is_cached or self.window is not None or x.segment_ids is not None
        needs_ours = self.dropout.is_active or self.precision or self.logit_cap
        if self.attention_fn or not (is_long or needs_mask or needs_ours):
            mask = jax.lax.collapse(seen(reach, heads), 1, 3) if needs_mask else x.mask
            options = {"scale": scale, "is_causal": is_causal and not is_cached}
            kernel = self.attention_fn or jax.nn.dot_product_attention
            k, v = jnp.swapaxes(x.k, 1, 2), jnp.swapaxes(x.v, 1, 2)
            return kernel(x.q, k, v, bias=x.bias, mask=mask, **options)
        y = (attend_in_tiles if is_long else attend_at_once)(reach, heads, self.dropout, key)
        return jnp.swapaxes(jax.lax.collapse(y, 1, 3), 1, 2)


class _Inputs(NamedTuple):
    """Of attention, with one batch axis."""

    q: Float[Array, "batch q heads dim"]
    k: Float[Array, "batch kv_heads kv dim"]
    v: Float[Array, "batch kv_heads kv dim"]
    bias: Float[Array, "#batch #heads #q #kv"] | None
    mask: Bool[Array, "#batch #heads #q #kv"] | None
    segment_ids: Int[Array, "#batch q"] | None
    start: Int[Array, ""]  # the first query's position

    def by_head(self) -> Heads:
        def grouped(x: Any) -> Any:
            if x is None:
                return None
            batch, heads, *rest = x.shape
            kv_heads = min(heads, self.k.shape[1])
            return x.reshape(batch, kv_heads, heads // kv_heads, *rest)

        q, k, v, bias, mask = map(
            grouped, (jnp.swapaxes(self.q, 1, 2), self.k, self.v, self.bias, self.mask)
        )
        if self.segment_ids is None:
            return Heads(q, k, v, bias, mask, None, None, self.start)
        ids = self.segment_ids[:, None, None]
        return Heads(q, k, v, bias, mask, ids[..., None], ids[..., None, :], self.start)


def _check_sequences(*inputs: PyTree) -> None:
    q, k, v = map(jnp.shape, inputs)
    if min(len(q), len(k)) < 2 or q[:-2] != k[:-2] or k[:-1] != v[:-1]:
        raise ValueError(
            "Attention takes inputs of shape (*batch, length, features), with one batch shape and "
            f"as many keys as values, but got {q}, {k} and {v}. For one token, "
            "use `x[..., None, :]`."
        )


def _per_token(x: ArrayLike, name: str, tokens: tuple[int, ...]) -> Array:
    if jnp.shape(x) not in (tokens, tokens[-1:]):
        hint = " From an offset per example, use `offset[..., None] + jnp.arange(length)`."
        raise ValueError(
            f"`{name}` has shape {jnp.shape(x)}, but needs one per token: {tokens} or "
            f"{tokens[-1:]}.{hint if name == 'positions' else ''}"
        )
    return jnp.asarray(x)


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
