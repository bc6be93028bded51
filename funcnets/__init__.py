"""Neural networks that loop, on JAX: equal to the Python loop, compiled once."""

import importlib
from typing import TYPE_CHECKING, Any

# From deep inside our own imports, CPython takes half as long again to import JAX.
import jax as _jax  # noqa: F401

from . import nn
from .checkpoint import load, save
from .containers import summary, unstack
from .containers.bank import Bank, Id, bank_id
from .containers.roll import Rolled, roll
from .containers.stack import Stack
from .engine import Static
from .loops import fold, repeat, scan
from .loops.fixed_point import Anderson, fixed_point
from .loops.while_loop import Result, while_loop
from .optim import freeze, per_layer, unfreeze
from .porting import export, port
from .train import Trainer, shard
from .train.step import Loss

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
    "export",
    "fixed_point",
    "fold",
    "freeze",
    "load",
    "nn",
    "per_layer",
    "port",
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
