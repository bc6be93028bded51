"""Fills a trainer from a checkpoint, from Flax or from another trainer, and sets its counts right.

Whatever the source lacks stays as it is in the trainer, and so keeps the trainer's count.
"""

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..optim import (
    State,
    Trainable,
    count_name,
    may_rest,
    owners_by_count,
    read_counts,
    stored_counts,
)
from ..tree import KeyPath, by_path, named_sharding, on_host, put
from . import _format1
from ._filler import Filler
from ._names import Name, in_moments, joined, name_of, named_arrays, split_name, starts_of
from ._saved import Saved


def restore(filler: Filler, like: PyTree, root: Name = ()) -> PyTree:
    """`filler.fill`, for a tree that may hold trainers."""

    def trainer(like: Saved, where: Name) -> Saved:
        before = like._state()
        bare = like._with_state(before._replace(sparse=None, counts={}))
        after = filler.fill(bare, where)._state()._replace(sparse=before.sparse)
        filler.weights -= {joined((*where, field)) for field in ("steps", "key")}
        if filler.unfilled:  # the caller reports that
            return like
        if filler.version == 1:
            _format1.migrate(filler, after, where)
        _check_sparse(filler, where, bool(before.sparse))
        return like._with_state(_with_counts(filler, where, before, after))

    return filler.fill(like, root, trainer)


def _check_sparse(filler: Filler, where: Name, sparse: bool) -> None:
    was_sparse = filler.take(joined((*where, "sparse"))) is not None
    if was_sparse != sparse and joined((*where, "steps")) in filler.names:
        filler.other_settings.append(
            f"The run was saved with bank entries that {'rest' if was_sparse else 'never rest'}. "
            f"To go on with it, build the Trainer with `sparse={was_sparse}`. To change over, "
            "load it with `partial=True`."
        )


def _with_counts(filler: Filler, where: Name, before: State, after: State) -> State:
    """Finds each array's count, and keeps those that the optimiser's own does not serve."""
    parts = Trainable.of(after.model)
    parameters, resting = named_arrays(parts.parameters), may_rest(parts, bool(after.sparse))
    shared, shared_before = by_path(after.opt_state), by_path(before.opt_state)
    own_before = read_counts(before.counts, before.moments.value)
    lacking = {x for _, rest in in_moments(filler.absent, after, where) for x in starts_of(rest)}

    def found(count: KeyPath, path: KeyPath) -> np.ndarray:
        names, lengths, *_ = parameters[path]
        values = np.full(lengths, on_host(shared[count]))
        old = np.full(lengths, on_host(own_before.get(count, {}).get(path, shared_before[count])))
        for row, name in enumerate(map(split_name, names)):
            saved = filler.take(joined((*where, "counts", *name_of([count_name(count)]), *name)))
            if name in lacking or saved:
                values.flat[row] = saved.array if saved and name not in lacking else old.flat[row]
        return values

    counts = {}
    for count, owners in owners_by_count(after.moments.value).items():
        own, like = (
            {path: found(count, path) for path in parameters if path in owners},
            shared[count],
        )
        distinct, usual = {n for x in own.values() for n in x.flat}, on_host(like)
        if len(distinct) == 1 and owners.isdisjoint(resting) and usual not in list(distinct):
            shared[count] = _placed(usual := distinct.pop(), like)  # all arrays are new
        counts[count] = {
            path: _placed(x, like)
            for path, x in own.items()
            if path in resting or (x != usual).any()
        }
    opt_state = jax.tree.unflatten(jax.tree.structure(after.opt_state), shared.values())
    return after._replace(opt_state=opt_state, counts=stored_counts(counts, parts.parameters))


def _placed(counts: np.ndarray, like: Array) -> Array:
    return put(np.asarray(counts, like.dtype), named_sharding(like))
