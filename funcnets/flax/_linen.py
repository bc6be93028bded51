import dataclasses
import inspect
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from ..tree import is_traced
from ._definition import Call, Collections, Definition

_SOWN = "intermediates", "perturbations"
_MISSING_STREAM = re.compile(r'needs PRNG for "([^"]*)"')


class Linen(Definition):
    def __init__(self, module: Any, streams: Iterable[str]):
        self.unbound, self.streams = module, sorted({"dropout", *streams})
        self.settings = {
            f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init
        }
        if traced := [name for name, x in self.settings.items() if is_traced(*jax.tree.leaves(x))]:
            raise TypeError(
                f"The field `{traced[0]}` of {type(module).__name__} is traced, but Linen's "
                "fields are static. Pass that value to the call, or hold it as a variable."
            )
        super().__init__(_class_meaning(type(module)), self.settings, self.streams)

    def __repr__(self) -> str:
        plain = (
            f"{name}={x!r}"
            for name, x in self.settings.items()
            if isinstance(x, (int, float, str, tuple))
        )
        return f"{type(self.unbound).__name__}({', '.join(plain)})"

    def module(self, variables: Collections, inference: bool | None) -> Any:
        return self.unbound

    def run(
        self, call: Call, variables: Collections, mutable: list[str], inference: bool | None
    ) -> Any:
        from flax.errors import InvalidRngError

        given = {} if call.takes(self.unbound, "rngs") else call.kwargs.pop("rngs", {})
        key: Any = call.key
        seed = lambda name: (
            key if name == "dropout" else jax.random.fold_in(key, zlib.crc32(name.encode()))
        )
        rngs = {} if call.key is None else {name: seed(name) for name in self.streams}
        rngs |= given if isinstance(given, Mapping) else {"params": given}
        # A scan splits streams by name, and Flax tells their names only by missing them.
        while True:
            try:
                return self.unbound.apply(variables, rngs=rngs, method=call.on, mutable=mutable)
            except InvalidRngError as error:
                missing = _MISSING_STREAM.search(str(error))
                if call.key is None:
                    error.add_note(
                        "Pass `key=` to the wrapped module, or to the container that calls it."
                    )
                if call.key is None or missing is None or missing[1] in rngs:
                    raise
                rngs[missing[1]] = seed(missing[1])


def collections_of(variables: Any) -> Collections:
    from flax.core import meta, unfreeze

    mappings = isinstance(variables, Mapping) and all(
        isinstance(x, Mapping) for x in variables.values()
    )
    if not mappings or (variables and {"params", "batch_stats", "cache"}.isdisjoint(variables)):
        raise TypeError(
            "A Linen module needs all its variables, as `module.init` returns them. For "
            'parameters alone, write `wrap(module, {"params": params})`.'
        )
    # A box's axis names would be stale in a stack, and a sown tuple grows with each call.
    variables = unfreeze(meta.unbox(dict(variables)))
    is_tuple = lambda x: isinstance(x, tuple)
    grows = lambda name, x: name != "params" and any(map(is_tuple, jax.tree.leaves(x, is_tuple)))
    return {name: x for name, x in variables.items() if name not in _SOWN and not grows(name, x)}


def _class_meaning(cls: type) -> Any:
    """`nn.scan` and its kin make a new class in each call. Its methods tell what it is."""
    if not cls.__module__.startswith("flax.linen.transforms"):
        return cls
    return (
        cls.__name__,
        cls.__bases__,
        {n: x for n, x in vars(cls).items() if inspect.isfunction(x)},
    )
