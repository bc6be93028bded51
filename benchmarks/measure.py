"""Timing: contenders take turns, and each figure is a median with its spread."""

import functools
import importlib.util
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import funcnets as fn

ROOT = pathlib.Path(__file__).parent.parent
TORCH_PYTHON = (
    sys.executable if importlib.util.find_spec("torch") else ROOT / ".venv-loaders/bin/python"
)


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
    unit: str = "s"  # or "B", for memory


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


def allowed(tolerance: float) -> float:
    """A row's tolerance, or the kit's for a long computation where this device rounds more."""
    return max(tolerance, fn.testing.tolerance(np.float32, 700))


def checked(contenders: dict[str, Callable[[], object]], tolerance: float, first_only=False):
    """Asserts that all give the same arrays, or the same first array."""
    arrays = lambda name: jax.tree.leaves(contenders[name]())[: 1 if first_only else None]
    expected = arrays("funcnets")
    # Some gradients are zero but for rounding, so no array is held to less than the typical size.
    floor = np.median([abs(b).max() for b in expected] or 0)
    for name in contenders:
        for a, b in zip(arrays(name), expected, strict=True):
            atol = allowed(tolerance) * max(abs(b).max(), floor)
            np.testing.assert_allclose(a, b, rtol=0, atol=atol, err_msg=name)
    return contenders


def side_by_side(functions: dict[str, Callable], args, repeats: int, tolerance=1e-4, **options):
    """Times each function under `jax.jit`, having checked that all give the same result."""
    calls = {name: functools.partial(jax.jit(f), *args) for name, f in functions.items()}
    return warm(checked(calls, tolerance, **options), repeats)


def largest_program():
    """XLA's count of bytes, for the program in this process that takes the most arguments."""
    programs = jax.devices()[0].client.live_executables()
    counts = (program.get_compiled_memory_stats() for program in programs)
    most = max(counts, key=lambda count: count.argument_size_in_bytes)
    held = most.argument_size_in_bytes + most.output_size_in_bytes - most.alias_size_in_bytes
    return {"peak": held + most.temp_size_in_bytes, "held": held}


def machine():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores"


def peak_bytes():
    """Of this process, on Linux. `getrusage` would count the process that started it."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def normal(seed, *shape):
    return jax.device_put(np.random.default_rng(seed).standard_normal(shape, np.float32))


def example(name: str):
    """A module from `examples/`."""
    sys.path.append(str(ROOT / "examples"))
    return importlib.import_module(name)


def in_fresh_process(function: Callable, *args, torch=False):
    """`function(*args)` in a new interpreter with no compilation cache, or the one with PyTorch."""
    code = (
        f"import json, jax, {function.__module__} as module; jax.devices(); "
        f"print(json.dumps(module.{function.__name__}(*{args!r})))"
    )
    env = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    python = TORCH_PYTHON if torch else sys.executable
    out = subprocess.check_output([python, "-c", code], env=env)
    return json.loads(out.splitlines()[-1])


def compile_row(work: str, function: Callable, names, repeats: int, *args) -> Row:
    """`function(name, *args)` gives its seconds to compile, and a result that all must share."""
    sample = lambda name: in_fresh_process(function, name, *args)
    runs = [{name: sample(name) for name in names} for _ in range(repeats)]
    for _, result in runs[0].values():
        expected = runs[0]["funcnets"][1]
        np.testing.assert_allclose(
            result, expected, rtol=0, atol=allowed(1e-3) * np.abs(expected).max()
        )
    return Row(work, {name: Timing.of([run[name][0] for run in runs]) for name in names})


def beside_a_tenth(function: Callable, name: str, n: int, repeats: int):
    """The timings and the memory from `function(name, size)`, for `n` and a tenth of it."""
    sizes = {"funcnets": n, f"funcnets with {n // 10:,}": n // 10}
    sample = lambda: {label: in_fresh_process(function, name, x) for label, x in sizes.items()}
    runs = [sample() for _ in range(repeats)]
    return [{label: Timing.of([run[label][i] for run in runs]) for label in sizes} for i in (0, 1)]
