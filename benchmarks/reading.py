"""Reads many batches and many tensors, and a tenth as many, in fresh processes."""

import collections
import tempfile

import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy

import funcnets as fn

from .measure import Row, beside_a_tenth, peak_bytes, seconds


def batches(n):
    """Fresh mappings of 0.1 MB, with text that the loss does not read."""
    for i in range(n):
        yield collections.UserDict(x=np.ones((32, 800), np.float32), file=[f"{i}.wav"] * 32)


def trainer():
    return fn.Trainer(jnp.zeros(800), optax.sgd(0.1), lambda w, batch: (batch["x"] @ w).mean())


def fit(n, _):
    start = trainer().fit(batches(2), progress=False)
    return lambda: start.fit(batches(n), progress=False).model


def evaluate(n, _):
    (start := trainer()).evaluate(batches(2))
    return lambda: start.evaluate(batches(n))


def load(n, path, partial=False):
    tensors = {f"layers.{i}.w": np.ones(64, np.float32) for i in range(n)}
    safetensors.numpy.save_file(tensors, path)
    like = {"layers": fn.Stack.of([{"w": np.zeros(64, np.float32)}] * (n // (1 + partial)))}
    return lambda: fn.load(path, like, partial=partial)


def save(n, path):
    fn.save(path, tree := {f"w{i}": np.ones(64, np.float32) for i in range(n)})
    return lambda: fn.save(path, tree)


WORK = {
    "`fit` on {:,} batches": (fit, 20_000),
    "`evaluate` on {:,} batches": (evaluate, 20_000),
    "`load` of {:,} tensors": (load, 50_000),
    "partial `load` of {:,} tensors": (lambda n, path: load(n, path, True), 50_000),
    "`save` of {:,} tensors": (save, 50_000),
}


def run(name, n):
    with tempfile.TemporaryDirectory() as folder:
        return seconds(WORK[name][0](n, f"{folder}/file")), peak_bytes()


def rows(repeats):
    for name, (_, n) in WORK.items():
        times, memory = beside_a_tenth(run, name, n, repeats)
        yield Row(name.format(n), times)
        if "batches" in name:
            yield Row(f"peak memory, {name.format(n)}", memory, "B")
