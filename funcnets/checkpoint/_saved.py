"""What this folder needs of a Trainer, which lies above it."""

import abc
import pathlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from ..optim import State
from ._record import Record
from .files import Course


class Past(NamedTuple):
    """What a trainer hands on to those that follow from it, beside its state."""

    stamps: Mapping[pathlib.Path, str] = {}  # of the checkpoints that hold it or an ancestor
    course: Course = Course()
    unread: Iterator[object] | None = None  # has the batches that a stopped `fit` read ahead


class Saved(abc.ABC):
    """A Trainer, which is named as its State is."""

    __slots__ = ()
    _past: Past

    @abc.abstractmethod
    def _steps(self) -> int: ...

    @abc.abstractmethod
    def _state(self) -> State: ...

    @abc.abstractmethod
    def _with_state(self, state: State) -> Self: ...

    @abc.abstractmethod
    def _record(self) -> Record | None: ...

    @abc.abstractmethod
    def _recall(self, record: Record) -> None: ...

    @abc.abstractmethod
    def _note(self, past: Past, shared: bool = False) -> None:
        """With `shared`, it is new, and all that will share its setup follow from it."""
