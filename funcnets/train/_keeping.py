"""`fit`'s options, its validation, and the checkpoints that it keeps."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import RunFiles
from ..engine import check_count
from ._core import Core
from ._evaluate import evaluate
from ._history import Rows
from .batches import check_batches

PREFIX = "validation/"


class FitOptions(NamedTuple):
    callback: Callable[..., Any] | None
    callback_every: int
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int
    progress: bool
    validation: Iterable[object] | None
    validation_every: int
    keep_best: bool | str
    keep_last: int

    def check(self) -> None:
        for name in "callback_every", "checkpoint_every", "validation_every":
            check_count(getattr(self, name), name, 1)
        if (check_count(self.keep_last, "keep_last") or self.keep_best) and self.checkpoint is None:
            raise ValueError(
                "`keep_best` and `keep_last` keep files beside `checkpoint=`. Pass one."
            )
        if self.keep_best and self.validation is None:
            raise ValueError("`keep_best` judges by the validation. Pass `validation=`.")
        if self.validation is not None:
            check_batches(self.validation, functions=False)
        if isinstance(self.validation, Iterator):
            raise TypeError("`validation` is read many times, but is an iterator. Pass a list.")


class Keeper:
    """Validates a run, and saves it."""

    def __init__(self, options: FitOptions, files: RunFiles | None, history_rows: list[Rows]):
        self.options, self.files, self.history_rows = options, files, history_rows
        self.metric = PREFIX + (options.keep_best if isinstance(options.keep_best, str) else "loss")
        earlier = (x for _, rows in history_rows for x in rows.get(self.metric, ()))
        self.best = min((x for x in earlier if not np.isnan(x)), default=np.inf)

    def validate(self, trainer: Core) -> dict[str, float]:
        """Adds the scores to the last step's row of the history."""
        scores = evaluate(trainer, self.options.validation or (), "inference")
        scores = {PREFIX + name: x for name, x in scores.items()}
        if self.options.keep_best and self.metric not in scores:
            raise ValueError(
                f"`keep_best` needs the metric {self.metric!r}, but has {list(scores)}."
            )
        steps, rows = self.history_rows[-1]
        last = {name: np.append(np.full(steps - 1, np.nan), x) for name, x in scores.items()}
        self.history_rows[-1] = Rows(steps, rows | last)
        return scores

    def is_best(self) -> bool:
        """Whether the last step's score is the lowest so far."""
        if not (self.options.keep_best and self.history_rows):
            return False
        score = self.history_rows[-1].metrics.get(self.metric, [np.nan])[-1]
        self.best = min(self.best, score)
        return bool(score == self.best)
