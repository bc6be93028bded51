"""Checks layers, and devices, against unrolled execution. It needs Hypothesis."""

from . import strategies, unrolled
from ._assertions import assert_close, compilations, tolerance
from ._check import check_layer

__all__ = ["assert_close", "check_layer", "compilations", "strategies", "tolerance", "unrolled"]
