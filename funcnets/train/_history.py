"""The scalar metrics of many steps."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..checkpoint import Record


class Rows(NamedTuple):
    steps: int
    metrics: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class History:
    """The first `length` calls of a run, and what else a checkpoint needs to go on with it."""

    calls: list[Rows]
    length: int
    first_step: int
    loader: str | None = None

    @classmethod
    def of(cls, record: Record) -> "History":
        rows = Rows(len(record.history["loss"]), record.history)
        return cls([rows], 1, record.first_step, record.loader)

    def table(self) -> dict[str, np.ndarray]:
        calls = self.calls[: self.length]
        names = dict.fromkeys(name for _, metrics in calls for name in metrics)
        column = lambda name: [m[name] if name in m else np.full(n, np.nan) for n, m in calls]
        return {name: np.concatenate(column(name)) for name in names} or {"loss": np.zeros(0)}

    def record(self) -> Record:
        return Record(self.table(), self.first_step, self.loader)
