"""Says why a step compiles."""

import collections
import sys
import weakref
from typing import Any

from jaxtyping import PyTree
from tqdm.auto import tqdm

from ..tree import first_difference, show_path

# Outlines hold no arrays. They span trainers, since a changed model means a new trainer.
_earlier: collections.deque[tuple[str, PyTree]] = collections.deque(maxlen=64)
_compiled: "weakref.WeakSet[Any]" = weakref.WeakSet()


def explain_compilation(call: object, mode: str, now: dict[str, PyTree]) -> None:
    if call not in _compiled:
        _compiled.add(call)
        what = {"step": "step", "fit": "fit", "retry": "fit"}.get(mode, "evaluate")
        tqdm.write(f"funcnets: compiling `{what}`: {_cause(mode, now)}", file=sys.stderr)
    _earlier.appendleft((mode, now))


def _cause(mode: str, now: dict[str, PyTree]) -> str:
    earlier = [outline for other, outline in _earlier if other == mode]
    if mode == "retry":
        return "a step was held back, and is tried with a guard that lets the optimiser skip it."
    if not earlier:
        return "it is the first."
    for part in "model", "batch":
        if found := first_difference(earlier[0][part], now[part]):
            return f"{show_path(part, found.path)} was {found.left} and is now {found.right}."
    return (
        "the model and the batch are of the same kind as last time, so the optimiser, the types "
        "in its state, the loss or something that the loss reads has changed."
    )
