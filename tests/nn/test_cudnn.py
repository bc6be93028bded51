"""The way to cuDNN. Without it, a kernel with only a gradient rule stands in, as cuDNN's has."""

import functools

import jax
import jax.numpy as jnp
import pytest

import funcnets as fn
from funcnets.nn.attend import _cudnn
from funcnets.testing import assert_close

from .. import strategies as some
from ..reference import KEY, normal


@pytest.fixture
def calls(monkeypatch):
    calls, real = [], jax.nn.dot_product_attention

    def kernel(*qkv, implementation=None, **options):
        if implementation != "cudnn" or has_cudnn:
            calls.append(implementation)
            return real(*qkv, implementation=implementation, **options)
        plain = functools.partial(real, **options)
        reverse_only = jax.custom_vjp(lambda *qkv: plain(*qkv))
        reverse_only.defvjp(lambda *qkv: jax.vjp(plain, *qkv), lambda pull, y: pull(y))
        calls.append("cudnn")
        return reverse_only(*qkv)

    has_cudnn = _cudnn.has_cudnn()
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    if not has_cudnn:
        monkeypatch.setattr(_cudnn, "has_cudnn", lambda: True)
        monkeypatch.setattr(_cudnn, "PLATFORM", jax.default_backend())
    return calls


@pytest.mark.parametrize("nesting", ["grad", "jvp", "vmap grad", "grad grad"])
def test_it_equals_our_own_attention(calls, nesting):
    options = {"num_kv_heads": 2, "window": 5, "dtype": jnp.bfloat16}
    layer, x = fn.nn.MultiHeadAttention(4, 32, key=KEY, **options), normal(0, 2, 12, 32)

    def run(mask):
        f = lambda s: layer(x * s[0] + s[1], is_causal=True, mask=mask).astype(jnp.float32)
        return jax.jit(some.transformed(f, nesting.split()))(jnp.ones(2))

    expected = run(jnp.ones((12, 12), bool))
    assert "cudnn" not in calls
    assert_close(run(None), expected, 0.05)
    assert "cudnn" in calls
