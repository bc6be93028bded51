"""Wrappers that keep a value away from transforms or from the optimiser."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ._fingerprint import fingerprint


@jax.tree_util.register_pytree_node_class
class Fixed:
    """A Python value as a pytree node with no leaves.

    Plain `jax.jit` and `jax.grad` pass it by, as they do a static field. Unlike a static field,
    `eqx.tree_at` can replace it, which is how `eqx.nn.inference_mode` works.
    """

    def __init__(self, value: Any):
        self.value = value

    def tree_flatten(self) -> tuple[tuple[()], "_ByMeaning"]:
        return (), _ByMeaning(self.value)

    @classmethod
    def tree_unflatten(cls, held: "_ByMeaning", _: Any) -> "Fixed":
        return cls(held.value)

    def __eq__(self, other: object) -> bool:
        return self.value == (other.value if isinstance(other, Fixed) else other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class _ByMeaning:
    """Treedef data that compares by fingerprint, so that a fresh lambda does not recompile."""

    def __init__(self, value: Any):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByMeaning) and (
            self.value is other.value or fingerprint(self.value) == fingerprint(other.value)
        )

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)


class Caller(eqx.Module):
    """Passes its arguments on, so its own signature does not tell what they are."""

    @abc.abstractmethod
    def _callees(self) -> Iterable[Any]:
        """What it passes them to."""


class Container(Caller):
    """Holds layers, and has `update` and `thread` methods in place of a stateful layer's call."""

    def axes(self) -> tuple[int, ...]:
        """The leading axes that it adds to the arrays in it."""
        return ()


class Constant(eqx.Module):
    """An array that is data, not a parameter. It gets no gradient and the Trainer leaves it be."""

    value: Array


class Statistics(eqx.Module):
    """Subclass this to hold a layer's running statistics: arrays that no optimiser touches.

    A layer that has them returns `(output, itself updated)`.

    >>> class Count(fn.nn.Statistics):
    ...     calls: jax.Array
    """

    # Whether a result that depends on them shows that their layer ran in inference mode.
    _only_for_inference: ClassVar[bool] = False


def callees_of(caller: Caller) -> Iterable[object]:
    return caller._callees()


def is_statistics(x: Any) -> bool:
    return isinstance(x, Statistics)


def is_running_state(x: Any) -> bool:
    """Whether a forward pass changes it: our statistics, or Equinox's."""
    return isinstance(x, (Statistics, eqx.nn.State))


def is_data(x: Any) -> bool:
    """Whether the arrays in it are no parameters."""
    return isinstance(x, Constant) or is_running_state(x)


def has_statistics(tree: PyTree) -> bool:
    return any(map(is_statistics, jax.tree.leaves(tree, is_statistics)))


def unwrap(x: Any) -> Any:
    """The value inside a marker, or `x` itself."""
    if isinstance(x, Constant):
        return jax.lax.stop_gradient(x.value)
    return x.value if isinstance(x, Fixed) else x


def converts[Class: type](name: str, convert: Callable[[Any], Any]) -> Callable[[Class], Class]:
    """Gives a module's field a converter that also runs on what `eqx.tree_at` puts there.

    Equinox's own `converter=` runs only after `__init__`.
    """

    class Setter:  # without __get__, reads go straight to the instance
        def __set__(self, module: Any, value: Any) -> None:
            module.__dict__[name] = convert(value)

    def decorate(cls: Class) -> Class:
        setattr(cls, name, Setter())
        return cls

    return decorate


def assembled[Module: eqx.Module](cls: type[Module], **fields: object) -> Module:
    """A module with these fields, without its `__init__`."""
    module = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module
