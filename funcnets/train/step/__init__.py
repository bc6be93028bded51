"""One training step, as a pure function of pytrees."""

from ._guard import Guard
from ._metrics import named_metrics, scalars
from ._objective import Loss, Method, measure
from ._step import take_step
