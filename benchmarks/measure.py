"""Timing: contenders take turns, and each figure is a median with its spread."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax


class Timing(NamedTuple):
    median: float
    spread: float  # half the range, as a share of the median

    @classmethod
    def of(cls, samples):
        median = statistics.median(samples)
        return cls(median, (max(samples) - min(samples)) / 2 / median)


class Row(NamedTuple):
    """One line of the table. `timings` has "funcnets", the peers, and perhaps the "limit"."""

    work: str
    timings: dict[str, Timing]
    target: str


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def interleave(contenders: dict[str, Callable[[], float]], repeats: int) -> dict[str, Timing]:
    samples = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, sample in contenders.items():
            samples[name].append(sample())
    return {name: Timing.of(values) for name, values in samples.items()}


def warm(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, Timing]:
    """Seconds per call once compiled. Each sample lasts about a tenth of a second."""

    def sampler(work):
        seconds(work)
        calls = max(1, round(0.1 / min(seconds(work) for _ in range(3))))
        return lambda: sum(seconds(work) for _ in range(calls)) / calls

    return interleave({name: sampler(work) for name, work in contenders.items()}, repeats)


def in_fresh_process(function: Callable, *args):
    """`function(*args)` in a new interpreter that has no compilation cache."""
    code = (
        f"import json, jax, {function.__module__} as module; jax.devices(); "
        f"print(json.dumps(module.{function.__name__}(*{args!r})))"
    )
    env = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    out = subprocess.run([sys.executable, "-c", code], env=env, check=True, stdout=subprocess.PIPE)
    return json.loads(out.stdout.splitlines()[-1])
