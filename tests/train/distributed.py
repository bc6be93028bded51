"""A training run for many devices. As a program, it is one of two processes that share it."""

import functools
import signal
import sys

import jax
import numpy as np
import optax

import funcnets as fn


def network(key):
    block = lambda key: fn.nn.Sequential(
        fn.nn.Linear(16, 16, key=key), jax.nn.tanh, fn.nn.Dropout(0.1)
    )
    heads = fn.Bank(lambda key: fn.nn.Linear(16, 3, key=key), list("abcdefghijkl"), key=key)
    return fn.freeze(
        {"blocks": fn.Stack(block, 8, key=key), "heads": heads}, lambda m: m["blocks"][0]
    )


def trainer(model, **options):
    loss = lambda m, ids, x, key: (m["heads"](ids, m["blocks"](x, key=key)) ** 2).mean()
    optimiser = optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.01, eps=1e-3))
    return fn.Trainer(model, optimiser, loss, key=jax.random.key(1), sparse=True, **options)


def batch(step):
    random = np.random.default_rng(step)
    return random.choice(list("abcde"), 8), random.standard_normal((8, 16), np.float32)


@functools.cache
def on_one_device(steps):
    return trainer(network(jax.random.key(0))).fit(batch, steps, progress=False)


def main(address, path, signal_name, rank):
    number = signal.Signals[signal_name]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("devices",))
    start = trainer(jax.jit(lambda: fn.shard(network(jax.random.key(0)), mesh))())
    assert not jax.tree.leaves(start.model)[0].is_fully_addressable
    start.fit(batch, 2, checkpoint=path, progress=False)
    end = start.fit(batch, 5, checkpoint=path, progress=False)
    assert len(end.history["loss"]) == 5 and end.evaluate([batch(0)])["loss"] > 0
    end.with_model({**end.model, "heads": end.model["heads"].remove("l")}).step(*batch(5))

    def signalling(step):
        if step == 7 and rank == "1":
            signal.raise_signal(number)
        return batch(step)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        start.fit(signalling, 10**6, checkpoint=f"{path}-stopped", progress=False)
    except (SystemExit, KeyboardInterrupt) as stop:
        print(stop.trainer.steps, type(stop).__name__)


if __name__ == "__main__":
    main(*sys.argv[1:])
