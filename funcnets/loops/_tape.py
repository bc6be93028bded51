"""Reverse mode for a loop whose length is known only once it has run.

The tape holds the residuals of one chunk of steps, and the state at the start of some chunks. Going
back, each earlier chunk is replayed from a saved state. Chunk numbers are read in base 32, and a
state's slot is its number's lowest digit that is not zero. So there are 31 slots per digit, and a
loop of `32 ** d` chunks is replayed `d` times, whatever its cap.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import unmapped_aval
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from ..tree import choose
from ._op import Arrays, Sparse, batch_max, replace, select, zeros
from ._program import Program, size_in_bytes, trace

_BASE = 32
_CHUNK_STEPS = 64  # longer chunks replay less, but every call clears a whole chunk
_CHUNK_BYTES = 2**26


class Tape:
    def __init__(self, step: Program, n_consts: int, cap: int, moving: Sequence[bool]):
        self.moving, self.n_consts, self.state_types = tuple(moving), n_consts, step.out_types

        def linearised(*args: Array) -> tuple[Arrays, Any]:
            def f(*values: Array) -> tuple[Arrays, Arrays]:
                state = step(*replace(args, moving, values))
                return select(state, moving[n_consts:]), state

            _, linear, state = jax.linearize(f, *select(args, moving), has_aux=True)
            residuals, treedef = jax.tree.flatten(linear)
            return [*state, *residuals], treedef

        self.forward, self.consts, self.linear = trace(linearised, *step.in_types)
        n_state = len(self.state_types)
        from_state = [False] * (len(self.consts) + n_consts) + [True] * n_state
        # Residuals that no step changes, such as weights, stay off the tape.
        self.varies = self.forward.reached(from_state)[n_state:]
        residual_types = select(self.forward.out_types[n_state:], self.varies)
        size = size_in_bytes(residual_types)
        self.chunk = max(1, min(cap, _CHUNK_STEPS, _CHUNK_BYTES // max(size, 1)))
        chunks = -(-cap // self.chunk)
        self.powers = [_BASE**d for d in range(8) if _BASE**d < chunks]
        slots = (
            (len(self.powers) - 1) * (_BASE - 1) + -(-chunks // self.powers[-1])
            if self.powers
            else 0
        )
        self.residual_types = [unmapped_aval(self.chunk, 0, t) for t in residual_types]
        self.saved_types = [unmapped_aval(slots, 0, t) for t in self.state_types] if slots else []
        steps = jax.typeof(np.int32(0))
        self.out_types = [*self.state_types, steps, *self.residual_types, *self.saved_types]

    def record(self, *args: Array, masked: bool = False) -> Arrays:
        """The final state, the number of steps, and the tape. Under `vmap`, pass `masked`."""
        consts, state = list(args[: self.n_consts]), list(args[self.n_consts :])
        tape = (list(map(zeros, t)) for t in (self.residual_types, self.saved_types))
        state, steps, residuals, saved = self._play(consts, state, 0, None, *tape, masked=masked)
        return [*state, steps, *residuals, *saved]

    def rewind(self, args: Arrays, tape: Arrays, cotangents: Sparse, masked: bool) -> Arrays:
        """The cotangents of the moving arguments, given those of the final state."""
        n, n_state, n_residuals = self.n_consts, len(self.state_types), len(self.residual_types)
        steps, residuals, saved = tape[0], tape[1 : 1 + n_residuals], tape[1 + n_residuals :]
        constant = self.forward(*self.consts, *args)[n_state:]
        linear = lambda varying: self.linear.unflatten(replace(constant, self.varies, varying))
        types = [jax.typeof(x).to_tangent_aval() for x in select(args, self.moving)]
        n_sums, cotangents = sum(self.moving[:n]), select(cotangents, self.moving[n:])
        live = _live(linear(_read(residuals, 0)), types, [c is not None for c in cotangents])
        longest = batch_max(steps)
        last = (longest - 1) // self.chunk

        def back(chunk: Array, k: Array, residuals: Arrays, pulled: Arrays) -> Arrays:
            f = lambda *tangents: select(linear(_read(residuals, k))(*tangents), live)
            new = jax.linear_transpose(f, *pulled)(select(pulled[n_sums:], live))
            new = [*map(jnp.add, pulled[:n_sums], new), *new[n_sums:]]
            return _keep(chunk * self.chunk + k < steps, new, pulled) if masked else new

        def back_chunk(carry: tuple[Array, Arrays, Arrays, Arrays]) -> Any:
            chunk, pulled, residuals, saved = carry
            if self.powers:
                # The last chunk's residuals are still on the tape.
                first = chunk + 1 - jnp.where(chunk == last, 0, self._lowest_digit(chunk + 1)[1])
                state = _read(saved, self._slot(first))
                *_, residuals, saved = self._play(
                    args[:n], state, first, chunk + 1, residuals, saved, masked=masked
                )
            top = jnp.minimum(longest - chunk * self.chunk, self.chunk) - 1
            body = lambda c: (c[0] - 1, back(chunk, c[0], residuals, c[1]))
            return chunk - 1, lax.while_loop(_counting, body, (top, pulled))[1], residuals, saved

        given = zip(types, [None] * n_sums + cotangents, strict=True)
        pulled = [zeros(t) if c is None else c for t, c in given]
        return lax.while_loop(_counting, back_chunk, (last, pulled, residuals, saved))[1]

    def _play(
        self, consts: Arrays, state: Arrays, first: Any, end: Any, *tape: Arrays, masked: bool
    ) -> Any:
        """Runs from chunk `first`, to chunk `end` or until the loop stops, and writes the tape."""

        def step(carry: Any) -> Any:
            k, state, steps, residuals = carry
            out = self.forward(*self.consts, *consts, *state)
            residuals = _write(residuals, k, select(out[len(state) :], self.varies))
            new = _keep(state[0], out, state) if masked else out[: len(state)]
            return k + 1, new, steps + state[0].astype(jnp.int32), residuals

        def play_chunk(carry: Any) -> Any:
            chunk, state, steps, residuals, saved = carry
            saved = saved and _write(saved, self._slot(chunk), state)
            more = lambda carry: batch_max(carry[1][0]) & (carry[0] < self.chunk)
            return (
                chunk + 1,
                *lax.while_loop(more, step, (zero, state, steps, residuals))[1:],
                saved,
            )

        zero = jnp.int32(0)
        more = lambda carry: batch_max(carry[1][0]) if end is None else carry[0] < end
        return lax.while_loop(more, play_chunk, (zero + first, state, zero, *tape))[1:]

    def _lowest_digit(self, chunk: Array) -> tuple[Array, Array]:
        """The place of the lowest digit that is not zero, and that place's power."""
        place, power = jnp.int32(0), jnp.int32(1)
        for higher in self.powers[1:]:
            divides = chunk % higher == 0
            place, power = place + divides.astype(jnp.int32), jnp.where(divides, higher, power)
        return place, power

    def _slot(self, chunk: Array) -> Array:
        place, power = self._lowest_digit(chunk)
        digit = chunk // power % _BASE
        return jnp.where(chunk == 0, 0, place * (_BASE - 1) + digit)


def _live(linear: Any, types: list[Any], live: list[bool]) -> list[bool]:
    """Which parts of the state ever have a cotangent. A zero for the rest might meet infinity."""
    jaxpr = trace(lambda *tangents: (linear(*tangents), None), *types)[0].jaxpr
    while True:
        used = dce_jaxpr(jaxpr, live)[1][len(jaxpr.invars) - len(live) :]
        more = [a or b for a, b in zip(live, used, strict=True)]
        if more == live:
            return live
        live = more


def _keep(active: Array, new: Arrays, old: Arrays) -> Arrays:
    """Under `vmap`, the examples that have stopped wait for the rest."""
    return [choose(active, *pair) for pair in zip(new, old, strict=False)]


def _counting(carry: tuple[Any, ...]) -> Array:
    return carry[0] >= 0


def _read(buffers: Arrays, i: Any) -> Arrays:
    return [
        lax.dynamic_index_in_dim(b, i, keepdims=False, allow_negative_indices=False)
        for b in buffers
    ]


def _write(buffers: Arrays, i: Any, values: Arrays) -> Arrays:
    put = lambda b, x: lax.dynamic_update_slice_in_dim(
        b, x[None], i, 0, allow_negative_indices=False
    )
    return list(map(put, buffers, values))
