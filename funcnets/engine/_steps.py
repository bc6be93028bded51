"""Traces a loop's body: once for each distinct static value and carry type that it meets."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Int, PyTree

from ..tracing import Aval, Program, makes_ref, refuse_derivative, sliced_type, trace
from ..tree import ArrayType, Skeleton, split
from ._carry import (
    CarryType,
    check_optional,
    check_pytree,
    check_shapes,
    convert,
    keep_arrays,
    never_settles,
    promote_numbers,
    split_carry,
    stack_numbers,
)
from ._options import MAX_DISTINCT_STEPS, MAX_LOOP_NESTING, too_many_steps
from ._xs import Inputs

# (carry, x, position) -> (carry, y)
Body = Callable[[PyTree, PyTree, Int[Array, ""]], tuple[PyTree, PyTree]]

NEEDS_PYTHON_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.TracerArrayConversionError,
)


@dataclasses.dataclass(eq=False)
class Step:
    """One trace of the body. Its program maps (consts, carry, x, position) to (carry, y)."""

    program: Program
    consts: list[Array]
    before: CarryType
    after: CarryType
    y: Skeleton
    forwards: list[int | None]  # for each array of y, the array of x that it is, if any

    @property
    def y_types(self) -> tuple[Aval, ...]:
        return self.program.out_types[len(self.after.types) :]

    def y_outline(self, dtype: DTypeLike | None = None) -> PyTree:
        return self.y.fill(ArrayType(t.shape, dtype or t.dtype) for t in self.y_types)


_COMPUTED = object()
_nesting = contextvars.ContextVar("nesting", default=0)
StepRun = tuple[Step, int]  # a step, and how many times in a row it runs


def trace_step(body: Body, inputs: Inputs, position: int, before: CarryType) -> Step:
    def flat(carry: list[Array], x: list[Array], i: Array) -> tuple[list[Array], Any]:
        new, y = body(before.skeleton.fill(carry), inputs.at(position, x), i)
        check_pytree(new, "carry")
        check_pytree(y, "y")
        new, after = split_carry(keep_arrays(before, new))
        y, y_skeleton = split(stack_numbers(y))
        sources = {id(array): k for k, array in enumerate(x)}
        return [*new, *y], (after, y_skeleton, [sources.get(id(array)) for array in y])

    x_types = list(map(sliced_type, inputs.arrays))
    if _nesting.get() == MAX_LOOP_NESTING:
        raise RecursionError(
            f"Loops are nested more than {MAX_LOOP_NESTING} deep. If a body calls its own loop, "
            "give that recursion an end, or write it as one loop."
        )
    outer = _nesting.set(_nesting.get() + 1)
    try:
        program, consts, rest = trace(
            flat, list(before.types), x_types, jax.ShapeDtypeStruct((), jnp.int32)
        )
    except NEEDS_PYTHON_VALUE as error:
        error.add_note(
            "A funcnets loop traces its body, so arrays, and numbers that change from step to "
            "step, have no Python value there. To branch on a per-step value or use it as a "
            "size, pass it in `xs` as `fn.Static(values)`. To look a value up in a NumPy table, "
            "index `jnp.asarray(table)`."
        )
        raise
    finally:
        _nesting.reset(outer)
    if makes_ref(program.jaxpr):
        program = _without_derivative(program)
    step = Step(program, consts, before, *rest)
    if inputs.floats:
        _check_floats_stay_floats(step, inputs)
    return step


def _without_derivative(body: Program) -> Program:
    """Inside a loop, JAX's gradient misses what is written to a reference made there."""
    guard = lambda x: refuse_derivative(
        x,
        "A loop whose body calls `jax.new_ref` cannot be differentiated: JAX may give zeros. "
        "Use an array and `.at[...].set`, or give that function a `jax.custom_vjp`.",
    )
    return trace(lambda *args: (body(*map(guard, args)), None), *body.in_types)[0]


def _check_floats_stay_floats(step: Step, inputs: Inputs) -> None:
    """A setting computed from a stack's floats would come back as an array, and be trained."""
    floats = [id(array) in inputs.floats for array in inputs.arrays]
    marked = [False] * (len(step.consts) + len(step.before.types)) + floats + [False]
    from_floats = step.program.reached(marked)[len(step.after.types) :]
    from_arrays = step.program.reached([not mark for mark in marked])[len(step.after.types) :]
    computed = [
        t.weak_type and not t.shape and a and not b and source is None
        for t, a, b, source in zip(
            step.y_types, from_floats, from_arrays, step.forwards, strict=True
        )
    ]
    y = step.y.fill(_COMPUTED if is_computed else None for is_computed in computed)
    for module in jax.tree.leaves(y, is_leaf=lambda x: isinstance(x, eqx.Module)):
        for path, leaf in jax.tree.leaves_with_path(module):
            if path and leaf is _COMPUTED:
                raise TypeError(
                    f"The returned module's `{path[-1]}` is computed from a Python float that "
                    "differs between the stack's layers, and would turn into a trained array. "
                    "Change such a setting with `stack.map`, or hold it as an array from the start."
                )


def trace_runs(
    body: Body, init: PyTree, inputs: Inputs, reverse: bool, optional: bool = False
) -> tuple[list[Array], list[StepRun]]:
    """Follows the carry's type through the loop. Returns the first carry's arrays and the runs.

    With `optional`, it is known only at run time whether a step runs.
    """
    traces = itertools.count()

    @functools.cache
    def step_for(position: int, before: CarryType) -> Step:
        if next(traces) > MAX_DISTINCT_STEPS:
            raise too_many_steps(
                "The loop meets more than", "pairs of static value and carry shape"
            )
        return trace_step(body, inputs, position, before)

    while True:
        try:
            return _follow(step_for, init, inputs, reverse, optional)
        except _BetterStart as better:
            (init,) = better.args


class _BetterStart(Exception):
    """Holds an `init` that means the same and needs fewer distinct steps."""


def _follow(
    step_for: Callable[[int, CarryType], Step],
    init: PyTree,
    inputs: Inputs,
    reverse: bool,
    optional: bool,
) -> tuple[list[Array], list[StepRun]]:
    carry, now = split_carry(init)
    runs: list[StepRun] = []
    for position, count in inputs.runs(reverse):
        if count == 0:  # traced only for the shape of its output
            return carry, [(step_for(position, now), 0)]
        while count:
            step = step_for(position, now)
            if step.after == now:
                runs.append((step, count))
                break
            if (promoted := promote_numbers(init, now, step.after, optional)) is not None:
                raise _BetterStart(promoted)
            if optional:
                check_optional(now, step.after)
            if not inputs.statics and inputs.length > 1:
                _check_settling(step, [earlier.before for earlier, _ in runs])
            if not runs and count > 1 and _only_weak_types_change(step):
                settled = step_for(position, step.after)
                if settled.program.computation == step.program.computation:
                    strong = map(convert, carry, step.after.types)
                    raise _BetterStart(now.skeleton.fill(strong))
            runs.append((step, 1))
            now, count = step.after, count - 1
    return carry, runs


def _check_settling(step: Step, earlier: list[CarryType]) -> None:
    check_shapes(step.before, step.after)
    # A dtype passes from leaf to leaf one step at a time, and is promoted only a few times.
    if step.after in earlier or len(earlier) > 4 * len(step.after.skeleton.leaves):
        raise never_settles(step.before, step.after)


def _only_weak_types_change(step: Step) -> bool:
    """Then one compiled body may serve all steps, as it does for `total = 0.0`."""
    before, after = step.before, step.after
    return CarryType(before.skeleton, after.types) == after and all(
        old in (new, new.update(weak_type=True))
        for old, new in zip(before.types, after.types, strict=True)
    )
