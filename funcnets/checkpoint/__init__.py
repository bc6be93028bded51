"""`save` and `load`: matching the leaves of a tree with tensors, by name."""

from ._carry_over import carry_over
from ._checkpoint import load, save
from ._filler import Filler, listed
from ._names import Named, is_adapter_scale, is_dropout_rate, map_named, named_arrays, named_leaves
from ._record import Record
from ._restore import restore
from ._resume import RunFiles
from ._saved import Past, Saved
from ._settings import injected
