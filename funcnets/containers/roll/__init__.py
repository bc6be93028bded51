"""`roll`, which finds the stacks in a list."""

from ._roll import Rolled, is_intact, placed_parts, roll
