"""`Trainer.evaluate`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._batch import arguments, check_batches
from ._compiled import Mode
from ._history import scalars
from ._mesh import put


def evaluate(trainer: Any, batches: Iterable[Any], mode: Mode) -> dict[str, float]:
    check_batches(batches, functions=False)
    totals: dict[str, tuple[Any, int]] = {}
    for i, batch in enumerate(batches):
        batch = trainer._setup.read(arguments(batch))
        compiled, arrays = trainer._compiled(mode, batch), list(trainer._arrays.peek())
        arrays[0] = put(np.int32(i), arrays[0].sharding)  # the step, so that batch i gets key i
        _, outs = compiled.call([], [arrays[j] for j in compiled.access.read], [], batch.data)
        for name, x in scalars(compiled.metrics.fill(map(np.asarray, outs)), 0).items():
            total, count = totals.get(name, (0, 0))
            totals[name] = total + batch.size() * x.item(), count + batch.size()
    if not totals:
        raise ValueError("There was no batch to evaluate. An iterator that was used up gives none.")
    return {name: total / count for name, (total, count) in totals.items()}
