"""Outside `jax.jit`, a repeated call does not compile, and a changed one is never stale."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import compilations

from ..reference import KEY, normal

X = jnp.array([1.0, -2.0])
SCALE = 2.0


def mlps(key):
    return fn.Stack(lambda key: eqx.nn.MLP(2, 2, 3, 1, key=key), 3, key=key)


CALLS = {
    "scan": lambda w: fn.scan(lambda c, x: (c * w + x, x), 0.0, X)[0],
    "relu": lambda w: fn.fold(lambda c, x: jax.nn.relu(c * w + x), w, X, remat=True),
    "keys": lambda w: fn.repeat(lambda c, key: c * jax.random.normal(key), w, 5, key=KEY),
    "nested": lambda w: fn.repeat(lambda c: fn.repeat(jax.nn.softplus, c, 5, remat="nested"), w, 2),
    "static": lambda w: fn.fold(lambda c, p: c * len(p), w, fn.Static([[1], [1, 2]] * 5)),
    "policy": lambda w: fn.repeat(
        jnp.sin, w, 3, remat=jax.checkpoint_policies.save_only_these_names("a")
    ),
    "while": lambda w: (
        fn.while_loop(
            lambda c: c.sum() < 50, lambda c: jax.nn.relu(c) + 1 + w * w, w, max_steps=99
        ).value
    ),
    "count": lambda w: fn.repeat(lambda c: fn.repeat(jnp.sin, c, 2, max_steps=3), w, 2),
    "fixed point": lambda w: fn.fixed_point(lambda z: jax.nn.relu(z) / 2 + w, w).value,
    "inner fixed point": lambda w: fn.repeat(
        lambda w: fn.fixed_point(lambda z: z / 2 + w, w).value, w, 2
    ),
    "valid": lambda w: fn.fold(lambda c, x: c * x + w, w, X, valid=w.argmax()),
    "roll": lambda w: fn.roll([jnp.sin, jax.nn.relu] * 3)(w),
    "stack": lambda w: mlps(KEY)(w),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("transform", ["plain", "grad", "vmap"])
def test_a_repeated_call_does_not_compile(name, transform):
    def run(w):
        if transform == "grad":
            return jax.grad(lambda w: CALLS[name](w).sum())(w)
        return jax.vmap(CALLS[name])(jnp.stack([w, w])) if transform == "vmap" else CALLS[name](w)

    first, second = normal(0, 2), normal(1, 2)
    with compilations() as before:
        run(first)
    with compilations() as after:
        run(second)
    assert before and not after


def test_rebound_variables():
    scale, operation, offset = 2.0, jnp.add, np.zeros(2, np.float32)
    f = lambda x: operation(x * scale, offset)
    assert fn.repeat(f, X, 2).tolist() == [4, -8]
    scale = 3.0
    assert fn.repeat(f, X, 2).tolist() == [9, -18]
    offset[:] = 1
    assert fn.repeat(f, X, 2).tolist() == [13, -14]
    operation = jnp.subtract
    assert fn.repeat(f, X, 2).tolist() == [5, -22]


def test_a_rebound_global(monkeypatch):
    f = lambda x: x * SCALE
    assert fn.repeat(f, X, 2).tolist() == [4, -8]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert fn.repeat(f, X, 2).tolist() == [9, -18]


def test_the_sign_of_zero():
    assert [fn.repeat(lambda _: X[0] / z, X[0], 2) for z in (0.0, -0.0)] == [np.inf, -np.inf]  # noqa: B023


def test_constants_inside_a_jitted_helper():
    for value in (1.0, 2.0):
        table = jnp.full(2, value)
        assert fn.repeat(jax.jit(lambda x: x + table), X, 2)[0] == 1 + 2 * value  # noqa: B023


def test_a_float64_buffer_that_is_refilled():
    buffer = np.zeros(2)
    for i in range(4):
        buffer[:] = i
        assert fn.repeat(lambda x: jax.nn.relu(x + buffer), X, 2)[0] == 1 + 2 * i


@pytest.mark.parametrize("form", [float, jnp.array, lambda s: np.full(1, s)])
def test_a_changed_derivative_rule(form):
    def scaled_gradient(scale):
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
        return jax.grad(lambda x: fn.repeat(f, x, 2).sum())(jnp.ones(1))

    assert [scaled_gradient(form(s)) for s in (2.0, 3.0)] == [4, 9]


def test_a_changed_second_derivative_rule():
    def curvature(scale):
        slope = jax.custom_jvp(lambda x: x * 0 + 1)
        slope.defjvp(lambda x, t: (slope(*x), scale * t[0]))
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, t: (f(*x), slope(*x) * t[0]))
        return jax.jacfwd(jax.jacfwd(lambda x: fn.repeat(f, x, 2)))(1.0)

    assert [curvature(s) for s in (2.0, 3.0)] == [4, 6]


def test_callbacks_that_look_alike_stay_apart():
    def logged():
        log = []
        fn.fold(lambda c, x: jax.debug.callback(lambda x: log.append(float(x)), x), None, X)
        jax.effects_barrier()
        return sorted(log)

    assert logged() == logged() == [-2, 1]


def test_compiled_code_does_not_hold_the_users_arrays():
    weights = normal(0, 7, 7)
    reference = weakref.ref(weights)
    fn.repeat(lambda x, w=weights: jax.nn.relu(w @ x), jnp.ones(7), 3)
    del weights
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_no_tracer_leaks():
    with jax.checking_leaks():
        for call in CALLS.values():
            assert jnp.isfinite(jax.jit(jax.grad(lambda w: call(w).sum()))(X)).all()  # noqa: B023


def test_a_thousand_fresh_closures_leak_nothing():
    def calls(n):
        for i in range(n):
            w = jnp.asarray(np.full(3, i, np.float32))
            fn.repeat(lambda x, w=w: jnp.sin(x * w), w, 5)
            if i % 10 == 0:
                fn.while_loop(lambda x: x.sum() < 0, lambda x, w=w: x + w, w, max_steps=3)
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    before = calls(100)
    with compilations(at_most=0):
        after = calls(1000)
    assert after[0] <= before[0] and after[1] - before[1] < 500


def test_only_a_foreign_rule_makes_the_cache_trace_the_derivative():
    norm, x = fn.nn.LayerNorm(3), jnp.ones(3)
    derivative = lambda f: fn.tracing.trace(lambda x: ([f(x)], None), x).program.identity(True)[-1]
    assert derivative(norm) is None
    assert derivative(lambda x: jax.nn.relu(norm(x))) is not None
