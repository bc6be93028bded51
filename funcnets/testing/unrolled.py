"""The plain Python that funcnets must equal. Nothing here runs a funcnets loop."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ..containers import unstack
from ..loops.while_loop import Result

__all__ = [
    "call",
    "fold",
    "repeat",
    "scan",
    "stacked",
    "train",
    "train_parts",
    "unstacked",
    "while_loop",
]

Body = Callable[..., Any]


def scan(
    f: Body,
    init: PyTree,
    xs: Sequence[Any],
    *,
    key: PRNGKeyArray | None = None,
    reverse: bool = False,
) -> tuple[PyTree, list[Any]]:
    """`xs` is a list with one `x` per step. Returns the carry and a list of outputs.

    >>> fn.testing.unrolled.scan(lambda x, w: (w * x, x), 1, [2, 3, 4])
    (24, [1, 2, 6])
    """
    if isinstance(xs, (tuple, dict)):
        raise TypeError("Here `xs` is a list of the steps' inputs. Write `list(zip(*arrays))`.")
    carry, ys = init, [None] * len(xs)
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = f(carry, xs[i], **_keyword(key, i))
    return carry, ys


def fold(f: Body, init: PyTree, xs: Sequence[Any], **options: Any) -> PyTree:
    """As `scan` here, for an `f` that returns the carry alone.

    >>> fn.testing.unrolled.fold(lambda x, w: w * x, 1, [2, 3, 4])
    24
    """
    return scan(lambda *args, **key: (f(*args, **key), None), init, xs, **options)[0]


def repeat(
    f: Body,
    init: PyTree,
    n: int,
    *,
    grad_steps: int | None = None,
    key: PRNGKeyArray | None = None,
    reverse: bool = False,
) -> PyTree:
    """What `fn.repeat` equals.

    >>> fn.testing.unrolled.repeat(lambda x: 2 * x, 1, 10)
    1024
    """
    carry = init
    for step, i in enumerate(reversed(range(n)) if reverse else range(n)):
        carry = f(carry, **_keyword(key, i))
        if grad_steps is not None and step < n - grad_steps:
            arrays, rest = eqx.partition(carry, eqx.is_array)
            carry = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    return carry


def while_loop(
    cond: Body, f: Body, init: PyTree, *, max_steps: int, key: PRNGKeyArray | None = None
) -> Result[Any]:
    """What `fn.while_loop(..., throw=False)` equals.

    >>> fn.testing.unrolled.while_loop(lambda x: x < 9, lambda x: 2 * x, 1, max_steps=3)
    Result(value=8, steps=3, converged=False)
    """
    carry, steps = init, 0
    while cond(carry) and steps < max_steps:
        carry = f(carry, **_keyword(key, steps))
        steps += 1
    return Result(carry, steps, not cond(carry))  # pyright: ignore[reportArgumentType]


def call(
    layer: PyTree, x: PyTree, key: PRNGKeyArray | None = None, /, *args: Any, **kwargs: Any
) -> Any:
    """The rule for containers: the key goes only to a layer that takes one.

    >>> fn.testing.unrolled.call(abs, -2, jax.random.key(0))
    2
    """
    parameters = inspect.signature(layer).parameters.values()
    takes = any(p.name == "key" or p.kind is p.VAR_KEYWORD for p in parameters)
    return layer(x, *args, **kwargs, **({"key": key} if takes and key is not None else {}))


def stacked(ys: Sequence[PyTree]) -> PyTree:
    """A list of outputs, as `fn.scan` returns them.

    >>> fn.testing.unrolled.stacked([{"y": 1}, {"y": 2}])["y"].tolist()
    [1, 2]
    """
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys)


def unstacked(tree: PyTree) -> PyTree:
    """`tree` with the lists and dicts that its stacks and banks stand for.

    >>> fn.testing.unrolled.unstacked(fn.Stack.of([0.5, 0.25]))
    [0.5, 0.25]
    """
    return unstack(tree)


def train(
    optimiser: Any, model: PyTree, loss: Body, batches: Iterable[object], trained: PyTree = None
) -> PyTree:
    """Plain Optax. `trained` is like the model, with False for what the optimiser must not see.

    >>> loss = lambda w, y: (w - y) ** 2
    >>> fn.testing.unrolled.train(optax.sgd(0.25), jnp.array(0.0), loss, [(8.0,)] * 2).item()
    6.0
    """
    trained = jax.tree.map(lambda _: True, model) if trained is None else trained
    whole = lambda part: jax.tree.map(lambda old, new: old if new is None else new, model, part)
    optimiser = optax.with_extra_args_support(optimiser)

    @jax.jit
    def step(parameters: PyTree, state: PyTree, batch: Any) -> Any:
        value_fn = lambda parameters: loss(whole(parameters), *batch)
        value, grad = jax.value_and_grad(value_fn)(parameters)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        updates, state = optimiser.update(grad, state, parameters, **extra)
        return optax.apply_updates(parameters, updates), state

    parameters = jax.tree.map(lambda x, on: x if on else None, model, trained)
    state = optimiser.init(parameters)
    for batch in batches:
        parameters, state = step(parameters, state, batch)
    return whole(parameters)


def train_parts(
    optimiser: Any,
    parts: Mapping[Any, PyTree],
    loss: Body,
    batches: Iterable[Any],
    used: Body,
    clip: float | None = None,
) -> dict[Any, PyTree]:
    """Each of the parts has its own state, and is stepped if it is among `used(*batch)`.

    That is what `sparse=True` equals. For a schedule, give `optimiser(step, name)`, a function to
    an optimiser with that step's rate. `clip` first bounds the norm of all gradients together.

    >>> parts, loss = {"a": 0.0, "b": 0.0}, lambda parts, name: parts[name]
    >>> train_parts = fn.testing.unrolled.train_parts
    >>> parts = train_parts(optax.sgd(1.0), parts, loss, [("b",)], lambda name: [name])
    >>> float(parts["a"]), float(parts["b"])
    (0.0, -1.0)
    """
    parts = dict(parts)
    at: Any = optimiser if callable(optimiser) else lambda *_: optimiser
    states = {name: at(0, name).init(part) for name, part in parts.items()}
    update = jax.jit(lambda step, name, *args: at(step, name).update(*args), static_argnums=1)
    for step, batch in enumerate(batches):
        gradients = jax.grad(loss)(parts, *batch)
        if clip is not None:
            norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradients)))
            gradients = jax.tree.map(lambda g, n=norm: g * clip / jnp.maximum(n, clip), gradients)
        for name in set(used(*batch)):
            updates, states[name] = update(
                step,
                name if callable(optimiser) else None,
                gradients[name],
                states[name],
                parts[name],
            )
            parts[name] = optax.apply_updates(parts[name], updates)
    return parts


def _keyword(key: PRNGKeyArray | None, i: int) -> dict[str, PRNGKeyArray]:
    return {} if key is None else {"key": jax.random.fold_in(key, i)}
