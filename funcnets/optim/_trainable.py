"""Which arrays of a model are trained."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from ..containers import survey
from ..tree import Frozen, KeyPath, by_path, frozen_layers, is_data, is_frozen, thaw


class Trainable(NamedTuple):
    """A model as an optimiser needs it. Paths are those of `plain`."""

    plain: PyTree  # with nothing marked as frozen
    parameters: PyTree  # `plain` with None for whatever is not trained
    marks: dict[KeyPath, Any]  # each leaf, Frozen or not

    @classmethod
    def of(cls, model: PyTree) -> "Trainable":
        plain = thaw(model)
        marks = dict(zip(by_path(plain), jax.tree.leaves(model, is_frozen), strict=True))
        floats = eqx.filter(plain, jax.tree.map(eqx.is_inexact_array, plain, is_leaf=is_data))
        parts = cls(plain, floats, marks)
        trained = lambda path, x: None if parts.is_frozen(path) else x
        return parts._replace(parameters=jax.tree.map_with_path(trained, floats))

    def is_frozen(self, path: KeyPath) -> bool:
        """Whether all layers of a leaf are."""
        return is_frozen(mark := self.marks[path]) and mark.where is None

    def unfrozen(self) -> dict[KeyPath, np.ndarray]:
        """For the leaves of which only some layers are frozen, the other layers."""
        some = {p: x for p, x in self.marks.items() if is_frozen(x) and x.where is not None}
        levels = survey(self.plain)[0] if some else {}
        return {
            p: ~frozen_layers(x, tuple(level.size for level in levels[p])) for p, x in some.items()
        }

    def with_leaves(self, tree: PyTree, new: Mapping[KeyPath, Array]) -> PyTree:
        """`tree`, which is shaped like the model, with new arrays. What is frozen stays so."""
        leaves, treedef = jax.tree.flatten(tree, is_frozen)

        def put(path: KeyPath, old: Any) -> Any:
            if path not in new:
                return old
            return Frozen(new[path], old.where) if is_frozen(old) else new[path]

        return treedef.unflatten(map(put, self.marks, leaves))
