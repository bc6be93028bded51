"""Checks layers, and devices, against unrolled execution. It needs Hypothesis."""

try:
    from . import strategies, unrolled
except ModuleNotFoundError as error:
    error.add_note("`funcnets.testing` needs Hypothesis: `pip install hypothesis`.")
    raise
from ._assertions import assert_close, compilations, tolerance
from ._check import check_layer

__all__ = ["assert_close", "check_layer", "compilations", "strategies", "tolerance", "unrolled"]
