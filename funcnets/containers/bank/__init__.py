"""`Bank`, and the ids that stand for its names."""

from ._bank import Bank, bank_id, bank_of_groups, banks_in, directory_of, groups_of
from ._directory import Id, make_id
