"""Predictive coding: a module's own method, run 1,000 times and trained through."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import funcnets as fn

WIDTHS, BATCH = (20, 10, 5, 2), 64


class Network(eqx.Module):
    weights: list[jax.Array]

    def __init__(self, key):
        pairs = zip(jax.random.split(key, 3), itertools.pairwise(WIDTHS), strict=True)
        self.weights = [0.1 * jax.random.normal(k, (b, a)) for k, (a, b) in pairs]

    def sweep(self, states):
        s, w = list(states), self.weights
        for i in range(1, len(s) - 1):
            s[i] = w[i - 1] @ s[i - 1] + w[i].T @ s[i + 1]
        s[-1] = w[-1] @ s[-2]
        return s

    def __call__(self, x, sweeps=1000):
        states = [x, *(jnp.zeros((width, x.shape[1])) for width in WIDTHS[1:])]
        return fn.repeat(self.sweep, states, sweeps)[-1]


def main():
    x = jax.random.normal(jax.random.key(1), (WIDTHS[0], BATCH))
    loss = lambda model, x, target: ((model(x) - target) ** 2).mean()
    trainer = fn.Trainer(Network(jax.random.key(0)), optax.adam(3e-3), loss)
    losses = []
    for _ in range(60):
        trainer, metrics = trainer.step(x, 0.2 * x[:2])
        losses.append(metrics["loss"])
    print(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
    return losses


if __name__ == "__main__":
    main()
