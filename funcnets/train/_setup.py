"""What all the trainers of one run share, and how they find the compiled step for a batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from ..checkpoint import Past
from ..containers.bank import banks_in
from ..optim import State
from ..tracing import Arrays, Aval, is_transformed, trace, uses_name, values_read
from ..tree import Skeleton, fingerprint, is_array, outline, put, split, stack_arrays, within
from ._buffers import Buffers
from ._compile import Executable, Mode, TracedStep, compile_step
from ._explain import explain_compilation
from ._mesh import check_same_in_all_processes, place_batch, sharding_on
from .batches import Batch, Batches, fits_32_bits, show_place, use_stand_ins, with_fewest_texts
from .step import Guard, Method, measure, take_step

_NO_TEXT: frozenset[int] = frozenset()


class Compiled(NamedTuple):
    executable: Executable
    metrics: Skeleton
    types: int  # of the state afterwards
    data_types: Sequence[Aval]
    text_read: frozenset[int]
    guard: Guard | None

    def text_of(self, batch: Batch) -> Hashable:
        """Equal for the batches of one kind that this serves."""
        return _text_of(batch, self.text_read)

    def serves_both(self, batch: Batch, other: Batch) -> bool:
        return batch.kind == other.kind and self.text_of(batch) == self.text_of(other)

    def data_for(self, batches: list[Batch]) -> Sequence[ArrayLike]:
        """For one call of `fit`. Arrays that are on the device stay there."""
        if (capacity := self.executable.capacity) == 1:
            return batches[0].data

        def stacked(kind: Aval, *rows: Any) -> ArrayLike:
            if all(isinstance(x, jax.Array) for x in rows):
                return _stack_on_device(*rows, *rows[-1:] * (capacity - len(rows)))
            buffer = np.empty((capacity, *kind.shape), kind.dtype)
            for i, x in enumerate(rows):
                buffer[i] = x
            return buffer

        return list(map(stacked, self.data_types, *(batch.data for batch in batches)))


_stack_on_device = jax.jit(lambda *rows: stack_arrays(rows))


def _text_of(batch: Batch, read: frozenset[int]) -> Hashable:
    return fingerprint(tuple((i, batch.texts[i]) for i in sorted(read))) if read else None


class Setup:
    """What all the trainers of one run share: everything but the arrays.

    It is a trainer's structure as a pytree, so those of equal configuration are equal.
    """

    def __init__(
        self,
        method: Method,
        state: State,
        mesh: Mesh | None,
        donate: bool,
        explain: bool,
    ):
        arrays, self.state = split(state, is_array)
        self._compared: set[Hashable] = set()  # kinds of batch, among processes
        self.method, self.mesh, self.donate, self.explain = method, mesh, donate, explain
        self.shardings = [sharding_on(mesh, x) for x in arrays] if mesh else None
        self.batches = Batches(banks_in(state.model))
        self.past = Past()  # as far as all these trainers share it
        self._text_read: dict[Hashable, frozenset[int]] = {}
        self._compiled: dict[Hashable, Compiled] = {}
        self._types: dict[Hashable, int] = {}

    @functools.cached_property
    def meaning(self) -> Hashable:
        """With the globals that the loss reads, as they are when this is first asked for."""
        options = self.mesh, tuple(self.shardings or ()), self.donate, self.explain
        # Not the optimiser's `init`, which holds the first values of injected rates.
        method = self.method._replace(optimiser=self.method.optimiser.update)
        return fingerprint((method, self.state)), values_read(method), options

    def __eq__(self, other: object) -> bool:
        # JAX may hand back either of two equal ones, so they must follow from the same checkpoints.
        is_alike = lambda other: self.past == other.past and self.meaning == other.meaning
        return self is other or (isinstance(other, Setup) and is_alike(other))

    def __hash__(self) -> int:
        return hash(self.state.treedef)

    def __repr__(self) -> str:
        return (
            f"a Trainer's configuration at {id(self):#x}. To stack trainers, give them one loss "
            "and one optimiser, with its rate in `optax.inject_hyperparams`"
        )

    def number(self, types: Any) -> int:
        """A short name for the types of the state's arrays, which is quick to look up."""
        return self._types.setdefault(tuple(types), len(self._types))

    def read(self, arguments: tuple[object, ...]) -> Batch:
        batch = self.batches.read(arguments)
        if self.mesh is None:
            return batch
        if jax.process_count() > 1 and batch.kind not in self._compared and not is_transformed():
            check_same_in_all_processes(batch.data)
            self._compared.add(batch.kind)
        return batch.with_data(
            [place_batch(x, self.mesh, self.method.data_axes) for x in batch.data]
        )

    def compiled(self, mode: Mode, state: Buffers, types: int, batch: Batch) -> Compiled:
        lasting = not is_transformed()
        signature = mode, types, batch.kind, lasting and _context()
        read = self._text_read.get(signature, _NO_TEXT) if batch.texts else _NO_TEXT
        if lasting and (found := self._compiled.get((signature, _text_of(batch, read)))):
            return found
        arrays = state.peek()
        traced, read = self._trace(mode, arrays, batch, read if lasting else None)
        found = self._compile(mode, traced, arrays, batch, read)
        if lasting:
            self._text_read[signature] = read
            self._compiled[signature, found.text_of(batch)] = found
        return found

    def _trace(
        self, mode: Mode, arrays: list[Array], batch: Batch, read: frozenset[int] | None
    ) -> tuple[TracedStep, frozenset[int]]:
        """The step, and which text it reads. It is known to read `read`, or if None, all."""

        def with_texts(texts: Sequence[Any]) -> TracedStep:
            flat = lambda arrays, data: self._flat(mode, arrays, batch.fill(data, texts))
            # So that the loss can name the mesh's axes.
            named = self.mesh and jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
            with within(self.mesh), named or contextlib.nullcontext():
                program, held, found = trace(flat, arrays, batch.data)
            return TracedStep(program, held, len(arrays), *found)

        every = frozenset(range(len(batch.texts)))
        try:
            known = every if read is None else read
            traced, read = with_fewest_texts(with_texts, batch.texts, known)
        except jax.errors.UnexpectedTracerError as error:
            error.add_note(
                "If this trainer was made under `jax.vmap` or `jax.jit`, its optimiser or loss has "
                "kept a traced value, such as a rate. Put that in the optimiser's state: "
                "`optax.inject_hyperparams(optax.adam)(rate)`."
            )
            raise
        except Exception as error:
            for hint in self.batches.misspelt(batch):
                error.add_note(hint)
            raise
        if read != every and uses_name((self.method.loss, self.state.fill(arrays)), "type"):
            real = with_texts(batch.texts)
            if real.identity() != traced.identity():
                return real, every
        return traced, read

    def _flat(self, mode: Mode, arrays: Arrays, batch: tuple[object, ...]) -> tuple[Arrays, Any]:
        """A TracedStep's outputs, and its last three fields."""
        state, verdict = self.state.fill(arrays), None
        if mode == "inference" or mode == "training":
            metrics = measure(self.method, state, batch, mode == "inference")
        else:
            state, metrics, verdict = take_step(self.method, state, batch, mode)
        (new, _), (outs, skeleton) = split(state), split(metrics)
        use_stand_ins(skeleton.leaves)
        changed = [i for i, x in enumerate(new) if x is not arrays[i]]
        if self.mesh and self.shardings:
            new = list(map(put, new, self.shardings))
            outs = [put(x, jax.NamedSharding(self.mesh, jax.P())) for x in outs]
        outs = [*outs, verdict.taken] if verdict else outs
        return [*(new[i] for i in changed), *outs], (changed, skeleton, verdict and verdict.guard)

    def _compile(
        self, mode: Mode, traced: TracedStep, arrays: Arrays, batch: Batch, text: frozenset[int]
    ) -> Compiled:
        executable = compile_step(traced, mode, self.donate, arrays, batch.data)
        if too_wide := [i for i in executable.data_read if not fits_32_bits(batch.data[i])]:
            place = show_place(batch.places[too_wide[0]])
            raise OverflowError(
                f"{place} holds integers that need more than 32 bits, which "
                "JAX would wrap around. Convert them in the loader, or turn on `jax_enable_x64`."
            )
        if self.explain:
            texts = [x if i in text else "text" for i, x in enumerate(batch.texts)]
            shown = {"model": self.state.fill(arrays).model, "batch": batch.fill(batch.data, texts)}
            explain_compilation(executable.jitted, mode, outline(shown))
        if self.mesh:
            call = functools.partial(_call_within, self.mesh, executable.call)
            executable = executable._replace(call=call)
        _, after, data_types = traced.types()
        return Compiled(
            executable, traced.metrics, self.number(after), data_types, text, traced.guard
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


def _call_within(mesh: Mesh, call: Callable[..., object], *args: object) -> Any:
    with within(mesh):
        return call(*args)
