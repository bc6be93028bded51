"""Training, stack-aware optimisers and checkpoints."""

from ._checkpoint import load, save
from ._freeze import freeze, unfreeze
from ._mesh import shard
from ._optimiser import per_layer
from ._step import Loss
from ._summary import summary
from ._trainer import Trainer

__all__ = ["Loss", "Trainer", "freeze", "load", "per_layer", "save", "shard", "summary", "unfreeze"]
