"""Containers built from stacks."""

from ._bank import Bank, bank_id, banks_in
from ._names import Id, make_id
from ._roll import Rolled, roll

__all__ = ["Bank", "Id", "Rolled", "bank_id", "banks_in", "make_id", "roll"]
