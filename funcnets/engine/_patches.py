"""Outputs that are a step's input with a small part overwritten, as a KV cache is.

Collecting such outputs whole would copy every layer's cache for every token. The loop collects
only the new parts instead, and writes them into the inputs afterwards, which XLA does in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..tracing import Equation, Overwrite, Program, overwrites
from ._steps import Step


class Patch(NamedTuple):
    source: int  # which array of xs
    parts: tuple[int, ...]  # which arrays of y hold the new part and where it goes
    write: Equation

    def apply(self, xs: Array, *parts: Array) -> Array:
        """All steps' writes as one scatter. `vmap` would give one that checkify cannot read."""
        if "dimension_numbers" in (params := self.write.params):
            (indices, new), own, mode = parts, params["dimension_numbers"], params["mode"]
        else:
            new, *starts = parts
            indices, axes, mode = jnp.stack(starts, -1), tuple(range(len(starts))), "clip"
            own = lax.ScatterDimensionNumbers(axes, (), axes)
        steps = lax.broadcasted_iota(jnp.int32, (*indices.shape[:-1], 1), 0)
        later = lax.ScatterDimensionNumbers(*(tuple(axis + 1 for axis in axes) for axes in own))
        numbers = later._replace(
            inserted_window_dims=(0, *later.inserted_window_dims),
            scatter_dims_to_operand_dims=(0, *later.scatter_dims_to_operand_dims),
        )
        indices = jnp.concatenate([steps, indices.astype(jnp.int32)], -1)
        is_unique = params.get("unique_indices", True)
        return lax.scatter(xs, indices, new, numbers, unique_indices=is_unique, mode=mode)


def find_patches(steps: Sequence[Step], n_xs: int) -> tuple[list[Program], dict[int, Patch]]:
    """The steps' programs with the parts as further outputs, and by output, its patch."""
    found = [_overwrites_of_xs(step, n_xs) for step in steps]
    how = lambda eqn: (eqn.primitive, eqn.params)
    form = lambda write: (write.input, [v.aval for v in write.parts], how(write.equation))
    programs, patches = [step.program for step in steps], {}
    for k, write in found[0].items():
        if all(k in own and form(own[k]) == form(write) for own in found):
            start = len(programs[0].out_types) - len(steps[0].after.types)
            parts = tuple(range(start, start + len(write.parts)))
            patches[k] = Patch(write.input, parts, write.equation)
            programs = [
                p.giving([*p.jaxpr.outvars, *own[k].parts])
                for p, own in zip(programs, found, strict=True)
            ]
    return programs, patches


def _overwrites_of_xs(step: Step, n_xs: int) -> dict[int, Overwrite]:
    """With outputs numbered within y, and inputs within x."""
    first_y, first_x = len(step.after.types), len(step.consts) + len(step.before.types)
    return {
        k - first_y: write._replace(input=write.input - first_x)
        for k, write in overwrites(step.program).items()
        if k >= first_y and 0 <= write.input - first_x < n_xs
    }
