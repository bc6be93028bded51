"""Flat lists of arrays, and their types."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import mapped_aval, unmapped_aval
from jax.interpreters import ad
from jaxtyping import Array, ArrayLike

from ..tree import choose
from ._interpret import Aval

Arrays = list[Array]
Sparse = list[Array | None]  # None stands for zeros, or for a linear argument when transposing


def select[Item](values: Sequence[Item], mask: Sequence[bool]) -> list[Item]:
    return [x for x, chosen in zip(values, mask, strict=True) if chosen]


def replace(values: Sequence[Any], mask: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`values` with those that `mask` chooses taken from `new` instead."""
    fresh = iter(new)
    return [next(fresh) if chosen else x for x, chosen in zip(values, mask, strict=True)]


def scatter(mask: Sequence[bool], values: Sequence[Array | None]) -> Sparse:
    return replace([None] * len(mask), mask, values)


def sections[Item](flat: Sequence[Item], *sizes: int) -> list[list[Item]]:
    """Takes a flat list apart again: a part of each size, and then the rest."""
    ends = list(itertools.accumulate(sizes))
    return [list(flat[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True)]


def sliced_type(x: ArrayLike) -> Aval:
    """The type of `x[i]`."""
    kind = jax.typeof(x)
    return cast(Aval, mapped_aval(kind.shape[0], 0, kind))


def stacked_type(n: int, kind: Aval) -> Aval:
    return cast(Aval, unmapped_aval(n, 0, kind))


def size_in_bytes(types: Iterable[Aval | Array]) -> int:
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in types)


def zeros(kind: Aval) -> Array:
    """Zeros of an abstract type, its sharding included."""
    if jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
        # JAX's own zeros would be one key, whatever the shape.
        return jnp.zeros(kind.shape, kind.dtype)
    return ad.zeros_like_aval(kind)


def detach(x: Array) -> Array:
    return jax.lax.stop_gradient(x) if eqx.is_inexact_array(x) else x


def borrow(active: Array, x: Array) -> Array:
    """Gives the idle examples of a batch an active one's `x`, with no gradient.

    What is computed for them is then as finite as some real computation is. Masking the result
    alone would leave their NaNs in the gradient, as `0 * NaN`.
    """
    lender = whole_first_axis(detach(x))[jnp.argmax(whole_first_axis(active))]
    return choose(active, x, lender[None])


def whole_first_axis(array: Array) -> Array:
    """Explicit sharding refuses to slice or scan a sharded axis, so every device gets all of it."""
    if not isinstance(array, jax.Array) or (sharding := jax.typeof(array).sharding).spec[0] is None:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(None, *sharding.spec[1:])))


def check_no_manual_axes(arrays: Sequence[object], owner: str) -> None:
    """With `check_vma`, JAX sums a weight's gradient over devices inside each step.

    Devices that take different numbers of steps would then wait for each other forever.
    """
    if any(jax.typeof(x).manual_axis_type.varying for x in arrays):
        raise NotImplementedError(
            f"Inside `jax.shard_map`, {owner} needs `check_vma=False`. Pass that, or use `jax.jit` "
            "on sharded arrays."
        )
