"""Makes the layers of a stack in one compiled call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..tree import split
from . import _layers, _xs
from ._program import as_array, compile_once, trace
from ._signature import check_key, key_first
from ._static import Static
from ._steps import NEEDS_PYTHON_VALUE
from ._threefry import run_with_fused_bits

_SMALL = 2**20


def layers(make: Callable[..., Any], n: int, xs: PyTree, key: Any) -> PyTree:
    """`[make(k, x) for k, x in zip(split(key, n), xs)]`, stored as a Stack stores them."""
    if not callable(make) or _is_layer(make):
        raise TypeError(
            "`fn.Stack(make, n, key=key)` takes a function from a key to a layer. "
            "To stack layers that exist already, use `fn.Stack.of(layers)`."
        )
    make = key_first(make)
    check_key(key, "`fn.Stack`")
    if xs is None:
        return vectorised(make, lambda: [jax.random.split(key, n)])
    if isinstance(xs, (list, range)) or (type(xs) is tuple and all(map(np.isscalar, xs))):
        xs = Static(xs)
    inputs = _xs.read(xs, n, "n")
    if inputs.statics:  # Python values cannot be batched
        keys = jax.random.split(key, n)
        slices = ([array[i] for array in inputs.arrays] for i in range(n))
        return _layers.merge([make(keys[i], inputs.at(i, x)) for i, x in enumerate(slices)])
    make_from_slices = lambda key, *x: make(key, inputs.at(0, x))
    try:
        return vectorised(make_from_slices, lambda: [jax.random.split(key, n), *inputs.arrays])
    except NEEDS_PYTHON_VALUE as error:
        error.add_note(
            "An array in `xs` reaches `make` traced. For Python values, pass `xs` as a list. If "
            "they are sizes or other settings that differ, use `fn.roll(layers)`."
        )
        raise


def _is_layer(make: Any) -> bool:
    """Bound methods and Equinox's wrapped functions are modules too, but they have names."""
    named = hasattr(make, "__name__") or isinstance(make, eqx.Partial)
    return (
        isinstance(make, eqx.Module) and not named and any(map(eqx.is_array, jax.tree.leaves(make)))
    )


def vectorised(
    make: Callable[..., Any], arguments: Callable[[], list[PRNGKeyArray | Array]]
) -> PyTree:
    """`filter_vmap(make)(*arguments())`. The arguments are made inside, to save a compilation."""
    return _layers.hide(initialise(lambda: eqx.filter_vmap(make)(*arguments())))


def initialise(make: Callable[[], PyTree]) -> PyTree:
    """`make()`, as one program that is quick to compile."""
    program, consts, skeleton = trace(lambda: split(make()))
    run = functools.partial(run_with_fused_bits, program.jaxpr)
    # Code that runs once on little data is not worth optimising.
    small = sum(math.prod(t.shape) for t in program.out_types) <= _SMALL
    options = (
        {"xla_backend_optimization_level": 0} if small and jax.default_backend() == "cpu" else None
    )
    arrays = compile_once(run, [program], "initialise", consts, compiler_options=options)(*consts)
    return skeleton.fill(map(as_array, arrays))
