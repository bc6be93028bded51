"""The inside of a Trainer: its setup and its arrays, as `fit` and `evaluate` work with them."""

from collections.abc import Sequence
from typing import Any, Self

import jax
from jaxtyping import Array

from ..checkpoint import Past, Record, Saved
from ..optim import State
from ..tree import is_array, split
from ._buffers import Buffers
from ._compile import Mode, Outputs
from ._history import History
from ._setup import Compiled, Setup
from .batches import Batch


class Core(Saved):
    __slots__ = ("_arrays", "_history", "_lent", "_past", "_setup", "_types")

    _setup: Setup
    _arrays: Buffers  # of the State, whose count of steps comes first
    _types: int | None  # the setup's number for the arrays' types, once it is known

    def _steps(self) -> int:
        self._check_has_numbers()
        return int(self._arrays.peek()[0])

    def _check_has_numbers(self) -> None:
        if isinstance(self._arrays.peek()[0], jax.ShapeDtypeStruct):
            raise TypeError(
                "This trainer was made from shapes, and holds no numbers. Fill it with "
                "`fn.load(path, trainer)`, or make it from a real model."
            )

    def __copy__(self, *_: object) -> Self:
        copy = self._shared()
        copy._history = self._history
        return copy

    __deepcopy__ = __copy__  # nothing in it can be changed

    def _state(self) -> State:
        return self._setup.state.fill(self._share())

    def _record(self) -> Record | None:
        return self._history and self._history.record()

    def _recall(self, record: Record) -> None:
        self._history = History.of(record)

    def _share(self) -> list[Array]:
        self._check_lent()
        return self._arrays.share()

    def _check_lent(self) -> None:
        """Optax's docs set an injected rate in place, which here would silently do nothing."""
        lent, self._lent = self._lent, ()
        for now, before in lent:
            if changed := [name for name, x in now.items() if x is not before.get(name)]:
                raise TypeError(
                    f"`hyperparams[{changed[0]!r}]` was set in a copy of this trainer's "
                    "`opt_state`, which changes nothing. Write `trainer = trainer.with_opt_state("
                    f"optax.tree.set(trainer.opt_state, {changed[0]}=value))`."
                )
        self._lent = lent

    def _note(self, past: Past, shared: bool = False) -> None:
        self._past = past
        if shared:
            self._setup.past = past

    def _follower(self, arrays: Buffers, types: int | None) -> Self:
        return object.__new__(type(self))._become(self._setup, arrays, types, self._past)

    def _shared(self) -> Self:
        """An equal trainer. Neither will overwrite the arrays that they share."""
        return self._follower(Buffers(self._share()), self._types)

    def _with_state(self, state: State) -> Self:
        old = self._setup
        setup = Setup(old.method, state, old.mesh, old.donate, old.explain)
        setup.past = self._past
        return object.__new__(type(self))._become(setup, Buffers(split(state, is_array)[0]))

    def _compiled(self, mode: Mode, batch: Batch) -> Compiled:
        if self._lent:
            self._check_lent()
        if self._types is None:
            self._check_has_numbers()
            self._types = self._setup.number(map(jax.typeof, self._arrays.peek()))
        return self._setup.compiled(mode, self._arrays, self._types, batch)

    def _advance(self, compiled: Compiled, *inputs: object) -> tuple[Self, Outputs]:
        step = compiled.executable
        arrays, outputs = self._arrays.advance(step.access, step.call, *inputs)
        return self._follower(arrays, compiled.types), outputs

    def _become(
        self, setup: Setup, arrays: Buffers, types: int | None = None, past: Past | None = None
    ) -> Self:
        self._history: History | None = None
        self._past = past or setup.past
        self._lent: Sequence[tuple[dict[str, Any], dict[str, Any]]] = ()  # now, and as given out
        self._setup, self._arrays, self._types = setup, arrays, types
        return self
