"""From our names to Flax's."""

import itertools
import re
import urllib.parse
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from ._source import FlaxPath, spelling

Rule = str | Callable[[Any], str] | tuple[str, Callable[[Any], Any]]
# Fields that only funcnets has: a BatchNorm's `stats`, and those of a wrapped module.
_OURS_ALONE = re.compile(
    r"(^|\.)(params|stats\.collections\.[^.]+|_constants\.value\.[^.]+|stats(?=\.(mean|var)$))(?=\.)"
)


def parts_of(name: str) -> FlaxPath:
    """The parts of a checkpoint's name for a leaf, as rules see them."""
    parts = _OURS_ALONE.sub("", name).split(".")
    return tuple(urllib.parse.unquote(part) for part in parts if part not in ("", "%"))


class Match(NamedTuple):
    spelling: str
    layer: tuple[int, ...]  # the indices that Flax has as scanned axes


class Rules:
    """Each rule renames the last part of its key, wherever our path has the whole key."""

    def __init__(self, rules: Mapping[str, Rule] | None, axis: int | Mapping[str, int]):
        self.rules = {_key(key): rule for key, rule in (rules or {}).items()}
        self.axes = {_key(key): x for key, x in axis.items()} if isinstance(axis, Mapping) else {}
        self.axis = 0 if isinstance(axis, Mapping) else axis
        self.unused = {*self.rules, *self.axes}
        for key, rule in self.rules.items():
            if not (isinstance(rule, (str, tuple)) or callable(rule)):
                raise TypeError(
                    f"The rule for {'.'.join(key)!r} is {rule!r:.60}. Give Flax's name, a function "
                    "from an index to that name, or a pair of the name and a function of the array."
                )

    def renamed(self, parts: FlaxPath) -> list[tuple[FlaxPath, int | None]]:
        """What each part becomes, and its number if it is an index that no rule has renamed."""
        out: list[tuple[FlaxPath, int | None]] = []
        for end in range(len(parts) + 1):
            part = parts[end - 1] if end else ""
            number = int(part) if part.isdecimal() else None
            rule = self._find(self.rules, parts[:end])
            if rule is None:
                out.append(((part,), number))
            else:
                name = rule[0] if isinstance(rule, tuple) else rule
                name = name if isinstance(name, str) else name(part if number is None else number)
                out.append((tuple(name.split("/")), None))
        return out

    def match(self, parts: FlaxPath, known: Container[str], prefix: FlaxPath = ()) -> Match | None:
        """Flax's name for ours. Failing that, its name with indices left out, as a scan has it."""
        return next((m for m in self._candidates(parts, prefix) if m.spelling in known), None)

    def shown(self, parts: FlaxPath) -> str:
        return "/".join(part for new, _ in self.renamed(parts) for part in new if part)

    def change(self, parts: FlaxPath) -> Callable[[Any], Any] | None:
        rule = self._find(self.rules, parts)
        return rule[1] if isinstance(rule, tuple) else None

    def scan_axis(self, parts: FlaxPath) -> int:
        found = (self._find(self.axes, parts[:end]) for end in reversed(range(len(parts) + 1)))
        return next((axis for axis in found if axis is not None), self.axis)

    def _candidates(self, parts: FlaxPath, prefix: FlaxPath) -> Iterator[Match]:
        renamed = self.renamed(parts)
        indices = [i for i, (_, number) in enumerate(renamed) if number is not None]
        for n in range(len(indices) + 1):
            for scanned in itertools.combinations(indices, n):
                kept = (p for i, (new, _) in enumerate(renamed) if i not in scanned for p in new)
                layer = tuple(int(parts[i - 1]) for i in scanned)
                yield Match(spelling((*prefix, *kept)), layer)

    def _find(self, table: Mapping[FlaxPath, object], parts: FlaxPath) -> Any:
        """The entry with the longest key that `parts` ends with. The empty key is the root's."""

        if not table:
            return None

        def fits(key: FlaxPath) -> bool:
            ends = zip(reversed(key), reversed(parts), strict=False)
            return (
                0 < len(key) <= len(parts) and all(a in ("*", b) for a, b in ends)
                if parts
                else not key
            )

        key = max(filter(fits, table), key=lambda k: (len(k), -k.count("*")), default=None)
        self.unused.discard(key)
        return None if key is None else table[key]


def _key(text: str) -> FlaxPath:
    return tuple(text.split(".")) if text else ()
