"""From Flax to funcnets: wrap, port, compare. Only `wrap` and `compare` need Flax installed."""

from ..porting import read_checkpoint
from ._compare import Comparison, compare
from ._port import export, port
from ._wrap import Wrapped, wrap

__all__ = ["Comparison", "Wrapped", "compare", "export", "port", "read_checkpoint", "wrap"]
