"""The arrays on the other side: a flat dict of tensors, or any tree, such as a train state."""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..tree import copy_tensor, is_array, is_tensor

ForeignPath = tuple[str, ...]
_FIRST = "params", "batch_stats"
# What belongs to a run or a sequence, and not to the model.
_PASSING_COLLECTIONS = "cache", "intermediates", "perturbations"
_PASSING_LEAVES = "cached_key", "cached_value", "cache_index"


def spelling(parts: ForeignPath) -> str:
    """Equal for `layers_0/if` and `layers.0.if_`."""
    while parts[-1:] == ("value",):
        parts = parts[:-1]
    return "_".join(part.rstrip("_").replace(".", "_") for part in parts if part)


def is_passing(parts: ForeignPath) -> bool:
    is_stream = "rngs" in parts[:-1] and parts[-1] in ("key", "count")
    return is_stream or not set(parts[-1:]).isdisjoint(_PASSING_LEAVES)


def flat_parts(names: Collection[Any]) -> dict[Any, ForeignPath]:
    """The paths that a flat dict's keys stand for."""
    separator = _separator(names)
    split = lambda name: name.split(separator) if isinstance(name, str) else map(str, name)
    return {name: tuple(split(name)) for name in names}


def _separator(names: Any) -> str:
    return "/" if any("/" in name for name in names) else "."


class Unread:
    """A tensor in an open file. It is read for each use, so that no host holds a whole model."""

    def __init__(self, read: Callable[[], np.ndarray]):
        self._read, array = read, read()
        self.shape, self.dtype = array.shape, array.dtype

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return self._read()


class Source:
    """`arrays` has every array by its full path. The indexes give paths by `spelling`."""

    def __init__(self, source: object):
        self.arrays: dict[ForeignPath, Any] = {}
        self._memory: dict[ForeignPath, Hashable] = {}  # of PyTorch's tensors
        parts = _parts_in(source)
        self.separator = _separator(source) if _is_flat(source) else "/"
        for path, x in jax.tree.leaves_with_path(source):
            if hasattr(x, "data_ptr") and x.data_ptr():
                self._memory[parts(path)] = x.data_ptr(), x.shape, x.stride()
            if is_array(x) or is_tensor(x):
                self.arrays[parts(path)] = x if is_array(x) or type(x) is Unread else copy_tensor(x)
            elif type(x) is int and parts(path)[-1:] == ("step",):
                self.arrays[parts(path)] = np.asarray(x)
        if not self.arrays:
            raise TypeError(
                "Expected a checkpoint's path, a dict of tensors, variables or a train state, but "
                f"this {type(source).__name__} holds no array. Of a PyTorch module, pass the "
                "`state_dict()`."
            )
        self.model: list[tuple[str, ForeignPath]] = []  # in order of preference
        self.optimiser: dict[str, ForeignPath] = {}  # from "opt_state" on, and "step"
        self.of_model: list[ForeignPath] = []
        self._index()

    def tied_to(self, path: ForeignPath) -> list[ForeignPath]:
        """A `state_dict` has one tensor under several names, if a model ties weights."""
        return self._names_of.get(self._memory.get(path), [])

    @functools.cached_property
    def _names_of(self) -> dict[Hashable, list[ForeignPath]]:
        names = collections.defaultdict(list)
        for path, memory in self._memory.items():
            names[memory].append(path)
        return names

    def shown(self, path: ForeignPath) -> str:
        return self.separator.join(part for part in path if part)

    def _index(self) -> None:
        holder = self._train_state()
        rest = []
        for path in self.arrays:
            inner = (
                path[len(holder) :] if holder is not None and path[: len(holder)] == holder else ()
            )
            if inner[:1] == ("opt_state",) or inner == ("step",):
                self.optimiser[spelling(inner)] = path
            elif not is_passing(path):
                rest.append(path)
        root, in_collections = _model_root(rest, holder)
        start = len(root) + in_collections
        inside = lambda path: path[: len(root)] == root and len(path) > start
        collection = lambda path: path[len(root)] if in_collections and inside(path) else None
        self.of_model = [p for p in rest if collection(p) not in _PASSING_COLLECTIONS]
        for path in sorted(
            filter(inside, self.of_model), key=lambda p: collection(p) not in _FIRST
        ):
            self.model.append((spelling(path[start:]), path))
        self.start = start

    def _train_state(self) -> ForeignPath | None:
        """The path of what holds the optimiser's state, if anything does."""
        for path in self.arrays:
            if "opt_state" in path:
                return path[: path.index("opt_state")]
        # An optimiser with no state still has a step.
        is_count = lambda x: not x.shape and np.issubdtype(x.dtype, np.integer)
        steps = (p[:-1] for p, x in self.arrays.items() if p[-1:] == ("step",) and is_count(x))
        return next((p for p in steps if p or any(q[0] == "params" for q in self.arrays)), None)


def _model_root(
    paths: list[ForeignPath], train_state: ForeignPath | None
) -> tuple[ForeignPath, bool]:
    """Where the model's arrays lie, and whether they are in collections such as "params"."""
    for path in paths:
        if "params" in path[: 1 + len(train_state or ())]:
            root = path[: path.index("params")]
            while any(p[len(root) : len(root) + 2] == ("params", "params") for p in paths):
                root += ("params",)
            return root, True
    # Beside an NNX optimiser, the model is the one other entry.
    tops = {path[:1] for path in paths}
    if train_state and ("model",) in tops:
        return ("model",), False
    return tops.pop() if train_state and len(tops) == 1 else (), False


def replaced(like: object, new: Mapping[ForeignPath, object]) -> PyTree:
    """`like` with new arrays, by their paths in its Source."""
    parts = _parts_in(like)
    return jax.tree.map_with_path(lambda path, x: new.get(parts(path), x), like)


def _is_flat(tree: PyTree) -> bool:
    is_entry = lambda key, x: isinstance(key, (str, tuple)) and (is_array(x) or is_tensor(x))
    return isinstance(tree, dict) and all(is_entry(*item) for item in tree.items())


def _parts_in(tree: PyTree) -> Callable[[Any], ForeignPath]:
    """A flat dict, as safetensors and PyTorch give, is read as its file would be."""
    if not _is_flat(tree):
        return _parts
    split = flat_parts(tree)
    return lambda path: split[path[0].key]


def _parts(path: Any) -> ForeignPath:
    parts = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
    boxed = path and isinstance(path[-1], jax.tree_util.GetAttrKey) and parts[-1] == "value"
    return parts[:-1] if boxed else parts
