"""The loop engine, the Stack that it reads and returns, and the loops built on it."""

from ._stack import Editor, Stack, collect, from_stored, take_layers  # isort: skip
from ._build import initialise, vectorised
from ._container import Container, apply_layer, call_layer, step_layer, thread_layer, update_layer
from ._engine import Unstackable
from ._failure import Result
from ._fixed_point import fixed_point
from ._layers import hide, hide_flags, kind, reveal
from ._op import Op
from ._options import Remat, check_options
from ._program import compile_once, is_staging, trace
from ._repeat import repeat
from ._scan import fold, scan
from ._signature import check_key, key_argument, key_first
from ._solvers import Anderson
from ._static import Static
from ._while import while_loop

__all__ = [
    "Anderson",
    "Container",
    "Editor",
    "Op",
    "Remat",
    "Result",
    "Stack",
    "Static",
    "Unstackable",
    "apply_layer",
    "call_layer",
    "check_key",
    "check_options",
    "collect",
    "compile_once",
    "fixed_point",
    "fold",
    "from_stored",
    "hide",
    "hide_flags",
    "initialise",
    "is_staging",
    "key_argument",
    "key_first",
    "kind",
    "repeat",
    "reveal",
    "scan",
    "step_layer",
    "take_layers",
    "thread_layer",
    "trace",
    "update_layer",
    "vectorised",
    "while_loop",
]
