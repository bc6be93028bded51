"""`Trainer.with_model`: which of the optimiser's state goes on, as it would on lists and dicts."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..containers import LAYERS, survey
from ..containers.bank import Bank, directory_of, groups_of
from ..optim import Trainable
from ..tree import KeyPath
from ._encoding import stored_leaves, wanted_leaves
from ._filler import Filler
from ._names import Name, in_moments, named_arrays, split_name, starts_of
from ._restore import restore
from ._saved import Saved
from .files import Contents, Tensor, contents_for


class _Array(NamedTuple):
    """One layer's."""

    stored: tuple[int, ...]  # its shape
    own: tuple[int, ...]  # the same, without a bank's padding
    frozen: bool  # while other layers of it are not
    entry: Name  # the bank entry that holds it, or else itself


def carry_over[Changed: Saved](old: Saved, fresh: Changed) -> Changed:
    """`fresh` with the state of `old`, for the arrays that keep their name and shape, and train."""
    before, after = old._state(), fresh._state()
    was, now = _arrays(before.model), _arrays(after.model)
    both = was.keys() & now.keys()
    renewed = {now[name].entry for name in both if was[name].own != now[name].own}
    renewed |= {name for name in both if was[name].frozen or now[name].frozen}
    repadded = {name for name in both if was[name].stored != now[name].stored}

    # The model is there for its names only, and is taken whole, as it is.
    model = stored_leaves(after.model, ("model",))
    stored = [x for x in stored_leaves(old) if split_name(x.names[0])[0] != "model"] + model
    as_stored = model if renewed or repadded else wanted_leaves(fresh)
    by_name, whole, _ = contents_for(stored, as_stored)
    tensors = dict(by_name)
    for name, rest in in_moments(by_name, before):
        if not renewed.isdisjoint(starts_of(rest)):
            del tensors[name]
        elif rest in repadded and tensors[name].array.shape == was[rest].stored:
            tensors[name] = Tensor(_resized(tensors[name].array, now[rest].stored))
    state = restore(Filler(Contents(tensors, whole)), fresh)._state()
    return fresh._with_state(state._replace(model=after.model))


def _arrays(model: PyTree) -> dict[Name, _Array]:
    parts = Trainable.of(model)
    levels, unfrozen, sizes = survey(parts.plain)[0], parts.unfrozen(), dict(_sizes(parts.plain))
    arrays = {}
    for path, (names, lengths, leaf, _, entries, _) in named_arrays(parts.plain).items():
        stored = leaf.shape[len(lengths) :]
        own = np.broadcast_to(np.array(stored, int), (*lengths, len(stored)))
        for axis, level in enumerate(levels[path]):
            within = path[len(level.path + LAYERS) :]
            if (table := sizes.get(level.path, {}).get(within)) is not None:
                table = table[:, table.shape[1] - len(stored) :]
                own = np.minimum(own, np.expand_dims(table, tuple(range(1, len(lengths) - axis))))
        shapes = own.reshape(len(names), len(stored)).tolist()
        for row, name in enumerate(map(split_name, names)):
            frozen = path in unfrozen and not unfrozen[path].flat[row]
            entry = name[: entries[-1]] if entries else name
            arrays[name] = _Array(stored, tuple(shapes[row]), frozen, entry)
    return arrays


def _sizes(
    tree: PyTree, outer: KeyPath = ()
) -> Iterator[tuple[KeyPath, dict[KeyPath, np.ndarray]]]:
    """For each group of each bank, the true shapes of its padded arrays."""
    is_bank = lambda x: isinstance(x, Bank)
    for path, bank in jax.tree.leaves_with_path(tree, is_bank):
        if is_bank(bank):
            for i, group in enumerate(groups_of(bank)):
                keys = jax.tree_util.GetAttrKey("_groups"), jax.tree_util.SequenceKey(i)
                yield (*outer, *path, *keys), directory_of(bank).sizes[i]
                yield from _sizes(group, (*outer, *path, *keys))


def _resized(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    x = x[tuple(map(slice, shape))]
    return np.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])
