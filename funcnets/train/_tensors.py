"""Turns leaves into plain arrays, one for each layer, and fills a tree from those."""

import contextlib
import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..loops import PerLayer, store_floats
from ..tree import Fixed, aligned_empty
from ._mesh import on_host, put
from ._names import Name, Named, Saved, map_named

VERSION = 2
_PLAIN = (bool, int, float, complex, str)
_MOST_LISTED = 200


class Tensor(NamedTuple):
    """An array. For a random key or a Python value, `kind` names what it stands for."""

    array: Any
    kind: str | None = None

    def __str__(self) -> str:
        if self.kind in [plain.__name__ for plain in _PLAIN]:
            return f"a Python {self.kind}"
        if self.kind:
            return f"{self.kind} of shape {self.array.shape[:-1]}"
        return f"{self.array.dtype} of shape {self.array.shape}"


class Stored(NamedTuple):
    """A leaf for all its layers, which are the first `depth` axes."""

    names: list[str]
    depth: int
    tensor: Tensor


class Contents(NamedTuple):
    tensors: Mapping[str, Tensor]  # of one layer each
    whole: Mapping[tuple[str, ...], Tensor]  # of all layers, where they are stored as wanted
    is_trainer: bool
    version: int = VERSION


def contents_for(stored: list[Stored], wanted: list[Stored], is_trainer: bool) -> Contents:
    """Takes apart only the leaves that are wanted in another form."""
    form = lambda x: (tuple(x.names), x.tensor.array.shape, x.tensor.array.dtype, x.tensor.kind)
    forms = set(map(form, wanted))
    tensors = dict(pair for leaf in stored if form(leaf) not in forms for pair in by_name(leaf))
    return Contents(
        tensors, {tuple(x.names): x.tensor for x in stored if form(x) in forms}, is_trainer
    )


def check_version(path: Any, version: Any) -> int:
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has checkpoint format {version!r:.40}, but this funcnets reads formats up to "
            f"{VERSION}. Upgrade funcnets, unless the file is damaged."
        )
    return int(version)


@contextlib.contextmanager
def damaged(path: Any) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is cut short, damaged or no checkpoint: {error!s:.300}. Copy it again, or go "
            "back to an earlier one."
        ) from error


def is_array(x: Any) -> bool:
    return eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def encode(named: Named) -> Tensor | None:
    """All the layers of a leaf, or None for what is not stored."""
    leaf = named.leaf
    if is_array(leaf):
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return Tensor(leaf)
        abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        data = jax.eval_shape(jax.random.key_data, leaf) if abstract else jax.random.key_data(leaf)
        return Tensor(data, str(leaf.dtype))
    value = leaf.value if isinstance(leaf, Fixed) else leaf
    # Whether a layer is in inference mode is up to whoever loads it.
    if named.in_state or named.names[0].rpartition(".")[2] == "inference":
        return None
    if isinstance(leaf, PerLayer):
        return Tensor(np.broadcast_to(np.array(leaf.values), named.lengths), "float")
    if type(value) not in _PLAIN:
        return None
    if type(value) is str:
        array = np.frombuffer(value.encode("utf-8", "surrogatepass"), np.uint8)
    else:
        array = np.array(value, np.int64 if type(value) is int else None)
    return Tensor(np.broadcast_to(array, named.lengths + array.shape), type(value).__name__)


def by_name(stored: Stored) -> Iterable[tuple[str, Tensor]]:
    names, depth, tensor = stored
    array = on_host(tensor.array)
    rows = array.reshape(len(names), *array.shape[depth:])
    return ((name, Tensor(rows[i, ...], tensor.kind)) for i, name in enumerate(names))


class Filler:
    """Fills trees from tensors by name, and notes whatever does not fit."""

    def __init__(self, contents: Contents):
        self.tensors, self.whole, self.version = contents.tensors, contents.whole, contents.version
        self.names = {*self.tensors, *(name for names in self.whole for name in names)}
        self.read: set[str] = set()
        self.absent: list[str] = []  # that stay as in `like`, since they are missing or unlike
        self.missing: list[str] = []
        self.unlike: list[str] = []
        self.unfilled: list[str] = []  # of which `like` has only the shape
        self.other_settings: list[str] = []  # of a trainer
        self._added: dict[str, Tensor] = {}

    def fill(
        self, like: PyTree, root: Name, on_trainer: Callable[[Saved, Name], Any] | None = None
    ) -> PyTree:
        def leaf(named: Named) -> Any:
            expected = encode(named) if named.names else None
            found = expected and self._find(named, expected)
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

    def problems(self, root: tuple[str, ...], partial: bool) -> list[str]:
        partial = partial and len(self.missing) < len(self.read)  # with no match, it is a mistake
        inside = (name for name in self.tensors if not root or name.partition(".")[0] == root[0])
        unused = [] if partial else [name for name in inside if name not in self.read]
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

    def _find(self, named: Named, expected: Tensor) -> Any:
        def fits(found: Tensor) -> bool:
            # An optimiser's state may change its dtype in the first step.
            alike = named.in_state or found.array.dtype == layer.dtype
            sized = found.kind == "str" or found.array.shape == layer.shape
            return alike and sized and found.kind == expected.kind

        names, lengths, shape = named.names, named.lengths, expected.array.shape
        self.read.update(names)
        if whole := self.whole.get(tuple(names)):
            return whole.array
        layer = jax.ShapeDtypeStruct(shape[len(lengths) :], expected.array.dtype)
        rows: Any = None
        absent = []
        for i, name in enumerate(names):
            found = self.tensors.get(name)
            if found is not None and fits(found):
                if rows is None:
                    text = found.kind == "str"  # whose length may differ
                    rows = (
                        [None] * len(names)
                        if text
                        else aligned_empty((len(names), *layer.shape), found.array.dtype)
                    )
                rows[i] = found.array
                continue
            absent.append(i)
            self.absent.append(name)
            if found is None:
                self.missing.append(name)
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
                rows[i] = own[i][1].array
        return rows.reshape(shape) if isinstance(rows, np.ndarray) else rows

    def _decode(self, found: Any, named: Named) -> Any:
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


def _as_array(found: Any, like: Any) -> Any:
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
