"""Whether a call has written to arrays. NNX's transforms hand back new ones even if it has not."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..tracing import Program, passed_on, trace
from ..tree import is_traced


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

    def on_unsure(*arrays: object) -> tuple[list[Any], None]:
        given = old | dict(zip(unsure, arrays, strict=True))
        out = call(jax.tree.unflatten(jax.tree.structure(before), given.values()))
        return list(map(dict(jax.tree.leaves_with_path(out)).get, unsure)), None

    program, held, _ = trace(on_unsure, *map(old.get, unsure))
    program, taken = program.only([True] * len(unsure), False)
    inputs = [path for path, yes in zip([None] * len(held) + unsure, taken, strict=True) if yes]
    source = lambda k: None if (i := _source(program, k)) is None else inputs[i]
    return next((path for k, path in enumerate(unsure) if source(k) != path), None)


def _same_bits(a: Any, b: Any) -> bool:
    is_key = lambda x: eqx.is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=a.dtype.kind not in "biuOSU")


def _source(program: Program, output: int) -> int | None:
    passing = passed_on(program, output)
    return passing.input if passing and passing.is_sure else None
