"""`fixed_point` and its solvers."""

from ._fixed_point import fixed_point
from ._solvers import Anderson
