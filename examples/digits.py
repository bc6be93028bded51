"""Trains a 48-layer residual network on scikit-learn's handwritten digits."""

import equinox as eqx
import jax
import numpy as np
import optax
from digits_data import accuracy, batches, load

import funcnets as fn

DEPTH, WIDTH, STEPS = 48, 64, 1000


class Block(eqx.Module):
    norm: fn.nn.LayerNorm
    up: fn.nn.Linear
    down: fn.nn.Linear
    dropout: fn.nn.Dropout

    def __init__(self, key):
        up_key, down_key = jax.random.split(key)
        self.norm = fn.nn.LayerNorm(WIDTH)
        self.up = fn.nn.Linear(WIDTH, WIDTH, key=up_key)
        self.down = fn.nn.Linear(WIDTH, WIDTH, key=down_key)
        self.dropout = fn.nn.Dropout(0.1)

    def __call__(self, x, key=None):
        h = self.dropout(jax.nn.relu(self.up(self.norm(x))), key=key)
        return x + self.down(h) / np.sqrt(DEPTH)


class Network(eqx.Module):
    stem: fn.nn.Linear
    blocks: fn.Stack
    head: fn.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.stem = fn.nn.Linear(64, WIDTH, key=keys[0])
        self.blocks = fn.Stack(Block, DEPTH, key=keys[1])
        self.head = fn.nn.Linear(WIDTH, 10, key=keys[2])

    def __call__(self, images, key=None):
        return self.head(self.blocks(self.stem(images), key=key))


def loss(model, images, labels, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(images, key), labels).mean()


def main():
    train, held_out = load()
    optimiser = optax.adamw(optax.cosine_decay_schedule(2e-3, STEPS))
    trainer = fn.Trainer(Network(jax.random.key(0)), optimiser, loss, key=jax.random.key(1))
    trainer = trainer.fit(batches(train, STEPS), STEPS)
    score = accuracy(eqx.nn.inference_mode(trainer.model), held_out)
    print(f"held-out accuracy: {score:.1%}")
    return score


if __name__ == "__main__":
    main()
