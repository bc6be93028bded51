"""Where `fit` takes its batches from."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

Origin = Iterable[object] | Callable[[int], object]


class Feed(Iterator[object]):
    """Batches, with room in front for those that `fit` read ahead and took no step for."""

    def __init__(self, origin: Origin, step: int):
        self.origin = origin
        self.ahead: collections.deque[object] = collections.deque()
        self.taken = 0  # and not given back
        self.failed = 0  # of those, how many made no step, and are not in any trainer's course yet
        is_function = not isinstance(origin, Iterable)
        self._rest = map(origin, itertools.count(step)) if is_function else iter(origin)

    def fetch(self) -> None:
        """Puts the next batch in front, unless one is there or none is left."""
        if not self.ahead:  # in one call, so that no signal comes between taking and keeping it
            self.ahead.extend(itertools.islice(self._rest, 1))

    def give_back(self, batches: Sequence[object]) -> None:
        self.ahead.extendleft(reversed(batches))
        self.taken -= len(batches)

    def __next__(self) -> object:
        batch = self.ahead.popleft() if self.ahead else next(self._rest)
        self.taken += 1
        return batch
