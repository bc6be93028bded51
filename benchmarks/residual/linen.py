from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.training.train_state import TrainState

from ..training import clipped_adamw


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.gelu(nn.Dense(2 * x.shape[-1], name="up")(nn.LayerNorm(name="norm")(x)))
        return x + nn.Dense(x.shape[-1], name="down")(h), None


def network(depth):
    return nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=depth)()


@partial(jax.jit, static_argnums=(1, 2))
def build(key, depth, width):
    return network(depth).init(key, jnp.zeros((1, width)))["params"]


def train_state(params, depth):
    optimiser = clipped_adamw(layer_axes=1)
    return TrainState.create(apply_fn=network(depth).apply, params=params, tx=optimiser)


@partial(jax.jit, static_argnums=(1, 2))
def start(key, depth, width):
    return train_state(build(key, depth, width), depth)


def model_of(weights):
    scale, shift, up, up_bias, down, down_bias = weights
    return {
        "norm": {"scale": scale, "bias": shift},
        "up": {"kernel": up, "bias": up_bias},
        "down": {"kernel": down, "bias": down_bias},
    }


def forward(params, x):
    return network(len(params["norm"]["scale"])).apply({"params": params}, x)[0]


def load(weights):
    return train_state(model_of(weights), len(weights[0]))


@partial(jax.jit, donate_argnums=0)
def step(state, x, y):
    loss = lambda params: ((state.apply_fn({"params": params}, x)[0] - y) ** 2).mean()
    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value
