"""Moves arrays between a Flax model and one of ours."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ..checkpoint import Filler, named_leaves, restore
from ..checkpoint.files import Contents, Stored, Tensor, by_name
from ..tree import is_array
from ._plan import Pairing
from ._read import read_checkpoint
from ._rules import Rule, Rules
from ._source import FlaxPath, Source, replaced

Like = TypeVar("Like")


def port(
    like: Like,
    source: object,
    rules: Mapping[str, Rule] | None = None,
    *,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
) -> Like:
    """`like`, a model or a Trainer, with the arrays of Flax's variables, module or checkpoint.

    Arrays are paired by name, and `rules` gives Flax's names for ours where they differ. `axis` is
    the one that Flax scans along. Every array on both sides must be paired, or match a pattern in
    `ignore`.

    >>> variables = {"params": {"ScanDense_0": {"kernel": jnp.ones((3, 2, 2))}}}
    >>> make = lambda key: fn.nn.Linear(2, 2, use_bias=False, key=key)
    >>> like = {"blocks": fn.Stack(make, 3, key=jax.random.key(0))}
    >>> fn.flax.port(like, variables, {"blocks": "ScanDense_0"})["blocks"](jnp.ones(2)).tolist()
    [8.0, 8.0]
    """
    plan = Pairing(
        like,
        Source(read_checkpoint(source) if isinstance(source, (str, os.PathLike)) else source),
        Rules(rules, axis),
        ignore,
    )
    plan.check("port")
    tree = restore(filler := Filler(Contents(Ported(plan, once=True), {})), like)
    if filler.unfilled:
        raise ValueError(
            f"{filler.unfilled[0]} is not ported, and `like` has only its shape. Build `like` with "
            "its arrays, not by `eval_shape`."
        )
    return tree


def export(
    model: PyTree,
    like: Like,
    rules: Mapping[str, Rule] | None = None,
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
    source = Source(like)
    plan = Pairing(model, source, Rules(rules, axis), ignore)
    plan.check("export")
    arrays: dict[FlaxPath, np.ndarray] = {}
    for name, array in layer_arrays(model):
        if link := plan.links.get(name):
            old = source.arrays[link.path]
            if link.path not in arrays:
                arrays[link.path] = np.zeros(old.shape, old.dtype)
            layer = link.layer_of(arrays[link.path])
            if link.change is None:
                layer[...] = array
            else:
                layer.flat[_places(name, link.change, layer.shape)] = array.ravel()
    return replaced(like, {path: jax.device_put(x) for path, x in arrays.items()})


class Ported(Mapping[str, Tensor]):
    """Flax's arrays under our names. If each is read just `once`, memory is freed on the way."""

    def __init__(self, plan: Pairing, once: bool = False):
        self.links, self.arrays, self.once = plan.links, plan.source.arrays, once
        self.readers = collections.Counter(link.path for link in self.links.values())

    def __getitem__(self, name: str) -> Tensor:
        link = self.links[name]
        self.readers[link.path] -= self.once
        array = self.arrays[link.path] if self.readers[link.path] else self.arrays.pop(link.path)
        return Tensor(link.read(np.asarray(array)).astype(link.dtype, copy=False))

    def __iter__(self) -> Iterator[str]:
        return iter(self.links)

    def __len__(self) -> int:
        return len(self.links)


def layer_arrays(model: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    for x in named_leaves(model):
        if is_array(x.leaf) and not jax.numpy.issubdtype(x.leaf.dtype, jax.dtypes.prng_key):
            for name, tensor in by_name(Stored(x.names, len(x.lengths), Tensor(x.leaf))):
                yield name, tensor.array


def _places(name: str, change: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Where `change` takes each of its numbers from, which shows when it is run on positions."""
    positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    places, shifted = (np.ravel(change(positions + i)) for i in range(2))
    moves = places.dtype.kind == "i" and (shifted == places + 1).all()
    probe = np.sin(positions, dtype=np.float32)
    inside = moves and ((places >= 0) & (places < positions.size)).all()
    if not (inside and (np.ravel(change(probe)) == probe.flat[places]).all()):
        raise ValueError(
            f"The rule for {name} computes new numbers, so `export` cannot undo it. It undoes "
            "functions that only move numbers: transposes, reshapes, flips and slices."
        )
    return places
