"""Compiles steps on a trainer's flat arrays. Flattening modules costs more than a small step."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ..containers import banks_in
from ..loops import Program, compile_once, is_staging, trace
from ..tree import Skeleton, is_traced, outline, split
from . import _explain, _mesh, _step
from ._batch import Batch, Batches

# "fit" also tells whether a step is finite. The last two change nothing.
Mode = Literal["step", "fit", "inference", "training"]
MOST_STEPS, MOST_BYTES = 128, 2**18  # in one call of `fit`, of batches and metrics


class Compiled(NamedTuple):
    """`call(changed, read, data)` gives the changed arrays anew, and then the metrics' arrays.

    In `fit` it takes a count too, and then returns how many steps it took. With a `capacity` above
    one, its data and metrics have a leading axis of that length.
    """

    call: Callable[..., Any]
    changed: list[int]
    read: list[int]  # and not changed
    metrics: Skeleton
    types: int  # of the state afterwards
    donates: frozenset[int]
    capacity: int
    data_types: Sequence[Any]


class Setup:
    """What all the trainers of one run share: everything but the arrays."""

    def __init__(
        self,
        method: _step.Method,
        state: _step.State,
        mesh: Mesh | None,
        donate: bool,
        explain: bool,
    ):
        arrays, self.state = split(state)
        self.method, self.mesh, self.donate, self.explain = method, mesh, donate, explain
        self.shardings = [_mesh.sharding_on(mesh, x) for x in arrays] if mesh else None
        self.batches = Batches(banks_in(state.model))
        self.files: set[Any] = set()
        self._compiled: dict[Hashable, Compiled] = {}
        self._types: dict[Hashable, int] = {}

    def number(self, types: Any) -> int:
        """A short name for the types of the state's arrays, which is quick to look up."""
        return self._types.setdefault(tuple(types), len(self._types))

    def read(self, arguments: tuple[Any, ...]) -> Batch:
        batch = self.batches.read(arguments)
        if self.mesh is None:
            return batch
        return batch.with_data([_mesh.place_batch(x, self.mesh) for x in batch.data])

    def compiled(self, mode: Mode, arrays: list[Array], types: int, batch: Batch) -> Compiled:
        signature = mode, types, batch.kind
        if found := self._compiled.get(signature):
            return found
        with _mesh.within(self.mesh):
            program, held, metrics = trace(
                functools.partial(self._flat, mode, batch), arrays, batch.data
            )
        lasting = not (is_staging() or is_traced(*held, *arrays, *batch.data))
        found = self._compile(mode, program, held, metrics, arrays, types, batch)
        if lasting:
            self._compiled[signature] = found
        return found

    def _flat(
        self, mode: Mode, batch: Batch, arrays: list[Array], data: Any
    ) -> tuple[list[Array], Any]:
        state, guard = self.state.fill(arrays), None
        if mode in ("step", "fit"):
            state, metrics, guard = _step.update(
                self.method, state, batch.fill(data), mode == "fit"
            )
        else:
            metrics = _step.evaluate(self.method, state, batch.fill(data), mode == "inference")
        new, (outs, skeleton) = split(state)[0], split(metrics)
        changed = [i for i, x in enumerate(new) if x is not arrays[i]]
        if self.mesh and self.shardings:
            new = list(map(_mesh.put, new, self.shardings))
            outs = [_mesh.put(x, jax.NamedSharding(self.mesh, jax.P())) for x in outs]
        outs = outs if guard is None else [*outs, guard.finite]
        return [*(new[i] for i in changed), *outs], (changed, skeleton, bool(guard and guard.holds))

    def _compile(
        self,
        mode: Mode,
        traced: Program,
        held: list[Any],
        found: Any,
        arrays: list[Array],
        types: int,
        batch: Batch,
    ) -> Compiled:
        (changed, metrics, holds), first, last = found, len(held), len(held) + len(arrays)
        program, taken = traced.only([True] * len(traced.out_types), True)
        read = sorted({i for i in range(len(arrays)) if taken[first + i]}.difference(changed))
        after = dict(enumerate(traced.in_types[first:last]))
        after |= zip(changed, program.out_types, strict=False)
        new_types = self.number(after.values())
        # Where each input of the program is among (held, changed, read, data).
        order = [*range(first), *(first + i for i in changed + read), *range(last, len(taken))]
        places = tuple(
            place for i, place in sorted(zip(order, range(len(order)), strict=True)) if taken[i]
        )
        primitives = {eqn.primitive.name for eqn in program.equations()}
        data_types = traced.in_types[last:]
        # A step that can raise would take the last good state down with it.
        safe = holds and not any("callback" in name for name in primitives)
        donates = new_types == types and (safe or (mode == "step" and self.donate))
        capacity = 1
        # Inside a loop, XLA's CPU convolutions are many times slower.
        if holds and new_types == types and "conv_general_dilated" not in primitives:
            capacity = _capacity(
                arrays, batch.data, [*data_types, *program.out_types[len(changed) :]]
            )
        run = functools.partial(_run, program, places)
        if mode == "fit":
            run = functools.partial(_run_many, run, capacity)
        settings = mode, places, donates, capacity
        options = {"donate_argnums": 1} if donates else {}
        call = compile_once(run, [program], settings, (held, arrays, batch.data), **options)
        if self.explain:
            shown = {"model": self.state.fill(arrays).model, "batch": batch.fill(batch.data)}
            _explain.report(call, mode, outline(shown))
        held = [
            jax.device_put(x) if isinstance(x, np.ndarray) and not self.mesh else x for x in held
        ]
        call = functools.partial(call, held)
        if self.mesh:
            call = functools.partial(_call_within, self.mesh, call)
        donated = frozenset(
            changed if donates and not is_traced(*held, *arrays, *batch.data) else ()
        )
        return Compiled(call, changed, read, metrics, new_types, donated, capacity, data_types)


def _call_within(mesh: Mesh, call: Callable[..., Any], *args: Any) -> Any:
    with _mesh.within(mesh):
        return call(*args)


def _run(
    program: Program, places: Sequence[int], *groups: Sequence[Any]
) -> tuple[list[Array], list[Array]]:
    inputs = [x for group in groups for x in group]
    outs, n = program(*(inputs[i] for i in places)), len(groups[1])
    return outs[:n], outs[n:]


def _run_many(
    run: Callable[..., Any],
    capacity: int,
    held: Any,
    changed: Any,
    read: Any,
    data: Any,
    count: Any,
) -> tuple[list[Array], list[Array], Array]:
    """Takes `count` steps, or stops at the first that is not finite."""
    if capacity == 1:
        changed, (*metrics, finite) = run(held, changed, read, data)
        return changed, metrics, finite.astype(jnp.int32)

    def one(changed: Any, i: Any) -> Any:
        return run(
            held, changed, read, [jax.lax.dynamic_index_in_dim(x, i, keepdims=False) for x in data]
        )

    def step(carry: Any) -> Any:
        changed, history, done, _ = carry
        changed, (*metrics, finite) = one(changed, done)
        history = [
            jax.lax.dynamic_update_index_in_dim(*pair, done, 0)
            for pair in zip(history, metrics, strict=True)
        ]
        return changed, history, done + finite, finite

    blank = [
        jnp.zeros((capacity, *x.shape), x.dtype) for x in jax.eval_shape(one, changed, 0)[1][:-1]
    ]
    start = changed, blank, jnp.int32(0), jnp.array(True)
    return jax.lax.while_loop(lambda carry: carry[3] & (carry[2] < count), step, start)[:3]


def _capacity(arrays: Sequence[Any], data: Sequence[Any], per_step: Sequence[Any]) -> int:
    """How many steps to take in one call. The types alone decide, so runs are repeatable."""
    spread = any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in (*arrays, *data))
    if spread or any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in per_step):
        return 1
    size = sum(math.prod(t.shape) * t.dtype.itemsize for t in per_step)
    return max(1, min(MOST_STEPS, MOST_BYTES // size))
