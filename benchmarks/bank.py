"""A core between a read-in and a read-out for each dataset, all 64 wide, at batch 32, under Adam.

Dense Adam keeps all entries in one array, and steps them all. It moves entries that a step did not
use, so only the first steps can be checked equal.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnets as fn

from .measure import Row, interleave, normal, seconds, warm

WIDTH, BATCH, STEPS = 64, 32, 20_000
ADAM = optax.adam(1e-3)


def error(read_in, core, read_out, x):
    return ((read_out(jnp.tanh(core(read_in(x)))) - x) ** 2).mean()


def model(size):
    make, names = lambda key: fn.nn.Linear(WIDTH, WIDTH, key=key), [f"{i:04}" for i in range(size)]
    keys = jax.random.split(jax.random.key(0), 3)
    return fn.Bank(make, names, key=keys[0]), make(keys[1]), fn.Bank(make, names, key=keys[2])


def trainer(size, donate=True):
    loss = lambda m, name, x: error(m[0][name], m[1], m[2][name], x)
    return fn.Trainer(model(size), ADAM, loss, donate=donate)


@functools.partial(jax.jit, donate_argnums=0)
def dense_step(state, i, x):
    def loss(w):
        affine = lambda kernel, bias: lambda x: x @ kernel + bias
        return error(affine(w[0][i], w[1][i]), affine(*w[2:4]), affine(w[4][i], w[5][i]), x)

    weights, opt_state = state
    value, gradients = jax.value_and_grad(loss)(weights)
    updates, opt_state = ADAM.update(gradients, opt_state)
    return (optax.apply_updates(weights, updates), opt_state), value


def stepper(step, state, ids):
    ids, x = itertools.cycle(ids), normal(0, BATCH, WIDTH)

    def work():
        nonlocal state
        state, out = step(state, next(ids), x)
        return out

    return work


def ours(size):
    return stepper(fn.Trainer.step, trainer(size), [f"{i:04}" for i in range(size)])


def dense(size):
    weights = jax.tree.leaves(model(size))
    return stepper(dense_step, (weights, ADAM.init(weights)), range(size))


def fitter(size):
    state, x = trainer(size, donate=False), np.asarray(normal(0, BATCH, WIDTH))
    batches = [(f"{i:04}", x) for i in np.random.default_rng(0).integers(size, size=STEPS)]

    def work():
        nonlocal state
        state = state.fit(batches, progress=False)

    work()
    return lambda: seconds(work) / STEPS


def rows(repeats):
    contenders = {"funcnets": ours(500), "dense Adam": dense(500)}
    for _ in range(2):
        losses = contenders["funcnets"]()["loss"], contenders["dense Adam"]()
        np.testing.assert_allclose(*losses, rtol=1e-5)
    yield Row("training step, bank of 500", warm(contenders, repeats), "20x")
    sizes, target = {"funcnets": 5000, "funcnets with 2": 2}, "0.67x (1.5 times)"
    steps = warm({name: ours(size) for name, size in sizes.items()}, 3 * repeats)
    yield Row("training step, bank of 5,000", steps, target)
    fits = interleave({name: fitter(size) for name, size in sizes.items()}, repeats)
    yield Row("a step of `fit`, bank of 5,000", fits, target)
