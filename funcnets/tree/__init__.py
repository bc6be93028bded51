"""Pytree tools that the rest of funcnets shares. Not public."""

from ._diff import ArrayType, Difference, first_difference, outline, show_path
from ._fingerprint import fingerprint
from ._index import check_index, is_traced, refuse_outside, take, watch_outside
from ._markers import Fixed, Frozen, Statistics, converts, has_statistics, is_statistics, unwrap
from ._split import Skeleton, split

__all__ = [
    "ArrayType",
    "Difference",
    "Fixed",
    "Frozen",
    "Skeleton",
    "Statistics",
    "check_index",
    "converts",
    "fingerprint",
    "first_difference",
    "has_statistics",
    "is_statistics",
    "is_traced",
    "outline",
    "refuse_outside",
    "show_path",
    "split",
    "take",
    "unwrap",
    "watch_outside",
]
