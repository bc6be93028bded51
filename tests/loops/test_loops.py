import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import assert_close, unrolled

from ..reference import KEY, code_size, normal, scratch_bytes


def test_scalar_layers():
    f = lambda x, w: (w * x, w * x)
    w = jnp.array([2.0, 3.0, 4.0])
    value, outputs = fn.scan(f, 1.0, w)
    assert (value, outputs.tolist()) == (24, [2, 6, 24])
    assert jax.grad(lambda w: fn.scan(f, 1.0, w)[0])(w).tolist() == [12, 8, 6]


def test_shared_and_own_weights():
    run = lambda s: fn.fold(lambda x, a: s * a * x, 1.0, jnp.array([1.0, 3.0]))
    assert jax.value_and_grad(run)(2.0) == (12, 12)


@pytest.mark.parametrize(("steps", "gradient"), [(0, 0), (1, 8), (2, 16), (4, 32), (9, 32)])
def test_grad_steps(steps, gradient):
    run = lambda w: fn.repeat(lambda x: w * x, 1.0, 4, grad_steps=steps)
    assert jax.value_and_grad(run)(2.0) == (16, gradient)


def test_bfloat16_meets_float32_after_the_first_step():
    # The first step must see bfloat16, not a carry that was cast ahead of time.
    out = fn.repeat(lambda x: x + jnp.float32(x.dtype.itemsize), jnp.bfloat16(0), 3)
    assert (out, out.dtype) == (2 + 4 + 4, jnp.float32)


def test_a_dtype_passes_slowly_along_the_carry():
    f = lambda c: (c[0] * jnp.float32(2), *c[:-1])
    init = tuple(jnp.bfloat16(i + 1) for i in range(6))
    assert_close(fn.repeat(f, init, 9), unrolled.repeat(f, init, 9))


def test_a_python_zero_broadcasts():
    assert fn.fold(lambda total, x: total + x, 0, jnp.ones((4, 2))).tolist() == [4, 4]


def test_a_python_zero_compiles_one_body():
    f = lambda c, w: (jnp.tanh(c[0] @ w), c[1] + c[0].sum())
    text = jax.jit(lambda x, ws: fn.fold(f, (x, 0.0), ws)).lower(jnp.ones(2), jnp.ones((5, 2, 2)))
    assert text.as_text().count("stablehlo.tanh") == 1


def test_python_values_in_the_carry_stay_python_values():
    def f(c):
        x, size, first, name = c
        return jnp.ones(size) if first else 2 * x, size, False, name

    x, *rest = fn.repeat(f, (jnp.zeros(2), 2, True, "text"), 4)
    assert (x.tolist(), rest) == ([8, 8], [2, False, "text"])


def test_a_python_flag_that_becomes_an_array():
    f = lambda seen, x: (seen | (x > 1), seen)
    assert fn.scan(f, False, jnp.array([0, 2, 0]))[1].tolist() == [False, False, True]


def test_no_steps():
    carry, ys = fn.scan(lambda c, x: (c + 1, (x, c)), 3, jnp.zeros((0, 2)))
    assert (carry, ys[0].shape, ys[1].shape) == (3, (0, 2), (0,))
    assert fn.scan(lambda c, x: (c + x, x), 3, fn.Static([])) == (3, None)
    assert fn.repeat(lambda c: 1 / 0, 3, 0) == fn.fold(lambda c, x: 1 / 0, 3, jnp.zeros(0)) == 3


def test_one_step_may_change_the_carry():
    assert fn.repeat(lambda x: (x.sum(), x), jnp.ones(2), 1)[0] == 2


def test_numpy_inputs_and_keys_as_data():
    keys = jax.random.split(KEY, 3)
    f = lambda c, key: (c + jax.random.normal(key), key)
    carry, ys = fn.scan(f, np.zeros(()), keys)
    assert_close(carry, unrolled.scan(f, jnp.zeros(()), list(keys))[0])
    assert (ys == keys).all()
    assert isinstance(fn.scan(lambda c, x: (c, x), None, np.arange(3))[1], jax.Array)


def test_modules_come_back_as_a_stack():
    _, (layers, sizes) = fn.scan(
        lambda c, key: (c, (eqx.nn.MLP(2, 2, 3, 1, key=key), 7)), None, jax.random.split(KEY, 3)
    )
    assert isinstance(layers, fn.Stack) and sizes.tolist() == [7, 7, 7]
    assert_close(layers, [eqx.nn.MLP(2, 2, 3, 1, key=k) for k in jax.random.split(KEY, 3)])


def test_a_module_in_xs_is_sliced():
    keys = jax.random.split(KEY, 3)
    make = lambda key: eqx.nn.MLP(2, 2, 3, 1, key=key)
    ours = fn.fold(lambda x, layer: layer(x), jnp.ones(2), eqx.filter_vmap(make)(keys))
    assert_close(ours, make(keys[2])(make(keys[1])(make(keys[0])(jnp.ones(2)))))


@pytest.mark.parametrize("n", [4, 11, 13, 16, 23, 97])
@pytest.mark.parametrize("reverse", [False, True])
def test_nested_remat_at_any_length(n, reverse):
    f = lambda c, x, key: (jnp.sin(c * x) + jax.random.uniform(key), c)

    def ours(xs):
        carry, ys = fn.scan(f, xs[0], xs, key=KEY, reverse=reverse, remat="nested")
        return carry + ys @ xs

    def python(xs):
        carry, ys = unrolled.scan(f, xs[0], list(xs), key=KEY, reverse=reverse)
        return carry + jnp.stack(ys) @ xs

    assert_close(jax.value_and_grad(ours)(normal(0, n)), jax.value_and_grad(python)(normal(0, n)))


def gradient_memory(n, **options):
    run = lambda w, x: fn.repeat(lambda x: jnp.sin(jnp.tanh(x * w)), x, n, **options).sum()
    return scratch_bytes(jax.grad(run), jnp.ones(1000), jnp.ones(1000))


def test_remat_bounds_memory():
    carry = 4000
    stored = 1 if jax.config.values["jax_remat3"] else 2  # arrays for each step
    assert gradient_memory(1009) > stored * 1009 * carry
    assert gradient_memory(1009, remat=True) < 1.1 * 1009 * carry
    assert gradient_memory(1009, remat="nested") < 3 * 32 * carry


def test_steps_without_gradients_store_nothing():
    assert gradient_memory(10_000, grad_steps=3) == gradient_memory(10, grad_steps=3)


def test_code_does_not_grow_with_length():
    size = lambda n: code_size(jax.grad(lambda x: fn.repeat(jnp.sin, x, n)), jnp.ones(()))
    assert size(1_000_000) == size(10)


def test_a_body_with_a_scratch_reference_runs_but_has_no_derivative():
    def square(x):
        scratch = jax.new_ref(jnp.zeros_like(x))
        scratch[...] = x
        return scratch[...] * x

    assert fn.repeat(square, jnp.float32(2), 2) == 16
    with pytest.raises(NotImplementedError, match="new_ref"):
        jax.grad(lambda x: fn.repeat(square, x, 2))(jnp.float32(2))
