"""A trainer's settings: what its program chooses and no step changes, though a checkpoint has it.

They are the model's Python values, its rates that are arrays, and injected constants of Optax.
"""

from collections.abc import Container

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from ..tree import Constant, is_array
from ._encoding import as_stored
from ._filler import Filler
from ._names import Name, map_named, named_leaves
from ._saved import Saved
from .files import Contents, Tensor, by_name


def injected(opt_state: optax.OptState) -> list[optax.InjectStatefulHyperparamsState]:
    is_injected = lambda x: isinstance(x, optax.InjectStatefulHyperparamsState)
    outer = list(filter(is_injected, jax.tree.leaves(opt_state, is_injected)))
    return outer + [inner for x in outer for inner in injected(x.inner_state)]


def differing_settings(loaded: PyTree, like: PyTree) -> dict[str, str]:
    """By name, a line for each setting that the trainers in two such trees do not share."""
    own = _settings(like)
    saved = _settings(loaded) if own else {}
    return {
        name: f"{name}: {_shown(saved[name])} in the file, but {_shown(x)} in the trainer"
        for name, x in own.items()
        if name in saved and not _is_same(saved[name], x)
    }


def with_settings_of[Tree](like: PyTree, loaded: Tree, names: Container[str]) -> Tree:
    own = {name: x for name, x in _settings(like).items() if name in names}
    return Filler(Contents(own, {})).fill(loaded, ())


def _settings(tree: PyTree) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def trainer(node: Saved, where: Name) -> Saved:
        state = node._state()
        is_constant = lambda x: isinstance(x, Constant)
        constants = filter(is_constant, jax.tree.leaves(state.model, is_constant))
        rates = [x.value for x in constants if not isinstance(x.value, dict)]
        for x in injected(state.opt_state):
            rates += [v for name, v in x.hyperparams.items() if name not in x.hyperparams_states]
        arrays = {id(x) for x in jax.tree.leaves(rates) if isinstance(x, jax.Array)}
        leaves = (
            x for x in named_leaves(node, where) if id(x.leaf) in arrays or not is_array(x.leaf)
        )
        found.update(pair for leaf in as_stored(leaves) for pair in by_name(leaf))
        return node

    if any(isinstance(x, Saved) for x in jax.tree.leaves(tree, lambda x: isinstance(x, Saved))):
        map_named(lambda named: named.leaf, tree, (), trainer)
    return found


def _is_same(a: Tensor, b: Tensor) -> bool:
    if a.kind:
        return a.array.tobytes() == b.array.tobytes()
    return np.allclose(a.array, b.array.astype(a.array.dtype), 1e-6, 0)  # devices round apart


def _shown(x: Tensor) -> str:
    return repr(x.array.tobytes().decode(errors="replace")) if x.kind == "str" else str(x.array)
