"""The loop engine, the Stack that it reads and returns, and the loops built on it."""

from ._stack import Editor, Stack, from_stored  # isort: skip  (first: it closes an import circle)
from ._build import initialise, vectorised
from ._layers import kind
from ._program import compile_once, is_staging, trace
from ._repeat import repeat
from ._scan import fold, scan
from ._signature import call_layer, check_key, key_argument
from ._static import Static

__all__ = [
    "Editor",
    "Stack",
    "Static",
    "call_layer",
    "check_key",
    "compile_once",
    "fold",
    "from_stored",
    "initialise",
    "is_staging",
    "key_argument",
    "kind",
    "repeat",
    "scan",
    "trace",
    "vectorised",
]
