"""What a trainer holds."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..containers import entry_levels, survey
from ..tree import Fixed, KeyPath, by_path, first_difference, named_sharding, put, show_path
from ._counts import owners_by_count, stored_counts
from ._trainable import Trainable
from ._update import first_state


class State(NamedTuple):
    steps: Int[Array, ""]
    key: PRNGKeyArray | None
    model: PyTree
    sparse: bool | None  # True if bank entries rest. None leaves no trace in a checkpoint.
    opt_state: optax.OptState
    counts: dict[str, PyTree]  # for the arrays that have their own
    moments: Fixed  # a MomentTree for each part of `opt_state` that is shaped like the parameters


def start_optimiser(
    optimiser: optax.GradientTransformation, parts: Trainable, sparse: bool
) -> tuple[optax.OptState, dict[str, PyTree], Fixed]:
    """The last three fields of a State."""
    opt_state, moments = first_state(optimiser, parts.parameters, parts.unfrozen())
    shared, resting = by_path(opt_state), may_rest(parts, sparse)
    counts = {
        count: {path: jnp.full(resting[path], shared[count]) for path in owners & resting.keys()}
        for count, owners in owners_by_count(moments).items()
    }
    return opt_state, stored_counts(counts, parts.parameters), Fixed(moments)


def may_rest(parts: Trainable, sparse: bool) -> dict[KeyPath, tuple[int, ...]]:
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
