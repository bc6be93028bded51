"""Runs a trace of separate layers on the stacked arrays."""

from ._evaluation import Evaluation
from ._graph import Node
from ._plan import Output, Plan, Traced
