"""Loops whose matrices are large enough to get their gradient after the loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from hypothesis import strategies as st
from jaxtyping import Array, DTypeLike, PyTree

from .. import nn
from ..loops import scan
from ..loops.while_loop import while_loop
from . import unrolled
from ._assertions import assert_close
from ._training import numbers

_WIDTH = 128
# What a step does with its matrices `u` and `v`, the carry and its input.
_BODIES: dict[str, Callable[..., Array]] = {
    "plain": lambda u, v, h, x: h @ u + x @ v,
    "on the left": lambda u, v, h, x: (u @ h.T).T + jnp.einsum("oi,bi->bo", v, x),
    "tied": lambda u, v, h, x: jnp.sin(h @ u + x) @ u.T + u[:1] * v[:1] + x @ (u * v),
    "one frozen": lambda u, v, h, x: h @ jax.lax.stop_gradient(u) + x @ v,
    "joined": lambda u, v, h, x: jnp.concatenate([h, x], -1) @ jnp.concatenate([u, v]),
}
_CELLS = {"LSTM": nn.LSTMCell, "GRU": nn.GRUCell}


class Sharing(NamedTuple):
    body: str
    transform: str = "grad"
    steps: int = 5
    batch: int = 3
    reverse: bool = False
    stops: bool = (
        False  # whether it is a while loop, whose examples take different numbers of steps
    )


def sharings() -> st.SearchStrategy[Sharing]:
    bodies = st.sampled_from([*_BODIES, *_CELLS])
    transforms = st.sampled_from(["grad", "jvp", "second order", "vmap"])
    sizes = st.integers(4, 7), st.integers(1, 16)
    return st.builds(Sharing, bodies, transforms, *sizes, st.booleans(), st.booleans())


def shared_weights(case: Sharing, dtype: DTypeLike) -> None:
    xs, kind = numbers(0, dtype, case.steps, case.batch, _WIDTH), _CELLS.get(case.body)
    weights: PyTree = [numbers(i, dtype, _WIDTH, _WIDTH) / _WIDTH**0.5 for i in (1, 2)]
    if kind:
        weights = kind(_WIDTH, _WIDTH, param_dtype=dtype, key=jax.random.key(0))

    def looped(loop: Callable[..., PyTree], weights: PyTree, xs: Array) -> Array:
        if kind and loop is scan:
            rnn = nn.RNN(weights, reverse=case.reverse, keep_order=True)
            return rnn(xs.swapaxes(0, 1)).swapaxes(0, 1)
        if kind:
            start = weights.initialize_carry(xs.shape[1:])
            return jnp.stack(loop(weights, start, xs, reverse=case.reverse)[1])
        if case.stops:
            return stopping(loop is scan, weights, xs)
        step = lambda h, x: (jnp.tanh(_BODIES[case.body](*weights, h, x)),) * 2
        return jnp.asarray(loop(step, jnp.cos(xs[0]), xs, reverse=case.reverse)[1])

    def stopping(is_ours: bool, weights: PyTree, xs: Array) -> Array:
        n = case.steps - 2 * (xs[0, 0, 0] < 0)
        step = lambda h, i: jnp.tanh(_BODIES[case.body](*weights, h, xs[i]))
        if is_ours:
            more = lambda c: (c[0] + 1, step(c[1], c[0]))
            return while_loop(lambda c: c[0] < n, more, (0, xs[0]), max_steps=99).value[1]
        h = xs[0]
        for i in range(case.steps):
            h = jnp.where(i < n, step(h, i), h)
        return h

    def transformed(loop: Callable[..., PyTree], weights: PyTree, xs: Array) -> PyTree:
        loss = lambda weights, xs: jnp.sin(looped(loop, weights, xs)).sum()
        gradient = jax.grad(loss, (0, 1))
        if case.transform == "jvp":
            return jax.jvp(lambda *args: looped(loop, *args), (weights, xs), (weights, xs))
        if case.transform == "vmap":
            return jax.vmap(gradient, (None, 0))(weights, jnp.stack([xs, -xs / 2]))
        if case.transform == "second order":
            size = lambda *args: sum(jnp.vdot(x, x) for x in jax.tree.leaves(gradient(*args)))
            return jax.grad(size, (0, 1))(weights, xs)
        return jax.value_and_grad(loss, (0, 1))(weights, xs)

    run = jax.jit(transformed, static_argnums=0)
    actual, expected = (run(loop, weights, xs) for loop in (scan, unrolled.scan))
    assert_close(actual, expected, length=10 * case.steps, name="shared weights")
