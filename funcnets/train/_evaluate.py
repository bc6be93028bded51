"""`Trainer.evaluate`."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..tracing import is_transformed
from ..tree import is_traced, put
from ._compile import Mode
from ._core import Core
from ._setup import Compiled
from .batches import Batch, Where, as_arguments, check_batches, show_place
from .step import named_metrics

_GIVE_WEIGHT = (
    "Return `fn.Loss(value, weight=n)`, where `value` is a mean of `n` examples or tokens."
)


class _Shapes(NamedTuple):
    """Of the arrays of a batch that the loss reads."""

    arrays: tuple[tuple[Where, tuple[int, ...]], ...]
    entries: Hashable  # tells apart the shapes of the bank entries that the batch names

    @classmethod
    def of(cls, batch: Batch, compiled: Compiled) -> "_Shapes":
        shape = lambda i: np.shape(batch.data[i])[: -1 if i in batch.entries else None]
        arrays = tuple((batch.places[i], shape(i)) for i in compiled.executable.data_read)
        return cls(arrays, tuple(batch.entries.values()))


def evaluate(trainer: Core, batches: Iterable[Any], mode: Mode) -> dict[str, float]:
    check_batches(batches, functions=False)
    # By metric and by the batches' shapes, since those may decide the weights only at the end.
    totals: dict[str, dict[_Shapes | None, Any]] = collections.defaultdict(dict)
    sizes: dict[_Shapes | None, int] = {}
    arrays: set[str] = set()
    for i, batch in enumerate(batches):
        metrics, weight, shapes = _on_one(
            trainer, trainer._setup.read(as_arguments(batch)), i, mode
        )
        if shapes not in sizes:
            sizes = _sizes([*sizes, shapes], i)
        values = _scalars(metrics)
        arrays.update(name for name, x in named_metrics(metrics) if eqx.is_array(x) and x.ndim)
        # The mean of nothing is often NaN.
        for name, x in values.items() if is_traced(weight) or weight else ():
            total, count = totals[name].get(shapes, (0, 0))
            x = jnp.where(weight == 0, 0, x) if is_traced(weight) else x
            totals[name][shapes] = total + weight * x, count + weight
        if mixed := arrays & totals.keys():
            raise ValueError(
                f"The metric {mixed.pop()!r} is a scalar for some batches and an array for "
                "others. Reduce it with `.mean()`."
            )
    if not totals:
        raise ValueError(
            "Every batch has the weight 0, so there is no mean."
            if sizes
            else "There was no batch to evaluate. An iterator that was used up gives none."
        )

    def mean(parts: dict[_Shapes | None, Any]) -> float:
        total = sum(sizes[shapes] * total for shapes, (total, _) in parts.items() if sizes[shapes])
        count = sum(sizes[shapes] * count for shapes, (_, count) in parts.items())
        return total / count if is_traced(count) or count else math.nan

    return {name: mean(parts) for name, parts in totals.items()}


def _scalars(metrics: Any) -> dict[str, Any]:
    """As Python numbers, unless they are traced."""
    named = ((name, x) for name, x in named_metrics(metrics) if eqx.is_array_like(x))
    return {
        name: x if is_traced(x) else np.asarray(x).item() for name, x in named if not np.ndim(x)
    }


def _on_one(trainer: Core, batch: Batch, i: int, mode: Mode) -> tuple[Any, float, _Shapes | None]:
    """A batch's metrics, with the weight that the loss gives, or else with 1 and its shapes."""
    compiled, arrays = trainer._compiled(mode, batch), list(trainer._arrays.peek())
    # The step, so that batch i gets key i.
    arrays[0] = jnp.int32(i) if is_transformed() else put(np.int32(i), arrays[0].sharding)
    step = compiled.executable
    _, outputs = step.call([], [arrays[j] for j in step.access.read], batch.data)
    metrics, weight = compiled.metrics.fill(
        x if is_traced(x) else np.asarray(x) for x in outputs.metrics
    )
    if weight is None:
        return metrics, 1, _Shapes.of(batch, compiled)
    if is_traced(weight):
        return metrics, weight, None
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"Batch {i} has the weight {weight}. It must be finite, and not negative.")
    return metrics, float(weight), None


def _sizes(kinds: Sequence[_Shapes | None], i: int) -> dict[_Shapes | None, int]:
    """A factor on the weight of each kind of batch. The last kind is new with batch `i`."""
    shaped = [kind for kind in kinds if kind]
    if len(kinds) == 1:
        return {kinds[0]: 1}
    if len(shaped) < len(kinds):
        raise ValueError(f"Of batches 0 and {i}, only one has a weight. {_GIVE_WEIGHT}")
    tables = [dict(kind.arrays) for kind in shaped]
    shared = [
        w for w in tables[0] if all(len(t.get(w, ())) == len(tables[0][w]) > 0 for t in tables)
    ]
    lengths = {
        (where, axis): tuple(table[where][axis] for table in tables)
        for where in shared
        for axis in range(len(tables[0][where]))
    }

    def is_width(where: Where, axis: int) -> bool:
        """Whether it is the last of several axes, and follows from the bank entry."""
        entries = [kind.entries for kind in shaped]
        pairs = set(zip(entries, lengths[where, axis], strict=True))
        return 0 < axis == len(tables[0][where]) - 1 and len(pairs) == len(set(entries))

    varying = {key: n for key, n in lengths.items() if len(set(n)) > 1 and not is_width(*key)}
    if not varying and (shared or not any(map(any, map(dict.values, tables)))):
        return dict.fromkeys(kinds, 1)
    if sizes := _count_of_examples(varying, {where: tables[0][where] for where in shared}):
        return dict(zip(kinds, sizes, strict=True))
    differing = dict.fromkeys(where for where, _ in varying)
    shapes = "".join(f" {show_place(w)} is {tables[0][w]} and {tables[-1][w]}." for w in differing)
    raise ValueError(
        f"The shapes of the batches do not tell how much each weighs. In batches 0 and {i}:"
        f"{shapes[:400] or ' no array is in both.'} {_GIVE_WEIGHT}"
    )


def _count_of_examples(
    varying: dict[tuple[Where, int], tuple[int, ...]], shapes: dict[Where, tuple[int, ...]]
) -> tuple[int, ...] | None:
    """The lengths of the one axis that differs between batches, if it surely counts examples."""
    reduced = {tuple(n // math.gcd(*lengths) for n in lengths) for lengths in varying.values()}
    axes = collections.Counter(where for where, _ in varying)
    if len(reduced) != 1 or 1 not in axes.values():
        return None
    # With `x` of shape (8, n) beside `y` of shape (8,), n may as well be the length of an example.
    leading = {shapes[where][0] for where, _ in varying if (where, 0) not in varying}
    steady = (shape for where, shape in shapes.items() if where not in axes)
    if any(shape[0] in leading for shape in steady):
        return None
    # A later axis alone may be a length too, unless it shrinks just once, as for a last batch.
    counts = reduced.pop()
    is_last_batch = len(counts) == 2 and counts[1] < counts[0]
    return counts if is_last_batch or any(axis == 0 for _, axis in varying) else None
