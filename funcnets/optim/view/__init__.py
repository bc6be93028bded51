"""Shows an optimiser lists and dicts, and stacks what it returns."""

from ._slots import Column, Slot, has_layers
from ._view import SAMPLE_SIZES, Sampled, View
