"""Containers built from stacks."""

from ._bank import Bank, bank_id, banks_in
from ._names import Id, make_id

__all__ = ["Bank", "Id", "bank_id", "banks_in", "make_id"]
