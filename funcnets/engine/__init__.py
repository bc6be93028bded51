"""Reads, traces, plans and executes a loop of known length."""

from ._carry import CarryType, convert
from ._checkify import add_twin, without_checks
from ._engine import Unstackable, run_loop, with_keys
from ._failure import Report, as_steps, nan_if, raise_if, spoil_outside
from ._keys import check_body, check_key, key_argument, key_at, key_first, names_key
from ._options import check_count, check_options, check_unrolled
from ._static import Static
from ._steps import NEEDS_PYTHON_VALUE, Step, trace_runs
from ._xs import Inputs, read_xs
