"""Compiling 1,000 predictive-coding sweeps over layers of widths 20, 10, 5 and 2."""

import itertools
import time

import jax
import numpy as np

import funcnets as fn

from .measure import Row, Timing, in_fresh_process

WIDTHS, BATCH, SWEEPS = (20, 10, 5, 2), 64, 1000


def sweep(weights, states):
    states = list(states)
    for i in range(1, len(states) - 1):
        states[i] = weights[i - 1] @ states[i - 1] + weights[i].T @ states[i + 1]
    states[-1] = weights[-1] @ states[-2]
    return states


def python_loop(weights, states):
    for _ in range(SWEEPS):
        states = sweep(weights, states)
    return states


LOOPS = {
    "funcnets": lambda w, states: fn.repeat(lambda s: sweep(w, s), states, SWEEPS),
    "Python loop": python_loop,
    "limit": lambda w, states: jax.lax.fori_loop(0, SWEEPS, lambda _, s: sweep(w, s), states),
}


def compile_and_run(name):
    normal = lambda *shape: np.random.default_rng(shape).standard_normal(shape, np.float32)
    weights = [0.1 * normal(b, a) for a, b in itertools.pairwise(WIDTHS)]
    states = [normal(width, BATCH) for width in WIDTHS]
    jax.block_until_ready(jax.random.key(0))  # as in the other cold rows, XLA itself has started
    start = time.perf_counter()
    compiled = jax.jit(LOOPS[name]).lower(weights, states).compile()
    return time.perf_counter() - start, compiled(weights, states)[-1].tolist()


def rows(repeats):
    runs = [
        {name: in_fresh_process(compile_and_run, name) for name in LOOPS} for _ in range(repeats)
    ]
    for _, result in runs[0].values():
        np.testing.assert_allclose(result, runs[0]["Python loop"][1], rtol=1e-4, atol=1e-6)
    timings = {name: Timing.of([run[name][0] for run in runs]) for name in LOOPS}
    yield Row("compile 1,000 sweeps", timings, "100x")
