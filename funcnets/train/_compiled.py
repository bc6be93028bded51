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
from ..loops import compile_once, is_transformed, trace, uses_name
from ..tree import Skeleton, fingerprint, outline, split
from . import _explain, _mesh, _objective, _step
from ._arrays import Access, Arrays
from ._batch import Batch, Batches, fits, show
from ._layout import Traced, lay_out
from ._state import Past, State
from ._text import use_stand_ins, with_fewest_texts

_NO_TEXT: frozenset[int] = frozenset()

# "fit" also tells whether a step is finite. So does "retry", for which the loss need not be, if the
# optimiser skips such steps. The last two change nothing.
Mode = Literal["step", "fit", "retry", "inference", "training"]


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
    data_read: tuple[int, ...]  # which of a batch's data the loss reads
    text_read: frozenset[int]

    def text_of(self, batch: Batch) -> Hashable:
        """Equal for the batches of one kind that this serves."""
        return _text_of(batch, self.text_read)


def _text_of(batch: Batch, read: frozenset[int]) -> Hashable:
    return fingerprint(tuple((i, batch.texts[i]) for i in sorted(read))) if read else None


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
        self.past = Past()  # as far as all these trainers share it
        self._text_read: dict[Hashable, frozenset[int]] = {}
        self._compiled: dict[Hashable, Compiled] = {}
        self._types: dict[Hashable, int] = {}

    def number(self, types: Any) -> int:
        """A short name for the types of the state's arrays, which is quick to look up."""
        return self._types.setdefault(tuple(types), len(self._types))

    def read(self, arguments: tuple[Any, ...]) -> Batch:
        batch = self.batches.read(arguments)
        if self.mesh is None:
            return batch
        return batch.with_data([_mesh.place_batch(x, self.mesh) for x in batch.data])

    def compiled(self, mode: Mode, state: Arrays, types: int, batch: Batch) -> Compiled:
        lasting = not is_transformed()
        signature = mode, types, batch.kind, lasting and _context()
        read = self._text_read.get(signature, _NO_TEXT) if batch.texts else _NO_TEXT
        if lasting and (found := self._compiled.get((signature, _text_of(batch, read)))):
            return found
        arrays = state.peek()
        traced, read = self._trace(mode, arrays, batch, read if lasting else None)
        found = self._compile(mode, traced, arrays, batch, lasting, read)
        if lasting:
            self._text_read[signature] = read
            self._compiled[signature, found.text_of(batch)] = found
        return found

    def _trace(
        self, mode: Mode, arrays: list[Array], batch: Batch, read: frozenset[int] | None
    ) -> tuple[Traced, frozenset[int]]:
        """The step, and which text it reads. It is known to read `read`, or if None, all."""

        def with_texts(texts: Sequence[Any]) -> Traced:
            flat = lambda arrays, data: self._flat(mode, arrays, batch.fill(data, texts))
            with _mesh.within(self.mesh):
                program, held, found = trace(flat, arrays, batch.data)
            return Traced(program, held, len(arrays), *found)

        every = frozenset(range(len(batch.texts)))
        try:
            known = every if read is None else read
            traced, read = with_fewest_texts(with_texts, batch.texts, known)
        except Exception as error:
            for hint in self.batches.misspelt(batch):
                error.add_note(hint)
            raise
        if read != every and uses_name((self.method.loss, self.state.fill(arrays)), "type"):
            real = with_texts(batch.texts)
            if real.identity() != traced.identity():
                return real, every
        return traced, read

    def _flat(self, mode: Mode, arrays: list[Array], batch: Any) -> tuple[list[Array], Any]:
        state, guard = self.state.fill(arrays), None
        if mode in ("inference", "training"):
            metrics = _objective.evaluate(self.method, state, batch, mode == "inference")
        else:
            guarded, excused = mode != "step", mode == "retry"
            state, metrics, guard = _step.update(self.method, state, batch, guarded, excused)
        new, (outs, skeleton) = split(state)[0], split(metrics)
        use_stand_ins(skeleton.leaves)
        changed = [i for i, x in enumerate(new) if x is not arrays[i]]
        if self.mesh and self.shardings:
            new = list(map(_mesh.put, new, self.shardings))
            outs = [_mesh.put(x, jax.NamedSharding(self.mesh, jax.P())) for x in outs]
        outs = outs if guard is None else [*outs, guard.finite]
        return [*(new[i] for i in changed), *outs], (changed, skeleton, bool(guard and guard.holds))

    def _compile(
        self,
        mode: Mode,
        traced: Traced,
        arrays: list[Array],
        batch: Batch,
        lasting: bool,
        text_read: frozenset[int],
    ) -> Compiled:
        args = traced.held, arrays, batch.data
        layout = lay_out(traced, arrays, batch.data, mode, self.donate, lasting)
        run = layout.run
        if mode in ("fit", "retry"):
            run = functools.partial(_run_many, run, layout.capacity)
        options = _JIT_OPTIONS[layout.access.writes]
        call = compile_once(run, [layout.program], (mode, *layout[1:]), args, **options)
        if self.explain:
            texts = [x if i in text_read else "text" for i, x in enumerate(batch.texts)]
            shown = {"model": self.state.fill(arrays).model, "batch": batch.fill(batch.data, texts)}
            _explain.report(call, mode, outline(shown))
        if self.mesh:
            call = functools.partial(_call_within, self.mesh, call, traced.held)
        else:
            held = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in traced.held]
            call = functools.partial(call, held)
        types = self.number(traced.types_after)
        data_read = tuple(i for name, i in layout.places if name == "data")
        for i in (i for i in data_read if not fits(batch.data[i])):
            raise OverflowError(
                f"{show(batch.places[i])} holds integers that need more than 32 bits, which JAX "
                "would wrap around. Convert them in the loader, or turn on `jax_enable_x64`."
            )
        return Compiled(
            call,
            layout.access,
            traced.metrics,
            types,
            layout.capacity,
            traced.data_types,
            data_read,
            text_read,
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
