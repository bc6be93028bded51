"""Outputs that are a step's input with a small part overwritten, as a KV cache is.

Collecting such outputs whole would copy every layer's cache for every token. The loop collects
only the new parts instead, and writes them into the inputs afterwards, which XLA does in place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, primitives
from jaxtyping import Array

from ._program import Program
from ._steps import Step


class Patch(NamedTuple):
    source: int  # which array of xs
    parts: tuple[int, ...]  # which arrays of y hold the new part and its start indices


def find_patches(steps: Sequence[Step], n_xs: int) -> tuple[list[Program], dict[int, Patch]]:
    """The steps' programs with the parts as further outputs, and by output, its patch."""
    found = [_overwrites(step, n_xs) for step in steps]
    alike = lambda source, parts: (source, [v.aval for v in parts])
    outputs: list[list[Any]] = [list(step.program.jaxpr.outvars) for step in steps]
    patches = {}
    for k, (source, parts) in found[0].items():
        if all(k in other and alike(*other[k]) == alike(source, parts) for other in found):
            start = len(outputs[0]) - len(steps[0].after.types)
            patches[k] = Patch(source, tuple(range(start, start + len(parts))))
            for own, other in zip(outputs, found, strict=True):
                own += other[k][1]
    programs = [step.program for step in steps]
    if patches:
        programs = [
            Program(p.jaxpr.replace(outvars=o)) for p, o in zip(programs, outputs, strict=True)
        ]
    return programs, patches


def apply_patch(xs: Array, part: Array, *starts: Array) -> Array:
    return jax.vmap(jax.lax.dynamic_update_slice)(xs, part, starts)


def _overwrites(step: Step, n_xs: int) -> dict[int, tuple[int, list[Any]]]:
    jaxpr = step.program.jaxpr
    sources = {v: j for j, v in enumerate(jaxpr.invars[-1 - n_xs : -1])}
    writes = {
        eqn.outvars[0]: (sources[eqn.invars[0]], list(eqn.invars[1:]))
        for eqn in jaxpr.eqns
        if eqn.primitive is primitives.dynamic_update_slice_p
        and not isinstance(eqn.invars[0], Literal)
        and eqn.invars[0] in sources
    }
    ys = enumerate(jaxpr.outvars[len(step.after.types) :])
    return {k: writes[v] for k, v in ys if not isinstance(v, Literal) and v in writes}
