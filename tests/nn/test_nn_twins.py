"""Every layer equals its Flax twin, over generated options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal
from .twins import assert_twins, batches, by_name, dtypes, floats, nnx


def twins(name, *args, flax_name=None, **options):
    ours = getattr(fn.nn, name)(*args, key=KEY, **options)
    return ours, getattr(nnx, flax_name or name)(*args, rngs=nnx.Rngs(0), **options)


def either(*values):
    return st.sampled_from(values)


@given(batches, floats, st.booleans(), dtypes)
def test_linear(batch, dtype, use_bias, options):
    assert_twins(
        *twins("Linear", 5, 3, use_bias=use_bias, **options), normal(0, *batch, 5, dtype=dtype)
    )


@given(either((-1,), (1,), (-2, -1), (0, 2), (0, 1, 2)), either((3,), (2, 3)), dtypes)
def test_linear_over_general_axes(axis, out, options):
    x = normal(0, 2, 3, 4)
    sizes = tuple(x.shape[a] for a in axis)
    assert_twins(*twins("Linear", sizes, out, axis=axis, flax_name="LinearGeneral", **options), x)


@given(batches, dtypes)
def test_embed(batch, options):
    tokens = jnp.array(np.random.default_rng(0).integers(0, 7, batch))
    assert_twins(*twins("Embed", 7, 3, **options), tokens, lambda e, x: e.attend(jnp.sin(e(x))))


@given(batches, st.booleans(), dtypes)
def test_lora(batch, with_base, options):
    bases = twins("Linear", 5, 3) if with_base else (None, None)
    ours = fn.nn.LoRA(5, 2, 3, base_module=bases[0], key=KEY, **options)
    twin = nnx.LoRA(5, 2, 3, base_module=bases[1], rngs=nnx.Rngs(0), **options)
    assert_twins(ours, twin, normal(0, *batch, 5))


@st.composite
def windows(draw, paddings):
    """A window, an input's spatial shape, and options for as many axes."""
    rank = draw(st.integers(1, 3))
    per_axis = lambda values: st.tuples(*[values] * rank)
    numbers = st.integers(0, 2)
    padding = either(*paddings) | per_axis(st.tuples(numbers, numbers))
    options = {
        "strides": per_axis(st.integers(1, 3)),
        "kernel_dilation": per_axis(st.integers(1, 2)),
    }
    options = draw(st.fixed_dictionaries({**options, "padding": padding}))
    return draw(per_axis(st.integers(1, 3))), draw(per_axis(st.integers(5, 7))), options


@given(
    windows(["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", 1]),
    either(1, 2, 4),
    either(1, 2),
    batches,
    dtypes,
)
def test_conv(window, groups, input_dilation, batch, types):
    size, space, options = window
    assume(options["padding"] != "CAUSAL" or len(size) == 1)
    if not isinstance(options["padding"], str):
        options["input_dilation"] = input_dilation
    pair = twins("Conv", 4, 8, size, feature_group_count=groups, **options, **types)
    assert_twins(*pair, normal(0, *batch, *space, 4))


@given(windows(["SAME", "VALID", "CIRCULAR", "CIRCULAR"]), st.booleans(), batches, dtypes)
def test_conv_transpose(window, transpose_kernel, batch, types):
    size, space, options = window
    pair = twins("ConvTranspose", 2, 3, size, transpose_kernel=transpose_kernel, **options, **types)
    assert_twins(*pair, normal(0, *batch, *space, 2))


@given(windows(["SAME", "VALID"]), either((), (2,)), either("max", "avg", "avg without padding"))
def test_pooling(window, batch, kind):
    size, space, options = window
    x = normal(0, *batch, *space, 2)
    padding = options["padding"]
    assume(isinstance(padding, str) or all(max(p) < k for p, k in zip(padding, size, strict=True)))
    extra = {"count_include_pad": False} if kind == "avg without padding" else {}

    def run(library):
        pool = getattr(library, f"{kind[:3]}_pool")
        f = lambda x: pool(x, size, options["strides"], padding, **extra)
        return f(x), jax.grad(lambda x: jnp.sin(f(x)).sum())(x)

    assert_close(run(fn.nn), run(nnx))


def small(*shape, dtype):
    return 0.01 * normal(0, *shape, dtype=dtype)  # so that a wrong epsilon shows


@given(either("LayerNorm", "RMSNorm"), batches, floats, st.booleans(), st.booleans(), dtypes)
def test_layer_norms(name, batch, dtype, use_bias, use_scale, options):
    options |= {"use_bias": use_bias} if name == "LayerNorm" else {}
    assert_twins(*twins(name, 6, use_scale=use_scale, **options), small(*batch, 6, dtype=dtype))


@given(either((1, None), (2, None), (None, 4)), either((2,), (2, 3), (2, 3, 2)), floats, dtypes)
def test_group_norm(groups, leading, dtype, options):
    assert_twins(*twins("GroupNorm", 8, *groups, **options), small(*leading, 8, dtype=dtype))


@given(either((8,), (4, 3)), either(0.99, 0.5), either("train", "mask", "infer"), floats, dtypes)
def test_batch_norm(batch, momentum, mode, dtype, options):
    x = small(*batch, 3, dtype=dtype)
    ours = fn.nn.BatchNorm(3, momentum=momentum, inference=mode == "infer", **options)
    # NNX lets the float32 statistics widen the output. We keep to Linen, which does not.
    options["dtype"] = options["dtype"] or jnp.promote_types(dtype, options["param_dtype"])
    twin = nnx.BatchNorm(
        3, momentum=momentum, use_running_average=mode == "infer", rngs=nnx.Rngs(0), **options
    )
    mask = (jnp.arange(x.size // 3) % 3 > 0).reshape(*batch, 1) if mode == "mask" else None
    assert_twins(ours, twin, x, lambda layer, x: layer(x, mask=mask))


@given(
    either(None, 1, 2),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    either(None, "highest"),
    either((), (2,), (2, 2)),
    dtypes,
)
def test_attention(kv_heads, cross, masked, causal, precision, batch, types):
    causal = causal and not cross
    sizes = {"out_features": 5, "num_kv_heads": kv_heads, "in_kv_features": 3 if cross else None}
    pair = twins("MultiHeadAttention", 4, 6, 8, precision=precision, **sizes, **types)
    inputs = (normal(0, *batch, 4, 6), normal(1, *batch, 5, 3))[: 1 + cross]
    mask = (normal(2, *batch, 4, 4, 4 + cross) > 0).at[..., 0].set(True) if masked else None
    run = lambda layer, inputs, **extra: layer(*inputs, mask=mask, is_causal=causal, **extra)
    assert_twins(*pair, inputs, run, lambda *args: run(*args, decode=False))


@given(st.booleans(), either(None, 2), st.booleans())
def test_attention_with_bias_and_dropout(dropout, kv_heads, broadcast):
    options = {"dropout_rate": 0.25 * dropout, "broadcast_dropout": broadcast}
    layer = fn.nn.MultiHeadAttention(4, 8, num_kv_heads=kv_heads, key=KEY, **options)
    x, bias = normal(0, 2, 5, 8), normal(1, 1, 4, 5, 5)
    with jax.numpy_rank_promotion("allow"):
        qkv = layer.query(x), layer.key(x), layer.value(x)
        expected = layer.out(nnx.dot_product_attention(*qkv, bias, dropout_rng=KEY, **options))
    assert_close(layer(x, bias=bias, key=KEY), expected)


CELLS = either("LSTMCell", "GRUCell")


@given(CELLS, batches, dtypes)
def test_cells(name, batch, options):
    options["recurrent_kernel_init"] = jax.nn.initializers.zeros  # NNX's own refuses bfloat16
    h = normal(1, *batch, 4)
    carry = h if name == "GRUCell" else (normal(2, *batch, 4), h)
    assert_twins(
        *twins(name, 3, 4, **options), (carry, normal(0, *batch, 3)), lambda cell, a: cell(*a)
    )


@given(
    CELLS, either("forward", "reverse", "keep order", "both"), st.booleans(), either((3,), (1, 3))
)
def test_rnn(name, mode, padded, batch):
    lengths = jnp.array([5, 1, 3]).reshape(batch) if padded else None
    options = {"reverse": mode != "forward", "keep_order": mode == "keep order"}

    def network(i, library):
        rnn = lambda **options: library.RNN(twins(name, 3, 4)[i], **options)
        if mode == "both":
            return library.Bidirectional(rnn(), rnn(), return_carry=True)
        return rnn(return_carry=True, **options)

    def run_twin(layer, x):
        carry, y = layer(x, seq_lengths=lengths, rngs=nnx.Rngs(0))
        real = True if lengths is None else jnp.arange(5)[:, None] < lengths[..., None, None]
        return carry, jnp.where(real, y, 0)  # Flax leaves the padding's outputs undefined

    assume(len(batch) == 1 or not padded)  # Flax takes lengths with one batch axis only
    run = lambda layer, x: layer(x, seq_lengths=lengths)
    assert_twins(network(0, fn.nn), network(1, nnx), normal(0, *batch, 5, 3), run, run_twin)


def test_sequential():
    pairs = [twins("Linear", 3, 4), twins("BatchNorm", 4), (jnp.tanh,) * 2, twins("Linear", 4, 2)]
    ours, theirs = zip(*pairs, strict=True)
    assert_twins(fn.nn.Sequential(*ours), nnx.Sequential(*theirs), normal(0, 5, 3))


@given(either(0.0, 0.3, 1.0), either((), (0,), (-1,)), floats)
def test_dropout(rate, broadcast_dims, dtype):
    x = normal(0, 6, 7, dtype=dtype)
    ours, twin = (library.Dropout(rate, broadcast_dims=broadcast_dims) for library in (fn.nn, nnx))
    run = lambda f: jax.value_and_grad(lambda x: f(x).sum())(x)
    assert_close(run(lambda x: ours(x, key=KEY)), run(lambda x: twin(x, rngs=KEY)))


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Linear", (200, 300), {}),
        ("Linear", ((20, 10), (10, 30)), {"axis": (-2, -1), "flax_name": "LinearGeneral"}),
        ("Embed", (200, 300), {}),
        ("LoRA", (300, 200, 100), {}),
        ("Conv", (128, 128, (3, 3)), {"feature_group_count": 2}),
        ("ConvTranspose", (64, 128, (3, 3)), {}),
        ("ConvTranspose", (64, 128, (3, 3)), {"transpose_kernel": True}),
        ("MultiHeadAttention", (4, 200, 320), {}),
        ("LSTMCell", (300, 200), {}),
        ("GRUCell", (300, 200), {}),
        *((name, (32,), {}) for name in ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm")),
    ],
)
def test_initial_distribution(name, args, options):
    ours, twin = twins(name, *args, **options)
    quantiles = lambda x: np.quantile(x, [0.01, 0.2, 0.5, 0.8, 0.99])
    for path, theirs in by_name(nnx.state(twin, nnx.Any(nnx.Param, nnx.BatchStat))).items():
        np.testing.assert_allclose(
            quantiles(by_name(ours)[path]), quantiles(theirs), atol=0.08 * theirs.std()
        )
