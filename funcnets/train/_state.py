"""What a trainer holds."""

import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..tree import Fixed, first_difference, show_path
from ._counts import owners_by_count, stored_counts
from ._freeze import Parts
from ._levels import Path, by_path, entry_levels, survey
from ._mesh import named_sharding, put
from ._optimiser import start
from ._source import Source


class State(NamedTuple):
    steps: Int[Array, ""]
    key: PRNGKeyArray | None
    model: PyTree
    sparse: bool | None  # True if bank entries rest. None leaves no trace in a checkpoint.
    opt_state: optax.OptState
    counts: dict[str, PyTree]  # for the arrays that have their own
    moments: Fixed  # a Moments for each part of `opt_state` that is shaped like the parameters


class Course(NamedTuple):
    """What happened in a run that its state does not show. A checkpoint has it."""

    failed_batches: int = 0  # that the run went on after
    tuned: bool = False  # by `with_opt_state`


class Past(NamedTuple):
    """What a trainer hands on to those that follow from it, beside its state."""

    stamps: Mapping[pathlib.Path, str] = {}  # of the checkpoints that hold it or an ancestor
    course: Course = Course()
    unread: Source | None = None  # has the batches that a stopped `fit` read ahead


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


def shaped_like(old: optax.OptState, new: optax.OptState) -> optax.OptState:
    """`new`, with the dtypes and on the devices of `old`."""
    as_text = lambda tree: jax.tree.map(
        lambda x: f"of shape {np.shape(x)}" if eqx.is_array_like(x) else x, tree
    )
    if found := first_difference(as_text(old), as_text(new)):
        raise ValueError(
            f"{show_path('opt_state', found.path)} is {found.right}, but the trainer's is "
            f"{found.left}. Change only values, as `optax.tree.set(trainer.opt_state, ...)` does."
        )

    def placed(old: Any, new: Any) -> Any:
        if new is old or not eqx.is_array(old):
            return old
        is_same = isinstance(new, jax.Array) and new.dtype == old.dtype
        new, sharding = new if is_same else jnp.array(new, old.dtype), named_sharding(old)
        return put(new, sharding) if sharding else new

    return jax.tree.map(placed, old, new)
