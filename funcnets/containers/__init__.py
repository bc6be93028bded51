"""Stacks, banks and rolled lists, and what walks through all three."""

from ._levels import LAYERS, Level, Levels, entry_levels, survey
from ._summary import summary
from ._unstack import unstack
