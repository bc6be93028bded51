"""Ports a checkpoint of dense layers, 4 MB each, into a Stack, in a fresh process."""

import pathlib
import tempfile

import equinox as eqx
import jax
import numpy as np

import funcnets as fn

from .measure import Row, Timing, in_fresh_process, peak_bytes, seconds

WIDTH, GIGABYTE = 1000, 250


def write(path, form, depth):
    import flax
    import orbax.checkpoint

    kernels = np.random.default_rng(0).random((depth, WIDTH, WIDTH), np.float32)
    params = {f"layers_{i}": {"kernel": kernel} for i, kernel in enumerate(kernels)}
    tree = {"params": {"layers": {"kernel": kernels}} if "scanned" in form else params}
    if "Orbax" in form:
        orbax.checkpoint.PyTreeCheckpointer().save(path, tree)
    else:
        pathlib.Path(path).write_bytes(flax.serialization.msgpack_serialize(tree, in_place=True))
    return float(kernels[-1, -1, -1])


def port(path, depth):
    """Seconds, the process's peak bytes, and the last number."""
    make, model = lambda key: fn.nn.Linear(WIDTH, WIDTH, use_bias=False, key=key), {}
    like = eqx.filter_eval_shape(fn.Stack, make, depth, key=jax.random.key(0))
    took = seconds(lambda: model.update(fn.flax.port({"layers": like}, path)) or model)
    peak = peak_bytes()
    return took, peak, model["layers"][-1].kernel[-1, -1].item()


def rows(repeats):
    for form in "msgpack", "msgpack, scanned", "Orbax":
        times, peaks = {}, {}
        for name, depth in ("funcnets", GIGABYTE), ("funcnets on 0.25 GB", GIGABYTE // 4):
            with tempfile.TemporaryDirectory() as folder:
                last = in_fresh_process(write, path := f"{folder}/saved", form, depth)
                took, peak, found = zip(
                    *(in_fresh_process(port, path, depth) for _ in range(repeats)), strict=True
                )
            assert set(found) == {last}
            times[name], peaks[name] = Timing.of(took), Timing.of(peak)
        yield Row(f"port 1 GB, {form}", times)
        yield Row(f"memory to port 1 GB, {form}", peaks, "B")
