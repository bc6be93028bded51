from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from ...engine import check_key, key_first
from ...tree import assembled, check_index, fingerprint, is_traced
from ..stack import Calls, Editor, Stack, call_layer, from_stored, lift_key, make_all, update_layer
from ._directory import Directory, Id, check_names, make_id, name_code
from ._groups import Groups, members_of
from ._padding import mask_padding
from ._routing import call_each

BankIndex = str | Id | Int[ArrayLike, "..."]


class Bank[Entry](eqx.Module):
    """Named modules, one of which each call picks. It behaves like this dict:

        {name: make(key_for(name)) for name in names}

    Given `{name: spec}`, an entry is `make(key, spec)`, and entries may differ in shape. An
    entry's key comes from `key` and its name, so the other names and their order do not matter.

    >>> heads = fn.Bank(lambda key: fn.nn.Linear(4, 2, key=key), ["a", "b"], key=jax.random.key(0))
    >>> heads["a"](jnp.ones(4)).shape, heads(heads.id(["b", "a", "b"]), jnp.ones((3, 4))).shape
    ((2,), (3, 2))
    """

    _groups: tuple[Stack[Entry], ...]
    _directory: Directory = eqx.field(static=True)

    def __init__(
        self,
        make: Callable[..., Entry],
        names: Iterable[str] | Mapping[str, object],
        *,
        key: PRNGKeyArray,
    ):
        self._groups, self._directory = _build(make, names, key)

    @staticmethod
    def of(entries: Mapping[str, Entry]) -> "Bank[Entry]":
        """A bank of entries that exist already.

        >>> bank = fn.Bank.of({"a": jnp.array(1), "b": jnp.array(2)})
        >>> bank["b"].item()
        2
        """
        return _bank(Groups.of(_check_dict(entries), members_of(entries), {}))

    @property
    def names(self) -> tuple[str, ...]:
        """The names, in the order in which they were given."""
        return self._directory.names

    def id(self, names: str | Sequence[str]) -> Id:
        """A name, or a list of names, as data to pass into compiled code.

        >>> bank = fn.Bank.of({"a": jnp.array(1), "b": jnp.array(2)})
        >>> jax.jit(lambda id: bank[id])(bank.id("b")).item()
        2
        """
        return make_id(names, [self._directory])

    def __getitem__(self, index: BankIndex) -> Entry:
        """The entry for a name, an id or a position. A bad one that is traced gives NaNs."""
        group, row = self._locate(index, single=True)
        return self._masked(self._groups[group][row], group, row)

    @property
    def at(self) -> "Editor[Bank[Entry]]":
        """`bank.at[index].set(entry)` is a new bank with that entry replaced by a like one.

        >>> bank = fn.Bank.of({"a": jnp.array(1), "b": jnp.array(2)})
        >>> bank.at["a"].set(jnp.array(7))["a"].item()
        7
        """
        return Editor(self._set)

    def __call__(
        self,
        index: BankIndex | Sequence[str],
        x: PyTree,
        *args: Any,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> Any:
        """For one index, `bank[index](x, *args, **kwargs)`. For a batch of them:

            stack([bank[index[i]](x[i], *args, **kwargs) for i in range(len(x))])

        Example `i` gets `fold_in(key, i)`, if its entry takes a `key`. Indices of shape
        `(examples, k)` give `k` outputs for each example, with that key folded again by `j`.
        """
        group, rows = self._locate(index, single=False)
        stack = self._groups[group]
        if jnp.ndim(rows) == 0:
            return call_layer(self._masked(stack[rows], group, rows), key, x, *args, **kwargs)
        key, args = lift_key(stack, key, args)

        def call(entry: Entry, row: Array, x: PyTree, key: PRNGKeyArray | None) -> PyTree:
            return call_layer(self._masked(entry, group, row), key, x, *args, **kwargs)

        return call_each(call, stack, rows, x, key, self._name())

    def update(
        self,
        index: BankIndex,
        x: PyTree,
        *args: Any,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> tuple[Any, "Bank[Entry]"]:
        """Calls one entry that returns itself, updated. Returns the output and the new bank.

        >>> norms = fn.Bank.of(dict.fromkeys("ab", fn.nn.BatchNorm(1, momentum=0.5)))
        >>> y, norms = norms.update("b", jnp.array([[2.0], [6.0]]))
        >>> norms["a"].mean.item(), norms["b"].mean.item()
        (0.0, 2.0)
        """
        y, entry = update_layer(self[index], key, x, *args, **kwargs)
        return y, self.at[index].set(entry)

    def add(self, entries: "Mapping[str, Entry] | Bank[Entry]") -> "Bank[Entry]":
        """A bank with these entries too. In a padded bank, those that fit are padded.

        >>> bank = fn.Bank.of({"a": jnp.array(1), "b": jnp.array(2)})
        >>> bank.add({"c": jnp.array(3)}).names
        ('a', 'b', 'c')
        """
        entries = dict(entries.unpadded() if isinstance(entries, Bank) else _check_dict(entries))
        if taken := [name for name in entries if name in self]:
            raise ValueError(
                f"The bank has an entry {taken[0]!r} already. Replace it with "
                "`bank.at[name].set(entry)`, or remove it first."
            )
        return _bank(self._stored().add(entries))

    def remove(self, *names: str) -> "Bank[Entry]":
        """A bank without these entries.

        >>> bank = fn.Bank.of({"a": jnp.array(1), "b": jnp.array(2)})
        >>> bank.remove("a").names
        ('b',)
        """
        for name in names:
            self._directory.place(name)
        return _bank(self._stored().remove(set(names)))

    def padded(self) -> "Bank[Entry]":
        """Pads all entries with zeros to the widest, so that one compilation serves them all.

        Padding reads as zero and gets no gradient. So a padded input may hold anything finite, and
        a padded output is zero.

        >>> bank = fn.Bank.of({"a": jnp.ones(1), "b": jnp.ones(3)}).padded()
        >>> bank["a"].tolist(), bank.unpadded()["a"].tolist()
        ([1.0, 0.0, 0.0], [1.0])
        """
        return _bank(self._stored().padded())

    def unpadded(self) -> "Bank[Entry]":
        """Undoes `padded`.

        >>> fn.Bank.of({"a": jnp.ones(1), "b": jnp.ones(3)}).padded().unpadded()["a"].shape
        (1,)
        """
        return _bank(self._stored().unpadded())

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Id):
            return (int(name.high), int(name.low)) in self._directory.by_code  # pyright: ignore
        return name in self._directory.places

    def keys(self) -> tuple[str, ...]:
        """The names, as in a dict."""
        return self.names

    def values(self) -> Iterator[Entry]:
        """The entries, in the order of the names."""
        return (self[name] for name in self.names)

    def items(self) -> Iterator[tuple[str, Entry]]:
        """Pairs of a name and its entry."""
        return zip(self.names, self.values(), strict=True)

    def _set(self, index: BankIndex, entry: Entry) -> "Bank[Entry]":
        group, row = self._locate(index, single=True)
        groups = list(self._groups)
        groups[group] = groups[group].at[row].set(entry)
        return eqx.tree_at(lambda bank: bank._groups, self, tuple(groups))

    def _stored(self) -> Groups:
        return Groups(self._groups, self._directory)

    def _masked(self, entry: Entry, group: int, row: object) -> Entry:
        sizes = self._directory.sizes[group]
        return mask_padding(entry, sizes, row) if sizes else entry

    def _name(self) -> str:
        return f"a bank of {len(self)} entries"

    def _locate(self, index: Any, single: bool) -> tuple[int, Any]:
        """The group that an index points into, and its rows there."""
        directory = self._directory
        if isinstance(index, str):
            return directory.place(index)
        if isinstance(index, (list, tuple)) and any(isinstance(x, Id) for x in index):
            # A Trainer leaves a list of names so if one of them is unknown.
            self.id([x for x in index if isinstance(x, str)])
            raise TypeError(
                "Expected one id for all the names, `bank.id(names)`, not a list of ids."
            )
        if (
            not isinstance(index, Id)
            and not is_traced(index)
            and np.asarray(index).dtype.kind in "UO"
        ):
            index = self.id(index)
        shape = index.shape if isinstance(index, Id) else np.shape(index)
        if len(shape) > (0 if single else 2):
            raise TypeError(
                f"Expected one name, id or position, but got an array of shape {shape}. To send "
                "each example through its own entry, call `bank(ids, x)` with one id per example."
            )
        if isinstance(index, Id):
            if is_traced(index.high, index.low):
                return directory.search(index)
            names = directory.decode(index)
        else:
            index = check_index(index, len(self), self._name())
            if is_traced(index):
                return directory.search_position(index)
            names = [self.names[i] for i in np.ravel(index)]
        rows = np.array([directory.place(name)[1] for name in names], np.int32).reshape(shape)
        return directory.one_group(names or self.names[:1]), rows


def bank_id(model: PyTree, names: str | Sequence[str]) -> Id:
    """`bank.id` for all the banks in a model at once.

    You need it only where a model's banks differ in which entries share a shape.

    >>> model = fn.Bank.of({"a": jnp.ones(1), "b": jnp.ones(1)}), fn.Bank.of({"a": jnp.ones(3)})
    >>> jax.jit(lambda model, id: model[1][id])(model, fn.bank_id(model, "a")).shape
    (3,)
    """
    return make_id(names, banks_in(model))


def banks_in(model: PyTree) -> list[Directory]:
    """The directories of all the banks in a model, nested ones too."""
    found = []
    for node in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Bank)):
        if isinstance(node, Bank):
            found += [node._directory, *banks_in(node._groups)]
    return found


def bank_of_groups(stacks: Sequence[Stack[PyTree]], group_of: Mapping[str, int]) -> Bank[PyTree]:
    """Each stack holds the entries that are in its group, sorted by name."""
    return _bank(Groups(tuple(stacks), Directory(tuple(group_of), tuple(group_of.values()))))


def _bank(groups: Groups) -> Bank[PyTree]:
    return assembled(Bank, _groups=groups.stacks, _directory=groups.directory)


def _build(make: Callable[..., object], names: object, key: PRNGKeyArray) -> Groups:
    """Makes the entries that have equal specs in one call."""
    specs = {name: (spec,) for name, spec in names.items()} if isinstance(names, Mapping) else {}
    names, make = check_names(names), key_first(make)
    check_key(key, "`fn.Bank`")
    position = {name: i for i, name in enumerate(names)}
    same_spec: dict[Hashable, list[str]] = {}
    for name in names:
        same_spec.setdefault(fingerprint(specs.get(name)), []).append(name)

    def calls(own: list[str]) -> Calls:
        own_key = lambda code: jax.random.fold_in(jax.random.fold_in(key, code[0]), code[1])
        entry = lambda code: make(own_key(code), *specs.get(own[0], ()))
        codes = np.array([name_code(name) for name in own], np.uint32)
        return Calls(entry, lambda: [jnp.asarray(codes)], [position[name] for name in own])

    groups = list(map(sorted, same_spec.values()))
    stacked, one_by_one = make_all(
        (make, [specs.get(own[0]) for own in groups]), list(map(calls, groups))
    )
    if one_by_one:
        return Groups.of(names, members_of(dict(zip(names, one_by_one, strict=True))), {})
    pairs = zip(groups, stacked, strict=True)
    return Groups.of(names, [(own, from_stored(layers, len(own))) for own, layers in pairs], {})


def _check_dict(entries: Any) -> Mapping[str, Any]:
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"A bank takes its entries as a dict by name, not a {type(entries).__name__}."
        )
    return entries


def groups_of[Entry](bank: Bank[Entry]) -> tuple[Stack[Entry], ...]:
    """A Stack for each shape of entry."""
    return bank._groups


def directory_of(bank: Bank[PyTree]) -> Directory:
    return bank._directory
