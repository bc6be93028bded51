"""Decides how a traced step takes its arrays, and where it puts the new ones."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..loops import Program, size_in_bytes
from ..tree import Skeleton, fingerprint, is_traced, suits_numpy
from . import _rewrite
from ._arrays import Access, Packing, Writes
from ._entries import COPIES_FOR_ONE_ROW

MOST_STEPS, MOST_BYTES = 128, 2**18  # in one call of `fit`, of batches and metrics
FEWEST_PACKED, LARGEST_PACKED = 8, 2**16  # arrays, and bytes in each
Place = tuple[str, int]  # which of the lists that a step is called with, and where in it


class Traced(NamedTuple):
    """A step from `(*held, *state, *data)` to `(*changed, *metrics)`, and in `fit` a flag."""

    program: Program
    held: list[Any]  # what the loss closed over
    n_arrays: int
    changed: list[int]
    metrics: Skeleton
    holds: bool  # a step that is not finite leaves the state as it was

    def identity(self) -> Hashable:
        """Equal for steps that do the same."""
        held = [np.asarray(x) if suits_numpy(x) else id(x) for x in self.held]
        return self.program.identity(), fingerprint((held, self.changed, self.metrics))

    @property
    def types_before(self) -> tuple[Any, ...]:
        return self.program.in_types[len(self.held) :][: self.n_arrays]

    @property
    def types_after(self) -> tuple[Any, ...]:
        new = dict(zip(self.changed, self.program.out_types, strict=False))
        return tuple(itertools.starmap(new.get, enumerate(self.types_before)))

    @property
    def data_types(self) -> tuple[Any, ...]:
        return self.program.in_types[len(self.held) + self.n_arrays :]


class Layout(NamedTuple):
    program: Program
    places: tuple[Place, ...]  # of its inputs
    outputs: tuple[int, ...]  # which arrays of the state its first outputs are
    access: Access
    capacity: int  # how many steps `fit` takes in one call

    def run(self, held: Any, old: Any, read: Any, spare: Any, data: Any) -> tuple[Any, Any]:
        """The changed arrays with the workspace, and the other outputs."""
        changed, _, packing, _, workspace = self.access
        state = dict(zip(changed, old, strict=False))
        if packing:
            state.update(zip(packing.indices, packing.unpack(old[-1]), strict=True))
        old = [state[i] for i in self.outputs]
        lists = {"held": held, "old": old, "read": read, "spare": spare, "data": data}
        outs = self.program(*(lists[name][k] for name, k in self.places))
        state = dict(zip(self.outputs, outs, strict=False))
        packed = [packing.pack([state[i] for i in packing.indices])] if packing else []
        end = len(outs) - len(workspace)
        return [*(state[i] for i in changed), *packed, *outs[end:]], outs[len(old) : end]


def lay_out(
    traced: Traced, arrays: list[Array], data: Sequence[Any], mode: str, donate: bool, lasting: bool
) -> Layout:
    """Without `lasting`, the step is under a transform, which owns the arrays."""
    program, read, places = _needed(traced)
    outputs, n = tuple(traced.changed), len(traced.changed)
    primitives = {eqn.primitive.name for eqn in program.equations()}
    on_device = [x for x in (*arrays, *data) if isinstance(x, jax.Array) and not is_traced(x)]
    platforms = [device.platform for device in {d for x in on_device for d in x.devices()}]
    steady = lasting and traced.types_after == traced.types_before
    on_one_cpu = steady and platforms == ["cpu"]

    capacity = 1
    # Inside a loop, XLA's CPU convolutions are many times slower.
    if traced.holds and steady and len(platforms) == 1 and "conv_general_dilated" not in primitives:
        capacity = _capacity([*traced.data_types, *program.out_types[n:]])
    rewrites = on_one_cpu and n > 0 and capacity == 1 and _rewrite.has_large_loop(program)

    writes: Writes = "new"
    # A step that can raise would take the last good state down with it.
    safe = traced.holds and not any("callback" in name for name in primitives)
    if steady and (safe or (mode == "step" and donate)):
        writes = "old"
    elif rewrites or (on_one_cpu and size_in_bytes(program.out_types[:n]) >= _rewrite.LARGE_BYTES):
        writes, program = "spare", program.taking_also(program.out_types[:n])
        places += tuple(("spare", k) for k in range(n))

    workspace = ()
    if rewrites:
        program = _rewrite.update_in_loops(program, _replaces(program, places, writes))
        program, workspace = _rewrite.with_workspace(program)
        places += tuple(("spare", k) for k in range(-len(workspace), 0))

    packing = None
    if on_one_cpu and mode == "step" and writes != "spare" and not workspace:
        packing = _packing(outputs, traced.types_before, on_device)
    changed = tuple(sorted(set(outputs).difference(packing.indices if packing else ())))
    access = Access(changed, read, packing, writes, workspace)
    return Layout(program, places, outputs, access, capacity)


def _needed(traced: Traced) -> tuple[Program, tuple[int, ...], tuple[Place, ...]]:
    """The step without what is unused, the arrays that it only reads, and its inputs' places."""
    program, taken = traced.program.only([True] * len(traced.program.out_types), True)
    used = itertools.compress(range(traced.n_arrays), taken[len(traced.held) :])
    read = tuple(sorted(set(used).difference(traced.changed)))
    state = {i: ("old", k) for k, i in enumerate(traced.changed)}
    state |= {i: ("read", k) for k, i in enumerate(read)}
    places = [
        *(("held", k) for k in range(len(traced.held))),
        *map(state.get, range(traced.n_arrays)),
        *(("data", k) for k in range(len(traced.data_types))),
    ]
    return program, read, tuple(filter(None, itertools.compress(places, taken)))


def _replaces(program: Program, places: Sequence[Place], writes: Writes) -> dict[int, int]:
    """For the outputs that XLA writes quickly row by row, the input that each goes over."""
    if writes == "old" and COPIES_FOR_ONE_ROW:
        return {}
    inputs = {k: j for j, (name, k) in enumerate(places) if name == writes}
    return {k: j for k, j in inputs.items() if program.in_types[j].dtype.itemsize >= 4}


def _packing(changed: Sequence[int], types: Sequence[Any], arrays: list[Array]) -> Packing | None:
    is_small = lambda t: size_in_bytes([t]) <= LARGEST_PACKED
    plain = (i for i in changed if types[i].dtype == jnp.float32 and not types[i].weak_type)
    small = tuple(i for i in plain if is_small(types[i]))
    if len(small) < max(FEWEST_PACKED, 0.75 * len(changed)):  # then calling costs little
        return None
    if any(x.committed for x in arrays):  # unpacked arrays land on the default device
        return None
    return Packing(small, tuple(types[i].shape for i in small))


def _capacity(per_step: Sequence[Any]) -> int:
    """The types alone decide, so that runs are repeatable."""
    if any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in per_step):
        return 1
    return max(1, min(MOST_STEPS, MOST_BYTES // size_in_bytes(per_step)))
