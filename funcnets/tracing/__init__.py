"""Programs, their cache and our primitive. Only this folder imports JAX's extension modules."""

from ._arrays import (
    Arrays,
    Sparse,
    borrow,
    check_no_manual_axes,
    detach,
    replace,
    scatter,
    sections,
    select,
    size_in_bytes,
    sliced_type,
    stacked_type,
    whole_first_axis,
    zeros,
)
from ._cache import compile_once, eagerly, is_transformed
from ._contents import operation
from ._initialise import (
    TreeTrace,
    for_each,
    initialise,
    map_examples,
    silent_key,
    trace_example,
    vmaps_exactly,
)
from ._interpret import (
    Aval,
    Equation,
    Jaxpr,
    as_array,
    bind,
    interpret,
    operation_of,
    scan_sizes,
)
from ._op import InAxes, MappedAxis, Op, batch_max, jvp_of, refuse_derivative, suits_op
from ._patterns import (
    Overwrite,
    Passing,
    convolves,
    end_of_raising,
    has_checks,
    has_other_effects,
    makes_ref,
    overwrites,
    passed_on,
    scalars_in,
)
from ._program import Program, Trace, program_of, trace
from ._remat import Remat, by_default, checkpoint, without_offloading
from ._rounding import inner_rounding, tolerance
from ._shared_weights import SharedWeights, plain_loop_in, sharing_weights
from ._shortcuts import by_shortcut, slicing_late
from ._surroundings import Surroundings, uses_name, values_read
