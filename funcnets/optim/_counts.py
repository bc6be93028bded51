"""Step counts that belong to one array, or to one layer of it.

Adam corrects its moments for the number of steps that they have seen, and Optax keeps one count for
all. That is wrong for moments that have seen fewer: those of a bank's entry that rests, of a layer
that was frozen, or of an array that joined the run late. These get copies of the count, which go on
only when they do. A count that stands beside no moments, as a schedule's does, stays the trainer's.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..tree import KeyPath, by_path
from .view import View

# By the count's path in the optimiser's state, and then by the parameter's path.
Counts = Mapping[KeyPath, Mapping[KeyPath, Int[Array, "*layers"]]]


class MomentTree(NamedTuple):
    """A part of the optimiser's state that is shaped like the parameters."""

    path: KeyPath
    owners: frozenset[KeyPath]  # the parameters that it holds something for
    counts: tuple[KeyPath, ...]  # the integers and flags beside it


def find_moments(view: View, state: PyTree) -> tuple[MomentTree, ...]:
    """In a state that was made from the view's plain parameters."""
    owners: dict[KeyPath, frozenset[KeyPath]] = {}

    def note(path: KeyPath, copy: PyTree) -> Any:
        if _is_scalar(copy, jnp.integer):  # the model is one bare array
            return copy
        owners[path] = frozenset(view.owners(copy))

    rest = view.map_copies(note, state)
    # L-BFGS, Prodigy and the like also estimate something for the whole model, by the same count.
    # MADGRAD's is that of its schedule.
    has_one_count = lambda x: type(x).__name__ in ("ScaleByLBFGSState", "MadgradState")
    leaves = jax.tree.leaves_with_path(rest, has_one_count)
    estimates = {path[:-1] for path, x in leaves if _is_scalar(x, jnp.inexact)}
    counts = collections.defaultdict(list)
    for path, x in leaves:
        is_count = _is_scalar(x, jnp.integer) or _is_scalar(x, jnp.bool_)
        if is_count and path[:-1] not in estimates:
            counts[path[:-1]].append(path)
    return tuple(MomentTree(path, own, tuple(counts[path[:-1]])) for path, own in owners.items())


def owners_by_count(moments: Iterable[MomentTree]) -> dict[KeyPath, set[KeyPath]]:
    owners = collections.defaultdict(set)
    for part in moments:
        for count in part.counts:
            owners[count] |= part.owners
    return owners


def count_name(count: KeyPath) -> str:
    return jax.tree_util.keystr(count, simple=True, separator="/")


def stored_counts(counts: Counts, parameters: PyTree) -> dict[str, PyTree]:
    """As a trainer holds them: by name, in trees like the parameters."""
    like = lambda own: jax.tree.map_with_path(lambda path, _: own.get(path), parameters)
    return {count_name(count): like(own) for count, own in counts.items() if own}


def read_counts(stored: Mapping[str, PyTree], moments: Iterable[MomentTree]) -> Counts:
    """Undoes `stored_counts`."""
    names = {count: count_name(count) for part in moments for count in part.counts}
    return {count: by_path(stored[name]) for count, name in names.items() if name in stored}


def _is_scalar(x: Any, kind: Any) -> bool:
    return (
        jax.tree_util.all_leaves([x])
        and getattr(x, "shape", None) == ()
        and jnp.issubdtype(x.dtype, kind)
    )
