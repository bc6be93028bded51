"""`valid=` on `scan` and `fold`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._check import total

from .. import strategies as some
from ..reference import KEY, normal, scratch_bytes


@pytest.mark.parametrize("padding", [99.0, np.nan])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_running_sum(padding, transform):
    xs = jnp.array([1, 2, 3, padding, padding])
    run = lambda xs, n, **kw: fn.scan(lambda s, x: (s + x, s + x), 0.0, xs, valid=n, **kw)
    assert transform(run)(xs, 3)[1].tolist() == [1, 3, 6, 0, 0]
    assert transform(lambda *a: run(*a, reverse=True))(xs, 3)[1].tolist() == [6, 5, 3, 0, 0]
    product = lambda xs, n: fn.fold(jnp.multiply, 1.0, xs, valid=n)
    assert transform(jax.grad(product))(xs, 3).tolist() == [6, 3, 2, 0, 0]


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    some.keys,
    st.booleans(),
    some.speed_options,
    st.sampled_from(["grad of vmap", "vmap of grad", "jvp", "hessian"]),
    st.booleans(),
)
def test_padding_reaches_no_value_or_gradient(lengths, key, reverse, options, how, static):
    names = ["a", "b", "a", "b", "a"] if static else ["a"] * 5
    real = jnp.arange(5)[None, :, None] < jnp.array(lengths)[:, None, None]
    data = jnp.where(real, normal(0, len(lengths), 5, 2), jnp.nan)

    def body(w):
        def f(h, step, key=None):
            x, name = step if static else (step, "a")
            noise = 0 if key is None else jax.random.uniform(key)
            # Dividing by the norm would give NaN for padding that was merely zeroed.
            h = jnp.tanh(h + w @ x / jnp.linalg.norm(x) + noise) * (1 if name == "a" else -2)
            return h, h * x

        return f

    def ours(w, xs, n):
        xs = (xs, fn.Static(names)) if static else xs
        return fn.scan(body(w), w[0], xs, valid=n, key=key, reverse=reverse, **options)

    def python(w, xs, n):
        steps = [(xs[i], names[i]) if static else xs[i] for i in range(n)]
        h, ys = unrolled.scan(body(w), w[0], steps, key=key, reverse=reverse)
        return h, jnp.stack(ys + [jnp.zeros(2)] * (5 - n))

    mapped = lambda f: lambda w, data: jax.vmap(f, (None, 0, 0))(w, data, jnp.array(lengths))
    looped = lambda f: (
        lambda w, data: unrolled.stacked([f(w, data[i], n) for i, n in enumerate(lengths)])
    )
    gradient = lambda f: jax.value_and_grad(lambda *args: total(f(*args)), (0, 1))
    compose = {
        "grad of vmap": lambda batch, f: gradient(batch(f)),
        "vmap of grad": lambda batch, f: batch(gradient(f)),
        "jvp": lambda batch, f: lambda *args: jax.jvp(batch(f), args, args),
        "hessian": lambda batch, f: jax.hessian(lambda *args: total(batch(f)(*args))),
    }[how]
    w = normal(1, 2, 2)
    assert_close(compose(mapped, ours)(w, data), compose(looped, python)(w, data))


def test_a_depth_per_example():
    stack = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 3, key=KEY)
    run = lambda n: fn.fold(lambda x, layer: layer(x), jnp.ones(2), stack, valid=n)
    assert_close(
        jax.vmap(run)(jnp.arange(4)), jnp.stack([stack[:n](jnp.ones(2)) for n in range(4)])
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_carry_that_settles(reverse):
    run = lambda n: fn.fold(jnp.add, 0, jnp.ones((3, 2)), valid=n, reverse=reverse)
    assert jax.vmap(run)(jnp.array([0, 1, 3])).tolist() == [[0, 0], [1, 1], [3, 3]]


def test_a_traced_length_out_of_range_gives_nan():
    run = jax.vmap(lambda n: fn.fold(jnp.add, 0.0, jnp.ones(3), valid=n))
    np.testing.assert_array_equal(run(jnp.array([-1, 3, 4])), [np.nan, 3, np.nan])


def test_weights_are_not_copied_per_step_or_per_example():
    def loss(w, data, lengths):
        run = lambda xs, n: fn.fold(lambda h, x: jnp.tanh(h @ w.T + x), xs[0], xs, valid=n)
        return jax.vmap(run)(data, lengths).sum()

    args = jnp.ones((1000, 1000)), jnp.ones((20, 30, 1000)), jnp.arange(20)
    assert scratch_bytes(jax.grad(loss), *args) < 10 * 4e6
