"""Finds out which of a batch's text the loss reads, so that the rest costs no trace.

The loss is traced with stand-ins for the text. Any use of one ends that trace, and the next has the
real text in its place. A trace that ends with stand-ins left did not depend on them, and so holds
for any text. Only `type(x)` tells a stand-in from text unnoticed; the caller checks for that.
"""

import datetime
import decimal
import enum
import pathlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

_TEXT = str, bytes, pathlib.PurePath, datetime.date, datetime.time, uuid.UUID, decimal.Decimal


def is_text(x: object) -> bool:
    """Whether it is a string, or a like value that labels an example."""
    return isinstance(x, _TEXT) and not isinstance(x, enum.Enum)


def with_fewest_texts[Result](
    trace: Callable[[list[object]], Result], texts: Sequence[object], needed: frozenset[int]
) -> tuple[Result, frozenset[int]]:
    """`trace(texts)`, and which of the texts it needs, beside those that are known to be."""
    while len(needed) < len(texts):
        used: set[int] = set()
        shown = [x if i in needed else _stand_in(x, i, used) for i, x in enumerate(texts)]
        try:
            result = trace(shown)
            if not used:
                return result, needed
        except Exception:  # if the stand-ins are not to blame, the last trace raises it again
            pass
        needed = needed.union(used or range(len(texts)))
    return trace(list(texts)), needed


def use_stand_ins(leaves: Sequence[object]) -> None:
    """For those that a trace passes on."""
    for leaf in leaves:
        if type(leaf) is _StandIn:
            leaf._use()


def _stand_in(text: Any, number: int, used: set[int]) -> Any:
    if type(text) not in (list, tuple):
        return _StandIn(type(text), number, used)
    if all(map(is_text, text)):  # a batch's kind has the length of these
        return type(text)(_StandIn(type(x), number, used) for x in text)
    return _NestedStandIn(type(text), number, used)


class _StandIn:
    __slots__ = ("_kind", "_number", "_used")

    def __init__(self, kind: type, number: int, used: set[int]):
        self._kind, self._number, self._used = kind, number, used

    def _use(self, *_: object, **__: object) -> NoReturn:
        self._used.add(self._number)
        raise LookupError("This stands for text of the batch while a step is traced.")

    def __getattr__(self, name: str) -> Any:
        # JAX asks any leaf for `dtype` and the like, which says nothing about the text.
        if not hasattr(self._kind, name):
            raise AttributeError(name)
        self._use()

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """For `isinstance`."""
        return self._kind


@jax.tree_util.register_pytree_node_class
class _NestedStandIn(_StandIn):
    """For lists whose lengths, or whose gaps, differ from batch to batch."""

    __slots__ = ()
    tree_flatten = tree_unflatten = _StandIn._use


Sequence.register(_NestedStandIn)  # pyright: ignore[reportAttributeAccessIssue]  # for `match`

_OPERATORS = "eq ne lt le gt ge hash bool len iter reversed contains getitem add radd mul rmul mod"
_CONVERSIONS = "str repr format bytes int float complex index fspath reduce_ex sizeof"
for _name in f"{_OPERATORS} {_CONVERSIONS}".split():
    setattr(_StandIn, f"__{_name}__", _StandIn._use)
