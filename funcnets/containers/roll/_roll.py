import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ...engine import Static, Unstackable, check_key, check_options, key_at
from ...tracing import Remat
from ...tree import (
    Container,
    check_index,
    converts,
    fingerprint,
    has_statistics,
    hide,
    hide_flags,
    is_traced,
    merge_alike,
    outline,
    reveal,
    split,
)
from ..stack import (
    Editor,
    Stack,
    apply_layer,
    call_layer,
    collect,
    from_stored,
    lift_key,
    step_layer,
    thread_layer,
    update_layer,
)
from ._periods import find_periods

# (x, layer, the layer's state, key) -> (x, what to keep of this layer)
Visit = Callable[[PyTree, Any, Any, PRNGKeyArray | None], tuple[PyTree, Any]]


def roll(layers: Iterable[object], *, remat: Remat = False, unroll: int = 1) -> "Rolled":
    """Turns any list of layers and functions into one callable that equals:

        for i, layer in enumerate(layers):
            x = layer(x, *args, **kwargs)  # and key=fold_in(key, i), if the layer takes a key

    Runs of like layers and repeating periods become stacks, and compile once each. Layers are
    alike if they differ in the values of their arrays only. `remat` and `unroll` go to the stacks.

    >>> linear = lambda i: fn.nn.Linear(4, 4, key=jax.random.key(i))
    >>> print(fn.roll([linear(0), jnp.tanh, linear(1), jnp.tanh, linear(2), jnp.tanh, jnp.sum]))
    7 layers rolled into 3:
      0-5  3 x [Linear, tanh]
      6    sum
    """
    check_options(remat, unroll)
    layers = list(layers)
    for i, layer in enumerate(layers):
        if not callable(layer):
            raise TypeError(f"`layers[{i}]` is {outline(layer)!r}, not a layer or a function.")
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_configuration(layer), len(numbers)) for layer in layers]
    return _rolled(layers, kinds, remat, unroll)


@converts("_parts", hide_flags)
class Rolled(Container):
    """What `fn.roll` returns. It is called like a Stack, and indexed and iterated like the list.

    >>> rolled = fn.roll([jnp.sin, jnp.sin, jnp.cos])
    >>> len(rolled), rolled[-1] is jnp.cos, list(rolled) == [jnp.sin, jnp.sin, jnp.cos]
    (3, True, True)
    """

    # A part is a layer on its own, a Stack of layers, or a Stack of Rolled periods.
    _parts: tuple[Any, ...]
    _spans: tuple[tuple[int, int], ...] = eqx.field(static=True)  # each part's period and repeats
    remat: Remat = eqx.field(static=True)
    unroll: int = eqx.field(static=True)

    def __call__(
        self, x: PyTree, *args: object, key: PRNGKeyArray | None = None, **kwargs: object
    ) -> Any:
        key, args = lift_key(self, key, args)

        def visit(
            x: PyTree, layer: PyTree, _: Any, key: PRNGKeyArray | None
        ) -> tuple[PyTree, None]:
            return apply_layer(layer, key, x, *args, **kwargs), None

        return self._walk(visit, x, None, key)[0]

    def activations(
        self, x: PyTree, *args: object, key: PRNGKeyArray | None = None, **kwargs: object
    ) -> list[Any]:
        """Calls the layers, and returns a list of every layer's output.

        >>> [y.item() for y in fn.roll([jnp.square, jnp.square, jnp.negative]).activations(2.0)]
        [4.0, 16.0, -16.0]
        """
        key, args = lift_key(self, key, args)

        def visit(
            x: PyTree, layer: PyTree, _: Any, key: PRNGKeyArray | None
        ) -> tuple[PyTree, PyTree]:
            x, _ = step_layer(layer, key, x, *args, **kwargs)
            return x, x

        try:
            return list(self._walk(visit, x, None, key)[1])
        except Unstackable:  # outputs of unlike shapes keep their layers apart
            return list(self._apart(list(self))._walk(visit, x, None, key)[1])

    def update(
        self, x: PyTree, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Any, "Rolled"]:
        """As `Stack.update`: each layer returns `(x, layer)`.

        If some layers have running statistics, only those do, and the rest are called plainly.

        >>> rolled = fn.roll([jnp.square, fn.nn.BatchNorm(1, momentum=0.5)])
        >>> rolled.update(jnp.array([[1.0], [3.0]]))[1][1].mean.item()
        2.5
        """
        key, args = lift_key(self, key, args)
        call = step_layer if has_statistics(self) else update_layer
        visit = lambda x, layer, _, key: call(layer, key, x, *args, **kwargs)
        return self._walk(visit, x, None, key)

    def thread(
        self,
        x: PyTree,
        state: PyTree,
        *args: object,
        key: PRNGKeyArray | None = None,
        **kwargs: object,
    ) -> tuple[Any, Any]:
        """As `Stack.thread`: layer `i` takes `state[i]` and returns `(x, state[i])`.

        `state` is a list, or what `map` returned, and comes back in the same form. A list is
        stacked and unstacked in each call.

        >>> swap = lambda x, held: (held, x)
        >>> y, state = fn.roll([swap] * 2).thread(jnp.array(9), [jnp.array(1), jnp.array(2)])
        >>> [x.item() for x in (y, *state)]
        [2, 9, 1]
        """
        key, args = lift_key(self, key, args, first=2)

        def visit(
            x: PyTree, layer: PyTree, part: PyTree, key: PRNGKeyArray | None
        ) -> tuple[PyTree, Any]:
            return thread_layer(layer, key, x, part, *args, **kwargs)

        if not isinstance(state, (list, tuple, Rolled)) or len(state) != len(self):
            raise ValueError(
                f"`state` must hold one entry for each of the {len(self)} layers, but is "
                f"{outline(state)!r}. Pass a list, or make it with `rolled.map`."
            )
        if isinstance(state, Rolled) and state._spans == self._spans:
            return self._walk(visit, x, state, key)
        try:
            layers, parts = self, self._arrange(list(state))
        except ValueError:  # states of unlike shapes keep their layers apart
            layers, parts = self._apart(list(self)), self._apart(list(state))
        x, parts = layers._walk(visit, x, parts, key)
        return x, parts if isinstance(state, Rolled) else type(state)(parts)

    def map(self, f: Callable[..., Any], *, key: PRNGKeyArray | None = None) -> "Rolled":
        """`[f(layer) for layer in rolled]`, rolled in the same way.

        >>> [y.item() for y in fn.roll([jnp.square, jnp.negative]).map(lambda f: f(3.0))]
        [9.0, -3.0]
        """
        visit = lambda _, layer, __, key: (None, call_layer(f, key, layer))
        return self._walk(visit, None, None, key)[1]

    def __len__(self) -> int:
        return sum(period * repeats for period, repeats in self._spans)

    def __iter__(self) -> Iterator[Any]:
        for part, (period, repeats) in zip(self._parts, self._spans, strict=True):
            if repeats == 1:
                yield _reveal(part)
            else:
                yield from part if period == 1 else itertools.chain.from_iterable(part)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return roll(list(self)[index], remat=self.remat, unroll=self.unroll)
        i = self._position(index)
        start, part, period, repeats = next(p for p in placed_parts(self) if i < p.end)
        if repeats == 1:
            return _reveal(part)
        return part[i - start] if period == 1 else part[(i - start) // period][(i - start) % period]

    @property
    def at(self) -> "Editor[Rolled]":
        """`rolled.at[i].set(layer)` is the list with layer `i` replaced by any layer, rolled anew.

        >>> fn.roll([jnp.square, jnp.square]).at[-1].set(jnp.negative)(3.0).item()
        -9.0
        """
        return Editor(self._set)

    def _set(self, index: int | slice, layer: PyTree) -> "Rolled":
        layers = list(self)
        layers[index if isinstance(index, slice) else self._position(index)] = layer
        return roll(layers, remat=self.remat, unroll=self.unroll)

    def _position(self, index: int) -> int:
        if is_traced(index):
            raise TypeError("Rolled layers differ, so the index must be known. Use a `fn.Stack`.")
        what = f"{len(self)} rolled layers"
        return np.asarray(check_index(index, len(self), what, from_end=True)).item()

    def __str__(self) -> str:
        rows = [
            (
                f"{start}-{start + period * n - 1}" if n > 1 else str(start),
                _describe(part, period, n),
            )
            for start, part, period, n in placed_parts(self)
        ]
        width = max((len(where) for where, _ in rows), default=0)
        lines = [f"  {where:{width}}  {what}" for where, what in rows]
        return "\n".join([f"{len(self)} layers rolled into {self._distinct()}:", *lines])

    def _callees(self) -> list[Any]:
        return list(map(_reveal, self._parts))

    def _distinct(self) -> int:
        """How many layers there are to compile."""
        return sum(part[0]._distinct() if p > 1 else 1 for _, part, p, _ in placed_parts(self))

    def _walk(
        self,
        visit: Visit,
        x: PyTree,
        state: "Rolled | None",
        key: PRNGKeyArray | None,
        offset: Any = 0,
    ) -> tuple[PyTree, "Rolled"]:
        if key is not None:
            check_key(key, "`fn.roll`")

        def step(period: int, x: PyTree, inputs: PyTree) -> tuple[PyTree, Any]:
            item, own, i, _ = inputs
            if period > 1:
                return item._walk(visit, x, own, key, i)
            return visit(x, item, own, key_at(key, i))

        outputs = []
        for k, (start, part, period, repeats) in enumerate(placed_parts(self)):
            own = None if state is None else state._parts[k]
            positions = np.arange(start, start + period * repeats, period, dtype=np.int32)
            try:
                if repeats == 1:
                    x, y = step(1, x, (_reveal(part), _reveal(own), offset + start, None))
                else:
                    # A Static lets the carry change shape, as it may in the list.
                    xs = part, own, offset + positions, Static([None] * repeats)
                    x, y = collect(part, functools.partial(step, period), x, xs)
            except Exception as error:
                where = "of the period" if is_traced(offset) else "of the rolled list"
                error.add_note(
                    f"In {_describe(part, period, repeats)}, from layer {start} {where}."
                )
                raise
            outputs.append(hide(y))
        return x, Rolled(tuple(outputs), self._spans, self.remat, self.unroll)

    def _apart(self, items: Sequence[Any]) -> "Rolled":
        return _rolled(items, range(len(items)), self.remat, self.unroll)

    def _arrange(self, items: Sequence[object]) -> "Rolled":
        """`items`, one per layer, rolled as the layers are."""
        inner = lambda part: lambda items: part[0]._arrange(items)
        parts = [
            _part(items[start : start + period * n], period, inner(part), self.remat, self.unroll)
            for start, part, period, n in placed_parts(self)
        ]
        return Rolled(tuple(parts), self._spans, self.remat, self.unroll)


class Placed(NamedTuple):
    """A part of a rolled list: a layer on its own, or a Stack of layers or of rolled periods."""

    start: int  # the index of its first layer
    part: Any
    period: int
    repeats: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.repeats


def placed_parts(rolled: Rolled) -> Iterator[Placed]:
    start = 0
    for part, (period, repeats) in zip(rolled._parts, rolled._spans, strict=True):
        yield Placed(start, part, period, repeats)
        start += period * repeats


def is_intact(rolled: Rolled) -> bool:
    """Whether it has its parts, and not one flag or the like in place of them all."""
    return type(rolled._parts) is tuple


def _configuration(layer: PyTree) -> Hashable:
    arrays, skeleton = split(layer)
    return fingerprint(tuple(skeleton)), *((t.shape, t.dtype) for t in map(jax.typeof, arrays))


def _rolled(layers: Sequence[object], kinds: Sequence[int], remat: Remat, unroll: int) -> Rolled:
    spans, parts, start = find_periods(kinds), [], 0
    for period, repeats in spans:
        own = kinds[start : start + period]
        inner = functools.partial(_rolled, kinds=own, remat=remat, unroll=unroll)
        items = layers[start : start + period * repeats]
        parts.append(_part(items, period, inner, remat, unroll, alike=True))
        start += period * repeats
    return Rolled(tuple(parts), tuple(spans), remat, unroll)


def _part(
    items: Sequence[object],
    period: int,
    inner: Callable[..., Rolled],
    remat: Remat,
    unroll: int,
    alike: bool = False,
) -> Any:
    if len(items) == 1:
        return hide(items[0])
    if period > 1:
        items = [inner(items[i : i + period]) for i in range(0, len(items), period)]
    if alike:
        return from_stored(merge_alike(items), len(items), remat, unroll)
    return Stack.of(items, remat=remat, unroll=unroll)


def _reveal(part: object) -> Any:
    return reveal(part, lambda floats: floats)


def _describe(part: PyTree, period: int, repeats: int) -> str:
    layer = _reveal(part) if repeats == 1 else part[0]
    if period > 1:
        name = f"[{', '.join(_describe(x.part, x.period, x.repeats) for x in placed_parts(layer))}]"
    else:
        name = getattr(layer, "__name__", type(layer).__name__)
    return name if repeats == 1 else f"{repeats} x {name}"
