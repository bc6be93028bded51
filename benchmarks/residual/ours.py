import equinox as eqx
import jax

import funcnets as fn

from ..training import clipped_adamw


class Block(eqx.Module):
    norm: fn.nn.LayerNorm
    up: fn.nn.Linear
    down: fn.nn.Linear

    def __init__(self, width, key):
        up_key, down_key = jax.random.split(key)
        self.norm = fn.nn.LayerNorm(width)
        self.up = fn.nn.Linear(width, 2 * width, key=up_key)
        self.down = fn.nn.Linear(2 * width, width, key=down_key)

    def __call__(self, x):
        return x + self.down(jax.nn.gelu(self.up(self.norm(x))))


def build(key, depth, width):
    return fn.Stack(lambda key: Block(width, key), depth, key=key)


def forward(model, x):
    return model(x)


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


def trainer(model, donate=False):
    return fn.Trainer(model, clipped_adamw(layer_axes=0), loss, donate=donate)


def start(key, depth, width):
    return trainer(build(key, depth, width))


def model_of(weights):
    like = build(jax.random.key(0), *weights[0].shape)
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def load(weights):
    return trainer(model_of(weights))


def step(trainer, x, y):
    trainer, metrics = trainer.step(x, y)
    return trainer, metrics["loss"]
