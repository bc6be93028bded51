"""Finds runs and repeating periods in a sequence."""

from collections.abc import Sequence

import numpy as np

MAX_PERIOD = 256


def find_periods(kinds: Sequence[int]) -> list[tuple[int, int]]:
    """Covers `kinds` by `(period, repeats)` pairs, with as few layers to compile as it can find.

    Time is linear in the length. A layer on its own is `(1, 1)`.
    """
    n = len(kinds)
    periods = np.arange(1, min(MAX_PERIOD, n // 2) + 1)
    padded = np.concatenate([np.array(kinds, int), np.full(len(periods) + 1, -1)])
    # A period is rolled in turn, so it costs about one layer per run of equal layers in it.
    runs_before = np.concatenate([[0], np.cumsum(padded[1:] != padded[:-1])])
    cost, best = np.zeros(n + 1), [(1, 1)] * n
    # For each period p: how far from here it holds that kinds[j] == kinds[j + p].
    matching = np.zeros_like(periods)
    for i in reversed(range(n)):
        cost[i] = 1 + cost[i + 1]
        matching = np.where(padded[i + periods] == padded[i], matching + 1, 0)
        repeating = periods[matching >= periods]
        if len(repeating):
            repeats = matching[repeating - 1] // repeating + 1
            size = 1 + runs_before[i + repeating - 1] - runs_before[i]
            # The small charge per layer of a period breaks ties in favour of short ones.
            costs = size + (repeating - 1) / (2 * MAX_PERIOD) + cost[i + repeating * repeats]
            if costs[k := costs.argmin()] <= cost[i]:
                cost[i], best[i] = costs[k], (int(repeating[k]), int(repeats[k]))
    found, i = [], 0
    while i < n:
        found.append(best[i])
        i += best[i][0] * best[i][1]
    return found
