"""Training, stack-aware optimisers and checkpoints."""

from ._checkpoint import load, save
from ._freeze import freeze, unfreeze
from ._mesh import shard
from ._names import map_named, named_leaves
from ._objective import Loss
from ._orbax import import_orbax
from ._per_layer import per_layer
from ._restore import restore
from ._summary import summary
from ._tensors import Contents, Filler, Stored, Tensor, by_name, damaged, is_array, listed
from ._trainer import Trainer

__all__ = [
    "Contents",
    "Filler",
    "Loss",
    "Stored",
    "Tensor",
    "Trainer",
    "by_name",
    "damaged",
    "freeze",
    "import_orbax",
    "is_array",
    "listed",
    "load",
    "map_named",
    "named_leaves",
    "per_layer",
    "restore",
    "save",
    "shard",
    "summary",
    "unfreeze",
]
