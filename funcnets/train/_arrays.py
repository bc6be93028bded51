"""A trainer's arrays, and which of them a step may overwrite."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jaxtyping import Array, Float

from ..tree import aligned_empty
from ._mesh import copy

# Where a step puts the arrays that it changes: in new memory, over their old values, or over those
# of a trainer that nobody holds any more. A CPU takes longer to map new memory than to fill it.
Writes = Literal["new", "old", "spare"]
_NONE: frozenset[int] = frozenset()


class Packing(NamedTuple):
    """Small arrays that go from step to step as one, since each costs microseconds to pass."""

    indices: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]

    def pack(self, arrays: Sequence[Any], xp: Any = jnp) -> Float[Array, " numbers"]:
        return xp.concatenate([xp.asarray(x).ravel() for x in arrays])

    def unpack(self, packed: Any, xp: Any = jnp) -> list[Any]:
        parts = xp.split(packed, np.cumsum(list(map(math.prod, self.shapes[:-1]))))
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Access(NamedTuple):
    """What a compiled step does with the arrays."""

    changed: tuple[int, ...]  # and not packed
    read: tuple[int, ...]  # and not changed
    packing: Packing | None
    writes: Writes
    workspace: tuple[Any, ...]  # the types of arrays that it only needs room for


class _Workspace(list[Array]):
    """Lives as long as the trainer that it made last, unless any step of its types takes it."""


_workspaces: "weakref.WeakValueDictionary[Any, _Workspace]" = weakref.WeakValueDictionary()


def _take_workspace(types: tuple[Any, ...], beside: Array, own: Any) -> list[Array]:
    held = _workspaces.pop(_place(types, beside), None)
    if not held or (held is not own and _failed(held[0])):
        # Unlike `jnp.zeros`, this compiles nothing.
        return [copy(jax.device_put(aligned_empty(t.shape, t.dtype))) for t in types]
    arrays, held[:] = list(held), []
    return arrays


def _failed(output: Array) -> bool:
    """Whether the step that made it raised. Whatever used it would raise that again."""
    try:
        output.block_until_ready()
    except Exception:
        return True
    return False


def _place(types: tuple[Any, ...], beside: Array) -> Any:
    return types, beside.committed and beside.sharding


class Arrays:
    __slots__ = ("_flat", "_heir", "_packed", "_private", "_spare", "_workspace")

    def __init__(self, flat: list[Any]):
        self._flat: list[Any] | None = flat  # with None for those that are only in `_packed`
        self._packed: tuple[Packing, Array] | None = None
        self._private = _NONE  # those that nobody else has seen
        self._spare: dict[int, Array] = {}
        self._workspace: _Workspace | None = None
        self._heir: dict[int, Array] | None = None  # the next trainer's spare arrays

    def peek(self) -> list[Array]:
        """The arrays, for a caller that will not keep them."""
        if self._flat is None:
            raise RuntimeError(
                "This trainer was used up by a step, since it has `donate=True`. Go on with the "
                "trainer that the step returned, or leave `donate` off to keep both."
            )
        if self._packed and self._flat[(packing := self._packed[0]).indices[-1]] is None:
            with eval_context():  # so that no tracer is left here
                parts = jax.device_put(packing.unpack(np.array(self._packed[1]), np))
            for i, x in zip(packing.indices, parts, strict=True):
                self._flat[i] = x
        return self._flat

    def count(self) -> Array:
        """The number of steps, which comes first and is never packed."""
        return (self._flat or self.peek())[0]

    def share(self) -> list[Array]:
        """The arrays, which no step will overwrite from now on."""
        self._private, self._spare = _NONE, {}
        return self.peek()

    def advance(self, access: Access, call: Any, *inputs: Any) -> tuple["Arrays", list[Any]]:
        """The arrays after `call(changed, read, spare, *inputs)`, and its other outputs."""
        changed, read, packing, writes, workspace = access
        packed = self._packed if self._packed and self._packed[0] == packing else None
        flat: list[Any] = list(self._flat if packed and self._flat else self.peek())
        old, spare = [flat[i] for i in changed], []
        if writes == "old" and not self._private.issuperset(changed):
            old = [flat[i] if i in self._private else copy(flat[i]) for i in changed]
        elif writes == "spare":
            spare = [self._spare.pop(i) if i in self._spare else copy(flat[i]) for i in changed]
        if workspace:
            spare += _take_workspace(workspace, flat[0], self._workspace)
        if packed:
            old.append(packed[1])
        elif packing:
            old.append(copy(jax.device_put(packing.pack([flat[i] for i in packing.indices], np))))
        new, *others = call(old, [flat[i] for i in read], spare, *inputs)

        after = Arrays(flat)
        if workspace:
            after._workspace = _Workspace(new[-len(workspace) :])
            _workspaces[_place(workspace, new[0])] = after._workspace
        for i, x in zip(changed, new, strict=False):
            flat[i] = x
        if writes == "old":
            after._private, self._flat, self._packed = self._private.union(changed), None, None
        elif writes == "spare":
            after._private, self._heir = frozenset(changed), after._spare
            self._private &= after._private  # both hold the arrays that did not change
        else:
            self._private = _NONE
        if packing:
            after._packed = packing, new[-1]
            for i in packing.indices:
                flat[i] = None
            after._private = after._private.difference(packing.indices)
        return after, others

    def __del__(self) -> None:
        if self._heir is not None and self._flat:
            self._heir.update((i, self._flat[i]) for i in self._private)
