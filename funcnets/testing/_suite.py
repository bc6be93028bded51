"""The properties that `python -m funcnets.testing` checks."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jaxtyping import DTypeLike

from ..containers.bank import Bank
from ..containers.stack import Stack
from . import strategies
from ._assertions import assert_close, tolerance
from ._check import check_once, settings
from ._layers import Normalised
from ._programs import LOOPS, TRANSFORMS, Program
from ._shared_weights import Sharing, shared_weights, sharings
from ._tiles import Attending, Routing, attendings, attention, routing, routings
from ._training import (
    OPTIMISERS,
    Run,
    SparseRun,
    frozen_stack,
    masked_run,
    numbers,
    runs,
    sparse_run,
    sparse_runs,
    steps,
)

DTYPES = "float32", "float64", "bfloat16", "complex64", "float16"


class Property(NamedTuple):
    """`check(case, dtype)` asserts it. The `corners` are checked whatever else is drawn."""

    check: Callable[[Any, Any], None]
    cases: Callable[[], st.SearchStrategy[Any]]
    corners: Sequence[Any] = ()
    dtypes: Sequence[str] = DTYPES

    def run(self, dtype: str, examples: int, shrink: bool = True) -> None:
        test = hypothesis.given(self.cases())(lambda case: self._check_all(case, jnp.dtype(dtype)))
        for case in self.corners if dtype == "float32" else self.corners[:1]:
            test = hypothesis.example(case)(test)
        with jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext():
            settings(examples, shrink)(test)()

    def _check_all(self, case: Any, dtype: DTypeLike) -> None:
        """Coarse products hide small faults, so such a device is checked at full precision too."""
        self.check(case, dtype)
        usual = tolerance(dtype)
        with jax.default_matmul_precision("highest"):
            if tolerance(dtype) < usual:
                self.check(case, dtype)


def _program(case: tuple[Program, bool], dtype: DTypeLike) -> None:
    case[0].check(dtype, jit=case[1])


def _programs(*levels: Any, corners: Sequence[Program] = (), **options: Any) -> Property:
    cases = lambda: st.tuples(strategies.programs(*levels), st.booleans())
    return Property(_program, cases, list(zip(corners, itertools.cycle([True, False]))), **options)


def _corners(kind: str) -> Iterator[Program]:
    """Each loop with all its options on, and the cases that few draws would miss."""
    loop = functools.partial(Program, kind, n=5, keyed=True)
    if kind == "fixed_point":
        yield from (loop(), Program("vmap", loop()))
        return
    yield loop(reverse=True, remat="nested", grad_steps=2)
    yield loop(traced=True, reverse=kind != "while_loop", grad_steps=2)
    yield Program("checkify", loop(n=2, closed=True, remat="offload"))
    yield Program("vmap", loop(n=3, traced=True))
    yield Program("scan", loop(n=3, traced=kind in ("scan", "repeat")), n=3)
    if kind == "while_loop":  # longer than one tape
        yield loop(n=70)


def _without_throw(program: Program) -> Program:
    reverse = program.reverse or program.kind in ("while_loop", "fixed_point")
    body = program.body and _without_throw(program.body)
    return dataclasses.replace(program, reverse=reverse, body=body)


def _layer(case: Any, dtype: DTypeLike) -> None:
    make, depth, options = case
    check_once(make, jnp.linspace(-1, 1, strategies.WIDTH, dtype=dtype), depth, 0, options, None)


def _indices(index: int, dtype: DTypeLike) -> None:
    """An index that is out of range never gives another entry."""
    values = [jnp.full(2, i, dtype) for i in range(3)]
    bank = Bank.of(dict(zip("bca", values, strict=True)))
    get = jax.jit(lambda container, index: container[index])
    unknown = Bank.of({"z": values[0]}).id("z")
    for container, at, inside in (
        (Stack.of(values), index, -3 <= index < 3),
        (bank, index, 0 <= index < 3),
        (bank, bank.id("bca"[index]) if 0 <= index < 3 else unknown, 0 <= index < 3),
    ):
        found = get(container, at)
        if inside:
            assert_close(found, values[index])
        elif not jnp.isnan(found).all():
            raise AssertionError(
                f"Index {index} of a {type(container).__name__} of 3 gave {found}."
            )


def mesh_devices() -> list[Any]:
    """Up to eight of this kind of device, or where there is just one, the CPU's simulated ones."""
    return (jax.devices() if jax.device_count() > 1 else jax.devices("cpu"))[:8]


def _on_a_mesh(case: Any, dtype: DTypeLike) -> None:
    devices = mesh_devices()
    frozen_stack(case[1:], dtype, jax.sharding.Mesh(devices, ("devices",)), case[0])


def _sharded_program(program: Program, dtype: DTypeLike) -> None:
    """Examples that stop at different steps, each on its own device."""
    devices = mesh_devices()
    mesh = jax.sharding.Mesh(devices, ("devices",), (jax.sharding.AxisType.Auto,))
    xs, tags = numbers(0, dtype, len(devices), 3), np.arange(len(devices), dtype=np.int32)
    w, key = numbers(1, dtype, 3), jax.random.key(0)
    run = jax.jit(jax.vmap(lambda x, tag: program.function(True)(x, w, tag, key)))
    actual = run(*jax.device_put((xs, tags), jax.NamedSharding(mesh, jax.P("devices"))))
    expected = [program.function(False)(x, w, tag, key) for x, tag in zip(xs, tags, strict=True)]
    assert_close(jax.device_get(actual), jnp.stack(expected), tolerance(dtype, program.length()))


_optimisers = lambda: st.sampled_from(list(OPTIMISERS))
_freezing = lambda: st.lists(st.booleans(), min_size=1, max_size=5)
_layers = lambda: st.tuples(strategies.makers(), st.integers(1, 5), strategies.loop_options())
_REAL, _SINGLE = DTYPES[:2], DTYPES[:1]

PROPERTIES = {
    **{kind: _programs([kind], corners=list(_corners(kind))) for kind in LOOPS},
    "transforms": _programs(list(TRANSFORMS), list(LOOPS)),
    "nestings": _programs(None, None, None, dtypes=("float32", "float64", "complex64")),
    "export": Property(
        lambda program, _: program.check_export(),
        lambda: strategies.programs(list(LOOPS), None).map(_without_throw),
        [Program("while_loop", Program("scan", traced=True), reverse=True, traced=True)],
        _SINGLE,
    ),
    "layers": Property(_layer, _layers, [(Normalised, 3, {"remat": True})], _REAL),
    "indices": Property(_indices, lambda: st.integers(-5, 5), [3, -1, -4, 2]),
    "shared_weights": Property(
        shared_weights,
        sharings,
        [
            Sharing("plain"),
            Sharing("LSTM", reverse=True),
            Sharing("GRU", "vmap"),
            Sharing("on the left", "jvp"),
            Sharing("tied", "second order", reverse=True),
            Sharing("joined", "vmap", steps=10, stops=True),
        ],
        _REAL,
    ),
    "attention": Property(
        attention,
        attendings,
        [Attending(600, is_causal=True, window=300, mask=(True, False, True, False))],
        (*DTYPES[:3], "float16"),
    ),
    "routing": Property(routing, routings, [Routing([150, 0, 1, 17], 3)], _REAL),
    "training": Property(
        frozen_stack,
        lambda: st.tuples(_optimisers(), _freezing()),
        [("LAMB", [False, True, False, False])],
        _SINGLE,
    ),
    "steps": Property(
        steps,
        lambda: st.tuples(_optimisers(), st.just(4), st.booleans(), st.integers(1, 2)),
        [("AdamW", 4, False, 1), ("AdamW", 1024, False, 1), ("LAMB", 1024, True, 2)],
        _SINGLE,
    ),
    "bank_training": Property(
        masked_run,
        runs,
        [
            Run("rank", 0, "decay", "warm-up", 5),
            Run("name", 3, "two optimisers", "down to 0", 1, noisy=True),
            Run("index", 3, "freeze", "constant", 9, rolled=True),
            Run("leaf number", 20, "freeze", "constant", 12),
        ],
        _SINGLE,
    ),
    "sparse_training": Property(
        sparse_run,
        sparse_runs,
        [
            SparseRun("AdamW", "warm-up", ["aab", "cbc", "aaa", "dde"]),
            SparseRun("AdamW", "constant", ["abababa", "ccccccc"], "a"),
        ],
        _SINGLE,
    ),
    "mesh_loops": Property(
        _sharded_program,
        lambda: strategies.programs(list(LOOPS)),
        [Program("while_loop", n=3, traced=True)],
        _SINGLE,
    ),
    "mesh_training": Property(
        _on_a_mesh,
        lambda: st.tuples(st.booleans(), _optimisers(), _freezing()),
        [(True, "LAMB", [True, False, False])],
        _SINGLE,
    ),
}
