"""Names, and the ids that stand for them inside compiled code."""

import dataclasses
import difflib
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, UInt32

from ...tree import KeyPath, is_traced
from ._padding import Shapes, size_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Id:
    """A name, or an array of names, as data that can be traced. Get one from `bank.id`.

    It is a 64-bit hash of the name, so it means that name in every bank.

    >>> bank = fn.Bank.of({"a": jnp.zeros(2), "b": jnp.ones(2)})
    >>> bank[bank.id(["a", "b"])[1]].tolist()
    [1.0, 1.0]
    """

    high: UInt32[ArrayLike, "..."]
    low: UInt32[ArrayLike, "..."]
    # Compiled code must know an entry's shape. Where shapes differ, this holds the names whose
    # entries are shaped like this one's, and so a new shape, but not a new name, recompiles.
    alike: frozenset[str] | None = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """`()` for one name, and `(n,)` for a list of them."""
        return jnp.shape(self.high)

    def __eq__(self, other: object) -> Any:
        """Whether this stands for a name, or for the same as another id. Traced, if either is."""
        if not isinstance(other, (str, Id)):
            return NotImplemented
        if isinstance(other, str):
            high, low = map(np.uint32, name_code(other))
        else:
            high, low = other.high, other.low
        return (self.high == high) & (self.low == low)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def __hash__(self) -> int:
        raise TypeError(
            "An id is data, and cannot be a dict's key. Keep per-name values in a bank, as "
            "`fn.Bank.of({name: jnp.array(value)})`, and index that."
        )

    def __len__(self) -> int:
        return len(self.high)  # pyright: ignore[reportArgumentType]

    def __getitem__(self, index: Any) -> "Id":
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self)} ids.")
        # Out of range, a traced index gives the id of no name, not the last one.
        traced = is_traced(self.high, *jax.tree.leaves(index))
        get = lambda x: (
            jnp.asarray(x).at[index].get(mode="fill") if traced else np.asarray(x)[index]
        )
        return Id(get(self.high), get(self.low), self.alike)


@functools.lru_cache(maxsize=2**16)
def name_code(name: str) -> tuple[int, int]:
    digest = hashlib.blake2b(name.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return divmod(int.from_bytes(digest, "big"), 2**32)


@dataclasses.dataclass(frozen=True)
class Directory:
    """A bank's names in order, and for each the group of equally shaped entries that holds it."""

    names: tuple[str, ...]
    groups: tuple[int, ...]
    widths: tuple[tuple[str, Shapes], ...] = ()  # the true shapes of the entries that are padded

    @functools.cached_property
    def members(self) -> list[list[str]]:
        members: list[list[str]] = [[] for _ in set(self.groups)]
        for name, group in sorted(zip(self.names, self.groups, strict=True)):
            members[group].append(name)
        return members

    @functools.cached_property
    def places(self) -> dict[str, tuple[int, int]]:
        """Each name's group, and its row in that group."""
        return {n: (g, row) for g, names in enumerate(self.members) for row, n in enumerate(names)}

    @functools.cached_property
    def by_code(self) -> dict[tuple[int, int], str]:
        return {name_code(name): name for name in self.names}

    @functools.cached_property
    def alike(self) -> list[frozenset[str]]:
        return [frozenset(names) for names in self.members]

    @functools.cached_property
    def buckets(self) -> list[np.ndarray]:
        """For each group, a hash table: by the low word of a code, some codes with their rows."""
        return [_hash_table(names) for names in self.members]

    @functools.cached_property
    def sizes(self) -> list[dict[KeyPath, np.ndarray]]:
        """For each group that is padded, the true shape in each row, by the array's path."""
        widths = dict(self.widths)
        return [size_table([widths.get(name) for name in names]) for names in self.members]

    def __hash__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self.names[:4]))}{', ...' * (len(self.names) > 4)}]"

    def place(self, name: str) -> tuple[int, int]:
        if name not in self.places:
            raise unknown_name(name, self.names)
        return self.places[name]

    def decode(self, id: Id) -> list[str]:
        codes = zip(np.ravel(id.high).tolist(), np.ravel(id.low).tolist(), strict=True)
        names = [self.by_code.get(pair) for pair in codes]
        if None in names:
            raise KeyError(
                f"This id stands for a name that is not among the bank's, {self!r}. "
                "Take the id from this bank, with `bank.id(name)`."
            )
        return names  # pyright: ignore[reportReturnType]

    def search(self, id: Id) -> tuple[int, Int[Array, "..."]]:
        """The group and row of a traced id. An unknown name gets a row that is out of range."""
        candidates = self.names if id.alike is None else id.alike
        group = self.one_group([name for name in candidates if name in self.places])
        table = self.buckets[group]
        high, low, rows = jnp.unstack(
            jnp.asarray(table)[jnp.remainder(id.low, len(table))], axis=-1
        )
        equal = (high == jnp.expand_dims(id.high, -1)) & (low == jnp.expand_dims(id.low, -1))
        return group, jnp.where(equal, rows.astype(jnp.int32), len(self.members[group])).min(-1)

    def search_position(self, position: Int[Array, "..."]) -> tuple[int, Int[Array, "..."]]:
        """The group and row of a traced position. A bad one gets a row that is out of range."""
        if len(self.members) > 1:
            raise ValueError(
                "A traced position does not tell its entry's shape, and this bank's entries differ "
                "in shape. Pass `bank.id(name)` instead, or to a Trainer the name itself."
            )
        rows = jnp.array([self.places[name][1] for name in self.names]).at[position]
        return 0, rows.get(mode="fill", fill_value=len(self.names), wrap_negative_indices=False)

    def one_group(self, names: Sequence[str]) -> int:
        examples = {self.places[name][0]: name for name in sorted(names, reverse=True)}
        if not examples:
            raise KeyError(f"This index stands for no name among the bank's, {self!r}.")
        if len(examples) > 1:
            first, second, *_ = sorted(examples.values())
            raise ValueError(
                f"This index may stand for {first!r} or for {second!r}, whose entries differ in "
                "shape, and compiled code handles one shape at a time. Batch only entries of one "
                "shape, and make ids with `fn.bank_id(model, name)`, which suits every bank in it."
            )
        return next(iter(examples))


def _hash_table(names: Sequence[str]) -> np.ndarray:
    buckets: list[list[tuple[int, int, int]]] = [[] for _ in range(1 + len(names) // 4)]
    for row, (high, low) in enumerate(map(name_code, names)):
        buckets[low % len(buckets)].append((high, low, row))
    most, nothing = max(map(len, buckets)), (0, 0, len(names))
    return np.array([own + [nothing] * (most - len(own)) for own in buckets], np.uint32)


def check_names(names: Any) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"A bank takes a list of names, not one string. Write [{names!r}].")
    names = tuple(names)
    seen: dict[tuple[int, int], str] = {}
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"A bank's names are strings, but got {name!r}. Use `str({name!r})`.")
        if name_code(name) in seen:
            raise ValueError(f"The names {seen[name_code(name)]!r} and {name!r} clash. Rename one.")
        seen[name_code(name)] = name
    return tuple(map(str, names))


def make_id(names: str | Sequence[str], directories: Sequence[Directory]) -> Id:
    """An id that tells the entry's shape in each of the directories."""
    listed = np.array(names, object)
    alike: dict[tuple[int | None, ...], frozenset[str] | None] = {}
    for name in set(listed.flat):
        groups = tuple(d.places[name][0] if name in d.places else None for d in directories)
        if all(group is None for group in groups):
            raise unknown_name(name, [n for d in directories for n in d.names])
        pairs = zip(directories, groups, strict=True)
        sets = [d.alike[g] for d, g in pairs if g is not None and len(d.alike) > 1]
        alike[groups] = functools.reduce(frozenset.intersection, sets) if sets else None
    sets = [names for names in alike.values() if names is not None]
    shared = functools.reduce(frozenset.union, sets) if sets and len(sets) == len(alike) else None
    codes = np.array([name_code(name) for name in listed.flat], np.uint32).reshape(*listed.shape, 2)
    return Id(codes[..., 0], codes[..., 1], shared)


def unknown_name(name: object, names: Sequence[str]) -> KeyError:
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "The bank is empty."
    return KeyError(f"No entry is named {name!r}. {hint}")
