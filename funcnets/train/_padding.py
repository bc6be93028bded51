"""Refuses to train a padded bank with an optimiser that would notice the padding."""

import collections
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal
from jaxtyping import PyTree

from ..containers import Bank, banks_in
from ..loops import ARITHMETIC, trace
from ._optimiser import Arguments, Update, start

_SHOWN = ARITHMETIC - {"convert_element_type", "copy"} | {"transpose"}


def check_padding(optimiser: optax.GradientTransformation, parameters: PyTree) -> None:
    """Sums are blind to zeros, but means are not. A mean shows as a size among the constants.

    A mask or a rule that goes by size shows as other arithmetic.
    """
    is_bank = lambda x: isinstance(x, Bank)

    def narrowest(tree: PyTree) -> PyTree:
        def visit(x: Any) -> Any:
            if not is_bank(x):
                return x
            pairs = zip(x._groups, x._directory.sizes, strict=True)
            return eqx.tree_at(lambda bank: bank._groups, x, tuple(itertools.starmap(crop, pairs)))

        return jax.tree.map(visit, tree, is_leaf=is_bank)

    def crop(group: Any, sizes: Any) -> Any:
        def one(path: Any, x: Any) -> Any:
            own = sizes.get(jax.tree_util.keystr(path))
            return x if own is None else x[:, *map(slice, own.min(0))]

        return group._with(narrowest(jax.tree.map_with_path(one, group._layers)))

    def outline(change: Any) -> Any:
        def step() -> tuple[list[Any], None]:
            own = change(parameters)
            value = lambda tree: jnp.zeros(())
            extra = {"step": jnp.int32(0), "value": value(own), "grad": own, "value_fn": value}
            arguments = Arguments(own, start(optimiser, own, {})[0], own, extra)
            Update(optimiser, arguments, {})(arguments, {}, {})
            return [], None

        eqns = list(trace(step)[0].equations())
        values = (v.val for eqn in eqns for v in eqn.invars if isinstance(v, Literal))
        floats = {
            repr(float(x)) for x in values if jnp.issubdtype(jnp.result_type(x), jnp.floating)
        }
        names = (eqn.primitive.name for eqn in eqns)
        return floats, collections.Counter(name for name in names if name in _SHOWN)

    if not any(directory.widths for directory in banks_in(parameters)):
        return
    try:
        exact = outline(lambda tree: tree) == outline(narrowest)
    except TypeError:  # it needs arguments that only the loss can give
        return
    if not exact:
        raise ValueError(
            "This optimiser's steps depend on the size of each array, as those of Adafactor and "
            "Muon do, or those under a mask by size. It would train a padded bank unlike its "
            "unpadded entries. Give the bank an optimiser such as AdamW or LAMB, with "
            "`optax.partition`, or leave it unpadded."
        )
