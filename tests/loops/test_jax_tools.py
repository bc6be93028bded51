"""Loops and layers work under JAX's own tools, wherever the same code on `lax` does."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax.experimental import checkify

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

XS = jnp.array([1.0, 2.0, 4.0])
# Each takes two steps of `f` from `x`, if `n` is 2.
LOOPS = {
    "valid": lambda f, x, n: fn.fold(lambda x, _: f(x), x, XS, valid=n),
    "count": lambda f, x, n: fn.repeat(f, x, n, max_steps=3),
    "while": lambda f, x, n: fn.while_loop(
        lambda c: c[0] < n, lambda c: (c[0] + 1, f(c[1])), (0, x), max_steps=3
    ).value[1],
    "fixed point": lambda f, x, n: fn.fixed_point(
        lambda c: (jnp.minimum(c[0] + 1, n), jax.lax.cond(c[0] < n, f, lambda x: x, c[1])),
        (0, x),
    ).value[1],
}
each_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


def test_a_count_that_is_a_closed_over_array():
    n = jnp.int32(2)
    assert jax.jit(lambda: fn.fold(jnp.add, 0.0, XS, valid=n))() == 3
    assert jax.jit(lambda: fn.repeat(lambda x: 2 * x, 1.0, n))() == 4
    assert jax.jit(lambda: fn.repeat(lambda x: 2 * x, 1.0, n, max_steps=n))() == 4


@each_loop
def test_a_check_in_the_body(loop):
    def f(x):
        checkify.check(x > 0, "{x} is not positive", x=x)
        return x - 1

    run = jax.jit(checkify.checkify(lambda x, n: loop(f, x, n)))
    error, y = run(1.5, 2)
    assert error.get() is None and y == -0.5
    assert "-0.5 is not positive" in run(0.5, 2)[0].get()


@each_loop
@pytest.mark.parametrize("mapped", [False, True])
def test_float_checks_see_the_steps_that_are_taken(loop, mapped):
    one = lambda x, n: loop(lambda x: jnp.fmax(jnp.log(x), -1.0), x, n)
    run = jax.jit(checkify.checkify(jax.vmap(one) if mapped else one, checkify.nan_checks))
    inputs = lambda x: (jnp.array([99.0, x]), jnp.array([3, 2])) if mapped else (x, 2)
    assert "primitive: log" in run(*inputs(0.5))[0].get()
    assert run(*inputs(99.0))[0].get() is None
    if loop is not LOOPS["fixed point"]:  # whose `cond` runs both sides under vmap
        assert run(*inputs(2.0))[0].get() is None


@pytest.mark.parametrize("name", ["valid", "count", "while"])
def test_gradients_inside_and_outside_checkify(name):
    def f(x):
        checkify.check(x < 50, "too large")
        return x * x

    run = lambda x, n: LOOPS[name](f, x, n)
    error, inside = jax.jit(checkify.checkify(jax.grad(run)))(8.0, 2)
    outside = jax.jit(jax.grad(lambda x, n: checkify.checkify(run)(x, n)[1]))(8.0, 2)
    assert inside == outside == 4 * 8**3
    assert "too large" in error.get()


@pytest.mark.parametrize("name", ["valid", "count", "while"])
def test_a_print_comes_once_for_each_step(name):
    seen = []
    f = lambda x: jax.debug.callback(seen.append, x) or x + 1
    jax.jit(lambda n: LOOPS[name](f, 0.0, n))(2)
    jax.effects_barrier()
    assert seen == [0, 1]


def layers():
    attention = fn.nn.MultiHeadAttention(2, 4, window=2, rotary_base=9.0, key=KEY)
    rnn = fn.nn.RNN(fn.nn.LSTMCell(4, 4, key=KEY), reverse=True)
    stack = fn.Stack(lambda key: fn.nn.Linear(4, 4, key=key), 3, key=KEY)
    bank = fn.Bank(lambda key: fn.nn.Linear(4, 4, key=key), list("ab"), key=KEY)
    plain, conv = fn.nn.MultiHeadAttention(2, 4, key=KEY), fn.nn.Conv(4, 4, 3, key=KEY)
    norms = fn.nn.LayerNorm(4), fn.nn.RMSNorm(4), fn.nn.GroupNorm(4, 2)
    strided, blocks = fn.nn.Conv(4, 4, 3, 2, key=KEY), fn.Stack.of([attention] * 2)
    lengths = lambda x: (x[:, :, 0] > -1).sum(1)
    by_time = lambda x: jnp.swapaxes(x, 0, 1)
    add = lambda h, x: (jnp.tanh(h + x),) * 2

    def cached(x):
        y, cache = attention(x, attention.init_cache((x.shape[0], 64, 4)), lengths=lengths(x))
        return y + attention(x[:, :1], cache)[0]

    return {
        "scan": lambda x: by_time(fn.scan(add, 0 * x[:, 0], by_time(x), reverse=True)[1]),
        "fold": lambda x: fn.fold(lambda n, x: n + x.sum(), 0, by_time(x), remat="nested"),
        "valid": lambda x: fn.scan(add, x[:, 0], by_time(x), valid=lengths(x).min())[1],
        "repeat": lambda x: fn.repeat(jnp.sin, x, x.shape[1]),
        "while": lambda x: (
            fn.while_loop(lambda x: x.max() > 1, jnp.sin, x, max_steps=9, throw=False).value
        ),
        "fixed point": lambda x: fn.fixed_point(lambda z: stack(z) / 99 + x, x, throw=False).value,
        "stack": stack,
        "bank": lambda x: bank(lengths(x) % 2, x),
        "rnn": lambda x: rnn(x, seq_lengths=lengths(x), resets=x[..., 1] > 1),
        "attention": lambda x: plain(x, is_causal=True),
        "masked attention": lambda x: attention(x, mask=x[:, None, None, :, 0] > 0),
        "cache": cached,
        "conv": lambda x: fn.nn.max_pool(conv(x), (1,)),
        "strided conv": lambda x: strided(x),
        "thread": lambda x: blocks.thread(
            x, blocks.map(lambda b: b.init_cache((x.shape[0], 64, 4))), lengths=lengths(x)
        )[0],
        "patches": lambda x: fn.scan(
            lambda c, y: (c + 1, jax.lax.dynamic_update_slice(y, c * y[:1], (0, 0))), 0.0, x
        )[1],
        "norms": lambda x: sum(norm(x) for norm in norms) + fn.nn.BatchNorm(4)(x)[0],
    }


LAYERS = layers()
each_layer = pytest.mark.parametrize("f", LAYERS.values(), ids=LAYERS)


@each_layer
def test_export_with_symbolic_sizes(f):
    kind = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch, length"), 4), jnp.float32)
    both = lambda x: jax.value_and_grad(lambda x: jnp.sin(f(x)).sum())(x)
    exported, x = jax.export.export(jax.jit(both))(kind), normal(0, 3, 5, 4)
    assert_close(exported.call(x), jax.jit(both)(x))


@each_layer
def test_checkify_finds_nothing_wrong_in_our_own_code(f):
    error, _ = jax.jit(checkify.checkify(f, checkify.all_checks))(normal(0, 3, 5, 4))
    assert error.get() is None


def test_layers_in_float16():
    half = {"param_dtype": jnp.float16, "key": KEY}
    model = fn.nn.Sequential(
        fn.nn.MultiHeadAttention(2, 4, **half),
        fn.nn.Conv(4, 4, 3, **half),
        fn.nn.RNN(fn.nn.GRUCell(4, 4, **half)),
        fn.nn.LayerNorm(4, param_dtype=jnp.float16),
    )
    run = jax.jit(jax.value_and_grad(lambda x, model: jnp.sin(model(x)).sum()))
    args = normal(0, 2, 5, 4, dtype=jnp.float16), model
    wide = run(*jax.tree.map(jnp.float32, args))
    assert_close(run(*args), jax.tree.map(jnp.float16, wide), length=400)


@pytest.mark.parametrize("name", ["fixed", "valid", "count", "while"])
def test_an_offloading_policy(name):
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    step = lambda w: lambda x, *_: jnp.tanh(x @ w)
    going = lambda x: x[0, 0] == 9

    def run(w, n):
        x = jnp.full((2, 2), 9.0)
        return {
            "fixed": lambda: fn.repeat(step(w), x, 1, remat=policy),
            "valid": lambda: fn.fold(step(w), x, XS, valid=n, remat=policy),
            "count": lambda: fn.repeat(step(w), x, n, max_steps=99, remat=policy),
            "while": lambda: fn.while_loop(going, step(w), x, max_steps=99, remat=policy).value,
        }[name]().sum()

    w = normal(0, 2, 2) / 9
    assert_close(
        jax.jit(jax.grad(run))(w, 1), jax.grad(lambda w: step(w)(np.full((2, 2), 9.0)).sum())(w)
    )


def test_errors_that_name_their_cause():
    with pytest.raises(TypeError, match="needs bounds"):
        fn.fixed_point(jnp.cos, 0.0, solver=optimistix.Bisection(1e-3, 1e-3))

    def state(x):
        class State(eqx.Module):
            x: jax.Array

        return State(x)

    layers = [fn.nn.Linear(2, 2, key=KEY)] * 2
    with pytest.raises(ValueError, match="cannot tie layers"):
        fn.Stack.of(
            eqx.nn.Shared(
                list(map(copy.deepcopy, layers)), lambda x: x[1].bias, lambda x: x[0].bias
            ).pytree
        )

    with pytest.raises(TypeError, match="defined twice"):
        fn.repeat(lambda s: state(s.x), state(XS), 2)


def test_a_check_does_not_see_padding_under_vmap():
    def add(total, x):
        checkify.check(x > 0, "not positive")
        return total + x

    run = jax.jit(checkify.checkify(jax.vmap(lambda n: fn.fold(add, 0.0, 3 - XS, valid=n))))
    assert run(jnp.array([2, 1]))[0].get() is None and run(jnp.array([3, 1]))[0].get()


def test_a_padded_loop_keeps_nothing_on_the_host():
    """On a GPU, XLA cannot compile a `cond` that gives an array there."""
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    def gradient_text(valid):
        step = lambda w: lambda h, x: jnp.sin(h @ w + x)
        loss = lambda w, valid: fn.fold(step(w), w[0], w, valid=valid, remat=policy).sum()
        return str(jax.make_jaxpr(jax.grad(loss))(jnp.eye(3), valid)).lower()

    assert "host" in gradient_text(None) and "host" not in gradient_text(2)
