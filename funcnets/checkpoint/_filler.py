"""Fills a tree from tensors, by name."""

import difflib
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..tree import (
    Fixed,
    PerLayer,
    aligned_empty,
    is_array,
    named_sharding,
    on_host,
    put,
    put_share,
    stack_arrays,
    store_floats,
    within,
)
from ._encoding import encode
from ._names import Name, Named, is_adapter_scale, is_dropout_rate, map_named
from ._saved import Saved
from .files import Contents, Stored, Tensor, by_name

_MOST_LISTED = 200


class Filler:
    """Fills trees from tensors by name, and notes whatever does not fit."""

    def __init__(self, contents: Contents):
        self.tensors, self.whole, self.version = contents.tensors, contents.whole, contents.version
        self.names = {*self.tensors, *(name for names in self.whole for name in names)}
        self.read: set[str] = set()
        self.absent: list[str] = []  # that stay as in `like`, since they are missing or unlike
        self.missing: dict[str, Named] = {}
        self.unlike: list[str] = []
        self.unfilled: list[str] = []  # of which `like` has only the shape
        self.other_settings: list[str] = []  # of a trainer
        self.weights: set[str] = (
            set()
        )  # that were sought: arrays, but no setting and no run's state
        self._added: dict[str, Tensor] = {}

    def fill(
        self, like: PyTree, root: Name, on_trainer: Callable[[Saved, Name], object] | None = None
    ) -> PyTree:
        def leaf(named: Named) -> object:
            expected = encode(named) if named.names else None
            found = self._find(named, expected) if expected and self._may_hold(named) else None
            return named.leaf if found is None else self._decode(found, named)

        return map_named(leaf, like, root, on_trainer)

    def take(self, name: str) -> Tensor | None:
        """One tensor that fills no leaf of `like`."""
        if name not in self.names:
            return self._added.get(name)
        self.read.add(name)
        return self.tensors[name]

    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor for `take`, which an earlier format held in another way."""
        self._added[name] = tensor

    def unused(self, root: tuple[str, ...]) -> list[str]:
        inside = (name for name in self.tensors if not root or name.partition(".")[0] == root[0])
        return [name for name in inside if name not in self.read]

    def problems(self, root: tuple[str, ...], partial: bool) -> list[str]:
        # With no match it is a mistake, and a setting that matches stands for no weight.
        partial = partial and bool((self.weights or self.read) - self.missing.keys())
        unused = [] if partial else self.unused(root)
        lines = list(self.unlike)
        lines += [
            f"{name}: not in the file, and `like` has only its shape"
            for name in self.unfilled
            if partial
        ]
        for i, name in enumerate(() if partial else self.missing):
            near = difflib.get_close_matches(name, unused[:2000], n=1) if i < 20 else []
            lines.append(f"{name}: not in the file" + "".join(f", which has {n}" for n in near))
        return lines + [f"{name}: in the file only" for name in unused]

    def _may_hold(self, named: Named) -> bool:
        """Other programs store no Python value, and format 1 none that is named `inference`.

        Files from funcnets 0.5.0 and before hold adapters without their scale.
        """
        if is_array(named.leaf):
            return True
        if (name := named.names[0]) not in self.names and is_adapter_scale(name, self.names):
            return False
        is_inference = name.rpartition(".")[2] == "inference"
        return self.version is not None and not (self.version == 1 and is_inference)

    def _find(self, named: Named, expected: Tensor) -> object:
        def fits(found: Tensor) -> bool:
            # An optimiser's state may change its dtype in the first step.
            alike = named.in_state or found.array.dtype == layer.dtype
            sized = found.kind == "str" or found.array.shape == layer.shape
            return alike and sized and found.kind == expected.kind

        names, lengths, shape = named.names, named.lengths, expected.array.shape
        self.read.update(names)
        if is_array(named.leaf) and not (named.in_state or is_dropout_rate(names[0])):
            self.weights.update(names)
        if whole := self.whole.get(tuple(names)):
            return whole.array
        layer = jax.ShapeDtypeStruct(shape[len(lengths) :], expected.array.dtype)
        # On a mesh, each layer goes to its devices as it is read, so no host holds them all.
        spread = None if expected.kind else named_sharding(named.leaf)
        of_layer = spread and spread.update(spec=jax.P(*tuple(spread.spec)[len(lengths) :]))
        send = lambda x: put_share(x, of_layer).block_until_ready() if of_layer else x
        rows: Any = None
        absent = []
        for i, name in enumerate(names):
            found = self.tensors.get(name)
            if found is not None and fits(found):
                if rows is None:
                    text = found.kind == "str"  # whose length may differ
                    rows = (
                        [None] * len(names)
                        if text or spread
                        else aligned_empty((len(names), *layer.shape), found.array.dtype)
                    )
                rows[i] = send(found.array)
                continue
            absent.append(i)
            self.absent.append(name)
            if found is None:
                self.missing[name] = named
            else:
                self.unlike.append(
                    f"{name}: {found} in the file, but {Tensor(layer, expected.kind)} in `like`"
                )
        if absent and isinstance(expected.array, jax.ShapeDtypeStruct):
            self.unfilled += [names[i] for i in absent]
            return None
        if absent and rows is not None:
            own = list(by_name(Stored(names, len(lengths), expected)))
            for i in absent:
                rows[i] = send(own[i][1].array)
        if spread and rows is not None:
            with within(cast(Any, spread.mesh)):
                return stack_arrays(rows).reshape(shape) if lengths else rows[0]
        return rows.reshape(shape) if isinstance(rows, np.ndarray) else rows

    def _decode(self, found: Any, named: Named) -> object:
        like = named.leaf
        if is_array(like):
            return _as_array(found, like)
        plain = like.value if isinstance(like, Fixed) else like
        values: list[Any]
        if type(plain) is str:
            rows = found if isinstance(found, list) else np.reshape(found, (len(named.names), -1))
            values = [row.tobytes().decode("utf-8", "surrogatepass") for row in rows]
        else:
            values = np.ravel(found).tolist()
        if not isinstance(like, (Fixed, PerLayer)):
            return values[0]
        n = math.prod(named.lengths[-1:]) if type(values[0]) is float else 1
        if list(map(repr, values)) != list(map(repr, values[:n])) * (len(values) // n):
            self.unlike.append(
                f"{named.names[0]}: differs by layer in the file, but a stack shares it"
            )
        return store_floats(values[:n])


def _as_array(found: Any, like: Any) -> ArrayLike:
    """An array of the same sort as `like`, and on the same devices."""
    if isinstance(like, (np.ndarray, np.generic)):
        return np.array(found) if isinstance(like, np.ndarray) else np.asarray(found)[()]
    sharding = getattr(like, "sharding", None)
    placed = isinstance(sharding, jax.NamedSharding) or getattr(like, "committed", False)
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        found = jax.random.wrap_key_data(jnp.asarray(on_host(found)), dtype=like.dtype)
    elif like.weak_type and found.dtype == like.dtype:
        found = jnp.full_like(like, 0).at[...].set(found)
    return put(found, sharding if placed else None)


def listed(lines: list[str]) -> str:
    more = f"\n  and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED]) + more
