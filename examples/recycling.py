"""Recycling: shared layers run three times without gradients, then once more with them."""

import equinox as eqx
import jax
import jax.numpy as jnp

import funcnets as fn


class Recycler(eqx.Module):
    dense: fn.nn.Linear
    dropout: fn.nn.Dropout

    def __init__(self, features, key):
        self.dense = fn.nn.Linear(4, features, key=key)
        self.dropout = fn.nn.Dropout(0.1)

    def cycle(self, x, key):
        return self.dropout(self.dense(x), key=key)

    def __call__(self, x, key):
        return fn.repeat(self.cycle, x, 4, grad_steps=1, key=key)


def main():
    x, key = jnp.ones((3, 4, 4)), jax.random.key(1)
    gradient = jax.grad(lambda model: model(x, key).sum())(Recycler(4, jax.random.key(0)))
    print("gradient of the bias:", gradient.dense.bias)
    try:
        Recycler(3, jax.random.key(0))(x, key)
    except TypeError as error:
        print("With 3 output features:", error)


if __name__ == "__main__":
    main()
