"""Each way to call, take apart, put together and store the residual stack, small and large."""

import os
import pathlib
import subprocess
import sys
import tempfile

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint

import funcnets as fn

from .measure import Row, checked, interleave, normal, warm
from .residual import LIBRARIES, library, linen, raw
from .roll import in_order

SIZES = {"small": (4, 16, 8), "large": (96, 256, 64)}  # depth, width and batch
PEERS = [name for name in LIBRARIES if name != "limit"]


def stack_by_hand(layers):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def calls(weights, x):
    models = {name: library(name).model_of(weights) for name in PEERS}
    forwards = {name: library(name).forward for name in PEERS}
    models["Python loop"], forwards["Python loop"] = list(models["funcnets"]), in_order

    def each(transform, names, x=x):
        functions = {name: transform(forwards[name]) for name in names}
        return {name: lambda f=f, m=models[name]: f(m, x) for name, f in functions.items()}

    def gradient(f):
        def of_both(model, x):  # only the input's is alike in all libraries
            return jax.grad(lambda *args: f(*args).mean(), (0, 1))(model, x)[::-1]

        return of_both

    yield "eager call", each(lambda f: f, forwards)
    yield "eager `grad`", each(gradient, forwards)
    yield "`jit` call", each(jax.jit, PEERS)
    yield "`jit` of `grad`", each(lambda f: jax.jit(gradient(f)), PEERS)
    mapped = lambda f: jax.jit(jax.vmap(f, (None, 0)))
    yield "`jit` of `vmap`", each(mapped, PEERS, x.reshape(4, -1, x.shape[-1]))


def containers(weights):
    stack = library("funcnets").model_of(weights)
    layers, last = list(stack), lambda tree: jax.tree.leaves(tree)[::-1]
    bare, entries = stack_by_hand(layers), {f"{i:03}": layer for i, layer in enumerate(layers)}
    index = {
        "funcnets": lambda: stack[2],
        "`tree.map`": lambda: jax.tree.map(lambda x: x[2], bare),
    }
    if "Haliax" in PEERS:
        stacked = library("Haliax").model_of(weights)
        index["Haliax"] = lambda: stacked.get_layer(2)
    yield "`stack[i]`", index
    by_hand = {"`tree.map`": lambda: last(stack_by_hand(layers))}
    yield "`Stack.of`", {"funcnets": lambda: last(fn.Stack.of(layers)), **by_hand}
    yield "`roll`", {"funcnets": lambda: last(fn.roll(layers)), **by_hand}
    yield "`Bank.of`", {"funcnets": lambda: last(fn.Bank.of(entries)), **by_hand}


def files(weights, folder):
    """Ours are checksummed, and flushed to the disk, so the peers' are flushed too."""
    stack, params = library("funcnets").model_of(weights), linen.model_of(weights)
    checkpointer, listed = orbax.checkpoint.StandardCheckpointer(), list(weights)

    def flushed(name, write):
        with open(folder / name, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())

    def with_orbax():
        checkpointer.save(folder / "orbax", listed, force=True)
        checkpointer.wait_until_finished()

    def from_flax():
        saved = flax.serialization.from_bytes(params, (folder / "flax").read_bytes())
        return jax.device_put(saved)

    yield (
        "`save`",
        {
            "funcnets": lambda: fn.save(folder / "ours", stack),
            "Equinox": lambda: flushed(
                "leaves.eqx", lambda f: eqx.tree_serialise_leaves(f, listed)
            ),
            "Flax": lambda: flushed("flax", lambda f: f.write(flax.serialization.to_bytes(params))),
            "Orbax": with_orbax,
        },
    )
    scale = lambda params: (params["norm"]["scale"], params)
    yield (
        "`load`",
        {
            "funcnets": lambda: fn.load(folder / "ours", stack),
            "Equinox": lambda: eqx.tree_deserialise_leaves(folder / "leaves.eqx", listed),
            "Flax": lambda: scale(from_flax()),
            "Orbax": lambda: checkpointer.restore(folder / "orbax", listed),
        },
    )
    yield (
        "`port`",
        {
            "funcnets": lambda: fn.flax.port(stack, folder / "flax"),
            "Flax, into its own model": lambda: scale(from_flax()),
        },
    )


IMPORTS = {
    "funcnets": "funcnets",
    "Linen": "flax.linen, optax",
    "NNX": "flax.nnx, optax",
    "Equinox": "equinox, optax",
    "Haliax": "haliax, optax",
    "limit": "jax, optax",
}


def import_seconds(modules, bytecode):
    """With a cache of bytecode, as after an installation by pip."""
    code = f"import time; t = time.perf_counter(); import {modules}; print(time.perf_counter() - t)"
    env = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", code], env=env))


def rows(repeats):
    for size, (depth, width, batch) in SIZES.items():
        weights = raw.build(jax.random.key(0), depth, width)
        weights = [w + np.float32(0.01) * normal(i, *w.shape) for i, w in enumerate(weights)]
        with tempfile.TemporaryDirectory() as folder:
            x, folder = normal(0, batch, width), pathlib.Path(folder)
            for work in calls(weights, x), containers(weights), files(weights, folder):
                for name, contenders in work:
                    checked(contenders, 1e-3, first_only=True)
                    yield Row(f"{name}, {size}", warm(contenders, repeats))
    with tempfile.TemporaryDirectory() as cache:
        imports = {name: lambda n=name: import_seconds(IMPORTS[n], cache) for name in LIBRARIES}
        interleave(imports, 1)
        yield Row("`import funcnets`", interleave(imports, repeats))
