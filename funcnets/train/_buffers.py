"""A trainer's arrays, and which of them a step may overwrite.

A step either makes new arrays or works in place. In place, it overwrites only arrays that came from
such a step and that nobody has been given since. Any other is copied first.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxtyping import Array

from ..tracing import Arrays
from ..tree import copy_array


class Access(NamedTuple):
    """What a compiled step does with a trainer's arrays, by their numbers."""

    changed: tuple[int, ...]
    read: tuple[int, ...]  # and not changed
    in_place: bool


class Buffers:
    __slots__ = ("__weakref__", "_arrays", "_lender", "_own")

    def __init__(self, arrays: Iterable[Array], own: frozenset[int] = frozenset()):
        self._arrays: Arrays | None = list(arrays)
        self._own = own  # those that nobody else has seen
        self._lender: Buffers | None = None

    def peek(self) -> Arrays:
        """The arrays, for a caller that will not keep them."""
        if self._arrays is None:
            raise RuntimeError(
                "This trainer was used up by a step, since it has `donate=True`. Go on with the "
                "trainer that the step returned, or leave `donate` off to keep both."
            )
        return self._arrays

    def share(self) -> Arrays:
        """The arrays, which no step will overwrite from now on."""
        self._own = frozenset()
        self._end_loan()
        return list(self.peek())

    def lend[Returned](self, use: Callable[["Buffers"], Returned]) -> Returned:
        """`use(equal buffers)`, which shares the arrays only if it takes them, or keeps those."""
        loan = Buffers(self.peek())
        loan._lender, still_there = self, weakref.ref(loan)
        try:
            return use(loan)
        finally:
            del loan
            if (kept := still_there()) is not None:
                kept._end_loan()

    def _end_loan(self) -> None:
        if self._lender is not None:
            self._lender._own, self._lender = frozenset(), None

    def advance[Returned](
        self, access: Access, call: Callable[..., tuple[Arrays, Returned]], *inputs: object
    ) -> tuple["Buffers", Returned]:
        """The arrays after `call(changed, read, *inputs)`, and its other result."""
        arrays, (changed, read, in_place) = self.peek(), access
        self._end_loan()
        if in_place and not self._own.issuperset(changed):
            for i in set(changed) - self._own:  # one by one, so that each old one can be freed
                arrays[i] = copy_array(arrays[i]).block_until_ready()
        new, result = call([arrays[i] for i in changed], [arrays[i] for i in read], *inputs)
        updated = list(arrays)
        for i, x in zip(changed, new, strict=True):
            updated[i] = x
        after = Buffers(updated, self._own.union(changed) if in_place else frozenset())
        self._arrays, self._own = None if in_place else arrays, frozenset()
        return after, result
