"""The raw JAX model as a list of layers, in a Python loop."""

from functools import partial

import jax

from . import raw


@partial(jax.jit, static_argnums=(1, 2))
def start(key, depth, width):
    return raw.load(list(zip(*raw.build(key, depth, width), strict=True)))


def forward(layers, x):
    for weights in layers:
        x, _ = raw.block(x, weights)
    return x


step = raw.step_for(forward)
