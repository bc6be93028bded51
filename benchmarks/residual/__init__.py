"""A residual stack, `x + down(gelu(up(norm(x))))` per layer, trained on squared error.

Each library's file has `build(key, depth, width)`, `start(key, depth, width)` for a training state,
`load(weights)` for one with given weights, `step(state, x, y) -> (state, loss)`, and
`forward(model_of(weights), x)`.
"""

import importlib.util

import jax
import numpy as np

from ..measure import Row, allowed, in_fresh_process, interleave, seconds, warm

LIBRARIES = {
    "funcnets": "ours",
    "Linen": "linen",
    "NNX": "nnx",
    "Equinox": "equinox",
    "Haliax": "haliax",
    "limit": "raw",
}
if not importlib.util.find_spec("haliax"):
    del LIBRARIES["Haliax"]
WIDTH, BATCH = 64, 32


def library(name):
    """Imported on demand, so that a fresh process loads one library only."""
    module = "unrolled" if name == "Python loop" else LIBRARIES[name]
    return importlib.import_module(f"{__name__}.{module}")


def batch(size, width):
    return tuple(np.random.default_rng(0).standard_normal((2, size, width), np.float32))


def build_seconds(name, depth):
    module, key = library(name), jax.random.key(0)
    return seconds(lambda: module.build(key, depth, WIDTH))


def cold_start_seconds(name, depth):
    module, key, data = library(name), jax.random.key(0), batch(BATCH, WIDTH)
    return seconds(lambda: module.step(module.start(key, depth, WIDTH), *data))


def stepper(step, state, data):
    """Takes the next step each time that it is called."""

    def work():
        nonlocal state
        state, loss = step(state, *data)
        return loss

    return work


def same_start(depth, width, size):
    """Each library's state from one set of weights, having checked that they train alike."""
    data = jax.device_put(batch(size, width))
    states, losses = {}, {}
    for name in LIBRARIES:
        state = library(name).load(library("limit").build(jax.random.key(0), depth, width))
        losses[name] = []
        for _ in range(3):
            state, loss = library(name).step(state, *data)
            losses[name].append(loss)
        states[name] = state
        np.testing.assert_allclose(
            losses[name], losses["funcnets"], rtol=allowed(1e-4), err_msg=name
        )
    return states, data


def cold_rows(repeats):
    same_start(48, WIDTH, BATCH)
    cold = lambda function, name, depth: lambda: in_fresh_process(function, name, depth)
    for work, function in ("build", build_seconds), ("cold start", cold_start_seconds):
        timings = interleave({name: cold(function, name, 48) for name in LIBRARIES}, repeats)
        yield Row(f"{work}, 48 layers", timings)
    depths = {"funcnets": 1024, "funcnets at 16 layers": 16}
    contenders = {name: cold(cold_start_seconds, "funcnets", n) for name, n in depths.items()}
    yield Row("cold start, 1,024 layers", interleave(contenders, repeats))


def step_rows(repeats):
    states, data = same_start(depth=2, width=16, size=8)

    ours = library("funcnets")
    steps = {name: stepper(library(name).step, states[name], data) for name in states}
    donating = ours.trainer(states["funcnets"].model, donate=True)
    timings = warm(steps | {"donating": stepper(ours.step, donating, data)}, 3 * repeats)
    ours_and = lambda *names: {name: timings[name] for name in ("funcnets", *names, "limit")}
    yield Row(
        "tiny training step, against `filter_jit`",
        ours_and(*sorted({"Equinox", "Haliax"} & LIBRARIES.keys())),
    )
    yield Row("tiny training step", ours_and("Linen", "NNX"))
    timings["funcnets"] = timings["donating"]
    yield Row("tiny training step, `donate=True`", ours_and("Linen", "NNX"))


def fit_rows(repeats, steps=2000):
    """Batches come from the host, one by one. Raw JAX gets them all at once, and scans."""
    states, _ = same_start(depth=2, width=16, size=8)
    xs, ys = np.random.default_rng(0).standard_normal((2, steps, 8, 16), np.float32)
    batches, losses = list(zip(xs, ys, strict=True)), {}
    scanned = jax.jit(
        lambda s, *data: jax.lax.scan(lambda s, b: library("limit").step(s, *b), s, data)
    )

    def run(name):
        if name == "funcnets":
            states[name] = states[name].fit(batches, progress=False)
            return states[name].history["loss"]
        if name == "limit":
            states[name], history = scanned(states[name], xs, ys)
            return history
        history, step = [], library(name).step
        for x, y in batches:
            states[name], loss = step(states[name], x, y)
            history.append(loss)
        return history

    for name in LIBRARIES:
        losses[name] = np.array(run(name)[:50])
        np.testing.assert_allclose(
            losses[name], losses["funcnets"], rtol=allowed(1e-3), err_msg=name
        )
    per_step = lambda name: lambda: seconds(lambda: run(name)[-1]) / steps
    timings = interleave({name: per_step(name) for name in LIBRARIES}, repeats)
    yield Row("tiny model, a step of `fit`", timings)
