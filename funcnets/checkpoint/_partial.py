"""Names that differ between a file and `like`: which are paired, and which are refused."""

import collections
import math
import pathlib
import urllib.parse
from collections.abc import Collection, Iterator, Mapping

from ..tree import is_array
from ._filler import Filler
from ._names import Name, joined, split_name, starts_of
from .files import Checkpoint, Contents, Stored, Tensor

_BASE = "base_module"  # the field in which an adapter holds its layer
_OWN = "lora_a", "lora_b"  # its other fields, which a file may have alone
_ADAPTER_ENDS = {(field,) for field in (*_OWN, "scale")}
_MOST_NAMED = 6


def contents(checkpoint: Checkpoint, wanted: list[Stored], partial: bool) -> Contents:
    """The file's tensors, under the names that `like` has for them."""
    names = {name for leaf in wanted for name in leaf.names}
    new: dict[str, str] = {}  # by the file's name
    if checkpoint.version is None:  # other programs escape nothing
        new |= {urllib.parse.unquote(name): name for name in names if name not in checkpoint.names}
        new = {
            old: name for old, name in new.items() if old in checkpoint.names and old not in names
        }
    if partial:
        new |= _through_adapters(checkpoint.names, names)
    if not new:
        return checkpoint.contents(wanted)
    old = {new.get(name, name): name for name in checkpoint.names}
    found = checkpoint.contents(
        [x._replace(names=[old.get(n, "") for n in x.names]) for x in wanted]
    )
    whole = {tuple(new.get(n, n) for n in names): x for names, x in found.whole.items()}
    by_name = {new.get(name, name): name for name in found.tensors}
    return Contents(_Renamed(found.tensors, by_name), whole, found.version)


def _through_adapters(saved: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """A layer is the same under more adapters, or under none.

    An adapter that was saved without its layer is the outermost, whatever was under it.
    """
    before, after = _adapters(saved), _adapters(wanted)
    with_base = _adapters([name for name in saved if split_name(name)[-1:] not in _ADAPTER_ENDS])
    for layer in before.keys() - with_base.keys():
        before[layer] = after[layer]
    new = {}
    for name in saved if before != after else ():
        parts = split_name(name)
        # An array's own count is named `counts.<count>.<array>`.
        lead, root = (2, ("model",)) if parts[0:1] == ("counts",) else (0, ())
        for start in starts_of(parts[lead:]):
            end, layer = lead + len(start), root + start
            if (added := after[layer] - before[layer]) > 0:
                new[name] = joined((*parts[:end], *[_BASE] * added, *parts[end:]))
            elif added and not after[layer] and parts[end : end - added] == (_BASE,) * -added:
                new[name] = joined(parts[:end] + parts[end - added :])
    return new


def _adapters(names: Collection[str]) -> collections.Counter[Name]:
    """How many adapters each layer is under."""
    depths: collections.Counter[Name] = collections.Counter()
    for parts in (split_name(name) for name in names if _BASE in name or name.endswith(_OWN)):
        if depth := parts.count(_BASE) + (parts[-1] in _OWN):
            layer = parts[: parts.index(_BASE) if _BASE in parts else -1]
            depths[layer] = max(depths[layer], depth)
    return depths


class _Renamed(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor], old: Mapping[str, str]):
        self.tensors, self.old = tensors, old

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.old[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.old)

    def __len__(self) -> int:
        return len(self.old)


def renamed(filler: Filler, root: Name) -> list[str]:
    """A line for each array that is missing, beside an unused one of its size in the same place."""
    missing = {}
    for name, named in filler.missing.items():
        parts = split_name(name)
        is_item = len(parts) in named.entries or "".join(parts[-1:]).isdecimal()
        if is_array(named.leaf) and not (named.in_state or is_item):
            missing[name] = parts[:-1], math.prod(named.leaf.shape[len(named.lengths) :])
    holders = {holder for holder, _ in missing.values()}
    beside = (name for name in filler.unused(root) if split_name(name)[:-1] in holders)
    unused = {(split_name(name)[:-1], filler.tensors[name].array.size): name for name in beside}
    return [
        f"{name}: not in the file, which has {unused[place]}"
        for name, place in missing.items()
        if place in unused
    ]


def report(path: pathlib.Path, kept: list[str], unused: list[str]) -> Iterator[str]:
    for names, what in (kept, "kept from `like`"), (unused, "passed over in the file"):
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        if names:
            yield f"funcnets: loading {path}, {what}: {', '.join(names[:_MOST_NAMED])}{more}"
