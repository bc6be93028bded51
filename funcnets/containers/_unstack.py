from typing import Any

import jax
from jaxtyping import PyTree

from .bank import Bank
from .roll import Rolled
from .stack import Stack


def unstack(tree: PyTree) -> PyTree:
    """`tree` with a list for each Stack and rolled list, and a dict for each Bank.

    That is the model as its optimiser sees it: each leaf is one layer's array, with no layer axis.

    >>> stack = fn.Stack.of([{"w": jnp.ones((4, 4)), "b": jnp.ones(4)}] * 2)
    >>> [x.ndim for x in jax.tree.leaves(fn.unstack(stack))]
    [1, 2, 1, 2]
    """
    is_container = lambda x: isinstance(x, (Stack, Rolled, Bank))

    def plain(node: PyTree) -> Any:
        if not is_container(node):
            return node
        return unstack(dict(node) if isinstance(node, Bank) else list(node))

    return jax.tree.map(plain, tree, is_leaf=is_container)
