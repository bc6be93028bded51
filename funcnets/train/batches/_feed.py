"""Where `fit` takes its batches from."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ._loader import iterator_at, state_of

Origin = Iterable[object] | Callable[[int], object]


class Feed(Iterator[object]):
    """Batches, with room in front for those that `fit` read ahead and took no step for."""

    def __init__(self, origin: Origin, step: int, state: str | None = None):
        self.origin = origin
        self.ahead: collections.deque[object] = collections.deque()
        self.taken = 0  # and not given back
        self.failed = 0  # of those, how many made no step, and are not in any trainer's course yet
        self.states: dict[int, str | None] = {}  # the loader's, after so many batches
        self.error: Exception | None = None  # of the loader, which has not been raised yet
        self.steps_left: int | None = None  # of a `fit` that stopped
        restored = iterator_at(origin, state) if state else None
        self.is_restored = restored is not None
        if restored is not None:
            self._rest = restored
        else:
            is_function = not isinstance(origin, Iterable)
            self._rest = map(origin, itertools.count(step)) if is_function else iter(origin)

    def fetch(self, with_state: bool) -> None:
        """Puts the next batch in front, unless one is there or none is left."""
        if self.error and not self.ahead:
            error, self.error = self.error, None
            raise error
        if not self.ahead:  # in one call, so that no signal comes between taking and keeping it
            self.ahead.extend(itertools.islice(self._rest, 1))
            if with_state and self.ahead and (state := state_of(self.origin, self._rest)):
                self.states[self.taken + 1] = state

    def forget_before(self, count: int) -> None:
        self.states = {n: state for n, state in self.states.items() if n >= count}

    def give_back(self, batches: Sequence[object]) -> None:
        self.ahead.extendleft(reversed(batches))
        self.taken -= len(batches)

    def __next__(self) -> object:
        batch = self.ahead.popleft() if self.ahead else next(self._rest)
        self.taken += 1
        return batch
