"""The user's loss, and its trace as a function of the parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from ...containers import survey
from ...engine import key_argument, key_at
from ...optim import Arguments, Rates, State, Trainable
from ...tracing import Arrays, trace, zeros
from ...tree import KeyPath, Skeleton, arrays_of, by_path, outline, split, thaw
from ..sparse import Entries
from ._metrics import check_metrics
from ._microbatches import Microbatches, weighted, wide_zeros
from ._statistics import check_statistics, new_statistics

_FEW_ROWS = 4  # of a bank. The gradient of more is quicker to scatter.


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns to report metrics beside the value to minimise.

    `model` is the model as its forward pass returned it. The trainer takes its running statistics,
    and nothing else. `extra` goes to the optimiser's `update` as keyword arguments. `weight` is
    what the batch counts for in `evaluate` and among microbatches: the number of examples or tokens
    in its mean.

    >>> def loss(model, x):
    ...     return fn.Loss(jnp.mean(model(x) ** 2), metrics={"largest": jnp.max(model(x))})
    """

    value: Float[ArrayLike, ""]
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model: PyTree = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    weight: Real[ArrayLike, ""] | None = None


class Method(NamedTuple):
    """How to train."""

    optimiser: optax.GradientTransformation
    rates: Rates | None
    loss: Callable[..., Any]
    sparse: bool
    microbatches: int
    data_axes: tuple[str, ...]  # of the mesh
    monitor: Callable[..., Mapping[str, Any]] | None


def measure(
    method: Method, state: State, batch: object, inference: bool
) -> tuple[dict[str, Any], Any]:
    """The metrics, and the batch's weight if the loss gives one."""
    model = thaw(state.model)
    out = _call(method, state, eqx.nn.inference_mode(model) if inference else model, batch)
    return {"loss": out.value, **out.metrics}, out.weight


class Outcome(NamedTuple):
    """What the loss gave for one batch."""

    value: Float[Array, ""]
    metrics: Mapping[str, Any]
    extra: Mapping[str, Any]
    weight: Real[Array, ""] | None
    statistics: list[Array]  # in the order of `Objective.statistics`


class Objective:
    """The loss on one batch, or on one of its microbatches, traced once."""

    def __init__(self, method: Method, state: State, batch: object):
        self.state = state
        self.parts = parts = Trainable.of(state.model)
        self.levels, self.groups = survey(parts.plain)
        self.parameters = by_path(parts.parameters)
        self.shaped = jax.tree.structure(parts.parameters).unflatten
        leaves = by_path(parts.plain).items()
        others = {p: x for p, x in leaves if eqx.is_array(x) and p not in self.parameters}
        inputs = others | self.parameters

        n = method.microbatches
        self._micro = micro = Microbatches(batch, n, method.data_axes) if n > 1 else None
        part = [jnp.int32(0), *(x[0] for x in micro.parts)] if micro else []

        def forward(
            part: list[Array], arrays: list[Array]
        ) -> tuple[list[Array], tuple[Skeleton, list[KeyPath] | None]]:
            # Twice, since an `eqx.nn.State` is used up when it is set.
            model = lambda: parts.with_leaves(parts.plain, dict(zip(inputs, arrays, strict=True)))
            own, number = (micro.skeleton.fill(part[1:]), part[0]) if micro else (batch, None)
            out = _call(method, state, model(), own, number)
            weight = jnp.asarray(1 if out.weight is None else out.weight) if micro else None
            changed = new_statistics(parts._replace(plain=model()), out.model)
            value, statistics = jnp.asarray(out.value), [*changed.values()]
            outcome = Outcome(value, out.metrics, out.extra, weight, statistics)
            outputs, skeleton = split(outcome)
            return outputs, (skeleton, None if out.model is None else list(changed))

        self.loss, held, (self._outcome, changed) = trace(forward, part, list(inputs.values()))
        # An output has a row for each example if its length follows the batch's.
        own = whole = self.loss.out_types
        if micro and any(t.shape[:1] == (micro.size,) for t in own):
            whole = trace(forward, [part[0], *micro.whole], [*inputs.values()]).program.out_types
        self._is_per_example = [a.shape[:1] != b.shape[:1] for a, b in zip(own, whole, strict=True)]
        check_statistics(parts, changed, self.loss, list(inputs))
        self.statistics: list[KeyPath] = changed or []
        self._closed_over, self._others = held, others
        self._held = [*held, *part, *others.values()]
        self.whole = Entries(self.loss, self._held, self.parameters, self.levels, [])

    def looked_up(self) -> Entries:
        """With only the rows of each bank that the loss looks up, where those can be told."""
        groups = [] if self._micro else self.groups
        return Entries(self.loss, self._held, self.parameters, self.levels, groups)

    def few_rows(self) -> Entries:
        """Likewise, for the outermost banks of which it looks up a few rows."""
        outermost = [group for group in self.groups if len(group) == 1 and not self._micro]
        return Entries(self.loss, self._held, self.parameters, self.levels, outermost, _FEW_ROWS)

    def differentiate(
        self, entries: Entries, rows: Mapping[KeyPath, Array]
    ) -> tuple[Outcome, dict[KeyPath, Array]]:
        if self._micro:
            return self._accumulate(self._micro, rows)
        return self._differentiate(entries, rows)

    def _accumulate(
        self, micro: Microbatches, parameters: Mapping[KeyPath, Array]
    ) -> tuple[Outcome, dict[KeyPath, Array]]:
        def add(carry: tuple[Arrays, Arrays], part: Arrays) -> tuple[tuple[Arrays, Arrays], Arrays]:
            sums, statistics = carry
            others = self._others | dict(zip(self.statistics, statistics, strict=True))
            held = [*self._closed_over, *part, *others.values()]
            entries = Entries(self.loss, held, self.parameters, self.levels, [])
            out, gradients = self._differentiate(entries, parameters)
            weight = cast(Array, out.weight)
            sums = [x + weighted(weight, g) for x, g in zip(sums, gradients.values(), strict=True)]
            return (sums, out.statistics), arrays_of(out._replace(statistics=[]))

        start = wide_zeros([*parameters.values()]), [self._others[p] for p in self.statistics]
        (sums, statistics), each = jax.lax.scan(
            add, start, [jnp.arange(micro.n, dtype=jnp.int32), *micro.parts]
        )
        weights = self._outcome.fill([*each, *statistics]).weight
        total = jnp.where(weights.sum() == 0, 1, weights.sum())
        joined = map(
            functools.partial(micro.joined, shares=weights / total), each, self._is_per_example
        )
        pairs = zip(parameters.items(), sums, strict=True)
        gradients = {
            path: (x / total.astype(x.dtype)).astype(own.dtype) for (path, own), x in pairs
        }
        return self._outcome.fill([*joined, *statistics]), gradients

    def _differentiate(
        self, entries: Entries, rows: Mapping[KeyPath, Array]
    ) -> tuple[Outcome, dict[KeyPath, Array]]:
        def run(arrays: list[Array]) -> tuple[Array, list[Array]]:
            outputs = entries.evaluate(dict(zip(rows, arrays, strict=True)))
            return outputs[0], outputs

        gradients, outputs = jax.grad(run, has_aux=True)(list(rows.values()))
        # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
        return self._outcome.fill(outputs), dict(zip(rows, map(jnp.conj, gradients), strict=True))

    def stand_ins(self) -> Arguments:
        """Arguments for the optimiser, of the types that it will get."""
        outcome = self._outcome.fill(map(zeros, self.loss.out_types))
        if self._micro and outcome.extra:  # whose shapes may be those of a part
            outcome = self._accumulate(self._micro, self.parameters)[0]
        return self.arguments(outcome, self.parameters, self.state.opt_state, self.parameters)

    def arguments(
        self,
        outcome: Outcome,
        gradients: Mapping[KeyPath, Array],
        opt_state: optax.OptState,
        parameters: Mapping[KeyPath, Array],
    ) -> Arguments:
        """Line searches, SAM and the like ask for the extra ones. Other optimisers ignore them."""

        def value_fn(parameters: PyTree, **_: object) -> Array:
            if self._micro:
                return self._accumulate(self._micro, by_path(parameters))[0].value
            return self.whole.evaluate(by_path(parameters))[0]

        def grad_fn(parameters: PyTree, _: object) -> PyTree:
            return self.shaped(self.differentiate(self.whole, by_path(parameters))[1].values())

        grad = self.shaped(gradients.values())
        extra = {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}
        extra |= {"step": self.state.steps, "value": outcome.value, "grad": grad, **outcome.extra}
        # A line search refuses any argument that it does not find in this signature.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = (inspect.Parameter(name, kind, default=None) for name in ("parameters", *extra))
        value_fn.__signature__ = inspect.Signature(list(names))  # pyright: ignore
        return Arguments(grad, opt_state, self.shaped(parameters.values()), extra)


def _call(
    method: Method, state: State, model: PyTree, batch: Any, part: Array | None = None
) -> Loss:
    key = key_at(state.key, state.steps)
    key = key if part is None else key_at(key, part)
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
    if out.weight is not None and (not eqx.is_array_like(out.weight) or jnp.ndim(out.weight)):
        raise TypeError(
            f"The weight must be a scalar for the whole batch, but is {outline(out.weight)!r}. "
            "For a mask, pass its `.sum()`."
        )
    metrics = jax.tree.map(_as_pytree, dict(out.metrics))
    check_metrics(metrics)
    return Loss(jnp.asarray(out.value), metrics, out.model, dict(out.extra), out.weight)


def _as_pytree(metric: PyTree) -> PyTree:
    return jax.tree.map(_as_pytree, dict(metric)) if isinstance(metric, Mapping) else metric
