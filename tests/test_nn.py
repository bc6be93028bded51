import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn

from .reference import KEY, assert_close, normal

batches = st.sampled_from([(), (3,), (2, 3)])
floats = st.sampled_from([jnp.float32, jnp.bfloat16])
precisions = st.fixed_dictionaries({"dtype": st.none() | floats, "param_dtype": floats})


def assert_twins(ours, twin, x):
    """With random weights, `ours` equals the Linen module in outputs and gradients."""
    names = list(jax.eval_shape(twin.init, KEY, x).get("params", {}))
    params = {
        name: normal(i, *getattr(ours, name).shape, dtype=getattr(ours, name).dtype)
        for i, name in enumerate(names)
    }
    assert len(names) == len(jax.tree.leaves(ours))

    def run_ours(params):
        with jax.numpy_dtype_promotion("strict" if ours.dtype else "standard"):
            return eqx.tree_at(
                lambda m: [getattr(m, n) for n in params], ours, list(params.values())
            )(x)

    with jax.numpy_rank_promotion("allow"):
        expected, pull_expected = jax.vjp(lambda p: twin.apply({"params": p}, x), params)
    actual, pull_actual = jax.vjp(run_ours, params)
    assert_close(actual, expected)
    tolerance = 4e-2 if expected.dtype == jnp.bfloat16 else None
    assert_close(pull_actual(expected), pull_expected(expected), tolerance)


@given(batches, floats, st.booleans(), precisions)
def test_linear(batch, dtype, use_bias, options):
    ours = fn.nn.Linear(5, 3, use_bias=use_bias, key=KEY, **options)
    assert_twins(ours, linen.Dense(3, use_bias, **options), normal(9, *batch, 5, dtype=dtype))


@given(batches, floats, st.booleans(), st.booleans(), precisions)
def test_layer_norm(batch, dtype, use_bias, use_scale, options):
    options = {**options, "use_bias": use_bias, "use_scale": use_scale}
    x = 0.01 * normal(9, *batch, 5, dtype=dtype)  # small, so that a wrong epsilon shows
    assert_twins(fn.nn.LayerNorm(5, **options), linen.LayerNorm(**options), x)


@given(batches, precisions)
def test_embed(batch, options):
    tokens = np.random.default_rng(0).integers(0, 7, batch)
    assert_twins(
        fn.nn.Embed(7, 3, key=KEY, **options), linen.Embed(7, 3, **options), jnp.array(tokens)
    )


@pytest.mark.parametrize(
    ("ours", "twin", "x"),
    [
        (lambda: fn.nn.Linear(200, 300, key=KEY), linen.Dense(300), jnp.ones(200)),
        (lambda: fn.nn.Embed(200, 300, key=KEY), linen.Embed(200, 300), jnp.int32(0)),
        (lambda: fn.nn.LayerNorm(200), linen.LayerNorm(), jnp.ones(200)),
    ],
)
def test_initial_distribution(ours, twin, x):
    levels = jnp.array([0.01, 0.2, 0.5, 0.8, 0.99])
    for name, theirs in twin.init(KEY, x)["params"].items():
        assert_close(
            jnp.quantile(getattr(ours(), name), levels), jnp.quantile(theirs, levels), 5e-3
        )


@given(st.sampled_from([0.0, 0.3, 1.0]), st.sampled_from([(), (0,), (-1,)]), floats)
def test_dropout(rate, broadcast_dims, dtype):
    x = normal(0, 6, 7, dtype=dtype)
    twin = linen.Dropout(rate, broadcast_dims, deterministic=False)
    ours = fn.nn.Dropout(rate, broadcast_dims=broadcast_dims)
    run = lambda f: jax.value_and_grad(lambda x: f(x).sum())(x)
    assert_close(run(lambda x: ours(x, key=KEY)), run(lambda x: twin.apply({}, x, rng=KEY)))


def test_inference_mode_keeps_plain_transforms_working():
    model = fn.nn.Linear(2, 2, key=KEY), fn.nn.Dropout(0.5)
    off = eqx.nn.inference_mode(model)
    gradient = jax.jit(jax.grad(lambda m: m[1](m[0](jnp.ones(2))).sum()))(off)
    assert gradient[0].bias.tolist() == [1, 1]
    assert off[1].inference and not model[1].inference


@pytest.mark.parametrize("token", [5, -1])
def test_a_traced_token_out_of_range_gives_nan(token):
    vectors = jax.jit(lambda tokens: fn.nn.Embed(5, 2, key=KEY)(tokens))(jnp.array([0, token]))
    assert jnp.isnan(vectors).tolist() == [[False, False], [True, True]]


def test_layer_norm_with_a_large_mean():
    assert_close(fn.nn.LayerNorm(2)(jnp.array([9999.0, 10001.0])), jnp.array([-1.0, 1.0]))
