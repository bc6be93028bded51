"""`Stack`, on which the other containers rest."""

from ._build import Calls, make_all
from ._calls import (
    apply_layer,
    call_layer,
    check_pair,
    lift_key,
    step_layer,
    thread_layer,
    update_layer,
)
from ._edit import Editor
from ._rows import first_layer, join_stacks, pick_layers
from ._stack import Stack, as_stacks, collect, from_stored, take_layers, with_layers
