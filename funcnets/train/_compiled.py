"""Compiles steps on a trainer's flat arrays. Flattening modules costs more than a small step."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ..containers import banks_in
from ..loops import compile_once, is_transformed, trace
from ..tree import Skeleton, outline, split
from . import _explain, _mesh, _objective, _step
from ._arrays import Access, Arrays
from ._batch import Batch, Batches
from ._layout import Traced, lay_out
from ._state import State

# "fit" also tells whether a step is finite. The last two change nothing.
Mode = Literal["step", "fit", "inference", "training"]


class Compiled(NamedTuple):
    """`call(changed, read, spare, data)` gives the changed arrays anew, then the metrics' arrays.

    In `fit` it takes a count too, and then returns how many steps it took. With a `capacity` above
    one, its data and metrics have a leading axis of that length.
    """

    call: Callable[..., Any]
    access: Access
    metrics: Skeleton
    types: int  # of the state afterwards
    capacity: int
    data_types: Sequence[Any]


class Setup:
    """What all the trainers of one run share: everything but the arrays."""

    def __init__(
        self,
        method: _objective.Method,
        state: State,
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
        # A loader may fill the same array again while the step reads it.
        data = [x.copy() if isinstance(x, np.ndarray) else x for x in batch.data]
        if self.mesh is None:
            return Batch(data, batch.parts, batch.kind)
        return batch.with_data([_mesh.place_batch(x, self.mesh) for x in data])

    def compiled(self, mode: Mode, state: Arrays, types: int, batch: Batch) -> Compiled:
        lasting = not is_transformed()
        signature = mode, types, batch.kind, lasting and _context()
        if lasting and (found := self._compiled.get(signature)):
            return found
        arrays = state.peek()
        with _mesh.within(self.mesh):
            program, held, found = trace(
                functools.partial(self._flat, mode, batch), arrays, batch.data
            )
        found = self._compile(
            mode, Traced(program, held, len(arrays), *found), arrays, batch, lasting
        )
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
            metrics = _objective.evaluate(self.method, state, batch.fill(data), mode == "inference")
        new, (outs, skeleton) = split(state)[0], split(metrics)
        changed = [i for i, x in enumerate(new) if x is not arrays[i]]
        if self.mesh and self.shardings:
            new = list(map(_mesh.put, new, self.shardings))
            outs = [_mesh.put(x, jax.NamedSharding(self.mesh, jax.P())) for x in outs]
        outs = outs if guard is None else [*outs, guard.finite]
        return [*(new[i] for i in changed), *outs], (changed, skeleton, bool(guard and guard.holds))

    def _compile(
        self, mode: Mode, traced: Traced, arrays: list[Array], batch: Batch, lasting: bool
    ) -> Compiled:
        args = traced.held, arrays, batch.data
        layout = lay_out(traced, arrays, batch.data, mode, self.donate, lasting)
        run = layout.run
        if mode == "fit":
            run = functools.partial(_run_many, run, layout.capacity)
        options = _JIT_OPTIONS[layout.access.writes]
        call = compile_once(run, [layout.program], (mode, *layout[1:]), args, **options)
        if self.explain:
            shown = {"model": self.state.fill(arrays).model, "batch": batch.fill(batch.data)}
            _explain.report(call, mode, outline(shown))
        if self.mesh:
            call = functools.partial(_call_within, self.mesh, call, traced.held)
        else:
            held = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in traced.held]
            call = functools.partial(call, held)
        types = self.number(traced.types_after)
        return Compiled(
            call, layout.access, traced.metrics, types, layout.capacity, traced.data_types
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Context:
    """Stands for the settings under which it was made, such as `jax.default_matmul_precision`."""


_WITHOUT_JIT = _Context()


@jax.jit
def _context() -> _Context:
    """JAX traces this anew whenever it would trace any function anew."""
    return _Context() if is_transformed() else _WITHOUT_JIT


_JIT_OPTIONS = {
    "new": {},
    "old": {"donate_argnums": (1, 3)},
    "spare": {"donate_argnums": 3, "keep_unused": True},
}


def _call_within(mesh: Mesh, call: Callable[..., Any], *args: Any) -> Any:
    with _mesh.within(mesh):
        return call(*args)


def _run_many(
    run: Callable[..., Any],
    capacity: int,
    held: Any,
    changed: Any,
    read: Any,
    spare: Any,
    data: Any,
    count: Any,
) -> tuple[list[Array], list[Array], Array]:
    """Takes `count` steps, or stops at the first that is not finite."""
    if capacity == 1:
        changed, (*metrics, finite) = run(held, changed, read, spare, data)
        return changed, metrics, finite.astype(jnp.int32)

    def one(changed: Any, i: Any) -> Any:
        batch = [jax.lax.dynamic_index_in_dim(x, i, keepdims=False) for x in data]
        return run(held, changed, read, spare, batch)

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
