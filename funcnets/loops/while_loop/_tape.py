"""Reverse mode for a loop whose length is known only once it has run.

Going back through a step needs its *residuals*: what its derivative keeps from the forward pass.
Room for those of every step would follow the cap, however early the loop stops. So the tape has
room for one *chunk* of up to 64 steps, and for *snapshots* of the state before some chunks. Going
back, each earlier chunk is played again from a snapshot, which refills the residuals.

The snapshots share a few slots. Write a chunk's number in base 32: its slot is the place and the
value of its lowest digit that is not zero. In base 10, after chunk 234 the slots would hold

    0, 100, 200;   140, ..., 190, 210, 220, 230;   225, ..., 229, 231, ..., 234

Chunks 234 down to 230 each start from their own snapshot. For 229, the tape plays from 220 on,
which writes the snapshots of 221 to 229 on the way; for 199, from 100 on. It holds that:

- When the way back reaches a chunk, the snapshot that `_Slots.start_for` names is whole.
- Memory is one chunk's residuals, and 31 states for each digit of the cap.
- A loop of up to `32 ** d` chunks is played `d` more times, and one of a single chunk never.
- Under `vmap`, all examples play as long as the longest, and `masked` holds the others still.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from ...tracing import (
    Arrays,
    Program,
    SharedWeights,
    batch_max,
    replace,
    sections,
    select,
    size_in_bytes,
    stacked_type,
    trace,
    zeros,
)
from ...tree import choose, is_symbolic

_BASE = 32
_CHUNK_STEPS = 64  # longer chunks replay less, but every call clears a whole chunk
_CHUNK_BYTES = 2**26
_DEVICE = jax.memory.Space.Device

Count = Int[Array, ""]


def goes_on[Item](state: Sequence[Item]) -> Item:
    """A loop's state starts with its condition."""
    return state[0]


class Recording(NamedTuple):
    steps: Count
    residuals: Arrays  # of the last chunk that was played, with a row for each step
    snapshots: Arrays  # the state before some chunks, with a row for each slot


class _Playing(NamedTuple):
    at: Count  # a chunk, or within a chunk, a step
    state: Arrays
    recording: Recording


class Tape:
    """For a step from `(*consts, *state)` to the state, of whose arguments some are `moving`."""

    def __init__(self, step: Program, n_consts: int, cap: int, moving: Sequence[bool]):
        self.moving, self.n_consts, self.n_state = tuple(moving), n_consts, len(step.out_types)
        moving_consts, self.moving_state = sections(moving, n_consts)
        self.n_moving_consts = sum(moving_consts)

        shared = SharedWeights.find(step, n_consts, min(cap, _CHUNK_STEPS))
        self.shared = shared = shared.only(shared.reached(moving))
        self.probe_types = [kind.result for kind in shared.types()]

        def with_residuals(*args: Array) -> tuple[Arrays, Any]:
            matrices, probes = shared.matrices(*args[:n_consts]), map(zeros, self.probe_types)

            def f(*arrays: Array) -> tuple[Arrays, tuple[Arrays, Arrays]]:
                probes, values = sections(arrays, len(matrices))
                state, operands = shared.probed(matrices, probes, replace(args, moving, values))
                return select(state, self.moving_state), (state, operands)

            moved = *probes, *select(args, moving)
            _, linear, (state, operands) = jax.linearize(f, *moved, has_aux=True)
            residuals, treedef = jax.tree.flatten((linear, operands))
            # A chunk is small, so it stays on the device even if a remat policy would offload it.
            spaces = [jax.typeof(x).memory_space for x in residuals]
            return [*state, *(_in_space(x, _DEVICE) for x in residuals)], (treedef, spaces)

        self._forward, self._held, (self._linear, self._spaces) = trace(
            with_residuals, *step.in_types
        )
        from_state = [False] * (len(self._held) + n_consts) + [True] * self.n_state
        # Residuals that no step changes, such as weights, stay off the tape.
        _, self._varies = sections(self._forward.reached(from_state), self.n_state)
        residual_types = select(self._forward.out_types[self.n_state :], self._varies)
        size = size_in_bytes([*residual_types, *self.probe_types])
        most_steps = _CHUNK_STEPS // 8 if is_symbolic(size) else _CHUNK_BYTES // max(size, 1)
        self.chunk = max(1, min(cap, _CHUNK_STEPS, most_steps))
        self._slots = _Slots(math.ceil(cap / self.chunk))
        self._residual_types = [stacked_type(self.chunk, t) for t in residual_types]
        n_slots = self._slots.count()
        self._snapshot_types = [stacked_type(n_slots, t) for t in step.out_types if n_slots]
        recorded = [jax.typeof(np.int32(0)), *self._residual_types, *self._snapshot_types]
        self.n_recorded, self.out_types = len(recorded), [*step.out_types, *recorded]

    def recording(self, flat: Arrays) -> Recording:
        (steps,), residuals, snapshots = sections(flat, 1, len(self._residual_types))
        return Recording(steps, residuals, snapshots)

    def record(self, *args: Array, masked: bool = False) -> Arrays:
        """The final state, and the recording's arrays. Under `vmap`, pass `masked`."""
        consts, state = sections(args, self.n_consts)
        zero, blank = jnp.int32(0), lambda types: list(map(zeros, types))
        recording = Recording(zero, blank(self._residual_types), blank(self._snapshot_types))
        end = self._play(consts, _Playing(zero, state, recording), None, masked)
        return [*end.state, *jax.tree.leaves(end.recording)]

    def unvarying(self, args: Arrays) -> Arrays:
        """A step's residuals, for the sake of those that are not on the tape."""
        return self._step(args)[1]

    def linearised(
        self, unvarying: Arrays, residuals: Arrays, row: Count | int
    ) -> tuple[Callable[..., Arrays], Arrays]:
        """A step's linear function, and its operands for the shared matrices."""
        residuals = replace(unvarying, self._varies, read_row(residuals, row))
        return self._linear.unflatten(map(_in_space, residuals, self._spaces))

    def refilled(
        self, consts: Arrays, recording: Recording, chunk: Count, last_chunk: Count, masked: bool
    ) -> Recording:
        """With the residuals of this chunk, when the way back has reached it."""
        if not recording.snapshots:
            return recording
        # The last chunk's residuals are still on the tape.
        start = jnp.where(chunk == last_chunk, chunk + 1, self._slots.start_for(chunk))
        state = read_row(recording.snapshots, self._slots.of(start))
        played = self._play(consts, _Playing(start, state, recording), chunk + 1, masked)
        return played.recording._replace(steps=recording.steps)

    def _step(self, args: Arrays) -> list[Arrays]:
        """The next state, and all the step's residuals."""
        return sections(self._forward(*self._held, *args), self.n_state)

    def _play(self, consts: Arrays, start: _Playing, end: Count | None, masked: bool) -> _Playing:
        """Runs up to chunk `end`, or until the loop stops, and writes the tape."""
        runs = lambda now: batch_max(goes_on(now.state))

        def step(now: _Playing) -> _Playing:
            active, tape = goes_on(now.state), now.recording
            state, residuals = self._step([*consts, *now.state])
            residuals = write_row(tape.residuals, now.at, select(residuals, self._varies))
            tape = Recording(tape.steps + active.astype(jnp.int32), residuals, tape.snapshots)
            return _Playing(
                now.at + 1, where_active(active, state, now.state) if masked else state, tape
            )

        def chunk(now: _Playing) -> _Playing:
            snapshots = now.recording.snapshots
            snapshots = snapshots and write_row(snapshots, self._slots.of(now.at), now.state)
            first = _Playing(jnp.int32(0), now.state, now.recording._replace(snapshots=[]))
            done = lax.while_loop(lambda now: runs(now) & (now.at < self.chunk), step, first)
            return _Playing(now.at + 1, done.state, done.recording._replace(snapshots=snapshots))

        return lax.while_loop(runs if end is None else lambda now: now.at < end, chunk, start)


class _Slots:
    """Where the snapshots of a loop of at most this many chunks go."""

    def __init__(self, chunks: int):
        self.chunks, self.powers = chunks, [_BASE**d for d in range(8) if _BASE**d < chunks]

    def count(self) -> int:
        if not self.powers:  # one chunk is never replayed
            return 0
        *lower, highest = self.powers
        return len(lower) * (_BASE - 1) + math.ceil(self.chunks / highest)

    def of(self, chunk: Count) -> Count:
        place, power = self._lowest_digit(chunk)
        digit = chunk // power % _BASE
        return jnp.where(chunk == 0, 0, place * (_BASE - 1) + digit)

    def start_for(self, chunk: Count) -> Count:
        """The nearest chunk whose snapshot is whole, when the way back reaches this one."""
        _, power = self._lowest_digit(chunk + 1)
        return chunk + 1 - power

    def _lowest_digit(self, chunk: Count) -> tuple[Count, Count]:
        """The place of the lowest digit that is not zero, and that place's power."""
        place, power = jnp.int32(0), jnp.int32(1)
        for higher in self.powers[1:]:
            divides = chunk % higher == 0
            place, power = place + divides.astype(jnp.int32), jnp.where(divides, higher, power)
        return place, power


def where_active(active: Array, new: Arrays, old: Arrays) -> Arrays:
    """Under `vmap`, the examples that have stopped wait for the rest."""
    return [choose(active, *pair) for pair in zip(new, old, strict=True)]


def _in_space(x: Array, space: Any) -> Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def read_row(buffers: Arrays, row: Count | int) -> Arrays:
    options = {"keepdims": False, "allow_negative_indices": False}
    return [lax.dynamic_index_in_dim(buffer, row, 0, **options) for buffer in buffers]


def write_row(buffers: Arrays, row: Count, values: Arrays) -> Arrays:
    return [
        lax.dynamic_update_slice_in_dim(buffer, x[None], row, 0, allow_negative_indices=False)
        for buffer, x in zip(buffers, values, strict=True)
    ]
