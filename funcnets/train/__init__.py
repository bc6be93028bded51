"""The Trainer."""

from ._mesh import shard
from ._trainer import Trainer
