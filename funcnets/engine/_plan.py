"""Cuts a loop's steps into segments, each of which runs as one `lax.scan` or one call."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ._steps import Step, StepRun


class Segment(NamedTuple):
    """Consecutive steps. Which distinct step runs when is in `order`, if there are several."""

    steps: tuple[Step, ...]
    order: tuple[int, ...] | None
    length: int
    block: int | None  # with nested remat, the steps per outer checkpoint
    detached: bool  # no gradient flows through it


def plan(runs: list[StepRun], nested: bool, detached_steps: int) -> list[Segment]:
    segments = []
    for detached, part in zip((True, False), _cut(runs, detached_steps), strict=True):
        for stretch in _stretches(part):
            number = {step: i for i, step in enumerate(dict(stretch))}
            # A loop per run is fastest, but repeats a step's code each time that it comes back.
            groups = [[run] for run in stretch] if len(stretch) <= 2 * len(number) else [stretch]
            for group in groups:
                segments += _segments(group, nested and not detached, detached)
    return segments


def _cut(runs: list[StepRun], at: int) -> tuple[list[StepRun], list[StepRun]]:
    """The first `at` steps, and the rest."""
    head, tail = [], []
    for step, count in runs:
        taken = min(at, count)
        at -= taken
        head += [(step, taken)] if taken else []
        tail += [(step, count - taken)] if count > taken else []
    return head, tail


def _stretches(runs: list[StepRun]) -> Iterator[list[StepRun]]:
    """Splits wherever the carry leaves a type for good, since no step can come back after that."""
    last_arrival = {step.after: i for i, (step, _) in enumerate(runs)}
    start = end = 0
    for i, (step, _) in enumerate(runs):
        end = max(end, i, last_arrival.get(step.before, i))
        if i == end:
            yield runs[start : i + 1]
            start = i + 1


def _segments(runs: list[StepRun], nested: bool, detached: bool) -> Iterator[Segment]:
    total = sum(count for _, count in runs)
    block = _block_size(total) if nested and total >= 4 else None
    whole, remainder = _cut(runs, total - total % (block or 1))
    for part, size in ((whole, block), (remainder, None)):
        if part:
            number = {step: i for i, step in enumerate(dict(part))}
            order = (
                [number[step] for step, n in part for _ in range(n)] if len(number) > 1 else None
            )
            count = sum(n for _, n in part)
            yield Segment(tuple(number), tuple(order) if order else None, count, size, detached)


def _block_size(n: int) -> int:
    """About sqrt(n). A divisor is best, since a remainder compiles the step a second time."""
    root = math.isqrt(n)
    return next((size for size in range(root, max(root * 2 // 3, 1), -1) if n % size == 0), root)
