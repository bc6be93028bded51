"""One optimiser step, on pytrees."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..loops import key_argument, trace
from ..tree import (
    choose,
    first_difference,
    is_statistics,
    outline,
    show_path,
    split,
    thaw,
)
from . import _optimiser
from ._entries import Entries
from ._freeze import Parts, factors, keep_frozen_state
from ._levels import Path, by_path, survey
from ._state import Memory, State


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns to report metrics beside the value to minimise.

    `model` is the model as its forward pass returned it. The trainer takes its running statistics,
    and nothing else. `extra` goes to the optimiser's `update` as keyword arguments.

    >>> def loss(model, x):
    ...     return fn.Loss(jnp.mean(model(x) ** 2), metrics={"largest": jnp.max(model(x))})
    """

    value: Float[ArrayLike, ""]
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model: PyTree = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Method(NamedTuple):
    """How to train."""

    optimiser: optax.GradientTransformation
    rates: _optimiser.Rates | None
    loss: Callable[..., Any]


def evaluate(method: Method, state: State, batch: Any, inference: bool) -> dict[str, Any]:
    model = thaw(state.model)
    out = _call(method, state, eqx.nn.inference_mode(model) if inference else model, batch)
    return {"loss": out.value, **out.metrics}


class Guard(NamedTuple):
    finite: Bool[Array, ""]
    holds: bool  # a step that is not finite leaves the state as it was


# Holding a step back takes further passes over what it changes. Past this many numbers, it is
# faster to write new arrays and keep the old ones, unless that would copy a bank.
_MOST_HELD = 2**18


def update(
    method: Method, state: State, batch: Any, guarded: bool
) -> tuple[State, dict[str, Any], Guard | None]:
    objective = _Objective(method, state, batch)
    entries, parts, levels = objective.entries, objective.parts, objective.levels
    (value, (metrics, extra, statistics)), gradients = objective.differentiate(objective.parameters)
    entries.note_use(by_path(gradients))
    unfrozen = parts.unfrozen()
    present = {p: entries.present(levels[p], unfrozen.get(p)) for p in objective.taken}
    present = {path: layers for path, layers in present.items() if layers is not None}

    extra = objective.extra_arguments(
        {"step": state.steps, "value": value, "grad": gradients, **extra}
    )
    memory = Memory(state, entries)
    arguments = gradients, memory.take(), objective.parameters, extra, present
    updates, opt_state = _optimiser.step(method.optimiser, *arguments, memory.axis, memory.owners)
    partly = {path: present[path] for path in unfrozen if path in present}
    opt_state = keep_frozen_state(opt_state, memory.before, objective.parameters, partly)
    updates = {path: updates[path] for path in objective.taken}
    if method.rates:
        rates = factors(parts.plain, method.rates).items()
        rates = {p: entries.take(x, levels[p]) for p, x in rates if (x != 1).any()}
        updates = _optimiser.scaled(updates, rates)

    stepped: dict[Path, Array] = {
        path: _unless(present.get(path), optax.apply_updates(old, updates[path]), old)
        for path, old in objective.taken.items()
    }
    guard = None
    if guarded:
        checks = (_stays_finite(x, stepped[path]) for path, x in objective.taken.items())
        holds = bool(entries.rows) or sum(x.size for x in updates.values()) <= _MOST_HELD
        guard = Guard(functools.reduce(jnp.logical_and, checks, jnp.isfinite(value)), holds)

    def keep(layers: Any, new: Array, old: Array) -> Array:
        return _unless(
            guard.finite if guard and guard.holds else None, _unless(layers, new, old), old
        )

    before = by_path(parts.plain)
    new = {path: keep(unfrozen.get(path), x, before[path]) for path, x in statistics}
    for path, old in objective.taken.items():
        new[path] = entries.put(before[path], keep(None, stepped[path], old), levels[path])
    model = _optimiser.with_leaves(state.model, parts, new)
    steps = keep(None, state.steps + 1, state.steps)
    state = State(steps, state.key, model, *memory.put(opt_state, keep))
    return state, {"loss": value, **metrics}, guard


class _Objective:
    """The loss as a function of the parameters, with only the rows of banks that it uses."""

    def __init__(self, method: Method, state: State, batch: Any):
        self.parts = parts = Parts.of(state.model)
        self.levels, groups = survey(parts.plain)
        self.shaped = jax.tree.structure(parts.parameters).unflatten

        def forward(arrays: list[Array]) -> tuple[list[Array], Any]:
            out = _call(method, state, eqx.combine(self.shaped(arrays), parts.plain), batch)
            others, skeleton = split((out.metrics, out.extra, _new_statistics(parts, out.model)))
            return [out.value, *others], skeleton  # pyright: ignore[reportReturnType]

        whole = by_path(parts.parameters)
        program, held, self.skeleton = trace(forward, list(whole.values()))
        self.entries = entries = Entries(program, held, whole, self.levels, groups)
        self.rows = {path: entries.take(x, self.levels[path]) for path, x in whole.items()}
        self.taken = {p: x for p, x in self.rows.items() if entries.takes(self.levels[p])}
        self.parameters = self.shaped(self.rows.values())

    def extra_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Line searches, SAM and the like ask for these. Other optimisers ignore them."""

        def value_fn(parameters: PyTree, **_: Any) -> Array:
            arrays = by_path(parameters)
            return self.entries.evaluate({path: arrays[path] for path in self.taken})[0]

        grad_fn = lambda parameters, _: self.differentiate(parameters)[1]
        extra = {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn, **given}
        # A line search refuses any argument that it does not find in this signature.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = (inspect.Parameter(name, kind, default=None) for name in ("parameters", *extra))
        value_fn.__signature__ = inspect.Signature(list(names))  # pyright: ignore
        return extra

    def differentiate(self, parameters: PyTree) -> tuple[tuple[Array, Any], PyTree]:
        def run(arrays: list[Array]) -> tuple[Array, list[Array]]:
            value, *others = self.entries.evaluate(dict(zip(self.taken, arrays, strict=True)))
            return value, others

        arrays = list(map(by_path(parameters).__getitem__, self.taken))
        (value, others), gradients = jax.value_and_grad(run, has_aux=True)(arrays)
        # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
        gradients = dict(zip(self.taken, map(jnp.conj, gradients), strict=True))
        return (value, self.skeleton.fill(others)), self.shaped((self.rows | gradients).values())


def _stays_finite(old: Array, new: Array) -> Bool[Array, ""]:
    fine = jnp.isfinite(new) | ~jnp.isfinite(old)  # a mask may be infinite from the start
    return fine.all(range(1, fine.ndim)).all()  # by layer first, which can move into a loop


def _unless(chosen: Any, new: Any, old: Any) -> Any:
    return new if chosen is None or new is old else choose(chosen, new, old)


def _call(method: Method, state: State, model: PyTree, batch: Any) -> Loss:
    key = None if state.key is None else jax.random.fold_in(state.key, state.steps)
    keyword = key_argument(method.loss, key, 1 + len(batch), "`fn.Trainer`")
    if key is not None and not keyword:
        raise TypeError(
            "The Trainer has a key, but its loss has no `key` parameter for it. Write "
            "`def loss(model, *batch, key)`, or leave the key out."
        )
    out = method.loss(model, *batch, **keyword)
    out = out if isinstance(out, Loss) else Loss(out)
    if not eqx.is_array_like(out.value) or jnp.ndim(out.value):
        raise TypeError(
            f"The loss must be a scalar, but is {outline(out.value)!r}. Reduce it with `.mean()`, "
            "and report anything else with `fn.Loss(value, metrics={...})`."
        )
    if "loss" in out.metrics:
        raise ValueError("The metric 'loss' is the loss's own value. Give yours another name.")
    return Loss(jnp.asarray(out.value), dict(out.metrics), out.model, dict(out.extra))


def _new_statistics(parts: Parts, returned: PyTree) -> list[tuple[Path, Array]]:
    """The statistics to take from the model that the loss returned."""

    def find(model: PyTree) -> dict[Any, Any]:
        nodes = jax.tree.leaves_with_path(model, is_statistics)
        return {jax.tree_util.keystr(path): (path, x) for path, x in nodes if is_statistics(x)}

    if returned is None:
        return []
    before, after = find(parts.plain), find(thaw(returned))
    shapes = (outline({name: x for name, (_, x) in found.items()}) for found in (before, after))
    if found := first_difference(*shapes):
        raise ValueError(
            f"`fn.Loss(model=)` must be the whole model, but its statistics differ at "
            f"{show_path('statistics', found.path)}: the trainer's model has {found.left}, and "
            f"the returned one has {found.right}."
        )
    leaves = (
        (before[n][0] + own, x)
        for n, (_, node) in after.items()
        for own, x in by_path(node).items()
    )
    return [(path, x) for path, x in leaves if eqx.is_array(x) and not parts.is_frozen(path)]
