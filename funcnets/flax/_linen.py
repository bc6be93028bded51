import dataclasses
import inspect
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jaxtyping import PyTree

from ..tracing import refuse_derivative
from ..tree import is_traced
from ._definition import Call, Collections, Definition, is_linen

_SOWN = "intermediates", "perturbations"
_OVERWRITTEN = "_overwrite_with_gradient"
_NO_DERIVATIVE = (
    f"This wrapped module has the collection `{_OVERWRITTEN}`, as fp8 layers do. Training must "
    "replace those scales by their gradient, which only Flax's TrainState does. Train it in Flax, "
    "or build it without the fp8 `dot_general_cls`."
)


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

    def bound(self, variables: Collections, inference: bool | None) -> Any:
        return self.unbound.bind(variables)

    def paths_in(self, bound: Any, part: PyTree) -> set[tuple[Any, ...]]:
        # A module that it was given as a field may be shared, and then lies elsewhere.
        fields = [getattr(part, x.name) for x in dataclasses.fields(part) if x.name != "parent"]
        given = (x for x in jax.tree.leaves(fields) if is_linen(x) and x.scope is not None)
        return {part.scope.path}.union(*(self.paths_in(bound, x) for x in given))

    def run(
        self, call: Call, variables: Collections, mutable: list[str], inference: bool | None
    ) -> Any:
        from flax.errors import InvalidRngError, ModifyScopeVariableError
        from flax.linen import intercept_methods

        if not inference:
            out, after = self._apply(call, variables, mutable, set())
        else:
            # Linen has no switch for its mode, so all we can do is notice one that is training.
            resting = [name for name in mutable if name != "batch_stats"]
            try:
                with intercept_methods(self._refuse_dropout):
                    out, after = self._apply(call, variables, resting, {"dropout"})
            except InvalidRngError as error:
                if _missing_stream(error) != "dropout":
                    raise
                raise self._still_training("its dropout is on") from None
            except ModifyScopeVariableError as error:
                if '"batch_stats"' not in str(error):
                    raise
                raise self._still_training("it updates its `batch_stats`") from None
            after = variables | after
        if _OVERWRITTEN in variables:
            out = jax.tree.map(lambda x: refuse_derivative(x, _NO_DERIVATIVE), out)
        return out, after

    def _apply(
        self, call: Call, variables: Collections, mutable: list[str], withheld: set[str]
    ) -> Any:
        from flax.core import DenyList
        from flax.errors import InvalidRngError

        given = {} if call.takes(self.unbound, "rngs") else call.kwargs.pop("rngs", {})
        key: Any = call.key
        seed = lambda name: (
            key if name == "dropout" else jax.random.fold_in(key, zlib.crc32(name.encode()))
        )
        rngs = {} if call.key is None else {name: seed(name) for name in self.streams}
        rngs |= given if isinstance(given, Mapping) else {"params": given}
        rngs = {name: x for name, x in rngs.items() if name not in withheld}
        kept = {*variables, "params", "batch_stats", "cache", "perturbations"}
        allowed = DenyList(sorted(kept.difference(mutable))) if call.wants_sown else mutable
        # A scan splits streams by name, and Flax tells their names only by missing them.
        while True:
            try:
                out, after = self.unbound.apply(
                    variables, rngs=rngs, method=call.on, mutable=allowed
                )
                sown = {name: x for name, x in after.items() if name not in kept}
                return (out, sown) if call.wants_sown else out, after
            except InvalidRngError as error:
                missing = _missing_stream(error)
                if call.key is None:
                    error.add_note(
                        "Pass `key=` to the wrapped module, or to the container that calls it."
                    )
                if call.key is None or missing is None or missing in {*rngs, *withheld}:
                    raise
                rngs[missing] = seed(missing)

    def _refuse_dropout(self, method: Any, args: Any, kwargs: Any, context: Any) -> object:
        """Also where it draws from a stream of another name."""
        from flax.linen import Dropout

        out = method(*args, **kwargs)
        drops = isinstance(context.module, Dropout) and context.method_name == "__call__"
        if drops and out is not (args[0] if args else kwargs["inputs"]):
            raise self._still_training("its dropout is on")
        return out

    def _still_training(self, sign: str) -> ValueError:
        return ValueError(
            f"{self!r} is wrapped in inference mode, as in `evaluate`, but {sign}. Give the call "
            "its flag, as in `model(x, train=not model.inference)`. If the flag is in the module's "
            "config, wrap a module with the other config around `model.variables` in that case."
        )


def _missing_stream(error: Exception) -> str | None:
    found = re.search(r'needs PRNG for "([^"]*)"', str(error))
    return found and found[1]


def collections_of(variables: PyTree) -> Collections:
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


def _class_meaning(cls: type) -> object:
    """`nn.scan` and its kin make a new class in each call. Its methods tell what it is."""
    if not cls.__module__.startswith("flax.linen.transforms"):
        return cls
    return (
        cls.__name__,
        cls.__bases__,
        {n: x for n, x in vars(cls).items() if inspect.isfunction(x)},
    )
