"""Compiling the gradient of 96 layers in a period of 3, as a list and rolled."""

import time
from functools import partial

import equinox as eqx
import jax
import numpy as np

import funcnets as fn

from .measure import compile_row, normal
from .residual.ours import Block

WIDTH, TOKENS = 64, 32


class Attention(eqx.Module):
    """A transformer block that looks back over a window."""

    norm: fn.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp: Block
    window: int = eqx.field(static=True)

    def __init__(self, window, key):
        self.norm, self.window = fn.nn.LayerNorm(WIDTH), window
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=key)
        self.mlp = Block(WIDTH, key)

    def __call__(self, x):
        h, mask = (
            self.norm(x),
            np.tri(TOKENS, dtype=bool) & ~np.tri(TOKENS, k=-self.window, dtype=bool),
        )
        return self.mlp(x + self.attention(h, h, h, mask))


PERIODS = {
    "local, local, global attention": [partial(Attention, window) for window in (8, 8, TOKENS)],
    "MLP, linear, norm": [
        partial(Block, WIDTH),
        lambda key: fn.nn.Linear(WIDTH, WIDTH, key=key),
        lambda key: fn.nn.LayerNorm(WIDTH),
    ],
}


def in_order(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def compile_and_run(name, period):
    keys, x = jax.random.split(jax.random.key(0), 96), normal(0, TOKENS, WIDTH)
    layers = [PERIODS[period][i % 3](key) for i, key in enumerate(keys)]
    model, run = (fn.roll(layers), lambda m, x: m(x)) if name == "funcnets" else (layers, in_order)
    start = time.perf_counter()
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model, x: run(model, x)[0, 0]))
    compiled = gradient.lower(model, x).compile()
    return time.perf_counter() - start, jax.tree.leaves(compiled(model, x)[0])[0].tolist()


def rows(repeats):
    for period in PERIODS:
        work = f"compile the gradient of 96 layers: {period}"
        yield compile_row(work, compile_and_run, ["funcnets", "list"], min(repeats, 3), period)
