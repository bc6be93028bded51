"""Moves arrays between another library's model and one of ours."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import DTypeLike, PyTree

from ..checkpoint import Filler, named_leaves, restore
from ..checkpoint.files import Contents, Stored, Tensor, by_name
from ..tree import is_array
from ._links import Conversion, Portion
from ._plan import Pairing
from ._read import read_as_named
from ._rules import Rules, RuleTable
from ._source import Source, replaced


def port[Like](
    like: Like,
    source: object,
    rules: RuleTable | None = None,
    *,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
) -> Like:
    """`like`, a model or a Trainer, with the arrays of a checkpoint from another library.

    `source` is the path of a file or a Hugging Face folder, a dict of tensors, or any tree of
    arrays. Arrays are paired by name, and `rules` gives the source's names for ours where they
    differ. `axis` is the one along which the source stacks layers, if it does. Every array on both
    sides must be paired, or match a pattern in `ignore`.

    >>> source = {"fc.weight": jnp.ones((3, 2)), "fc.bias": jnp.zeros(3)}
    >>> like = {"head": fn.nn.Linear(2, 3, key=jax.random.key(0))}
    >>> rules = {"head": "fc", "kernel": ("weight", jnp.transpose)}
    >>> fn.port(like, source, rules)["head"](jnp.ones(2)).tolist()
    [2.0, 2.0, 2.0]
    """
    with contextlib.ExitStack() as files:
        plan = Pairing(like, Source(_tree_of(source, "port", files)), Rules(rules, axis), ignore)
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
    like: object,
    rules: RuleTable | None = None,
    *,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
) -> PyTree:
    """Undoes `port`: its source `like`, with the model's arrays, as NumPy ones of `like`'s dtypes.

    For the path of a safetensors file or a Hugging Face folder, the result is a flat dict.

    >>> layer = fn.nn.Linear(2, 3, use_bias=False, key=jax.random.key(0))
    >>> rules = {"kernel": ("weight", jnp.transpose)}
    >>> tensors = fn.export(layer, {"weight": jnp.zeros((3, 2))}, rules)
    >>> bool((tensors["weight"] == layer.kernel.T).all())
    True
    """
    source = Source(like := _tree_of(like, "export"))
    plan = Pairing(model, source, Rules(rules, axis), ignore)
    plan.check("export")
    paths = {piece.path for link in plan.links.values() for piece in link.pieces}
    arrays = {p: np.zeros(source.arrays[p].shape, source.arrays[p].dtype) for p in paths}
    places_for = functools.lru_cache(1)(Conversion.places)  # a stack's layers come in a row
    for name, array in layer_arrays(model):
        if link := plan.links.get(name):
            views = [piece.of(arrays[piece.path]) for piece in link.pieces]
            if len(views) == 1 and link.conversion == Conversion(shape=array.shape):
                views[0][...] = array.reshape(views[0].shape)
                continue
            places = places_for(link.conversion, tuple(view.shape for view in views))
            if places is None:
                raise ValueError(
                    f"The rule for {name} computes new numbers, so `export` cannot undo it. It "
                    "undoes functions that only move numbers: transposes, reshapes and slices."
                )
            _write(views, places, array.ravel())
    tied = {path: arrays[other] for other in arrays for path in source.tied_to(other)}
    return replaced(like, tied | arrays)


def _tree_of(source: object, call: str, files: contextlib.ExitStack | None = None) -> PyTree:
    is_path = isinstance(source, (str, os.PathLike))
    return dict(read_as_named(source, call, files)) if is_path else source


def _wider(a: DTypeLike, b: DTypeLike) -> DTypeLike:
    return max(a, b, key=lambda dtype: np.dtype(dtype).itemsize)


def _write(views: list[np.ndarray], places: np.ndarray, numbers: np.ndarray) -> None:
    """`places` count through all the views."""
    for view in views:
        own = (places >= 0) & (places < view.size)
        view.flat[places[own]] = numbers[own]
        places = places - view.size


class Ported(Mapping[str, Tensor]):
    """The source's arrays under our names. If each is read just `once`, memory is freed early."""

    def __init__(self, plan: Pairing, once: bool = False):
        self.links, self.arrays, self.once = plan.links, plan.source.arrays, once
        pieces = (piece for link in self.links.values() for piece in link.pieces)
        self.readers = collections.Counter(piece.path for piece in pieces)

    def __getitem__(self, name: str) -> Tensor:
        link = self.links[name]
        pieces = (piece.of(self._array(piece)) for piece in link.pieces)
        if link.conversion.function:  # which must not round as a narrow checkpoint does
            pieces = (x.astype(_wider(x.dtype, link.dtype), copy=False) for x in pieces)
        return Tensor(link.conversion(*pieces).astype(link.dtype, copy=False))

    def __iter__(self) -> Iterator[str]:
        return iter(self.links)

    def __len__(self) -> int:
        return len(self.links)

    def _array(self, piece: Portion) -> np.ndarray:
        path, array = piece.path, np.asarray(self.arrays[piece.path])
        if self.once:
            self.readers[path] -= 1
        if not self.readers[path]:
            del self.arrays[path]
        elif piece.row is not None:  # its other layers come next
            self.arrays[path] = array
        return array


def layer_arrays(model: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    for x in named_leaves(model):
        if is_array(x.leaf) and not jax.numpy.issubdtype(x.leaf.dtype, jax.dtypes.prng_key):
            for name, tensor in by_name(Stored(x.names, len(x.lengths), Tensor(x.leaf))):
                yield name, tensor.array
