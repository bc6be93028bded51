"""Training."""

from ._step import Loss
from ._trainer import Trainer

__all__ = ["Loss", "Trainer"]
