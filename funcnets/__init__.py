"""Neural networks that loop, on JAX: equal to the Python loop, compiled once."""

import importlib
from typing import TYPE_CHECKING, Any

# From deep inside our own imports, CPython takes half as long again to import JAX.
import jax as _jax  # noqa: F401

from . import nn
from .containers import Bank, Id, Rolled, bank_id, roll, unstack
from .loops import Anderson, Result, Stack, Static, fixed_point, fold, repeat, scan, while_loop
from .train import Loss, Trainer, freeze, load, per_layer, save, shard, summary, unfreeze

if TYPE_CHECKING:
    from . import flax as flax
    from . import testing as testing


def __getattr__(name: str) -> Any:
    if name in ("flax", "testing"):  # on demand, since they have dependencies of their own
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Anderson",
    "Bank",
    "Id",
    "Loss",
    "Result",
    "Rolled",
    "Stack",
    "Static",
    "Trainer",
    "bank_id",
    "fixed_point",
    "fold",
    "freeze",
    "load",
    "nn",
    "per_layer",
    "repeat",
    "roll",
    "save",
    "scan",
    "shard",
    "summary",
    "unfreeze",
    "unstack",
    "while_loop",
]
