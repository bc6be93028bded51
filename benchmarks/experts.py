"""The gradient of 4,096 tokens through gated MLP experts of 256 x 512, beside `lax.ragged_dot`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import funcnets as fn

from .attention import scratch
from .measure import Row, normal, side_by_side

TOKENS, WIDTH, HIDDEN = 4096, 256, 512


class Expert(NamedTuple):
    gate: jax.Array
    up: jax.Array
    down: jax.Array

    def __call__(self, x, dot=jnp.dot):
        return dot(jax.nn.silu(dot(x, self.gate)) * dot(x, self.up), self.down)


def ragged(bank, rows, x):
    order, sizes = jnp.argsort(rows), jnp.bincount(rows, length=len(bank))
    experts = Expert(*jax.tree.leaves(bank))
    return experts(x[order], lambda x, w: jax.lax.ragged_dot(x, w, sizes))[jnp.argsort(order)]


def gradient(route):
    return lambda bank, rows, x: jax.grad(lambda *a: route(a[0], rows, a[1]).std(), (0, 1))(bank, x)


def rows(repeats):
    functions = {"funcnets": gradient(fn.Bank.__call__), "`lax.ragged_dot`": gradient(ragged)}
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    for n in 8, 64:
        make = lambda i: Expert(*(normal(3 * i + j, *s) / 16 for j, s in enumerate(shapes)))
        bank = fn.Bank.of({f"{i:02}": make(i) for i in range(n)})
        args = bank, np.random.default_rng(0).integers(n, size=TOKENS), normal(0, TOKENS, WIDTH)
        yield Row(f"gradient through {n} experts", side_by_side(functions, args, repeats))
        memory = {name: scratch(f, *args) for name, f in functions.items()}
        yield Row(f"memory of that, {n} experts", memory, "B")
