"""`save` and `load`: matching the leaves of a tree with tensors, by name."""

from ._carry_over import carry_over
from ._checkpoint import load, save
from ._filler import Filler, listed
from ._names import Named, map_named, named_arrays, named_leaves
from ._restore import restore
from ._resume import resume, save_run
from ._saved import Past, Saved
from ._settings import injected
