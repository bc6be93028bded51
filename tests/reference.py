"""The plain Python loops that funcnets must equal, and ways to compare with them."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import funcnets as fn

KEY = jax.random.key(0)


def keyword(key, i):
    return {} if key is None else {"key": jax.random.fold_in(key, i)}


def python_scan(f, init, xs, *, key=None, reverse=False):
    """`xs` is a list with one `x` per step. Returns the carry and a list of outputs."""
    carry, ys = init, [None] * len(xs)
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = f(carry, xs[i], **keyword(key, i))
    return carry, ys


def python_fold(f, init, xs, **options):
    return python_scan(lambda *args, **key: (f(*args, **key), None), init, xs, **options)[0]


def python_repeat(f, init, n, *, grad_steps=None, key=None, reverse=False):
    carry = init
    for step, i in enumerate(reversed(range(n)) if reverse else range(n)):
        carry = f(carry, **keyword(key, i))
        if grad_steps is not None and step < n - grad_steps:
            arrays, rest = eqx.partition(carry, eqx.is_array)
            carry = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    return carry


def python_while(cond, f, init, *, max_steps, key=None):
    carry, steps = init, 0
    while cond(carry) and steps < max_steps:
        carry = f(carry, **keyword(key, steps))
        steps += 1
    return fn.Result(carry, steps, not cond(carry))


def stacked(ys):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys)


def unstacked(tree):
    """`tree` with each Stack as the list that it stands for."""
    is_stack = lambda x: isinstance(x, fn.Stack)
    return jax.tree.map(lambda x: unstacked(list(x)) if is_stack(x) else x, tree, is_leaf=is_stack)


def assert_close(actual, expected, tolerance=None):
    """Equal leaves, shapes and dtypes. The tolerance is relative to a leaf's largest element."""
    actual, expected = (jax.tree.leaves_with_path(unstacked(x)) for x in (actual, expected))
    assert [path for path, _ in actual] == [path for path, _ in expected]
    for (path, a), (_, e) in zip(actual, expected, strict=True):
        where = jax.tree_util.keystr(path)
        if not eqx.is_array_like(e):
            assert a == e or (callable(a) and callable(e)), where
            continue
        a, e = jnp.asarray(a), jnp.asarray(e)
        assert (a.shape, a.dtype) == (e.shape, e.dtype), where
        if not eqx.is_inexact_array(e):
            assert (a == e).all(), where
            continue
        relative = tolerance or (2e-5 if jnp.finfo(e.dtype).bits > 16 else 4e-2)
        a, e = np.asarray(a, np.complex128), np.asarray(e, np.complex128)
        bound = relative * max(1, np.abs(e).max(initial=0))
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, equal_nan=False, err_msg=where)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry each time that XLA compiles."""
    events = []

    def listen(name, seconds, **_):
        if name == "/jax/core/compile/backend_compile_duration":
            events.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def code_size(f, *args):
    return eqx.filter_jit(f).lower(*args).as_text().count("\n")


def scratch_bytes(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
