"""Traces a loop's body: once for each distinct static value and carry type that it meets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import mapped_aval
from jaxtyping import Array, Int, PyTree

from ..tree import ArrayType, Skeleton, split
from . import _carry
from ._carry import CarryType, split_carry
from ._program import Program, trace
from ._xs import Inputs

# (carry, x, position) -> (carry, y)
Body = Callable[[PyTree, PyTree, Int[Array, ""]], tuple[PyTree, PyTree]]

_NEEDS_PYTHON_VALUE = (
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
    def y_types(self) -> tuple[Any, ...]:
        return self.program.out_types[len(self.after.types) :]

    def y_outline(self, dtype: Any = None) -> PyTree:
        return self.y.fill(ArrayType(t.shape, dtype or t.dtype) for t in self.y_types)


Run = tuple[Step, int]  # a step, and how many times in a row it runs


def trace_step(body: Body, inputs: Inputs, position: int, before: CarryType) -> Step:
    def flat(carry: list[Array], x: list[Array], i: Array) -> tuple[list[Array], Any]:
        new, y = body(before.skeleton.fill(carry), inputs.at(position, x), i)
        new, after = split_carry(_carry.keep_arrays(before, new))
        y, y_skeleton = split(_carry.stack_numbers(y))
        sources = {id(array): k for k, array in enumerate(x)}
        return [*new, *y], (after, y_skeleton, [sources.get(id(array)) for array in y])

    x_types = [mapped_aval(inputs.length, 0, jax.typeof(array)) for array in inputs.arrays]
    try:
        program, consts, rest = trace(
            flat, list(before.types), x_types, jax.ShapeDtypeStruct((), jnp.int32)
        )
    except _NEEDS_PYTHON_VALUE as error:
        error.add_note(
            "A funcnets loop traces its body, so arrays, and numbers that change from step to "
            "step, have no Python value there. To branch on a per-step value or use it as a "
            "size, pass it in `xs` as `fn.Static(values)`."
        )
        raise
    return Step(program, consts, before, *rest)


def trace_runs(
    body: Body, init: PyTree, inputs: Inputs, reverse: bool
) -> tuple[list[Array], list[Run]]:
    """Follows the carry's type through the loop. Returns the first carry's arrays and the runs."""
    traced: dict[tuple[int, CarryType], Step] = {}

    def step_for(position: int, before: CarryType) -> Step:
        if (position, before) not in traced:
            traced[position, before] = trace_step(body, inputs, position, before)
        return traced[position, before]

    def follow(init: PyTree) -> tuple[list[Array], list[Run]]:
        carry, now = split_carry(init)
        runs: list[Run] = []
        for position, count in inputs.runs(reverse):
            if count == 0:  # traced only for the shape of its output
                return carry, [(step_for(position, now), 0)]
            while count:
                step = step_for(position, now)
                if step.after == now:
                    runs.append((step, count))
                    break
                if (promoted := _carry.promote_numbers(init, now, step.after)) is not None:
                    return follow(promoted)
                if not inputs.statics and inputs.length > 1:
                    _check_settling(step, [earlier.before for earlier, _ in runs])
                if not runs and count > 1 and _only_weak_types_change(step):
                    settled = step_for(position, step.after)
                    if settled.program.computation == step.program.computation:
                        return follow(now.skeleton.fill(map(_like, carry, step.after.types)))
                runs.append((step, 1))
                now, count = step.after, count - 1
        return carry, runs

    return follow(init)


def _check_settling(step: Step, earlier: list[CarryType]) -> None:
    _carry.check_shapes(step.before, step.after)
    # A dtype passes from leaf to leaf one step at a time, and is promoted only a few times.
    if step.after in earlier or len(earlier) > 4 * len(step.after.skeleton.leaves):
        raise _carry.never_settles(step.before, step.after)


def _only_weak_types_change(step: Step) -> bool:
    """Then one compiled body may serve all steps, as it does for `total = 0.0`."""
    before, after = step.before, step.after
    return CarryType(before.skeleton, after.types) == after and all(
        old in (new, new.update(weak_type=True))
        for old, new in zip(before.types, after.types, strict=True)
    )


def _like(array: Array, new: Any) -> Array:
    return array if new.weak_type or not jax.typeof(array).weak_type else array.astype(new.dtype)
