"""Loops whose length is known only once they have run."""

from ._result import Result
from ._stages import check_cap, run_stages, trace_stages
from ._while import while_loop
