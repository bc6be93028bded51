"""The loop engine, the Stack that it reads and returns, and the loops built on it."""

from ._stack import Stack, collect, from_stored, take_layers  # isort: skip
from ._build import Calls, for_each, initialise, make_all, vmaps_exactly
from ._container import apply_layer, call_layer, lift_key, step_layer, thread_layer, update_layer
from ._edit import Editor
from ._engine import Unstackable
from ._failure import Result
from ._fixed_point import fixed_point
from ._layers import (
    PerLayer,
    hide,
    hide_flags,
    kind,
    layer_outline,
    merge_alike,
    reveal,
    stack_arrays,
    store_floats,
    zip_leaves,
)
from ._op import Op, refuse_derivative, zeros
from ._options import Remat, check_count, check_options
from ._program import (
    Program,
    as_array,
    bind,
    compile_once,
    interpret,
    is_transformed,
    operation,
    scan_sizes,
    size_in_bytes,
    trace,
)
from ._purity import uses_name
from ._remat import ARITHMETIC
from ._repeat import repeat
from ._rows import concatenate, first_layer, select
from ._scan import fold, scan
from ._signature import check_key, key_argument, key_first
from ._solvers import Anderson
from ._static import Static
from ._while import while_loop

__all__ = [
    "ARITHMETIC",
    "Anderson",
    "Calls",
    "Editor",
    "Op",
    "PerLayer",
    "Program",
    "Remat",
    "Result",
    "Stack",
    "Static",
    "Unstackable",
    "apply_layer",
    "as_array",
    "bind",
    "call_layer",
    "check_count",
    "check_key",
    "check_options",
    "collect",
    "compile_once",
    "concatenate",
    "first_layer",
    "fixed_point",
    "fold",
    "for_each",
    "from_stored",
    "hide",
    "hide_flags",
    "initialise",
    "interpret",
    "is_transformed",
    "key_argument",
    "key_first",
    "kind",
    "layer_outline",
    "lift_key",
    "make_all",
    "merge_alike",
    "operation",
    "refuse_derivative",
    "repeat",
    "reveal",
    "scan",
    "scan_sizes",
    "select",
    "size_in_bytes",
    "stack_arrays",
    "step_layer",
    "store_floats",
    "take_layers",
    "thread_layer",
    "trace",
    "update_layer",
    "uses_name",
    "vmaps_exactly",
    "while_loop",
    "zeros",
    "zip_leaves",
]
