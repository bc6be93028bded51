"""Split once and stepped by `jax.jit`, which is NNX's fast way to train."""

from functools import partial

import jax
from flax import nnx

from ..training import clipped_adamw
from . import linen


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


def blocks(key, depth, width):
    return nnx.vmap(lambda key: Block(width, nnx.Rngs(key)))(jax.random.split(key, depth))


@partial(jax.jit, static_argnums=(1, 2))
def build(key, depth, width):
    return nnx.split(blocks(key, depth, width))


def train_state(model):
    graph, state = nnx.split(
        (model, nnx.Optimizer(model, clipped_adamw(layer_axes=1), wrt=nnx.Param))
    )
    leaves, treedef = jax.tree.flatten(state)
    return jax.tree_util.Partial(lambda leaves: nnx.merge(graph, treedef.unflatten(leaves))), leaves


@partial(jax.jit, static_argnums=(1, 2))
def start(key, depth, width):
    return train_state(blocks(key, depth, width))


def model_of(weights):
    model = blocks(jax.random.key(0), *weights[0].shape)
    nnx.update(model, linen.model_of(weights))
    return model


def load(weights):
    return train_state(model_of(weights))


@nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
def forward(block, x):
    return block(x)


@partial(jax.jit, donate_argnums=0)
def step(state, x, y):
    merge, leaves = state
    model, optimiser = merge(leaves)
    loss, grads = nnx.value_and_grad(lambda model: ((forward(model, x) - y) ** 2).mean())(model)
    optimiser.update(model, grads)
    return (merge, jax.tree.leaves(nnx.state((model, optimiser)))), loss
