import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..containers.stack import Stack, collect
from ..engine import check_key, key_at
from ..tree import Fixed, KeyPath, converts, is_frozen, unwrap
from ._common import (
    DType,
    Initializer,
    Sizes,
    as_tuple,
    kernel_and_bias,
    optional_dtype,
    promote,
    widened,
)
from ._linear import Linear, contract

_HE_UNIFORM = initializers.he_uniform()


# Not a static field, so that a checkpoint holds it: the arrays mean nothing without it.
@converts("scale", lambda x: Fixed(x) if type(x) is float else x)
class LoRA(eqx.Module):
    """`base_module(x) + scale * x @ lora_a @ lora_b`: a low-rank correction that starts at zero.

    >>> key = jax.random.key(0)
    >>> lora = fn.nn.LoRA(4, 2, 8, base_module=fn.nn.Linear(4, 8, key=key), key=key)
    >>> lora.lora_a.shape, lora.lora_b.shape, lora(jnp.ones(4)).shape
    ((4, 2), (2, 8), (8,))
    """

    lora_a: Float[Array, "*in rank"]
    lora_b: Float[Array, "rank *out"]
    base_module: Any
    scale: Fixed | float
    dtype: DType = eqx.field(static=True)

    def __init__(
        self,
        in_features: Sizes,
        lora_rank: int,
        out_features: Sizes,
        *,
        base_module: Callable[..., Array] | None = None,
        scale: float = 1.0,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        a_initializer: Initializer = _HE_UNIFORM,
        b_initializer: Initializer = initializers.zeros,
        key: PRNGKeyArray,
    ):
        check_key(key, "LoRA")
        ins, outs, rank = as_tuple(in_features), as_tuple(out_features), lora_rank
        draw = lambda key, init, shape, flat: kernel_and_bias(
            self, key, param_dtype, (init, shape), None, flat
        )[0]
        a_key, b_key = jax.random.split(key)
        self.lora_a = draw(a_key, a_initializer, (*ins, rank), (math.prod(ins), rank))
        self.lora_b = draw(b_key, b_initializer, (rank, *outs), (rank, math.prod(outs)))
        self.base_module, self.scale = base_module, float(scale)
        self.dtype = optional_dtype(dtype)

    def __call__(self, x: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        base, linear = self.base_module, _innermost(self)
        h, a, b = promote(self.dtype, x, self.lora_a, self.lora_b)
        axis = linear.axis if isinstance(linear, Linear) else tuple(range(1 - a.ndim, 0))
        y = jnp.tensordot(contract(self, h, a, axis, None) * unwrap(self.scale), b, axes=1)
        return y if base is None else y + base(x)


def _innermost(layer: PyTree) -> Any:
    """What is under a layer's adapters."""
    return _innermost(layer.base_module) if isinstance(layer, LoRA) else layer


def add_lora[Model](
    model: Model,
    rank: int,
    *,
    key: PRNGKeyArray,
    scale: float = 1.0,
    only: Iterable[str] | None = None,
) -> Model:
    """Wraps each `Linear` of a model in a `LoRA`, inside stacks, banks and rolled lists too.

    `only` limits it to the layers in fields of these names. `scale` multiplies the corrections: it
    is `alpha / rank` in the usual notation. The model's outputs do not change.
    To train the adapters alone, pass `fn.freeze(model)`.
    A layer whose adapter is frozen gets another on top, and one whose adapter trains keeps that.

    >>> attention = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0))
    >>> tuned = fn.nn.add_lora(attention, 2, key=jax.random.key(1), only=["query", "value"])
    >>> type(tuned.query).__name__, type(tuned.key).__name__
    ('LoRA', 'Linear')
    """
    check_key(key, "`add_lora`")
    wanted = None if only is None else {only} if isinstance(only, str) else set(only)
    seen: list[set[str]] = []
    added: list[set[str]] = []

    def adapt(layer: PyTree, names: set[str], key: PRNGKeyArray) -> Any:
        seen.append(names)
        linear = _innermost(layer)
        trains = isinstance(layer, LoRA) and not is_frozen(vars(layer)["lora_b"])
        if trains or not isinstance(linear, Linear) or not (wanted is None or wanted & names):
            return layer
        added.append(names)
        # Stored wide, since small updates vanish in 16 bits, but computed as the layer is.
        dtypes = {
            "dtype": linear.dtype or linear.kernel.dtype,
            "param_dtype": widened(linear.kernel.dtype),
        }
        return LoRA(
            linear.in_features,
            rank,
            linear.out_features,
            base_module=layer,
            scale=scale,
            key=key,
            **dtypes,
        )

    adapted = _map_linears(adapt, model, set(), key)
    if not seen:
        raise ValueError(
            "The model holds no `fn.nn.Linear` to adapt. Other classes are left alone."
        )
    known = sorted(set().union(*seen))
    if missing := sorted((wanted or set()).difference(known)):
        raise ValueError(f"No Linear is in a field named {missing}. The names are {known}.")
    if not added:
        raise ValueError(
            "These layers all have an adapter that trains, so there is none to add. Freeze the "
            "model first, or fold its adapters in with `fn.nn.merge_lora`."
        )
    return adapted


def merge_lora[Model](model: Model) -> Model:
    """Folds each `LoRA` around a `Linear` into that layer's kernel, so that it costs no time.

    >>> key = jax.random.key(0)
    >>> type(fn.nn.merge_lora(fn.nn.add_lora(fn.nn.Linear(4, 8, key=key), 2, key=key))).__name__
    'Linear'
    """

    def merge(layer: PyTree, *_: Any) -> Any:
        if not (isinstance(layer, LoRA) and isinstance(_innermost(layer), Linear)):
            return layer
        base = merge(layer.base_module)
        change = unwrap(layer.scale) * jnp.tensordot(layer.lora_a, layer.lora_b, axes=1)
        return eqx.tree_at(
            lambda linear: linear.kernel, base, base.kernel + change.astype(base.kernel.dtype)
        )

    return _map_linears(merge, model, set(), None)


def _map_linears(
    f: Callable[..., Any], tree: PyTree, outer: set[str], key: PRNGKeyArray | None
) -> Any:
    """`f(layer, names of the fields that hold it, key)` on each Linear and LoRA."""
    count = itertools.count()

    def visit(path: KeyPath, node: object) -> Any:
        if not is_leaf(node):
            return node
        fields = (getattr(entry, "name", getattr(entry, "key", None)) for entry in path)
        names = outer | {name for name in fields if isinstance(name, str) and name[:1] != "_"}
        own = key_at(key, next(count))
        if not isinstance(node, Stack):
            return f(node, names, own)
        # Unlike `map`, this keeps the result a stack, also where a layer is no module.
        step = lambda _, layer, key=None: (None, _map_linears(f, layer, names, key))
        return collect(node, step, None, node, own)[1] if len(node) else node

    is_leaf = lambda node: isinstance(node, (Linear, LoRA, Stack))
    return jax.tree.map_with_path(visit, tree, is_leaf=is_leaf)
