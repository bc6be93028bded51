"""Containers built from stacks."""

from ._bank import Bank, bank_id, bank_of_groups, banks_in
from ._names import Id, make_id
from ._roll import Rolled, roll
from ._unstack import unstack

__all__ = [
    "Bank",
    "Id",
    "Rolled",
    "bank_id",
    "bank_of_groups",
    "banks_in",
    "make_id",
    "roll",
    "unstack",
]
