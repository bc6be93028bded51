"""What a trainer holds."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..tree import Fixed
from ._counts import owners_by_count, stored_counts
from ._freeze import Parts
from ._levels import Path, by_path, entry_levels, survey
from ._optimiser import start


class State(NamedTuple):
    steps: Int[Array, ""]
    key: PRNGKeyArray | None
    model: PyTree
    sparse: bool | None  # True if bank entries rest. None leaves no trace in a checkpoint.
    opt_state: optax.OptState
    counts: dict[str, PyTree]  # for the arrays that have their own
    moments: Fixed  # a Moments for each part of `opt_state` that is shaped like the parameters


def start_optimiser(
    optimiser: optax.GradientTransformation, parts: Parts, sparse: bool
) -> tuple[optax.OptState, dict[str, PyTree], Fixed]:
    """The last three fields of a State."""
    opt_state, moments = start(optimiser, parts.parameters, parts.unfrozen())
    shared, resting = by_path(opt_state), may_rest(parts, sparse)
    counts = {
        count: {path: jnp.full(resting[path], shared[count]) for path in owners & resting.keys()}
        for count, owners in owners_by_count(moments).items()
    }
    return opt_state, stored_counts(counts, parts.parameters), Fixed(moments)


def may_rest(parts: Parts, sparse: bool) -> dict[Path, tuple[int, ...]]:
    """The parameters of which a step may leave layers out, with the sizes of their layer axes."""
    partly_frozen = parts.unfrozen()
    return {
        path: tuple(level.size for level in levels)
        for path, levels in survey(parts.parameters)[0].items()
        if path in partly_frozen or (sparse and entry_levels(levels))
    }
