from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx

from ..tree import Fixed, converts


@converts("_values", lambda values: values if isinstance(values, Fixed) else Fixed(values))
class Static(eqx.Module):
    """One Python value per step. Put it in `xs`, and step `i` sees `values[i]` itself.

    The loop compiles once per distinct value, however many steps there are.

    >>> fn.fold(lambda x, axis: x.sum(axis), jnp.ones((2, 3, 4)), fn.Static([2, 0])).tolist()
    [8.0, 8.0, 8.0]
    """

    _values: Fixed

    def __init__(self, values: Iterable[Any]):
        self._values = Fixed(tuple(values))

    def __len__(self) -> int:
        return len(self._values.value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values.value)

    def __getitem__(self, index: int | slice) -> Any:
        found = self._values.value[index]
        return Static(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return f"Static({list(self)!r})"
