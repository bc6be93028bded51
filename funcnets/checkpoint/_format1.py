"""Reads a trainer in checkpoint format 1 as one in format 2.

In format 1, a bank's entries always rested. Each had a copy of all the optimiser's counts, named
`entries.<entry>.counts.<count>`, with `inner` after the name of each entry that holds that one. The
optimiser also had state for frozen layers and for an `eqx.nn.State`, and neither had own counts.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ..containers.bank import banks_in
from ..optim import State, Trainable, count_name, owners_by_count
from ..tree import by_path
from ._filler import Filler
from ._names import Name, in_moments, joined, name_of, named_arrays, split_name, starts_of
from .files import Tensor


def migrate(filler: Filler, state: State, where: Name) -> None:
    """Adds to `filler` what format 2 would hold, and passes over what that replaces."""
    parts = Trainable.of(state.model)
    arrays, unfrozen = named_arrays(parts.plain), parts.unfrozen()
    entries = {name for name in filler.names if name.startswith(joined((*where, "entries")) + ".")}
    # With no count in the optimiser, nothing in the file tells a bank from a dict.
    is_count = lambda x: not jnp.ndim(x) and jnp.issubdtype(x.dtype, jnp.integer)
    counts_nothing = not any(map(is_count, jax.tree.leaves(state.opt_state)))
    if entries or (counts_nothing and banks_in(state.model)):
        filler.add(joined((*where, "sparse")), Tensor(np.array(True), "bool"))

    for count, owners in owners_by_count(state.moments.value).items():
        count = name_of([count_name(count)])
        for path in owners:
            for row, name in enumerate(map(split_name, arrays[path].names)):
                old = joined(
                    (*where, "entries", *_entry(name, arrays[path].entries), "counts", *count)
                )
                is_frozen = path in unfrozen and not unfrozen[path].flat[row]
                if found := Tensor(np.int32(0)) if is_frozen else filler.take(old):
                    filler.add(joined((*where, "counts", *count, *name)), found)
    filler.read |= entries

    trained = by_path(Trainable.of(parts.plain).parameters)
    never_stepped = {
        split_name(name)
        for path, named in arrays.items()
        for row, name in enumerate(named.names)
        if (not unfrozen[path].flat[row] if path in unfrozen else path not in trained)
    }
    for name, rest in in_moments(filler.names - filler.read, state, where):
        if not never_stepped.isdisjoint(starts_of(rest)):
            filler.read.add(name)


def _entry(name: Name, ends: tuple[int, ...]) -> Name:
    """The entry that holds an array, given how many parts of its name lead to each entry."""
    nested = (name[start:end] for start, end in zip((0, *ends), ends, strict=False))
    return tuple(part for own in nested for part in ("inner", *own))[1:]
