"""Training, stack-aware optimisers and checkpoints."""

from ._checkpoint import load, save
from ._files import damaged, local_path, of_another_kind, start_of
from ._filler import Filler, listed
from ._freeze import freeze, unfreeze
from ._mesh import shard
from ._names import map_named, named_leaves
from ._objective import Loss
from ._orbax import import_orbax, saves
from ._per_layer import per_layer
from ._restore import restore
from ._safetensors import holds_tensors
from ._safetensors import read as read_safetensors
from ._summary import summary
from ._tensors import Contents, Stored, Tensor, by_name, is_array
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
    "holds_tensors",
    "import_orbax",
    "is_array",
    "listed",
    "load",
    "local_path",
    "map_named",
    "named_leaves",
    "of_another_kind",
    "per_layer",
    "read_safetensors",
    "restore",
    "save",
    "saves",
    "shard",
    "start_of",
    "summary",
    "unfreeze",
]
