"""`port` and `export` for Flax's own objects, which are opened into plain trees first."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..porting import RuleTable
from ..porting import export as export_tree
from ..porting import port as port_tree
from ._definition import is_linen, is_nnx
from ._wrap import Wrapped


def port[Like](
    like: Like,
    source: object,
    rules: RuleTable | None = None,
    *,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
) -> Like:
    """`fn.port`, whose source may also hold NNX modules, and bound or wrapped Linen ones.

    >>> variables = {"params": {"ScanDense_0": {"kernel": jnp.ones((3, 2, 2))}}}
    >>> make = lambda key: fn.nn.Linear(2, 2, use_bias=False, key=key)
    >>> like = {"blocks": fn.Stack(make, 3, key=jax.random.key(0))}
    >>> fn.flax.port(like, variables, {"blocks": "ScanDense_0"})["blocks"](jnp.ones(2)).tolist()
    [8.0, 8.0]
    """
    return port_tree(like, opened(source), rules, axis=axis, ignore=ignore)


def export[Like](
    model: PyTree,
    like: Like,
    rules: RuleTable | None = None,
    *,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
) -> Like:
    """Undoes `port`: Flax's variables, NNX module or train state `like`, with our arrays.

    >>> layers = fn.Stack.of([{"w": jnp.array(2.0)}, {"w": jnp.array(3.0)}])
    >>> like = {"params": {"layers_0": {"w": jnp.zeros(())}, "layers_1": {"w": jnp.zeros(())}}}
    >>> fn.flax.export({"layers": layers}, like)["params"]["layers_1"]["w"].item()
    3.0
    """
    old = opened(like)
    new = export_tree(model, old, rules, axis=axis, ignore=ignore)
    on_device = lambda a, b: jax.device_put(b) if b is not a and isinstance(b, np.ndarray) else b
    return jax.tree.map(_closed, like, jax.tree.map(on_device, old, new), is_leaf=_is_module)


def opened(tree: PyTree) -> PyTree:
    """With each module replaced by its variables."""
    return jax.tree.map(_variables, tree, is_leaf=_is_module)


def _is_module(x: object) -> bool:
    return isinstance(x, Wrapped) or is_linen(x) or is_nnx(x)


def _variables(x: Any) -> Any:
    if isinstance(x, Wrapped):
        return x.variables
    if is_linen(x):
        if x.scope is None:
            raise TypeError("A Linen module holds no arrays. Pass its variables.")
        return x.variables
    if is_nnx(x):
        from flax import nnx

        return nnx.state(x, nnx.Not(nnx.Any(nnx.RngState, nnx.Cache, nnx.Intermediate)))
    return x


def _closed(like: object, opened: object) -> object:
    if not is_nnx(like):
        return opened
    from flax import nnx

    nnx.update(module := nnx.clone(like), opened)
    return module
