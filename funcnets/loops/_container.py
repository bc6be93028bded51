"""How containers call their layers."""

from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

from ..tree import outline
from ._signature import key_argument


class Container(eqx.Module):
    """Holds layers, and has `update` and `thread` methods in place of a stateful layer's call."""


def call_layer(layer: Any, key: PRNGKeyArray | None, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer, with the key if it takes one."""
    return layer(*args, **kwargs, **key_argument(layer, key, len(args)))


def update_layer(layer: Any, key: PRNGKeyArray | None, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer that returns itself, updated."""
    out = call_layer(layer.update if isinstance(layer, Container) else layer, key, *args, **kwargs)  # pyright: ignore
    return check_pair(out, f"{type(layer).__name__}, as a layer with state,", "(output, layer)")


def thread_layer(layer: Any, key: PRNGKeyArray | None, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer that takes and returns its own part of a state."""
    out = call_layer(layer.thread if isinstance(layer, Container) else layer, key, *args, **kwargs)  # pyright: ignore
    return check_pair(out, f"{type(layer).__name__}, as a layer in `thread`,", "(output, state)")


def check_pair(out: Any, who: str, expected: str) -> tuple[Any, Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(
            f"{who} must return a pair `{expected}`, but returned {outline(out)!r}. For steps that "
            "return the carry alone, use `fn.fold` or call the container itself."
        )
    return out[0], out[1]
