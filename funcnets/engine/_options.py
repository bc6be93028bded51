"""The options that all loops share."""

import operator
from typing import Any

from ..tree import is_traced, outline

# Far above real use. Past them, compiling would take hours, and look like a hang.
MAX_UNROLLED = 10_000
MAX_DISTINCT_STEPS = 2_000
MAX_LOOP_NESTING = 16


def check_options(remat: object, unroll: object) -> None:
    if not (isinstance(remat, bool) or callable(remat) or remat == "nested"):
        raise ValueError(
            f"`remat` must be False, True, 'nested' or a `jax.checkpoint` policy, but is {remat!r}."
        )
    if not isinstance(unroll, bool):
        check_count(unroll, "unroll", lowest=1)


def check_unrolled(unroll: int, length: int) -> int:
    """How many steps each iteration of a loop of at most this length writes out."""
    steps = max(1, length if unroll is True else min(unroll, length))
    if steps > MAX_UNROLLED:
        raise ValueError(
            f"`unroll={unroll}` would write out more than {MAX_UNROLLED:,} steps. "
            "Pass a small number, such as `unroll=8`."
        )
    return steps


def check_count(n: Any, name: str, lowest: int = 0) -> int:
    if is_traced(n):
        raise TypeError(
            f"`{name}` is traced, but must be known when the loop compiles. `jax.jit` and "
            "`Trainer.step` trace their int arguments, so close over it instead."
        )
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"`{name}` must be an integer, but is {outline(n)!r}.")
    if (n := operator.index(n)) < lowest:
        raise ValueError(f"`{name}` must be {lowest} or more, but is {n}.")
    return n


def too_many_steps(start: str, what: str) -> ValueError:
    return ValueError(
        f"{start} {MAX_DISTINCT_STEPS:,} {what}, and the body compiles for each. Pass numbers as "
        "an array, not as a `fn.Static`, and pad what changes shape to a few sizes."
    )
