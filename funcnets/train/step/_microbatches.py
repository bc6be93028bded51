"""A step's loss and gradient, a part of the batch at a time.

    for j, part in enumerate(parts of the batch, in order):
        out[j], gradient[j] = loss(model, *part, key=fold_in(key, j)), and its gradient
        model = model with the statistics of out[j]

The step's loss and gradient are the means of those, weighted by `Loss(weight=)`. Each gradient is
added to the sum before the next part starts, so nothing of a part outlives it.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...tracing import Arrays
from ...tree import axes_dividing, choose, show_path, split


class Microbatches:
    """The arrays of a batch that have a first axis, with that axis cut into `n` parts."""

    def __init__(self, batch: PyTree, n: int, data_axes: tuple[str, ...]):
        has_examples = lambda x: eqx.is_array(x) and jnp.ndim(x) > 0
        arrays, self.skeleton = split(batch, has_examples)
        self.whole = arrays
        self.n, self.size = n, _examples(batch, n, has_examples) // n
        self.parts = [jnp.reshape(x, (n, self.size, *x.shape[1:])) for x in arrays]
        data_axes = axes_dividing(self.size, data_axes, jax.sharding.get_abstract_mesh().shape)
        if data_axes:  # so that all devices work on each part
            self.parts = jax.lax.with_sharding_constraint(self.parts, jax.P(None, data_axes))

    def joined(self, metric: Array, is_per_example: bool, shares: Float[Array, " n"]) -> Array:
        """One metric of the whole batch, from those of the parts."""
        if is_per_example:
            return jax.lax.collapse(metric, 0, 2)
        if not jnp.issubdtype(metric.dtype, jnp.inexact):
            return metric.any(0) if metric.dtype == bool else metric.sum(0, dtype=metric.dtype)
        return jax.vmap(weighted)(shares, metric).sum(0).astype(metric.dtype)


def _examples(batch: PyTree, n: int, has_examples: Callable[[object], bool]) -> int:
    found = [(path, x) for path, x in jax.tree.leaves_with_path(batch) if has_examples(x)]
    if not found:
        raise ValueError(f"With `microbatches={n}`, the batch needs an array to take parts of.")
    (first, like), shown = found[0], lambda path, x: f"{show_path('batch', path)} has {len(x)}"
    for path, x in found:
        if len(x) != len(like):
            raise ValueError(
                f"Microbatches cut each array along its first axis, but {shown(first, like)} rows "
                f"and {shown(path, x)}. Put the examples first, and close over what they share."
            )
    if len(like) % n or not len(like):
        raise ValueError(
            f"{shown(first, like)} examples, which do not divide into `microbatches={n}`. Drop a "
            "short last batch, or pad it and give `fn.Loss(weight=)` the number of real ones."
        )
    return len(like)


def weighted(weight: Array, x: Array) -> Array:
    """In float32 or wider. A part of no weight counts for nothing, though its mean may be NaN."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return choose(weight != 0, weight.astype(x.dtype) * x, jnp.zeros_like(x))


def wide_zeros(arrays: Arrays) -> Arrays:
    return [jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)) for x in arrays]
