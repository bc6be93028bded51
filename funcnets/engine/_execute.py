"""Runs planned segments on arrays. Nothing here sees a pytree or calls the user's function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike, PyTree

from ..tracing import (
    Arrays,
    Aval,
    Program,
    Remat,
    by_default,
    checkpoint,
    detach,
    sharing_weights,
    without_offloading,
    zeros,
)
from ..tree import is_symbolic
from ._carry import convert
from ._plan import Segment
from ._steps import Step
from ._valid import when


class Branch(NamedTuple):
    """A distinct step. Each carry type in its segment has a slot: it reads one and writes one."""

    program: int
    reads: int
    writes: int


class Piece(NamedTuple):
    """A segment as plain data, which holds none of the user's arrays and can key a cache."""

    branches: tuple[Branch, ...]
    slots: tuple[tuple[Aval, ...], ...]
    order: tuple[int, ...] | None
    length: int
    block: int | None
    detached: bool

    @classmethod
    def of(cls, segment: Segment, number: dict[Step, int]) -> "Piece":
        types = dict.fromkeys(t for step in segment.steps for t in (step.before, step.after))
        slot = {t: i for i, t in enumerate(types)}
        branches = tuple(Branch(number[s], slot[s.before], slot[s.after]) for s in segment.steps)
        slots = tuple(t.types for t in types)
        return cls(branches, slots, segment.order, segment.length, segment.block, segment.detached)


class Layout(NamedTuple):
    pieces: tuple[Piece, ...]
    outputs: tuple[
        tuple[int, DTypeLike | None], ...
    ]  # which arrays of y to collect, and as what dtype
    reverse: bool
    unroll: int


def execute(
    programs: Sequence[Program],
    layout: Layout,
    remat: Remat,
    consts: list[Arrays],
    carry: Arrays,
    xs: Arrays,
    valid: Array | None,
) -> tuple[Arrays, Arrays]:
    length = sum(piece.length for piece in layout.pieces)
    done, collected = 0, []
    for piece in layout.pieces:
        start = length - done - piece.length if layout.reverse else done
        done += piece.length
        own = xs
        if piece.length != length:
            own = [lax.slice_in_dim(x, start, start + piece.length) for x in xs]
        args: Any = consts, carry, own
        if piece.detached:
            args = jax.tree.map(detach, args)
        if remat is False and piece.order is None and not piece.detached:
            carry, ys = _run_sharing_weights(programs, layout, piece, start, *args)
        else:
            own_remat = False if piece.detached else remat
            carry, ys = _run_piece(programs, layout, own_remat, piece, start, *args, valid)
        collected.append(ys)
    in_order = collected[::-1] if layout.reverse else collected
    return carry, [jnp.concatenate(ys) for ys in zip(*in_order, strict=True)]


def _run_sharing_weights(
    programs: Sequence[Program],
    layout: Layout,
    piece: Piece,
    start: int,
    consts: list[Arrays],
    carry: Arrays,
    xs: Arrays,
) -> tuple[Arrays, Arrays]:
    """For equal steps, whose gradient may store what it likes."""
    (branch,) = piece.branches
    given, n = programs[branch.program], len(piece.slots[branch.writes])
    alone = piece._replace(branches=(branch._replace(program=0),))

    def loop(step: Program, consts: Arrays, carry: Arrays, xs: Arrays) -> Arrays:
        added = ((k - n, None) for k in range(len(given.out_types), len(step.out_types)))
        own = layout._replace(outputs=(*layout.outputs, *added))
        carry, ys = _run_piece([step], own, False, alone, start, [consts], carry, xs, None)
        return [*carry, *ys]

    outs = sharing_weights(loop, given, piece.length, consts[branch.program], carry, xs)
    return outs[:n], outs[n:]


def _run_piece(
    programs: Sequence[Program],
    layout: Layout,
    remat: Remat,
    piece: Piece,
    start: int,
    consts: list[Arrays],
    carry: Arrays,
    xs: Arrays,
    valid: Array | None,
) -> tuple[Arrays, Arrays]:
    if valid is not None:  # on a GPU, XLA cannot compile a `cond` that gives an array on the host
        remat = without_offloading(remat)

    def call(branch: Branch, carry: Arrays, x: Arrays, i: Array) -> tuple[Arrays, Arrays]:
        program, args = programs[branch.program], [*consts[branch.program], *carry, *x, i]
        n = len(piece.slots[branch.writes])
        if valid is None:
            out = program(*args)
        else:
            skipped = map(convert, carry, program.out_types)
            out = when(i < valid, program, args, [*skipped, *map(zeros, program.out_types[n:])])
        cast = lambda y, dtype: y if dtype is None else jnp.asarray(y, dtype)
        return out[:n], [cast(out[n + k], dtype) for k, dtype in layout.outputs]

    first = start + piece.length - 1 if layout.reverse else start
    first = jnp.array(first, jnp.int32) if is_symbolic(first) else np.int32(first)
    if piece.length == 1:
        step = checkpoint(functools.partial(call, piece.branches[0]), remat, in_loop=False)
        carry, y = step(carry, [x[0] for x in xs], first)
        return carry, [jnp.expand_dims(array, 0) for array in y]

    def run_branch(branch: Branch, slots: list[Arrays], x: Arrays, i: Array) -> Any:
        slots = list(slots)
        slots[branch.writes], y = call(branch, slots[branch.reads], x, i)
        return slots, y

    branches = [functools.partial(run_branch, branch) for branch in piece.branches]
    in_loop = layout.unroll == 1 and layout.unroll is not True  # which equals 1, but unrolls all
    if piece.order is None:
        order = None
        if remat is False and not piece.detached:
            remat, in_loop = by_default(programs[piece.branches[0].program]), True
        only = checkpoint(branches[0], remat, in_loop)
        choose = lambda _, *args: only(*args)
    else:
        # A switch stores residuals for every branch. Recomputing stores the carry alone: the outer
        # checkpoint drops them from the loop, and the inner ones from the step that is recomputed.
        order = np.array(piece.order[::-1] if layout.reverse else piece.order, np.int32)
        branches = [checkpoint(branch, True, in_loop) for branch in branches]
        choose = checkpoint(lambda k, *args: lax.switch(k, branches, *args), True, in_loop)

    def body(state: tuple[Array, list[Arrays]], inputs: tuple[Array | None, Arrays]) -> Any:
        (i, slots), (k, x) = state, inputs
        slots, y = choose(k, slots, x, i)
        return (i - 1 if layout.reverse else i + 1, slots), y

    slots = [carry, *([zeros(t) for t in types] for types in piece.slots[1:])]
    (_, slots), ys = _scan(body, (first, slots), (order, xs), piece, layout)
    return slots[piece.branches[piece.order[-1] if piece.order else 0].writes], ys


def _scan(body: Callable[..., Any], state: PyTree, xs: PyTree, piece: Piece, layout: Layout) -> Any:
    scan = functools.partial(lax.scan, reverse=layout.reverse)
    if is_symbolic(piece.length):  # which `lax.scan` takes only from an array
        counted = xs, jnp.zeros((piece.length, 0))
        return scan(lambda state, x: body(state, x[0]), state, counted)
    if piece.block is None:
        return scan(body, state, xs, piece.length, unroll=layout.unroll)
    blocks = piece.length // piece.block
    inner = lambda state, xs: scan(body, state, xs, piece.block, unroll=layout.unroll)
    xs = jax.tree.map(lambda x: x.reshape(blocks, piece.block, *x.shape[1:]), xs)
    state, ys = scan(checkpoint(inner, True, in_loop=True), state, xs, blocks)
    return state, [y.reshape(piece.length, *y.shape[2:]) for y in ys]
