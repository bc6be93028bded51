"""The scalar metrics of many steps."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class History:
    """The first `length` calls of a run, each with its number of steps and its scalar metrics."""

    calls: list[tuple[int, dict[str, np.ndarray]]]
    length: int

    def table(self) -> dict[str, np.ndarray]:
        calls = self.calls[: self.length]
        names = dict.fromkeys(name for _, metrics in calls for name in metrics)
        column = lambda name: [m[name] if name in m else np.full(n, np.nan) for n, m in calls]
        return {name: np.concatenate(column(name)) for name in names} or {"loss": np.zeros(0)}
