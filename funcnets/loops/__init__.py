"""`scan`, `fold` and `repeat`."""

from ._repeat import repeat
from ._scan import fold, scan
