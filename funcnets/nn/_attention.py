import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..containers.stack import Stack
from ..engine import check_count, check_key
from ..tree import choose
from ._common import LECUN_NORMAL, DType, Initializer, optional_dtype, promote
from ._dropout import Dropout
from ._linear import Linear
from ._norm import LayerNorm
from .attend import (
    CrossCache,
    KVCache,
    Operands,
    Reach,
    attend,
    attend_with_cache,
    check_fits,
    checked_frequencies,
    checked_lengths,
    misshapen,
    one_batch_axis,
    per_logit,
    per_token,
    rotate,
    without_padding,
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
                f"multiple of `num_kv_heads`, {kv_heads}. The arguments are "
                "`(num_heads, in_features)`, in that order."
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

        Its dtype is by default the layer's `dtype`, or else its parameters'. With a `window`, it
        keeps only that many positions.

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
        wraps = self.window is not None and self.window < max_length
        shape = *batch, self.num_kv_heads, self.window if wraps else max_length, self.head_dim
        key, value = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        return KVCache(key, value, jnp.int32(0), max_length if wraps else None)

    def init_cross_cache(
        self,
        inputs_k: Float[ArrayLike, "*batch kv kv_features"],
        inputs_v: Float[ArrayLike, "*batch kv kv_features"] | None = None,
    ) -> CrossCache:
        """The keys and values of another sequence, to attend to in any number of calls.

        >>> attention = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0))
        >>> attention.init_cross_cache(jnp.ones((5, 30, 8))).key.shape
        (5, 2, 30, 4)
        """
        inputs_v = inputs_k if inputs_v is None else inputs_v
        if jnp.ndim(inputs_k) < 2 or jnp.shape(inputs_k)[:-1] != jnp.shape(inputs_v)[:-1]:
            raise misshapen(jnp.shape(inputs_k), jnp.shape(inputs_v))
        k, v = promote(self.dtype, self.key(inputs_k), self.value(inputs_v))
        k = k if self.key_ln is None else self.key_ln(k).astype(v.dtype)
        return CrossCache(jnp.swapaxes(k, -2, -3), jnp.swapaxes(v, -2, -3))

    def __call__(
        self,
        inputs_q: Float[ArrayLike, "*batch q features"],
        inputs_k: Float[ArrayLike, "*batch kv kv_features"] | KVCache | CrossCache | None = None,
        inputs_v: Float[ArrayLike, "*batch kv kv_features"] | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #heads #q #kv"] | None = None,
        bias: Float[ArrayLike, "*#batch #heads #q #kv"] | None = None,
        is_causal: bool = False,
        positions: Int[ArrayLike, "*#batch q"] | None = None,
        segment_ids: Int[ArrayLike, "*#batch q"] | None = None,
        cache: KVCache | CrossCache | None = None,
        lengths: Int[ArrayLike, "*batch"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, or without it to itself.

        Attention goes where `mask` is true, and `bias` is added to the logits. `positions` are for
        rotary self-attention; by default they count from the start of the sequence. Given
        `segment_ids`, a token sees only those with its own id.

        With a `cache`, the result is `(y, cache)`. The inputs continue a `KVCache` causally, and
        the last axis of `mask` and `bias` is its `max_length`. Only each example's first `lengths`
        inputs do so: the rest are padding, and give zeros. A `CrossCache` stands for `inputs_k`.
        """
        if isinstance(inputs_k, (KVCache, CrossCache)):  # as `stack.thread` passes it
            if cache is not None:
                raise TypeError("Attention got a cache by position and as `cache=`. Pass only one.")
            inputs_k, cache = None, inputs_k
        self._check_call(inputs_k, inputs_v, positions, segment_ids, cache, lengths)
        if len(shape := jnp.shape(inputs_q)) < 2:
            raise misshapen(shape)
        *batch, length, _ = shape
        lengths = checked_lengths(lengths, tuple(batch), length)
        inputs_q = without_padding(inputs_q, lengths)
        inputs_k = inputs_q if inputs_k is None else inputs_k
        q, own = self.query(inputs_q), cache if isinstance(cache, KVCache) else None
        keys = cache if isinstance(cache, CrossCache) else self.init_cross_cache(inputs_k, inputs_v)
        q, k, v = promote(self.dtype, q, keys.key, keys.value)
        if cache is not None:
            check_fits(cache, batch, self.num_kv_heads, self.head_dim)
        elif k.shape[:-3] != tuple(batch):
            raise misshapen(shape, jnp.shape(inputs_k))
        if is_causal and length != k.shape[-2]:
            raise ValueError(
                f"`is_causal` cannot tell how {length} queries line up with {k.shape[-2]} keys. "
                "Pass a `mask`, or to continue a sequence, a `cache`."
            )
        q = q if self.query_ln is None else self.query_ln(q).astype(v.dtype)
        start = jnp.int32(0) if own is None else own.index
        q, k = self._rotated(q, k, positions, start)

        shape = *batch, q.shape[-2], length, k.shape[-2] if own is None else own.max_length
        mask, bias = per_logit(mask, "mask", shape), per_logit(bias, "bias", shape)
        mask, ids = None if mask is None else mask.astype(bool), None
        if segment_ids is not None:
            ids = per_token(segment_ids, "segment_ids", (*batch, length)).reshape(-1, length)
        flat = functools.partial(one_batch_axis, rank=3)
        x = Operands(flat(q), flat(k), flat(v), bias, mask, ids, start.ravel())
        scale = q.shape[-1] ** -0.5 if self.logit_scale is None else self.logit_scale
        is_causal = is_causal or own is not None
        reach = Reach(scale, is_causal, self.window, self.logit_cap, self.precision)
        if own is None:
            y = self.out(attend(reach, x, self.dropout, key, self.attention_fn).reshape(q.shape))
            return y if cache is None else (y, cache)
        cache = own.append(jnp.swapaxes(k, -2, -3), jnp.swapaxes(v, -2, -3), lengths)
        y = attend_with_cache(reach, x, own, lengths, self.dropout, key, self.attention_fn)
        y = without_padding(self.out(y.reshape(q.shape)), lengths)
        return choose(cache.index > cache.max_length, jnp.full_like(y, jnp.nan), y), cache

    def _check_call(
        self,
        inputs_k: object,
        inputs_v: object,
        positions: object,
        segment_ids: object,
        cache: object,
        lengths: object,
    ) -> None:
        given = lambda *options: any(x is not None for x in options)
        if isinstance(inputs_k, Stack) or isinstance(cache, Stack):
            raise TypeError("Each layer needs its own cache: use `stack.thread(x, caches)`.")
        is_cross = given(inputs_k) or isinstance(cache, CrossCache)
        if is_cross and (isinstance(cache, KVCache) or given(positions, segment_ids, self.window)):
            raise ValueError(
                "A KVCache, `positions`, `segment_ids` and `window` are for self-attention. Leave "
                "`inputs_k` out. To cache another sequence's keys, use `init_cross_cache`."
            )
        if isinstance(cache, CrossCache) and given(inputs_k, inputs_v):
            raise ValueError("A CrossCache holds keys and values. Leave those inputs out.")
        if given(cache) and given(segment_ids):
            raise ValueError(
                "A cache holds one sequence for each example. Leave `segment_ids` out."
            )
        if given(lengths) and not isinstance(cache, KVCache):
            raise ValueError("`lengths` says how far a KVCache moves on. Without one, use `mask`.")
        if given(positions) and not given(self.rotary_base, self.rotary_frequencies):
            raise ValueError(
                "`positions` are for rotary attention. Build the layer with `rotary_base=`."
            )

    def _rotated(
        self,
        q: Float[Array, "*batch q heads dim"],
        k: Float[Array, "*batch heads kv dim"],
        positions: ArrayLike | None,
        start: Int[Array, "*#batch"],
    ) -> tuple[Array, Array]:
        if self.rotary_base is None and self.rotary_frequencies is None:
            return q, k

        def rotated(x: Array) -> Array:
            at = start[..., None] + jax.lax.broadcast_to_rank(
                jnp.arange(x.shape[-3]), start.ndim + 1
            )
            at = at if positions is None else per_token(positions, "positions", q.shape[:-2])
            return rotate(x, at, self.rotary_base, self.rotary_frequencies)

        return rotated(q), jnp.swapaxes(rotated(jnp.swapaxes(k, -2, -3)), -2, -3)
