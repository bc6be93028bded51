"""The arithmetic of attention: all pairs at once, or tile by tile."""

from ._derivatives import attend_in_tiles
from ._logits import Heads, Reach, attend_at_once, seen
from ._rotary import checked_frequencies, rotate
from ._tiles import suits_tiles
