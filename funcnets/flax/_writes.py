"""Whether a call has written to arrays. NNX's transforms hand back new ones even if it has not."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jaxtyping import PyTree

from ..loops import Program, trace
from ..tree import is_traced

_PASS_THROUGH = {"copy", "name", "reshard", "sharding_constraint", "stop_gradient", "transpose"}


def first_written(
    before: PyTree, after: PyTree, call: Callable[[PyTree], PyTree]
) -> tuple[Any, ...] | None:
    """The path of a leaf that `after = call(before)` has changed, if there is one."""
    old, new = (dict(jax.tree.leaves_with_path(tree)) for tree in (before, after))
    if old.keys() != new.keys():
        return (old.keys() ^ new.keys()).pop()
    unsure = []
    for path in (path for path, x in old.items() if new[path] is not x):
        if is_traced(old[path], new[path]):
            unsure.append(path)
        elif not _same_bits(old[path], new[path]):
            return path
    if not unsure:
        return None

    def on_unsure(*arrays: Any) -> tuple[list[Any], None]:
        given = old | dict(zip(unsure, arrays, strict=True))
        out = call(jax.tree.unflatten(jax.tree.structure(before), given.values()))
        return list(map(dict(jax.tree.leaves_with_path(out)).get, unsure)), None

    program, held, _ = trace(on_unsure, *map(old.get, unsure))
    program, taken = program.only([True] * len(unsure), False)
    inputs = [path for path, yes in zip([None] * len(held) + unsure, taken, strict=True) if yes]
    return next((path for path in unsure if not _is_input(program, inputs, unsure, path)), None)


def _is_input(program: Program, inputs: list[Any], outputs: list[Any], path: Any) -> bool:
    """Whether an output is the input of the same path, passed through calls and loops."""
    program, taken = program.only([own == path for own in outputs], False)
    names = [
        eqn.primitive.name for eqn in program.equations() if not [*jaxprs_in_params(eqn.params)]
    ]
    # A scan or a map over another axis moves that axis to the front, and back.
    is_moved_back = names.count("transpose") % 2 == 0
    reads_itself = [own for own, yes in zip(inputs, taken, strict=True) if yes] == [path]
    return reads_itself and is_moved_back and _PASS_THROUGH.issuperset(names)


def _same_bits(a: Any, b: Any) -> bool:
    is_key = lambda x: eqx.is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=a.dtype.kind not in "biuOSU")
