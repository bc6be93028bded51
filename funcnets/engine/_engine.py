"""The engine under every loop: trace the steps, plan the segments, run them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import DTypeLike, PRNGKeyArray, PyTree

from ..tracing import Arrays, Remat, as_array, check_no_manual_axes, compile_once, slicing_late
from ..tree import fingerprint, first_difference, is_symbolic, show_path
from ._carry import convert
from ._checkify import safe_to_remat
from ._execute import Layout, Piece, execute
from ._failure import as_steps, spoil_outside
from ._keys import key_at
from ._options import check_options, check_unrolled
from ._patches import find_patches
from ._plan import Segment, plan
from ._steps import Body, Step, StepRun, trace_runs
from ._valid import PADDED_REMAT
from ._xs import Inputs

_ANY_LENGTH = 2**30  # stands for a symbolic one while the steps are traced


class Unstackable(TypeError):
    """The steps' outputs differ in structure or shape."""


def with_keys(f: Callable[..., object], key: PRNGKeyArray | None) -> Callable[..., Any]:
    """`f` as a function of its arguments and the step's position, from which its key is made."""

    def keyed(*given: PyTree) -> PyTree:
        *args, i = given
        return f(*args) if key is None else f(*args, key=key_at(key, i))

    return keyed


def run_loop(
    body: Body,
    init: PyTree,
    inputs: Inputs,
    *,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
    detached_steps: int = 0,
    valid: Any = None,
) -> tuple[PyTree, PyTree]:
    """Returns the last carry, and the steps' outputs with a leading axis on every array."""
    check_options(remat, unroll)
    if inputs.blank and inputs.length == 0:
        return init, None
    is_open = is_symbolic(inputs.length)
    check_unrolled(unroll, _ANY_LENGTH if is_open else inputs.length)
    padded = valid is not None
    if padded:
        valid, remat = as_steps(valid, "valid", inputs.length), remat or PADDED_REMAT
        check_no_manual_axes([valid], "`valid=`")
    follow = _trace_one_run if is_open else trace_runs
    carry, runs = follow(body, init, inputs, reverse, padded)
    number = {step: i for i, step in enumerate(dict(runs))}
    steps, (last, _) = list(number), runs[-1]
    if inputs.length == 0:
        return init, last.y.fill(jnp.zeros((0, *t.shape), t.dtype) for t in last.y_types)

    dtypes = _output_dtypes(steps)
    # An output that is just the step's input, like most of an updated layer, needs no copy.
    forwards = [
        sources[0] if len(set(sources)) == 1 and not padded else None
        for sources in zip(*(step.forwards for step in steps), strict=True)
    ]
    programs, patches = [step.program for step in steps], {}
    if not padded:
        programs, patches = find_patches(steps, len(inputs.arrays))
    programs, unsliced = zip(*(slicing_late(p, inputs.arrays) for p in programs), strict=True)
    programs = list(map(safe_to_remat, programs))
    whole = [k for k, source in enumerate(forwards) if source is None and k not in patches]
    outputs = [(k, dtypes[k]) for k in whole] + [
        (k, None) for p in patches.values() for k in p.parts
    ]
    segments = (
        [Segment((last,), None, inputs.length, None, False)]
        if is_open
        else plan(runs, remat == "nested", detached_steps)
    )
    pieces = [Piece.of(segment, number) for segment in segments]
    layout = Layout(tuple(pieces), tuple(outputs), bool(reverse), unroll)

    def loop(consts: Any, carry: PyTree, xs: PyTree, valid: Any) -> Any:
        consts = [[*(xs[j] for j in js), *own] for js, own in zip(unsliced, consts, strict=True)]
        carry, ys = execute(programs, layout, remat, consts, carry, xs, valid)
        ys = dict(zip(dict(outputs), ys, strict=True))
        patched = {k: p.apply(xs[p.source], *map(ys.pop, p.parts)) for k, p in patches.items()}
        return carry, ys | patched

    args = [step.consts for step in steps], carry, inputs.arrays, valid
    places = tuple((k, patch.source, patch.parts) for k, patch in patches.items())
    settings = layout, places, unsliced, fingerprint((remat, unroll))  # `layout` has True == 1
    carry, ys = compile_once(loop, programs, settings, args)(*args)
    if padded:
        carry, ys = spoil_outside((carry, ys), valid, "valid", inputs.length)
    ys = [ys[k] if j is None else as_array(inputs.arrays[j]) for k, j in enumerate(forwards)]
    return last.after.skeleton.fill(carry), last.y.fill(ys)


def _trace_one_run(
    body: Body, init: PyTree, inputs: Inputs, reverse: bool, padded: bool
) -> tuple[Arrays, list[StepRun]]:
    """A symbolic length cannot be cut. So weak types settle beforehand, as in `lax.scan`."""
    inputs = dataclasses.replace(inputs, length=_ANY_LENGTH)
    carry, runs = trace_runs(body, init, inputs, reverse, optional=True)
    (first, _), (last, _) = runs[0], runs[-1]
    if not all(
        a == b or a.weak_type for a, b in zip(first.before.types, last.after.types, strict=True)
    ):
        raise TypeError(
            "The loop's length is symbolic, but its carry changes dtype in the first step. Give "
            "`init` the dtypes that a step returns."
        )
    return list(map(convert, carry, last.before.types)), runs[-1:]


def _output_dtypes(steps: list[Step]) -> list[DTypeLike | None]:
    """For each array of y, the dtype that stacking promotes it to. None where all steps agree."""
    for step in steps[1:]:
        # Shapes and structure must agree. Any dtype will do, so all are shown as one.
        if found := first_difference(steps[0].y_outline("array"), step.y_outline("array")):
            raise Unstackable(
                f"The steps' outputs cannot stack: {show_path('y', found.path)} is {found.left} in "
                f"one step but {found.right} in another. Give every step's `y` one structure and "
                "shape, or use `fn.fold` if you need only the carry."
            )
    stacked = lambda *ys: jnp.stack(ys)
    return [
        jax.eval_shape(stacked, *types).dtype if len({t.dtype for t in types}) > 1 else None
        for types in zip(*(step.y_types for step in steps), strict=True)
    ]
