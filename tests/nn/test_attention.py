"""Attention in tiles equals its definition. Tiles of 8 let short inputs stand for long ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.nn.attend import _tiles
from funcnets.testing import assert_close
from funcnets.testing._tiles import Attending, attendings, attention, attention_pair

from .. import strategies as some
from ..reference import KEY, normal, scratch_bytes


@pytest.fixture(scope="module", params=["tiles", "at once"])
def how(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tiles":
            patch.setattr(_tiles, "TILE", 8)
            patch.setattr(_tiles, "_FEWEST_PAIRS", 0)
        yield


cases = attendings(st.integers(5, 30))
EVERYTHING = Attending(
    21, None, 2, True, 9, 0.5, True, (True, False, True, False), (False, True) * 2
)


@given(cases, st.sampled_from([jnp.float32, jnp.bfloat16]))
@example(EVERYTHING, jnp.float32)
def test_values_and_gradients(how, case, dtype):
    attention(case, dtype)


@pytest.mark.parametrize("nesting", ["jvp", "vmap", "grad grad", "vmap grad", "grad vmap jvp"])
def test_under_transforms(how, nesting):
    ours, plain, (layer, x, _, bias) = attention_pair(EVERYTHING, jnp.float32)
    run = lambda f: some.transformed(
        lambda s: f(layer, x * s[0], None, bias * s[1]), nesting.split()
    )
    assert_close(*(jax.jit(run(f))(jnp.ones(2)) for f in (ours, plain)), 1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_dropout_is_fair_and_the_gradient_sees_the_same_mask(how, shared):
    options = {"dropout_rate": 0.25, "broadcast_dropout": shared, "use_bias": False}
    layer, n = fn.nn.MultiHeadAttention(2, 42, key=KEY, **options), 21
    # With equal logits and one-hot values, the output is the weights.
    layer = eqx.tree_at(
        lambda m: (m.value, m.out), layer, (lambda x: jnp.stack([x, x], -2), jnp.copy)
    )
    call = lambda q, k, v, key: layer(q, k, v, key=key)
    zeros = jnp.zeros((n, 42))
    weights = np.asarray(call(zeros, zeros, jnp.eye(n), KEY)) * n * 0.75
    kept = weights > 0.5
    assert np.allclose(weights, kept, atol=1e-5) and 0.68 < kept.mean() < 0.82
    assert (kept[:, 0] == kept[:, 1]).all() == shared and (kept[:8] != kept[8:16]).any()

    def plain(q, k, v):
        logits = jnp.einsum("qhd,khd->qhk", layer.query(q), layer.key(k)) / n**0.5
        return jnp.einsum("qhk,kd->qhd", jax.nn.softmax(logits) * kept / 0.75, v)

    args = normal(0, n, 42), normal(1, n, 42), normal(2, n, n)
    gradient = lambda f: jax.grad(lambda args: jnp.sin(f(*args)).sum())(args)
    assert_close(gradient(lambda *args: call(*args, KEY)), gradient(plain), 1e-4)
    with pytest.raises(TypeError, match="needs a random key"):
        call(*args, None)


def test_a_cache_continues_the_sequence_with_every_option(how):
    options = {"window": 7, "logit_cap": 2.0, "normalize_qk": True, "rotary_base": 100.0}
    layer, x = fn.nn.MultiHeadAttention(2, 8, key=KEY, **options), normal(0, 2, 23, 8)
    cache, parts = layer.init_cache((2, 29, 8)), []
    for part in jnp.split(x, [9, 10], axis=1):
        y, cache = jax.jit(lambda x, cache: layer(x, cache=cache))(part, cache)
        parts.append(y)
    assert_close(jnp.concatenate(parts, 1), layer(x, is_causal=True), 1e-4)


@pytest.mark.parametrize("window", [2**31 - 1, 2**63])
def test_a_huge_window_is_none(how, window):
    run = lambda window: fn.nn.MultiHeadAttention(2, 8, window=window, key=KEY)(normal(0, 20, 8))
    assert_close(run(window), run(None))


def test_packed_sequences_are_as_if_apart(how):
    layer, x = fn.nn.MultiHeadAttention(2, 8, rotary_base=100.0, key=KEY), normal(0, 20, 8)
    apart = [layer(part, is_causal=True) for part in jnp.split(x, [7])]
    packed = layer(x, is_causal=True, segment_ids=np.arange(20) >= 7)
    assert_close(packed, jnp.concatenate(apart), 1e-4)


def test_normalize_qk_is_flaxs():
    x = normal(0, 2, 5, 8)
    twin = nnx.MultiHeadAttention(2, 8, normalize_qk=True, decode=False, rngs=nnx.Rngs(0))
    twin.query_ln.scale[...] = normal(1, 4)
    ours = fn.flax.port(fn.nn.MultiHeadAttention(2, 8, normalize_qk=True, key=KEY), twin)
    with jax.numpy_rank_promotion("allow"):
        assert_close(ours(x), twin(x), 1e-4)


def test_a_scale_frequencies_a_norm_and_a_kernel_of_your_own():
    make, x = lambda **options: fn.nn.MultiHeadAttention(2, 8, key=KEY, **options), normal(0, 5, 8)
    doubled = eqx.tree_at(lambda m: m.query.kernel, make(), replace_fn=lambda w: 2 * w)
    assert_close(make(logit_scale=1.0)(x), doubled(x))
    assert_close(make(rotary_frequencies=[1, 0.1])(x), make(rotary_base=100.0)(x))
    assert isinstance(make(normalize_qk=fn.nn.RMSNorm).key_ln, fn.nn.RMSNorm)
    options = {"window": 2, "logit_scale": 0.3}
    own = make(attention_fn=jax.nn.dot_product_attention, **options)
    assert_close(own(x, is_causal=True), make(**options)(x, is_causal=True))
    assert_close(make(attention_fn=lambda q, k, v, **_: v)(x), make().out(make().value(x)))


@pytest.mark.parametrize(
    "options, call, message",
    [
        ({"window": 0}, {}, "`window` must be 1 or more"),
        ({"logit_cap": 0.0}, {}, "`logit_cap` must be positive"),
        ({"rotary_frequencies": [1.0]}, {}, "2 numbers"),
        ({"window": 2}, {"inputs_k": jnp.ones((3, 8))}, "for self-attention"),
        ({}, {"segment_ids": jnp.ones(4, int)}, "one per token"),
        ({"attention_fn": print, "logit_cap": 1.0}, {}, "`attention_fn` gets no"),
    ],
)
def test_mistakes(options, call, message):
    with pytest.raises(ValueError, match=message):
        fn.nn.MultiHeadAttention(2, 8, key=KEY, **options)(jnp.ones((5, 8)), **call)


@pytest.mark.parametrize("order", [1, 2])
def test_memory_is_linear_in_the_length(order, monkeypatch):
    monkeypatch.setattr(_tiles, "TILE", 512)
    stack = fn.Stack(lambda key: fn.nn.MultiHeadAttention(1, 16, key=key), 2, key=KEY)
    f = lambda x: stack(x, is_causal=True)
    for _ in range(order):
        f = jax.grad(lambda x, f=f: f(x).std())
    short, long = (scratch_bytes(f, jnp.ones((n, 16))) for n in (4096, 16_384))
    assert long < 4.5 * short and long < 16_384**2
