"""A Flax module without its variables, as a pure function of them."""

import abc
import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jax.tree_util import DictKey, GetAttrKey
from jaxtyping import PRNGKeyArray

from ..tree import fingerprint

Collections = dict[str, Any]


def is_linen(x: object) -> bool:
    return "flax.linen" in sys.modules and isinstance(x, sys.modules["flax.linen"].Module)


def is_nnx(x: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Pytree)


def is_nnx_variable(x: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Variable)


Route = tuple[GetAttrKey | DictKey, ...]  # from a module to a method or a submodule
CALL: Route = (GetAttrKey("__call__"),)


def follow(module: object, route: Route) -> Any:
    step = lambda x, key: getattr(x, key.name) if isinstance(key, GetAttrKey) else x[key.key]
    return functools.reduce(step, route, module)


class Call(NamedTuple):
    route: Route
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: PRNGKeyArray | None
    wants_sown: bool = False  # its output is then `(output, sown values)`

    def on(self, module: object) -> Any:
        return follow(module, self.route)(*self.args, **self.kwargs)

    def takes(self, module: object, name: str) -> bool:
        """Whether the method has a parameter of this name, that the arguments leave open."""
        try:
            target: Callable[..., Any] = follow(module, self.route)
        except AttributeError, LookupError:  # Linen makes its submodules only once it is bound
            return False
        parameters = inspect.signature(target).parameters
        is_open = name not in list(parameters)[: len(self.args)]
        return name in parameters and (
            is_open or parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        )

    def passing(self, **kwargs: object) -> "Call":
        return self._replace(kwargs=self.kwargs | kwargs)


class Definition(abc.ABC):
    """Equal to another if they mean the same, though each holds initialisers of its own."""

    def __init__(self, *meaning: object):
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
    def bound(self, variables: Collections, inference: bool | None) -> Any:
        """The Flax module, with its submodules and their variables in reach."""

    @abc.abstractmethod
    def paths_in(self, bound: object, part: object) -> set[tuple[Any, ...]]:
        """Where the variables of a submodule of `bound` lie, within each collection."""

    @abc.abstractmethod
    def run(
        self, call: Call, variables: Collections, mutable: list[str], inference: bool | None
    ) -> tuple[Any, Collections]:
        """The call's result, and the mutable collections afterwards."""
