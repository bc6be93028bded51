"""Finds where a ported model departs from its original."""

import collections
import dataclasses
import difflib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .. import nn
from ..porting import (
    ForeignPath,
    Pairing,
    Ported,
    Rules,
    RuleTable,
    Source,
    layer_arrays,
    parts_of,
    spelling,
)
from ..tracing import tolerance
from ..tree import unwrap
from ._definition import is_linen
from ._port import opened
from ._record import Observed, RecordedCall, record_flax, record_ours
from ._wrap import Wrapped, wrap

_call = lambda model, *args: model(*args)

_OPERATIONS = 700  # in a row, about, in a model


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if the models agree. It prints as a report.

    `layer` is our path of the first that diverges, or "output" if no layer does but the result.

    >>> print(fn.flax.Comparison(None, (), 0.0))
    The models agree. Their outputs are within 0 of the largest value.
    """

    layer: str | None
    differences: tuple[str, ...]
    error: float  # of the outputs, relative to Flax's largest

    def __bool__(self) -> bool:
        return not self.differences

    def __repr__(self) -> str:
        outputs = f"Their outputs are within {self.error:.2g} of the largest value."
        return "\n  ".join(
            [f"The models {'agree' if self else 'differ'}. {outputs}", *self.differences]
        )


def compare(
    model: PyTree,
    original: Any,
    *args: object,
    rules: RuleTable | None = None,
    axis: int | Mapping[str, int] = 0,
    ignore: Iterable[str] = (),
    run: Callable[..., object] = _call,
    run_flax: Callable[..., object] = _call,
    rtol: float | None = None,
) -> Comparison:
    """Runs `run(model, *args)` and `run_flax(original, *args)` in inference mode, layer by layer.

    `original` is an NNX module, or `wrap(module, variables)`. `rules`, `axis` and `ignore` are as
    in `port`. Arrays agree if they differ by at most `rtol` of Flax's largest value. By default
    that suits float32 on this device: 1e-4, or more where products round coarsely.

    >>> import flax.linen as nn
    >>> x = jnp.arange(4.0)
    >>> original = fn.flax.wrap(nn.LayerNorm(), nn.LayerNorm().init(jax.random.key(0), x))
    >>> fn.flax.compare(fn.nn.LayerNorm(4, epsilon=1e-5), original, x).differences
    ('the model has epsilon=1e-05, but in Flax it is 1e-06',)
    """
    if is_linen(original) and original.scope is None:
        raise TypeError("A Linen module needs its variables: pass `wrap(module, variables)`.")
    original = original if isinstance(original, Wrapped) else wrap(original)
    rtol = tolerance(np.float32, _OPERATIONS) if rtol is None else rtol
    plan = Pairing(model, Source(opened(original)), names := Rules(rules, axis), ignore)
    plan.check("compare")
    ours = record_ours(eqx.nn.inference_mode(model), lambda model: run(model, *args))
    theirs = record_flax(eqx.nn.inference_mode(original), lambda model: run_flax(model, *args))

    known = {spelling(path): path for path in theirs.modules}
    matches = {path: names.match(path, known) for path in ours.modules}
    twin = {path: known[found[0].spelling] for path, found in matches.items() if len(found) == 1}
    # Only a layer that holds arrays itself is surely the same thing on both sides.
    whole = ((name, link) for name, link in plan.links.items() if len(link.pieces) == 1)
    owners = {parts_of(name)[:-1]: link.pieces[0].path[1:-1] for name, link in whole}
    twin |= {
        path: other for path, other in owners.items() if path in twin and other in theirs.modules
    }
    paired = {path: twin[path] for path in owners if path in twin}
    layer, cause = _first_divergence(ours, theirs, paired, rtol)

    forms = [[(*keys, x.shape) for keys, x in side.output] for side in (ours, theirs)]
    errors = (_error(a, b) for (_, a), (_, b) in zip(ours.output, theirs.output, strict=True))
    error = float(np.max(list(errors))) if forms[0] == forms[1] else np.inf
    if layer is None and not error <= rtol:
        last = "every layer agrees, so the cause comes after the last"
        if theirs.padded:
            last += ", or the result reads an RNN's outputs in the padding, where ours are zeros"
        layer, cause = "output", _unequal_calls(ours, theirs, paired) or last
        if forms[0] != forms[1]:
            cause = f"our outputs have the keys and shapes {forms[0]}, but Flax's have {forms[1]}"
    differences = [
        *([cause] if cause else []),
        *itertools.islice(_weights(model, plan, rtol), 10),
        *dict.fromkeys(_settings(ours, theirs, twin)),
        *itertools.islice(_dropout(ours, theirs, paired), 1),
    ]
    return Comparison(layer, tuple(differences), error)


def _first_divergence(
    ours: Observed, theirs: Observed, twin: Mapping[ForeignPath, ForeignPath], rtol: float
) -> tuple[str | None, str | None]:
    """Pairs the nth call of one of Flax's layers with the nth of ours that stand for it."""
    counts = collections.Counter(twin[call.path] for call in ours.calls if call.path in twin)
    by_path: dict[ForeignPath, list[tuple[int, RecordedCall]]] = collections.defaultdict(list)
    for position, call in enumerate(theirs.calls):
        by_path[call.path].append((position, call))
    queues = {path: iter(calls) for path, calls in by_path.items() if len(calls) == counts[path]}
    pairs = [
        (call, *next(queues[twin[call.path]]))
        for call in ours.calls
        if twin.get(call.path) in queues
    ]
    for i, (call, position, other) in enumerate(pairs):
        if (error := _error(call.output, other.output)) <= rtol or error == np.inf:
            continue
        layer = ".".join(call.path)
        name = f"{_ours(call.path)}, Flax's {_theirs(other.path)}, diverges first, by {error:.2g}"
        if (given := _error(call.input, other.input)) <= rtol or given == np.inf:
            return layer, f"{name}, though its input agrees"
        sooner = min(pairs[i:], key=lambda pair: pair[1])
        if sooner[1] < position and _error(call.input, sooner[2].input) <= rtol:
            cause = (
                f"Flax gives this input to {_theirs(sooner[2].path)}, our {_ours(sooner[0].path)}"
            )
            return layer, f"{name}: {cause}. The two are swapped in the model or the rules"
        before = f"after {_ours(pairs[i - 1][0].path)}" if i else "before any layer"
        return layer, f"{name}: its input differs, so the cause comes {before}"
    return None, None


def _unequal_calls(
    ours: Observed, theirs: Observed, twin: Mapping[ForeignPath, ForeignPath]
) -> str | None:
    own = collections.Counter(twin.get(call.path) for call in ours.calls)
    other = collections.Counter(call.path for call in theirs.calls)
    for path, flax in twin.items():
        if own[flax] != other[flax]:
            calls = f"Flax calls {_theirs(flax)} {other[flax]} times"
            return f"{calls}, but we call {_ours(path)} {own[flax]}"


def _weights(model: PyTree, plan: Pairing, rtol: float) -> Iterator[str]:
    ported = Ported(plan)
    for name, array in layer_arrays(model):
        if name in ported and not _error(array, expected := ported[name].array) <= rtol:
            same = (n for n in ported if n != name and _error(array, ported[n].array) == 0)
            how = "differs from"
            if array.ndim > 1 and _error(np.swapaxes(array, -1, -2), expected) <= rtol:
                how = "is the transpose of"
            elif other := next(same, None):
                how = f"holds what belongs in `{other}`, not"
            theirs = " and ".join(f"`{'/'.join(x.path)}`" for x in plan.links[name].pieces)
            yield f"`{name}` {how} Flax's {theirs}"


def _settings(
    ours: Observed, theirs: Observed, twin: Mapping[ForeignPath, ForeignPath]
) -> Iterator[str]:
    stacked = collections.defaultdict(list)  # the layers of a stack are one module
    for path in twin:
        stacked[id(ours.modules[path])].append(path)
    for path, other in twin.items():
        module, original = ours.modules[path], theirs.modules[other]
        own = {
            field.name: unwrap(getattr(module, field.name)) for field in dataclasses.fields(module)
        }
        if isinstance(module, nn.MultiHeadAttention):
            own["dropout_rate"] = module.dropout.rate
        ends = zip(stacked[id(module)][0], stacked[id(module)][-1], strict=True)
        shown = _ours(tuple(first if first == last else "*" for first, last in ends))
        for name, value in own.items():
            a, b = (_comparable(name, x) for x in (value, getattr(original, name, _UNKNOWN)))
            if a is not _UNKNOWN and b is not _UNKNOWN and a != b:
                yield f"{shown} has {name}={value!r}, but in Flax it is {getattr(original, name)!r}"


_UNKNOWN = object()


def _comparable(name: str, value: Any) -> Any:
    """One spelling for each setting: 2, (2, 2) and [(2, 2), (2, 2)] are the same padding."""
    if value is _UNKNOWN or name in ("name", "inference", "rate"):
        return _UNKNOWN
    if name == "dtype":
        return jnp.dtype(value or jnp.float32)
    if value is None:
        return 1 if name in ("strides", "kernel_dilation", "input_dilation") else _UNKNOWN
    leaves = jax.tree.leaves(value) if isinstance(value, (tuple, list)) else [value]
    if not all(type(x) in (bool, int, float, str) for x in leaves):
        return _UNKNOWN
    leaves = [0 if x == "VALID" else x for x in leaves]
    return leaves[0] if len(set(leaves)) == 1 else leaves


class _Dropout(NamedTuple):
    path: ForeignPath
    rate: float
    after: (
        tuple[ForeignPath, int] | None
    )  # Flax's layer that ran last, and how often it has by then


def _dropout(
    ours: Observed, theirs: Observed, twin: Mapping[ForeignPath, ForeignPath]
) -> Iterator[str]:
    """Dropout has no arrays to be paired by, so it is paired by the layer that it follows."""
    sides = _dropouts(ours, twin), _dropouts(theirs, {path: path for path in twin.values()})
    differ = lambda a, b: not (a and b and np.isclose(a.rate, b.rate))
    if not any(itertools.starmap(differ, itertools.zip_longest(*sides))):
        return
    places = ([x.after for x in side] for side in sides)
    for _, i, j, k, m in difflib.SequenceMatcher(None, *places, autojunk=False).get_opcodes():
        for own, other in itertools.zip_longest(sides[0][i:j], sides[1][k:m]):
            if differ(own, other):
                where = own and f"{_ours(own.path)} has rate={own.rate}"
                there = other and f"Flax's {_theirs(other.path)} has rate={other.rate}"
                if own and other:
                    yield f"{where}, but {there}"
                else:
                    yield f"{where or there}, but {'Flax has' if own else 'we have'} none there"


def _dropouts(side: Observed, in_flax: Mapping[ForeignPath, ForeignPath]) -> list[_Dropout]:
    found, after, calls = [], None, collections.Counter()
    for call in side.calls:
        module = side.modules[call.path]
        if call.path in in_flax:
            calls[in_flax[call.path]] += 1
            after = in_flax[call.path], calls[in_flax[call.path]]
        elif type(module).__name__ == "Dropout":
            rate = getattr(module, "rate", getattr(module, "p", 0))  # Equinox's is `p`
            found.append(_Dropout(call.path, _rate(rate, call.path), after))
    return [x for x in found if x.rate]


def _rate(rate: object, path: ForeignPath) -> float:
    """A stack holds one rate for all its layers, or one for each."""
    rates = np.ravel(getattr(rate, "values", unwrap(rate)))
    layers = [int(part) for part in path if part.isdecimal()]
    return float(rates[layers[0] % len(rates)] if layers else rates[0])


def _error(ours: Any, theirs: Any) -> float:
    """Infinite for arrays that cannot be compared, and NaN if only one of them is finite."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return np.inf
    ours, theirs = (
        x.astype(np.complex64 if np.iscomplexobj(x) else np.float32) for x in (ours, theirs)
    )
    finite = np.isfinite(theirs)
    if (np.isfinite(ours) != finite).any():
        return np.nan
    masked = (ours == theirs) & (np.abs(theirs) >= 1e4)  # such logits would hide all the others
    largest = np.abs(theirs[finite & ~masked]).max(initial=np.finfo(np.float32).tiny)
    return min(float(np.abs(ours[finite] - theirs[finite]).max(initial=0)) / float(largest), 1e30)


def _ours(path: ForeignPath) -> str:
    return f"`{'.'.join(path)}`" if path else "the model"


def _theirs(path: ForeignPath) -> str:
    return f"`{'/'.join(path)}`" if path else "model"
