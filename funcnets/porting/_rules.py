"""From our names to the source's."""

import itertools
import re
import urllib.parse
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._links import Conversion
from ._source import ForeignPath, spelling

Name = str | Callable[[Any], str]  # a function is given our index, or our name
Names = Name | Sequence[str]
RuleTable = Mapping[Any, Names | tuple[Names, Callable[..., Any]]]
# Fields that only funcnets has: a BatchNorm's `stats`, and those of a wrapped module.
_OURS_ALONE = re.compile(
    r"(^|\.)(params|stats\.collections\.[^.]+|_constants\.value\.[^.]+|stats(?=\.(mean|var)$))(?=\.)"
)


def parts_of(name: str) -> ForeignPath:
    """The parts of a checkpoint's name for a leaf, as rules see them."""
    parts = _OURS_ALONE.sub("", name).split(".")
    return tuple(urllib.parse.unquote(part) for part in parts if part not in ("", "%"))


class Match(NamedTuple):
    spelling: str
    layer: tuple[int, ...]  # the indices that Flax has as scanned axes


class _Rule(NamedTuple):
    names: tuple[Name, ...]  # several are joined
    function: Callable[..., Any] | None
    place: int | None  # among those of ours that lie side by side in one array


class Rules:
    """Each rule renames the last part of its key, wherever our path has the whole key."""

    def __init__(self, rules: RuleTable | None, axis: int | Mapping[str, int]):
        self.rules: dict[ForeignPath, _Rule] = {}
        for keys, rule in (rules or {}).items():
            several = isinstance(keys, tuple)
            for i, key in enumerate(keys if several else [keys]):
                self.rules[_key(key)] = _read_rule(keys, rule, i if several else None)
        self.axes = {_key(key): x for key, x in axis.items()} if isinstance(axis, Mapping) else {}
        self.axis = 0 if isinstance(axis, Mapping) else axis
        self.unused = {*self.rules, *self.axes}

    def match(
        self, parts: ForeignPath, known: Container[str], prefix: ForeignPath = ()
    ) -> list[Match]:
        """The source's names for ours, if it has them all.

        Failing a name, that name with indices left out will do, as a scan has it.
        """
        matches = [
            next((m for m in _candidates(renamed, prefix) if m.spelling in known), None)
            for renamed in self._renamed(parts)
        ]
        return [m for m in matches if m] if all(matches) else []

    def sought(self, parts: ForeignPath) -> list[ForeignPath]:
        return [tuple(part for x in own for part in x.parts) for own in self._renamed(parts)]

    def conversion(self, parts: ForeignPath) -> Conversion:
        rule = self._find(self.rules, parts)
        return Conversion(rule.function, len(rule.names) > 1) if rule else Conversion()

    def place(self, parts: ForeignPath) -> tuple[int, ...]:
        """Empty unless a rule splits an array for it."""
        return tuple(rule.place for rule in self._along(parts) if rule and rule.place is not None)

    def _along(self, parts: ForeignPath) -> list[_Rule | None]:
        """For the root, and for each part."""
        return [self._find(self.rules, parts[:end]) for end in range(len(parts) + 1)]

    def _renamed(self, parts: ForeignPath) -> Iterator[tuple["_Renamed", ...]]:
        def options(part: str, rule: _Rule | None) -> list[_Renamed]:
            index = int(part) if part.isdecimal() else None
            if rule is None:
                return [_Renamed((part,), index)]
            given = part if index is None else index
            names = (name if isinstance(name, str) else name(given) for name in rule.names)
            return [_Renamed(_split(name, part), None) for name in names]

        return itertools.product(*map(options, ("", *parts), self._along(parts)))

    def scan_axis(self, parts: ForeignPath) -> int:
        found = (self._find(self.axes, parts[:end]) for end in reversed(range(len(parts) + 1)))
        return next((axis for axis in found if axis is not None), self.axis)

    def _find(self, table: Mapping[ForeignPath, object], parts: ForeignPath) -> Any:
        """The entry with the longest key that `parts` ends with. The empty key is the root's."""

        if not table:
            return None

        def fits(key: ForeignPath) -> bool:
            ends = zip(reversed(key), reversed(parts), strict=False)
            return (
                0 < len(key) <= len(parts) and all(a in ("*", b) for a, b in ends)
                if parts
                else not key
            )

        key = max(filter(fits, table), key=lambda k: (len(k), -k.count("*")), default=None)
        self.unused.discard(key)
        return None if key is None else table[key]


class _Renamed(NamedTuple):
    """What one part of our name becomes."""

    parts: ForeignPath
    number: int | None  # if it is an index that no rule has renamed


def _candidates(renamed: Sequence[_Renamed], prefix: ForeignPath) -> Iterator[Match]:
    indices = {i: x.number for i, x in enumerate(renamed) if x.number is not None}
    for n in range(len(indices) + 1):
        for scanned in itertools.combinations(indices, n):
            kept = (part for i, x in enumerate(renamed) if i not in scanned for part in x.parts)
            yield Match(spelling((*prefix, *kept)), tuple(indices[i] for i in scanned))


def _read_rule(key: object, rule: Any, place: int | None) -> _Rule:
    is_pair = isinstance(rule, (tuple, list)) and len(rule) == 2 and callable(rule[1])
    names, function = rule if is_pair else (rule, None)
    names = tuple(names) if isinstance(names, (tuple, list)) else (names,)
    if not names or not all(isinstance(name, str) or callable(name) for name in names):
        raise TypeError(
            f"The rule for {key!r} is {rule!r:.60}. Give the source's name, a list of names to "
            "join, a function from an index to a name, or a pair of any of these and a function "
            "of the array."
        )
    return _Rule(names, function, place)


def _split(name: object, part: str) -> ForeignPath:
    if not isinstance(name, str):
        raise TypeError(
            f"The rule for {part!r} is a function that gives no name. A function of the array "
            "comes after the source's name, as in `('weight', np.transpose)`."
        )
    return tuple(re.split("[./]", name))


def _key(text: object) -> ForeignPath:
    if not isinstance(text, str):
        raise TypeError(f"A rule's key is a part of our path, or a tuple of those, not {text!r}.")
    return tuple(text.split(".")) if text else ()
