"""Runs a model and records what goes into and comes out of its layers, inside loops too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .. import nn
from ..checkpoint import map_named
from ..containers.bank import Bank
from ..porting import ForeignPath, parts_of
from ..tree import Container, standing_for, thaw
from ._definition import is_linen
from ._wrap import Wrapped, wrap


class RecordedCall(NamedTuple):
    path: ForeignPath
    input: np.ndarray | None
    output: np.ndarray | None


class Observed(NamedTuple):
    output: list[tuple[tuple[Any, ...], np.ndarray]]  # each array, with the dict keys on its path
    calls: list[RecordedCall]  # in the order in which they end
    modules: dict[ForeignPath, Any]
    padded: bool = False  # the calls are of a run with zeros for an RNN's outputs in the padding


def record_ours(model: PyTree, run: Callable[[object], object]) -> Observed:
    calls, paths, modules = [], [], {}

    def note(serial: Any, *arrays: Any) -> None:
        if np.isfinite(serial):
            calls.append(RecordedCall(paths[int(serial)], *arrays))

    def probe(named: Any) -> Any:
        if not isinstance(layer := named.leaf, _Mark):
            return layer
        own = [parts_of(name)[:-1] for name in named.names]
        modules.update((path, layer.module) for path in own)
        paths.extend(own)
        return jnp.arange(len(paths) - len(own), len(paths), dtype=jnp.float32).reshape(
            named.lengths
        )

    probed = map_named(probe, _marked(thaw(model), note))
    return Observed(_finished(run(probed)), calls, modules)


@dataclasses.dataclass
class _Mark:
    """Holds the place of a layer's serial numbers, until its names are known."""

    module: Any


def _marked(tree: PyTree, note: Callable[..., None]) -> PyTree:
    def visit(node: object) -> Any:
        # A cell's parts are merged before they run, and Flax's own layers are out of reach.
        if not _is_module(node) or isinstance(node, (nn.LSTMCell, nn.GRUCell, Wrapped)):
            return node
        inner = jax.tree.map(visit, node, is_leaf=lambda x: x is not node and _is_module(x))
        if not callable(node) or isinstance(node, (Container, Bank)):
            return inner
        probed = object.__new__(_probed(type(node)))
        vars(probed).update(vars(inner), _serial=_Mark(node), _note=note)
        return probed

    return jax.tree.map(visit, tree, is_leaf=_is_module)


@functools.cache
def _probed(cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _told(self._note, self._serial, args, cls.__call__(self, *args, **kwargs))

    fields = {"_serial": eqx.field(kw_only=True), "_note": eqx.field(static=True, kw_only=True)}
    annotations = dict.fromkeys(fields, Any)
    probed = type(cls)(
        cls.__name__, (cls,), {**fields, "__annotations__": annotations, "__call__": __call__}
    )
    return standing_for(cls, probed)


class _FlaxCalls:
    """Flax's RNN leaves its outputs in the padding undefined. They are recorded as ours are."""

    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []
        self.padded = False

    def finish(
        self, path: ForeignPath, module: object, args: object, kwargs: Any, out: object
    ) -> Any:
        is_rnn = any(c.__name__ == "RNN" and "flax" in c.__module__ for c in type(module).__mro__)
        if is_rnn and kwargs.get("seq_lengths") is not None:
            self.padded, out = True, _without_padding(module, kwargs, out)
        return _told(
            lambda _, *arrays: self.calls.append(RecordedCall(path, *arrays)), 0.0, args, out
        )


def record_flax(wrapped: Wrapped, run: Callable[[object], object]) -> Observed:
    seen, modules = _FlaxCalls(), {}
    if is_linen(module := wrapped.module):
        import flax.linen

        def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            out = call(*args, **kwargs)
            if context.method_name != "__call__":
                return out
            modules[context.module.path] = context.module
            return seen.finish(context.module.path, context.module, args, kwargs, out)

        with flax.linen.intercept_methods(intercept):
            output = _finished(run(wrapped))
    else:
        from flax import nnx

        for path, part in list(nnx.iter_graph(module)):
            if isinstance(part, nnx.Module) and callable(part):
                modules[path := tuple(map(str, path))] = part
                part.__class__ = _probed_nnx(type(part))
                part._finish = functools.partial(seen.finish, path)  # pyright: ignore[reportAttributeAccessIssue]
        mutable = wrapped.stats.collections if wrapped.stats else ()
        output = _finished(run(wrap(module, mutable=mutable)))
    output = _finished(run(wrapped)) if seen.padded else output
    return Observed(output, seen.calls, modules, seen.padded)


def _without_padding(rnn: Any, kwargs: Any, out: PyTree) -> Any:
    option = lambda name: getattr(rnn, name) if kwargs.get(name) is None else kwargs[name]
    lengths = jnp.asarray(kwargs["seq_lengths"])
    time = 0 if option("time_major") else lengths.ndim

    def zeroed(y: Any) -> Any:
        others = {time, *range(lengths.ndim + 1, y.ndim)}
        steps = jax.lax.broadcasted_iota(lengths.dtype, y.shape, time)
        return jnp.where(steps < jnp.expand_dims(lengths, sorted(others)), y, 0)

    if option("return_carry"):
        return out[0], jax.tree.map(zeroed, out[1])
    return jax.tree.map(zeroed, out)


@functools.cache
def _probed_nnx(cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._finish(self, args, kwargs, cls.__call__(self, *args, **kwargs))

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


def _told(note: Callable[..., None], serial: object, args: object, out: object) -> object:
    """`out`, with its first array passed through the host. Flax's scan refuses a side effect."""
    x, y = (next(iter(_arrays(tree)), None) for tree in (args, out))
    if y is None:
        return out
    told = _through_host(note, serial, x, y)
    return jax.tree.map(lambda leaf: told if leaf is y else leaf, out, is_leaf=_is_module)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _through_host(note: Callable[..., None], serial: Any, x: Any, y: Any) -> Any:
    def call(serial: object, x: object, y: object) -> Any:
        note(*jax.tree.map(np.array, (serial, x, y)))
        return y

    return jax.pure_callback(call, y, serial, x, y, vmap_method="sequential")


@_through_host.defjvp
def _(note: Callable[..., None], primals: Any, tangents: Any) -> Any:
    return _through_host(note, *primals), tangents[-1]


def _is_module(x: object) -> bool:
    return isinstance(x, eqx.Module)


def _arrays(tree: PyTree) -> list[object]:
    """The arrays of a result, without those of any updated model in it."""
    leaves = jax.tree.leaves(tree, _is_module)
    return [
        x for x in leaves if eqx.is_array(x) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]


def _finished(out: object) -> list[tuple[tuple[object, ...], np.ndarray]]:
    keys = lambda path: tuple(part.key for part in path if isinstance(part, jax.tree_util.DictKey))
    leaves = jax.tree.leaves_with_path(out, _is_module)
    if not (arrays := [(keys(path), np.asarray(x)) for path, x in leaves if _arrays(x)]):
        raise TypeError(f"There is no array to compare in the result, {out!r:.80}.")
    return arrays
