"""Compiles a traced step on a trainer's flat arrays, since flattening modules takes long.

`step` makes new arrays, and `fit` and `donate=True` work in place. Three things follow for `fit`:

- A small step runs many times in one call, in a loop on the device. Its count is an argument, so a
  step's bits do not depend on how the steps are grouped.
- A call is told which step it should start at, and otherwise takes none. So the next call can be
  sent before this one is known to have been finite.
- A step that can raise, as with `eqx.error_if`, is cut in two. Only when the part that can raise
  has finished does the rest overwrite anything. If the state is little, new arrays are quicker.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from ..tracing import (
    Arrays,
    Aval,
    Program,
    compile_once,
    convolves,
    end_of_raising,
    is_transformed,
    sections,
    select,
    size_in_bytes,
)
from ..tree import Skeleton, fingerprint, is_traced
from ._buffers import Access
from .step import Guard

MOST_STEPS, MOST_BYTES = 128, 2**18  # in one call of `fit`, of batches and metrics
_LITTLE_STATE = 2**22  # bytes

# The last two are for `evaluate`, and change nothing.
Mode = Literal["step", "fit", "retry", "inference", "training"]


class TracedStep(NamedTuple):
    """From `(*held, *state, *data)` to `(*changed, *metrics)`, and in `fit` a verdict."""

    program: Program
    held: Arrays  # what the loss closed over
    n_state: int
    changed: list[int]
    metrics: Skeleton
    guard: Guard | None

    def identity(self) -> Hashable:
        """Equal for steps that do the same."""
        is_known = lambda x: not (is_traced(x) or jnp.issubdtype(x.dtype, jax.dtypes.extended))
        held = [
            np.asarray(x) if is_known(x) and not getattr(x, "committed", False) else id(x)
            for x in self.held
        ]
        return self.program.identity(), fingerprint((held, self.changed, self.metrics))

    def types(self) -> tuple[list[Aval], list[Aval], list[Aval]]:
        """Of the state before and after, and of the data."""
        _, before, data = sections(self.program.in_types, len(self.held), self.n_state)
        new = dict(zip(self.changed, self.program.out_types, strict=False))
        return before, [new.get(i, old) for i, old in enumerate(before)], data


class Outputs(NamedTuple):
    metrics: Arrays
    taken: Int[Array, ""] | None = None  # in `fit`, how many of the steps were finite


class Executable(NamedTuple):
    """`call(changed, read, data)` gives the changed arrays anew, and Outputs.

    In `fit` it also takes `[how many steps, the first of them]`. With a `capacity` above one, its
    data and metrics have a leading axis of that length.
    """

    call: Callable[..., tuple[Arrays, Outputs]]
    access: Access
    capacity: int
    data_read: tuple[int, ...]
    may_run_ahead: bool  # a call that takes no step changes nothing, and cannot raise
    jitted: Callable[..., object]  # the same object for all steps that share their compiled code


class _Inputs(NamedTuple):
    """Where a program's inputs come from."""

    held: tuple[int, ...]
    changed: tuple[int, ...]
    read: tuple[int, ...]
    state: tuple[int, ...]  # those of the changed and the read that it takes, in order
    data: tuple[int, ...]

    def flat(self, held: Arrays, changed: Arrays, read: Arrays, data: Sequence[Array]) -> Arrays:
        state = dict(zip((*self.changed, *self.read), (*changed, *read), strict=True))
        pick = lambda arrays, numbers: [arrays[i] for i in numbers]
        return pick(held, self.held) + pick(state, self.state) + pick(data, self.data)


def compile_step(
    step: TracedStep, mode: Mode, donate: bool, state: Arrays, data: Sequence[ArrayLike]
) -> Executable:
    program, inputs = _without_unused(step)
    before, after, data_types = step.types()
    new_types, other_types = sections(program.out_types, len(step.changed))
    fits = mode in ("fit", "retry")
    # Under a transform, the arrays are the transform's. A first step may change their dtypes.
    is_steady = not is_transformed() and after == before
    in_place = is_steady and (fits or (mode == "step" and donate))
    raising, capacity = end_of_raising(program) if fits else 0, 1
    known = (x for x in (*state, *data) if isinstance(x, jax.Array) and not is_traced(x))
    devices = {device for x in known for device in x.devices()}
    # Inside a loop, XLA's CPU convolutions are many times slower.
    is_slow_in_loop = convolves(program) and any(device.platform == "cpu" for device in devices)
    if is_steady and step.guard == "small" and len(devices) == 1 and not is_slow_in_loop:
        capacity = _capacity([*data_types, *other_types])
    # A call that raises takes what was donated to it down with it.
    if raising and capacity > 1 and size_in_bytes(new_types) <= _LITTLE_STATE:
        raising, in_place = 0, False
    first, program = program.cut(raising) if raising else (None, program)
    capacity = 1 if first else capacity

    def run(held: Arrays, changed: Arrays, read: Arrays, data: Any, *rest: Array) -> Any:
        def one(changed: Arrays, data: Sequence[Array], *passed: Array) -> list[Arrays]:
            outputs = program(*inputs.flat(held, changed, read, data), *passed)
            return sections(outputs, len(changed))

        if not fits:
            changed, metrics = one(changed, data)
            return changed, Outputs(metrics)
        (count, first_step), *passed = rest
        steps, *others = changed
        is_next = steps == first_step
        if capacity > 1:
            return _take_many(one, capacity, changed, data, jnp.where(is_next, count, 0))
        # The guard holds back a step whose number is negative.
        changed, (*metrics, taken) = one([jnp.where(is_next, steps, -1), *others], data, *passed)
        changed[0] = jnp.where(is_next, changed[0], steps)
        return changed, Outputs(metrics, taken.astype(jnp.int32))

    held = step.held
    if len(devices) == 1:  # on a mesh, JAX sends a NumPy array to all devices by itself
        held = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in held]
    settings, args = (fits, inputs, capacity, in_place), (held, state, data)
    jitted = compile_once(run, [program], settings, args, donate_argnums=(1,) if in_place else ())
    call = functools.partial(jitted, held)
    if first:
        run_first = lambda *lists: first(*inputs.flat(*lists))
        begin = functools.partial(compile_once(run_first, [first], ("first", inputs), args), held)
        call = functools.partial(_call_in_two, begin, call)
    access = Access(inputs.changed, inputs.read, in_place)
    return Executable(call, access, capacity, inputs.data, in_place and not first, jitted)


def _without_unused(step: TracedStep) -> tuple[Program, _Inputs]:
    program, taken = step.program.only([True] * len(step.program.out_types), effects=True)
    numbers = lambda flags: tuple(select(range(len(flags)), flags))
    held, state, data = map(numbers, sections(taken, len(step.held), step.n_state))
    read = tuple(sorted(set(state).difference(step.changed)))
    return program, _Inputs(held, tuple(step.changed), read, state, data)


def _capacity(per_step: Sequence[Aval]) -> int:
    """The types alone decide, so that runs are repeatable."""
    if any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in per_step):
        return 1
    return max(1, min(MOST_STEPS, MOST_BYTES // size_in_bytes(per_step)))


def _call_in_two(
    begin: Callable[..., Arrays], finish: Callable[..., tuple[Arrays, Outputs]], *args: object
) -> tuple[Arrays, Outputs]:
    *lists, _ = args
    return finish(*args, *jax.block_until_ready(begin(*lists)))


class _Loop(NamedTuple):
    changed: Arrays
    metrics: Arrays  # with a row for each step
    taken: Int[Array, ""]
    is_finite: Bool[Array, ""]


def _take_many(
    one: Callable[..., list[Arrays]], capacity: int, changed: Arrays, data: Arrays, count: Array
) -> tuple[Arrays, Outputs]:
    """Takes `count` steps, or stops at the first that is not finite."""
    batch = lambda i: [lax.dynamic_index_in_dim(x, i, keepdims=False) for x in data]

    def step(now: _Loop) -> _Loop:
        changed, (*metrics, is_finite) = one(now.changed, batch(now.taken))
        pairs = zip(now.metrics, metrics, strict=True)
        metrics = [lax.dynamic_update_index_in_dim(rows, x, now.taken, 0) for rows, x in pairs]
        return _Loop(changed, metrics, now.taken + is_finite, is_finite)

    _, (*metrics, _) = jax.eval_shape(lambda: one(changed, batch(0)))
    blank = [jnp.zeros((capacity, *x.shape), x.dtype) for x in metrics]
    start = _Loop(changed, blank, jnp.int32(0), jnp.array(True))
    end = lax.while_loop(lambda now: now.is_finite & (now.taken < count), step, start)
    return end.changed, Outputs(end.metrics, end.taken)
