"""`port` and `export`: pairing a model's arrays with another library's, by name."""

from ._plan import Pairing
from ._port import Ported, export, layer_arrays, port
from ._read import read_checkpoint
from ._rules import Rules, RuleTable, parts_of
from ._source import ForeignPath, Source, spelling
