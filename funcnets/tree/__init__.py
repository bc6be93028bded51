"""Pytree tools that the rest of funcnets shares. Not public."""

from ._diff import ArrayType, first_difference, outline, show_path
from ._fingerprint import fingerprint, in_library
from ._frozen import (
    Frozen,
    frozen_layers,
    has_frozen,
    is_frozen,
    map_marks,
    marks_of,
    pick_marks,
    plain_type,
    thaw,
    with_frozen_layers,
    with_marks,
)
from ._host import aligned_empty, suits_numpy
from ._index import TAKE, check_index, choose, is_traced, refuse_outside, take, watch_outside
from ._markers import (
    Caller,
    Constant,
    Container,
    Fixed,
    Statistics,
    converts,
    has_statistics,
    is_data,
    is_running_state,
    unwrap,
)
from ._split import Skeleton, split

__all__ = [
    "TAKE",
    "ArrayType",
    "Caller",
    "Constant",
    "Container",
    "Fixed",
    "Frozen",
    "Skeleton",
    "Statistics",
    "aligned_empty",
    "check_index",
    "choose",
    "converts",
    "fingerprint",
    "first_difference",
    "frozen_layers",
    "has_frozen",
    "has_statistics",
    "in_library",
    "is_data",
    "is_frozen",
    "is_running_state",
    "is_traced",
    "map_marks",
    "marks_of",
    "outline",
    "pick_marks",
    "plain_type",
    "refuse_outside",
    "show_path",
    "split",
    "suits_numpy",
    "take",
    "thaw",
    "unwrap",
    "watch_outside",
    "with_frozen_layers",
    "with_marks",
]
