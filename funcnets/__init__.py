"""Neural networks that loop, on JAX: equal to the Python loop, compiled once."""

from . import nn
from .containers import Bank, Id, bank_id
from .loops import Stack, Static, fold, repeat, scan
from .train import Loss, Trainer

__all__ = [
    "Bank",
    "Id",
    "Loss",
    "Stack",
    "Static",
    "Trainer",
    "bank_id",
    "fold",
    "nn",
    "repeat",
    "scan",
]
