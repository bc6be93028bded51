"""Compiling 1,000 predictive-coding sweeps over layers of widths 20, 10, 5 and 2."""

import itertools
import time

import jax

import funcnets as fn

from .measure import compile_row, normal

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
    weights = [0.1 * normal(a, b, a) for a, b in itertools.pairwise(WIDTHS)]
    states = [normal(0, width, BATCH) for width in WIDTHS]
    start = time.perf_counter()
    compiled = jax.jit(LOOPS[name]).lower(weights, states).compile()
    return time.perf_counter() - start, compiled(weights, states)[-1].tolist()


def rows(repeats):
    yield compile_row("compile 1,000 sweeps", compile_and_run, LOOPS, repeats)
