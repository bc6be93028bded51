"""A Flax module without its variables, as a pure function of them."""

import abc
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..loops import trace
from ..tree import fingerprint, split

Collections = dict[str, Any]
_SOWN = "intermediates", "perturbations"


def is_linen(x: Any) -> bool:
    return "flax.linen" in sys.modules and isinstance(x, sys.modules["flax.linen"].Module)


def is_nnx(x: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Pytree)


class Definition(abc.ABC):
    """Equal to another if they mean the same, though each holds initialisers of its own."""

    def __init__(self, *meaning: Any):
        self._meaning: Hashable = fingerprint(meaning)
        self._hash = hash(self._meaning)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Definition) and self._meaning == other._meaning)

    def __hash__(self) -> int:
        return self._hash

    @abc.abstractmethod
    def module(self, variables: Collections, inference: bool | None) -> Any:
        """The Flax module. An NNX one holds the variables."""

    @abc.abstractmethod
    def call(
        self,
        variables: Collections,
        mutable: tuple[str, ...],
        inference: bool | None,
        run: Callable[[Any], Any],
        key: PRNGKeyArray | None,
        rngs: Any,
    ) -> tuple[Any, Collections]:
        """`run(the module with its variables)`, and the mutable collections afterwards."""


class Linen(Definition):
    def __init__(self, module: Any):
        self.unbound = module
        super().__init__(_meaning_of(module))

    @staticmethod
    def split(module: Any, variables: Mapping[str, Any]) -> tuple["Linen", Collections]:
        from flax.core import meta, unfreeze

        if (
            not isinstance(variables, Mapping)
            or not all(isinstance(x, Mapping) for x in variables.values())
            or (
                variables
                and "params" not in variables
                and not {"batch_stats", "cache"} & set(variables)
            )
        ):
            raise TypeError(
                "A Linen module needs all its variables, as `module.init` returns them. For "
                'parameters alone, write `wrap(module, {"params": params})`.'
            )
        # A box's axis names would be stale in a stack, and a sown tuple grows with each call.
        variables = unfreeze(meta.unbox(dict(variables)))
        is_tuple = lambda x: isinstance(x, tuple)
        sown = lambda name, x: (
            name in _SOWN or (name != "params" and any(map(is_tuple, jax.tree.leaves(x, is_tuple))))
        )
        return Linen(module), {name: x for name, x in variables.items() if not sown(name, x)}

    def __repr__(self) -> str:
        fields = (f"{name}={x!r}" for name, x in vars(self.unbound).items() if _is_setting(name, x))
        return f"{type(self.unbound).__name__}({', '.join(fields)})"

    def module(self, variables: Collections, inference: bool | None) -> Any:
        return self.unbound

    def call(
        self, variables: Any, mutable: Any, inference: Any, run: Any, key: Any, rngs: Any
    ) -> Any:
        from flax.errors import InvalidRngError

        # Flax draws from "params" for any stream that it was not given.
        streams = {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        streams |= rngs if isinstance(rngs, Mapping) else {} if rngs is None else {"params": rngs}
        try:
            return self.unbound.apply(variables, rngs=streams, method=run, mutable=list(mutable))
        except InvalidRngError as error:
            error.add_note("Pass `key=` to the wrapped module, or to the container that calls it.")
            raise


class NNX(Definition):
    """Random streams are no variables here. Each call seeds them from its key."""

    def __init__(self, graph: Any, streams: dict[Any, Any], boxes: Any, name: str):
        self.graph, self.streams, self.boxes, self.name = graph, streams, boxes, name
        super().__init__(graph, streams, boxes)

    @staticmethod
    def split(module: Any) -> tuple["NNX", Collections]:
        from flax import nnx
        from flax.traverse_util import unflatten_dict

        nnx.pop(module := nnx.clone(module), nnx.Intermediate)
        graph, state = nnx.split(module)
        found: Collections = {}
        streams, boxes = {}, {}
        for path, box in nnx.to_flat_state(state):
            value = box.get_value() if isinstance(box, nnx.Variable) else box
            if isinstance(box, nnx.RngState):
                streams[path] = jnp.shape(value), jnp.result_type(value)
            else:
                found.setdefault(_collection(box), {})[path] = value
            boxes[path] = jax.tree.structure(box)
        variables = {name: unflatten_dict(flat) for name, flat in found.items()}
        return NNX(graph, streams, boxes, type(module).__name__), variables

    def __repr__(self) -> str:
        return self.name

    def module(self, variables: Collections, inference: bool | None, key: Any = None) -> Any:
        from flax import nnx

        def value(path: Any) -> Any:
            if path not in self.streams:
                return next(
                    x
                    for x in map(functools.partial(_at, path), variables.values())
                    if x is not _ABSENT
                )
            shape, dtype = self.streams[path]
            if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
                return jnp.zeros(shape, dtype)
            own = jax.random.fold_in(seed, list(self.streams).index(path))
            return jax.random.split(own, shape) if shape else own

        seed = jax.random.key(0) if key is None else key
        if not jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            seed = jax.random.wrap_key_data(seed)
        flat = {
            path: box.unflatten(jax.tree.leaves(value(path))) for path, box in self.boxes.items()
        }
        module = nnx.merge(self.graph, nnx.from_flat_state(flat), copy=True)
        if inference is not None:
            module.eval() if inference else module.train()
        return module

    def call(
        self, variables: Any, mutable: Any, inference: Any, run: Any, key: Any, rngs: Any
    ) -> Any:
        from flax import nnx

        if rngs is not None:
            raise TypeError("This NNX method takes no `rngs`. Pass `key=` for its own streams.")

        def call(key: Any) -> tuple[Any, Collections]:
            out = run(module := self.module(variables, inference, key))
            after = dict(nnx.to_flat_state(nnx.state(module)))
            value = lambda box: box.get_value() if isinstance(box, nnx.Variable) else box
            return out, {
                name: _map_dict(lambda path: value(after[path]), variables[name])
                for name in mutable
            }

        if key is not None or not self.streams:
            return call(key)
        # With no key it would draw the same numbers in every call, so see whether it draws any.
        program, held, skeleton = trace(lambda key: split(call(key)), jax.random.key(0))
        program, taken = program.only([True] * len(program.out_types), True)
        if taken[-1]:
            raise TypeError(
                f"{self.name} draws random numbers, but got no key. Pass `key=` to it, or to the "
                "container that calls it, or switch dropout off with `eqx.nn.inference_mode`."
            )
        return skeleton.fill(
            program(*(x for x, needed in zip(held, taken, strict=False) if needed))
        )


def takes(module: Any, path: tuple[str, ...], name: str) -> bool:
    """Whether a method, or a submodule's call, has a parameter of this name."""
    try:
        target = operator.attrgetter(".".join(path))(module)
    except AttributeError:  # Linen makes its submodules only once it is bound
        return False
    return name in inspect.signature(target).parameters


_ABSENT = object()


def _at(path: tuple[Any, ...], tree: Any) -> Any:
    for key in path:
        if not isinstance(tree, dict) or key not in tree:
            return _ABSENT
        tree = tree[key]
    return tree


def _map_dict(f: Callable[[tuple[Any, ...]], Any], tree: Any, path: tuple[Any, ...] = ()) -> Any:
    if not isinstance(tree, dict):
        return f(path)
    return {key: _map_dict(f, x, (*path, key)) for key, x in tree.items()}


def _collection(box: Any) -> str:
    from flax import nnx

    names = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.Cache: "cache"}
    other = type(box).__name__ if isinstance(box, nnx.Variable) else "constants"
    return next((name for kind, name in names.items() if isinstance(box, kind)), other)


def _is_setting(name: str, value: Any) -> bool:
    return not name.startswith("_") and isinstance(value, (bool, int, float, str, tuple))


def _meaning_of(module: Any) -> Any:
    """`nn.scan` and its kin make a new class in each call. Its methods tell what it is."""
    cls = type(module)
    if not cls.__module__.startswith("flax.linen.transforms"):
        return module
    methods = {name: x for name, x in vars(cls).items() if inspect.isfunction(x)}
    fields = [getattr(module, field.name) for field in dataclasses.fields(module)]
    return cls.__name__, cls.__bases__, methods, fields
