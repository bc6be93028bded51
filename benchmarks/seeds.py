"""A sweep of 32 tiny models over seeds and rates, for 500 steps each, with all compiled already.

Ours is one program. The peer is our own `fit`, on one model after another.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnets as fn

from .measure import Row, checked, normal, warm

MODELS, STEPS = 32, 500


def start(key, rate):
    make = lambda key: fn.nn.Sequential(fn.nn.Linear(16, 16, key=key), jnp.tanh)
    optimiser = optax.inject_hyperparams(optax.adam)(rate)
    return fn.Trainer(fn.Stack(make, 2, key=key), optimiser, lambda m, x: ((m(x) - x) ** 2).mean())


def rows(repeats):
    keys, rates = jax.random.split(jax.random.key(0), MODELS), jnp.geomspace(1e-4, 1e-2, MODELS)
    xs, members = normal(0, STEPS, 8, 16), list(map(start, keys, rates))
    train = lambda trainer: fn.scan(lambda t, x: t.step(x), trainer, xs)[1]["loss"][-1]
    sweep, stacked, batches = (
        jax.jit(jax.vmap(train)),
        jax.vmap(start)(keys, rates),
        list(np.asarray(xs)),
    )
    last = lambda trainer: trainer.fit(batches, progress=False).history["loss"][-1]
    contenders = {
        "funcnets": lambda: sweep(stacked),
        "`fit` on each": lambda: np.array([*map(last, members)]),
    }
    yield Row("a sweep of 32 tiny models", warm(checked(contenders, 1e-3), repeats))
