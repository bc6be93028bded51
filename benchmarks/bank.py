"""A core between a read-in and a read-out for each dataset, all 64 wide, at batch 32, under Adam.

Dense Adam keeps all entries in one array, and steps them all, as a Trainer does by default. With
`sparse=True` the entries that a step did not use rest, so only the first steps are checked equal.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnets as fn

from .measure import Row, in_fresh_process, interleave, normal, seconds, warm

WIDTH, BATCH, STEPS = 64, 32, 20_000
ADAM = optax.adam(1e-3)


def error(read_in, core, read_out, x):
    return ((read_out(jnp.tanh(core(read_in(x)))) - x) ** 2).mean()


def model(size):
    make, names = lambda key: fn.nn.Linear(WIDTH, WIDTH, key=key), [f"{i:04}" for i in range(size)]
    keys = jax.random.split(jax.random.key(0), 3)
    return fn.Bank(make, names, key=keys[0]), make(keys[1]), fn.Bank(make, names, key=keys[2])


def loss(model, name, x):
    return error(model[0][name], model[1], model[2][name], x)


def trainer(size, sparse, donate=True):
    return fn.Trainer(model(size), ADAM, loss, sparse=sparse, donate=donate)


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


def ours(size, **options):
    return stepper(fn.Trainer.step, trainer(size, **options), [f"{i:04}" for i in range(size)])


def dense(size):
    weights = jax.tree.leaves(model(size))
    return stepper(dense_step, (weights, ADAM.init(weights)), range(size))


def fitter(size, sparse, steps):
    state, x = trainer(size, sparse, donate=False), np.asarray(normal(0, BATCH, WIDTH))
    batches = [(f"{i:04}", x) for i in np.random.default_rng(0).integers(size, size=steps)]

    def work():
        nonlocal state
        state = state.fit(batches, progress=False)

    work()
    return lambda: seconds(work) / steps


def first_step_seconds(size):
    mask = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    start, x = jax.block_until_ready((model(size), normal(0, BATCH, WIDTH)))
    return seconds(lambda: fn.Trainer(start, optax.adamw(1e-3, mask=mask), loss).step("0001", x))


def rows(repeats):
    contenders = {
        "dense Adam": dense(500),
        "donating": ours(500, sparse=False),
        "pure": ours(500, sparse=False, donate=False),
        "sparse": ours(500, sparse=True),
    }
    for _ in range(2):
        expected, *others = (work() for work in contenders.values())
        np.testing.assert_allclose(
            [x["loss"] for x in others], float(expected), rtol=fn.testing.tolerance(np.float32, 6)
        )
    timings = warm(contenders, 3 * repeats)
    against_dense = lambda name: {"funcnets": timings[name], "dense Adam": timings["dense Adam"]}
    yield Row("training step, bank of 500, `donate=True`", against_dense("donating"))
    yield Row("training step, bank of 500", against_dense("pure"))
    yield Row("the same with `sparse=True, donate=True`", against_dense("sparse"))
    peer = lambda: seconds(lambda: [contenders["dense Adam"]() for _ in range(300)]) / 300
    fits = interleave({"funcnets": fitter(500, False, 300), "dense Adam": peer}, repeats)
    yield Row("a step of `fit`, bank of 500", fits)
    sizes = {"funcnets": 5000, "funcnets with 2": 2}
    steps = warm({name: ours(size, sparse=True) for name, size in sizes.items()}, 3 * repeats)
    yield Row("sparse step, bank of 5,000", steps)
    fits = interleave({name: fitter(size, True, STEPS) for name, size in sizes.items()}, repeats)
    yield Row("a sparse step of `fit`, bank of 5,000", fits)
    cold = lambda size: lambda: in_fresh_process(first_step_seconds, size)
    sizes = {"funcnets": 1000, "funcnets with 10": 10}
    timings = interleave({name: cold(size) for name, size in sizes.items()}, repeats)
    yield Row("first step, bank of 1,000, AdamW with a mask", timings)
