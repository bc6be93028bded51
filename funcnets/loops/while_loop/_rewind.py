"""The way back through a tape: chunk by chunk, and within a chunk, step by step.

A large matrix that all steps share gets no cotangent in each step. Its products' other operands are
residuals, and their cotangents are collected for a chunk. One product for each block of steps then
joins the two.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...tracing import (
    Arrays,
    Aval,
    Sparse,
    batch_max,
    program_of,
    replace,
    sections,
    select,
    stacked_type,
    zeros,
)
from ...tree import choose
from ._tape import Count, Recording, Tape, read_row, where_active, write_row

_BLOCK_STEPS = 8  # in one product for a shared matrix, so that a short loop wastes few rows


class _AtChunk(NamedTuple):
    at: Count
    cotangents: Arrays  # of the moving constants so far, and of the moving state
    of_matrices: Arrays  # the shared matrices' cotangents so far
    recording: Recording


class _AtStep(NamedTuple):
    at: Count  # within its chunk
    cotangents: Arrays
    of_probes: Arrays  # with a row for each step of the chunk


class Rewind:
    """From the cotangents that are `given` for the final state. Under `vmap`, pass `masked`."""

    def __init__(self, tape: Tape, args: Arrays, recording: Recording, given: Sparse, masked: bool):
        self.tape, self.recording, self.masked = tape, recording, masked
        self.consts, self.unvarying = args[: tape.n_consts], tape.unvarying(args)
        self.longest = batch_max(recording.steps)
        self.last_chunk = (self.longest - 1) // tape.chunk

        types = [jax.typeof(x).to_tangent_aval() for x in select(args, tape.moving)]
        given = select(given, tape.moving_state)
        pairs = zip(types, [None] * tape.n_moving_consts + given, strict=True)
        self.final = [zeros(t) if c is None else c for t, c in pairs]

        linear, _ = tape.linearised(self.unvarying, recording.residuals, 0)
        live = _live(linear, [*tape.probe_types, *types], [c is not None for c in given])
        self.live_probes, _, self.live_state = self._by_kind(live)
        self.shared = tape.shared.only(self.live_probes)

    def cotangents(self) -> Arrays:
        """Of the moving arguments."""
        no_sums = [zeros(kind.matrix) for kind in self.shared.types()]
        start = _AtChunk(self.last_chunk, self.final, no_sums, self.recording)
        end = lax.while_loop(_is_left, self._back_a_chunk, start)
        if not self.shared.products:
            return end.cotangents
        moving = self.tape.moving[: self.tape.n_consts]
        matrices = lambda *values: self.shared.matrices(*replace(self.consts, moving, values))
        _, pull = jax.vjp(matrices, *select(self.consts, moving))
        sums, of_state = sections(end.cotangents, self.tape.n_moving_consts)
        return [*map(jnp.add, sums, pull(end.of_matrices)), *of_state]

    def _back_a_chunk(self, now: _AtChunk) -> _AtChunk:
        tape, first = self.tape, now.at * self.tape.chunk
        recording = tape.refilled(self.consts, now.recording, now.at, self.last_chunk, self.masked)
        # Under `vmap`, an example may own fewer rows than were played.
        rows, own = (jnp.minimum(n - first, tape.chunk) for n in (self.longest, recording.steps))
        blank = [zeros(stacked_type(tape.chunk, kind.result)) for kind in self.shared.types()]
        step = functools.partial(self._back_a_step, recording.residuals, own)
        done = lax.while_loop(_is_left, step, _AtStep(rows - 1, now.cotangents, blank))
        add = functools.partial(self._add_block, recording.residuals, done.of_probes, own)
        sums = now.of_matrices and lax.fori_loop(0, -(-rows // _BLOCK_STEPS), add, now.of_matrices)
        return _AtChunk(now.at - 1, done.cotangents, sums, recording)

    def _back_a_step(self, residuals: Arrays, own_rows: Count, now: _AtStep) -> _AtStep:
        sums, of_state = sections(now.cotangents, self.tape.n_moving_consts)
        linear, _ = self.tape.linearised(self.unvarying, residuals, now.at)
        f = lambda *tangents: select(linear(*tangents), self.live_state)
        pull = jax.linear_transpose(f, *map(zeros, self.tape.probe_types), *now.cotangents)
        of_probes, of_consts, of_state = self._by_kind(pull(select(of_state, self.live_state)))
        new = [*map(jnp.add, sums, of_consts), *of_state]
        new = where_active(now.at < own_rows, new, now.cotangents) if self.masked else new
        of_probes = write_row(now.of_probes, now.at, select(of_probes, self.live_probes))
        return _AtStep(now.at - 1, new, of_probes)

    def _add_block(
        self, residuals: Arrays, of_probes: Arrays, own_rows: Count, block: Count, sums: Arrays
    ) -> Arrays:
        def read(row: Count) -> tuple[Arrays, Arrays]:
            _, operands = self.tape.linearised(self.unvarying, residuals, row)
            return select(operands, self.live_probes), read_row(of_probes, row)

        rows = block * _BLOCK_STEPS + jnp.arange(_BLOCK_STEPS, dtype=jnp.int32)
        own = lambda x: choose(rows < own_rows, x, 0)
        operands, cotangents = jax.tree.map(own, jax.vmap(read)(rows))
        products = lambda *matrices: self.shared.for_all_steps(matrices, operands)
        return list(map(jnp.add, sums, jax.linear_transpose(products, *sums)(cotangents)))

    def _by_kind[Item](self, inputs: list[Item]) -> list[list[Item]]:
        """A step's linear function takes the probes, the moving constants and the moving state."""
        return sections(inputs, len(self.tape.probe_types), self.tape.n_moving_consts)


def _live(linear: Callable[..., Arrays], types: list[Aval], live: list[bool]) -> list[bool]:
    """Which inputs ever have a cotangent, given which parts of the final state have.

    A zero for the rest might meet infinity.
    """
    program = program_of(linear, *types)
    while True:
        _, used = program.only(live, effects=True)
        others, state = sections(used[len(used) - len(types) :], len(types) - len(live))
        more = list(map(operator.or_, live, state))
        if more == live:
            return [*others, *live]
        live = more


def _is_left(now: _AtChunk | _AtStep) -> jax.Array:
    return now.at >= 0
