"""Optax on stacks and banks, as on lists and dicts. Freezing, and rates by layer."""

from ._counts import Counts, count_name, owners_by_count, read_counts, stored_counts
from ._freeze import freeze, unfreeze
from ._padded_banks import check_padding
from ._per_layer import PerLayerOptimiser, Rates, per_layer, rate_factors, scaled
from ._sample import keeps_finite
from ._state import State, may_rest, shaped_like, start_optimiser
from ._trainable import Trainable
from ._update import Arguments, Stepped, Update, changed_state
