"""Who gets a random key."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from ..tree import Caller, callees_of, is_key, outline


def check_key(key: object, owner: str) -> None:
    if is_key(key):
        return
    raise TypeError(
        f"{owner} needs one random key, but `key` is {outline(key)!r}. "
        "Pass `key=jax.random.key(0)`."
    )


def key_argument(
    f: object,
    key: PRNGKeyArray | None,
    positional: int,
    caller: str = "the loop or container that calls it",
) -> dict[str, PRNGKeyArray]:
    """What to add to a call with this many arguments: the key, if there is one and `f` takes it."""
    takes, needs = _key_use(f, positional)
    if key is None and needs:
        raise TypeError(
            f"{_name(f)} needs a random key, but got none. "
            f"Pass `key=jax.random.key(0)` to {caller}."
        )
    return {"key": key} if takes and key is not None else {}


def check_body(f: object, key: PRNGKeyArray | None, owner: str, positional: int) -> None:
    """A loop, unlike a container, has one body: a key that it cannot take is a mistake."""
    if not callable(f):
        raise TypeError(f"{owner} takes a function first, but got {outline(f)!r}.")
    if key is not None:
        check_key(key, owner)
    if not key_argument(f, key, positional) and key is not None:
        raise TypeError(
            f"{owner} got `key=`, but {_name(f)} has no `key` parameter for it. "
            "Add one, as in `def f(..., key)`, or leave the key out."
        )


def key_first(make: Callable[..., object]) -> Callable[..., Any]:
    """`make` as a function of `(key, *args)`, also where it takes `key` by keyword only."""
    if all(_key_use(make, positional=sys.maxsize)):
        return lambda key, *args: make(*args, key=key)
    return make


def names_key(f: object, position: int) -> bool:
    """Whether an argument at this position goes to a parameter named `key`, in `f` or within it."""
    if isinstance(f, eqx.Partial):
        return names_key(f.func, position + len(f.args))
    for owner in f, getattr(f, "__self__", None):
        if isinstance(owner, Caller):
            return any(names_key(callee, position) for callee in callees_of(owner))
    parameters = list(_parameters(f).values())[position:][:1]
    return any(p.name == "key" and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _parameters(f: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(f).parameters
    except TypeError, ValueError:  # built in, or not callable
        return {}


def _key_use(f: object, positional: int) -> tuple[bool, bool]:
    """Whether `f` takes `key=`, and whether it needs it."""
    parameters = _parameters(f)
    key = parameters.get("key")
    if key is None or key.kind is key.VAR_KEYWORD:
        return any(p.kind is p.VAR_KEYWORD for p in parameters.values()), False
    takes = key.kind is key.KEYWORD_ONLY or (
        key.kind is key.POSITIONAL_OR_KEYWORD and "key" not in list(parameters)[:positional]
    )
    return takes, takes and key.default is key.empty


def _name(f: object) -> str:
    return f"`{getattr(f, '__name__', type(f).__name__)}`"


def key_at(key: PRNGKeyArray | None, position: ArrayLike) -> PRNGKeyArray | None:
    """The key of a step, a layer or an example."""
    return None if key is None else jax.random.fold_in(key, position)
