"""Pytrees: paths, differences, markers, devices, and how stacked layers are stored."""

from ._devices import (
    axes_dividing,
    copy_array,
    named_sharding,
    on_host,
    platform_of,
    put,
    put_share,
    within,
)
from ._diff import ArrayType, first_difference, outline
from ._fingerprint import Identity, fingerprint, in_library
from ._frozen import (
    Frozen,
    frozen_layers,
    has_frozen,
    is_frozen,
    map_marks,
    marks_of,
    pick_marks,
    plain_type,
    standing_for,
    thaw,
    with_frozen_layers,
    with_marks,
)
from ._host import aligned_empty, copy_tensor, is_tensor, suits_numpy
from ._index import (
    TAKE,
    check_index,
    choose,
    is_symbolic,
    is_traced,
    refuse_outside,
    take,
    watch_outside,
)
from ._layers import (
    PerLayer,
    Ranks,
    Stacked,
    check_stackable,
    checked_layers,
    hide,
    hide_flags,
    is_slot,
    layer_kind,
    layer_outline,
    layers_of,
    merge,
    merge_alike,
    ranks,
    reveal,
    stack_arrays,
    store_floats,
    zip_leaves,
)
from ._markers import (
    Caller,
    Constant,
    Container,
    Fixed,
    Statistics,
    assembled,
    callees_of,
    converts,
    has_statistics,
    is_data,
    is_running_state,
    unwrap,
)
from ._paths import KeyPath, by_path, children_of, holding, one_level, show_path
from ._split import Skeleton, arrays_of, is_array, is_key, split
