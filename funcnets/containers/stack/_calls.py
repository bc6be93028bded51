"""How containers call their layers."""

import inspect
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from ...engine import key_argument, names_key
from ...tree import Container, has_statistics, is_key, outline, plain_type

_KEY = object()  # stands among a layer's arguments where its key is to go


def lift_key(
    container: object, key: PRNGKeyArray | None, args: tuple[Any, ...], first: int = 1
) -> tuple[PRNGKeyArray | None, tuple[Any, ...]]:
    """Takes a key that is given by position as `key=`. `args` start at the layers' `first`."""
    for i, x in enumerate(args):
        if is_key(x) and names_key(container, first + i):
            if key is not None:
                raise TypeError("The layers' `key` is given twice: by position, and as `key=`.")
            return x, (*args[:i], _KEY, *args[i + 1 :])
    return key, args


def call_layer(layer: PyTree, key: PRNGKeyArray | None, /, *args: object, **kwargs: object) -> Any:
    """Calls a layer, with the key if it takes one."""
    for i in (i for i, x in enumerate(args) if x is _KEY):
        if names_key(layer, i):
            return layer(*args[:i], key, *args[i + 1 :], **kwargs)
        return call_layer(layer, key, *args[:i], *args[i + 1 :], **kwargs)
    return layer(*args, **kwargs, **key_argument(layer, key, len(args)))


def apply_layer(layer: PyTree, key: PRNGKeyArray | None, /, *args: object, **kwargs: object) -> Any:
    """Calls a layer whose output goes on to the next one."""
    out = call_layer(layer, key, *args, **kwargs)
    if (
        type(out) is tuple
        and len(out) == 2
        and plain_type(out[1]) is plain_type(layer)
        and has_statistics(layer)
    ):
        raise TypeError(
            f"{type(layer).__name__} has running statistics, and returns `(y, layer)`. Run the "
            "container with `y, stack = stack.update(x)`."
        )
    return out


def update_layer(
    layer: PyTree, key: PRNGKeyArray | None, /, *args: object, **kwargs: object
) -> Any:
    """Calls a layer that returns itself, updated."""
    out = call_layer(_method(layer, "update"), key, *args, **kwargs)
    kind = plain_type(inspect.unwrap(layer))
    fix = "Return `y, eqx.tree_at(lambda m: m.norm, self, norm)`, or the like."
    y, new = check_pair(out, f"{kind.__name__}, as a layer with state,", "(output, layer)", fix)
    if issubclass(kind, eqx.Module) and not isinstance(new, kind):
        raise TypeError(
            f"{kind.__name__} must return itself, updated, not a {type(new).__name__}. {fix}"
        )
    return y, new


def step_layer(layer: PyTree, key: PRNGKeyArray | None, /, *args: object, **kwargs: object) -> Any:
    """The output and the layer, updated if it has running statistics."""
    if has_statistics(layer):
        return update_layer(layer, key, *args, **kwargs)
    return call_layer(layer, key, *args, **kwargs), layer


def thread_layer(
    layer: PyTree, key: PRNGKeyArray | None, /, *args: object, **kwargs: object
) -> Any:
    """Calls a layer that takes and returns its own part of a state."""
    out = call_layer(_method(layer, "thread"), key, *args, **kwargs)
    who = f"{type(layer).__name__}, as a layer in `thread`,"
    return check_pair(out, who, "(output, state)", "For layers without state, call the container.")


def check_pair(out: object, who: str, expected: str, fix: str) -> tuple[Any, Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(
            f"{who} must return a pair `{expected}`, but returned {outline(out)!r}. {fix}"
        )
    return out[0], out[1]


def _method(layer: PyTree, name: str) -> object:
    return getattr(layer, name) if isinstance(layer, Container) else layer


class Threaded(NamedTuple):
    """The `xs` of `Stack.thread`, with names for its error messages."""

    stack: PyTree
    state: PyTree


class Whole(eqx.Module):
    """Makes a step's output one module, whatever it is."""

    value: PyTree
