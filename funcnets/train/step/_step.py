"""One optimiser step, on pytrees.

The step takes out the rows that it works on, steps them, and puts them back. Those are all rows of
all parameters, unless the step is sparse. Of the rows taken, only those that are *present* change:
the others are frozen, or belong to a bank's entry that rests.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from ...containers import entry_levels
from ...engine import convert
from ...optim import (
    Counts,
    State,
    Stepped,
    Update,
    changed_state,
    rate_factors,
    read_counts,
    scaled,
    stored_counts,
)
from ...tracing import Arrays, trace
from ...tree import KeyPath, by_path, choose
from ..sparse import Entries
from ._guard import Verdict, can_be_squared, guard_for, has_finite_rates, has_no_nan, stay_finite
from ._metrics import check_metrics
from ._objective import Method, Objective


class _Trained(NamedTuple):
    """What the optimiser changes."""

    parameters: Mapping[KeyPath, Array]
    opt_state: optax.OptState
    counts: Counts

    def map(
        self, f: Callable[..., Array], owners: Mapping[KeyPath, KeyPath], *others: "_Trained"
    ) -> "_Trained":
        """`f(its parameter's path, array, *the same array of the others)` for each array.

        `owners` gives those paths for the optimiser's state. For the rest of it they are None.
        """
        each = lambda own, *more: {p: f(p, x, *(m[p] for m in more)) for p, x in own.items()}
        states = [by_path(other.opt_state) for other in others]

        def in_state(path: KeyPath, x: Any) -> Any:
            return f(owners.get(path), x, *(s[path] for s in states)) if eqx.is_array(x) else x

        return _Trained(
            each(self.parameters, *(other.parameters for other in others)),
            jax.tree.map_with_path(in_state, self.opt_state),
            {c: each(own, *(x.counts[c] for x in others)) for c, own in self.counts.items()},
        )

    def arrays(self) -> Arrays:
        found: Arrays = []
        self.map(lambda _, x: found.append(x) or x, {})
        return found

    def with_arrays(self, arrays: Iterable[Array]) -> "_Trained":
        arrays = iter(arrays)
        return self.map(lambda *_: next(arrays), {})


def take_step(
    method: Method, state: State, batch: tuple[object, ...], mode: Literal["step", "fit", "retry"]
) -> tuple[State, dict[str, PyTree], Verdict | None]:
    """In `fit`, a step that is not finite leaves the state as it was.

    For a retry the loss need not be finite, if the optimiser skips such steps itself.
    """
    step = _Step(method, state, batch)
    new, verdict = (step.stepped(), None) if mode == "step" else step.guarded(mode == "retry")
    keep = functools.partial(_new_if, verdict and verdict.taken)
    new = step.whole.map(step.entries.put, step.owners, new)
    statistics = {path: keep(x, step.old_statistics[path]) for path, x in step.statistics.items()}
    state = state._replace(
        steps=keep(state.steps + 1, state.steps),
        model=step.objective.parts.with_leaves(state.model, {**statistics, **new.parameters}),
        opt_state=new.opt_state,
        counts=stored_counts(new.counts, step.objective.parts.parameters),
    )
    return state, {"loss": step.outcome.value, **step.metrics()}, verdict


class _Step:
    """The rows that a step works on, with the loss's outcome and its gradient."""

    def __init__(self, method: Method, state: State, batch: tuple[object, ...]):
        self.method, self.objective = method, (objective := Objective(method, state, batch))
        self.unfrozen = objective.parts.unfrozen()
        self.optimiser = Update(method.optimiser, objective.stand_ins(), self.unfrozen)
        self.entries = objective.whole
        if state.sparse:
            self.entries = _sparse_entries(objective, self.optimiser)
        self.owners = self.optimiser.owners() if self.entries.rows else {}
        counts = read_counts(state.counts, state.moments.value)
        self.whole = _Trained(objective.parameters, state.opt_state, counts)
        self.old = self.whole.map(self.entries.take, self.owners)

        # A step on whole banks still finds their gradient from the few rows that are looked up.
        self._differentiated, rows = self.entries, self.old.parameters
        if not self.entries.rows:
            self._differentiated = few = objective.few_rows()
            rows = {path: few.take(path, x) for path, x in rows.items()}
        self.outcome, self._gradients = objective.differentiate(self._differentiated, rows)

        plain = by_path(objective.parts.plain)
        self.old_statistics = {path: plain[path] for path in objective.statistics}
        self.statistics = {
            path: _new_if(self.unfrozen.get(path), x, plain[path])
            for path, x in zip(objective.statistics, self.outcome.statistics, strict=True)
        }

    def metrics(self) -> Mapping[str, Any]:
        """The loss's, and the monitor's."""
        own, state = self.outcome.metrics, self.objective.state
        if self.method.monitor is None:
            return own
        gradients = self._whole_gradients()
        if self.entries.rows:
            whole = self.whole.parameters
            gradients = {
                p: self.entries.put(p, jnp.zeros_like(whole[p]), x) for p, x in gradients.items()
            }
        more = self.method.monitor(
            state.steps, self.objective.shaped(gradients.values()), state.opt_state
        )
        if not isinstance(more, Mapping) or own.keys() & more.keys():
            raise TypeError(
                f"`monitor` must return a dict, with other names than {['loss', *own]}."
            )
        check_metrics(metrics := {**own, **more})
        return metrics

    def stepped(self) -> _Trained:
        (updates, opt_state, counts), present = self._optimised(self._whole_gradients())
        _check_same_arrays(self.old.opt_state, opt_state)
        if self.method.rates:
            rates = rate_factors(self.objective.parts.plain, self.method.rates)
            rates = {p: self.entries.take(p, rates[p]) for p in updates if (rates[p] != 1).any()}
            updates = scaled(updates, rates)
        parameters = {
            path: _new_if(present.get(path), optax.apply_updates(x, updates[path]), x)
            for path, x in self.old.parameters.items()
        }
        return _Trained(parameters, opt_state, counts)

    def guarded(self, is_retry: bool) -> tuple[_Trained, Verdict]:
        """`stepped` if that is finite, and otherwise the rows as they were."""
        old, statistics = self.old, list(self.statistics.values())
        parameters = list(old.parameters.values())
        guard = guard_for(self.method.optimiser, old.opt_state, parameters + statistics, is_retry)
        taken = jnp.isfinite(self.outcome.value) | (is_retry and self._skips_nan())
        taken &= self.objective.state.steps >= 0
        taken &= stay_finite(list(self.old_statistics.values()), statistics)
        if guard != "gradient":
            new = self.stepped()
            taken &= stay_finite(parameters, list(new.parameters.values()))
            kept = new.map(lambda _, x, before: _new_if(taken, x, before), {}, old)
            return kept, Verdict(taken, guard)
        update = trace(lambda: (self.stepped().arrays(), None))
        taken &= can_be_squared(self._gradients.values()) & has_finite_rates(update)
        # XLA writes a branch's results over its operands, where a `where` would take more passes.
        skip = lambda: list(map(convert, old.arrays(), update.program.out_types))
        new = lax.cond(taken, lambda: update.program(*update.consts), skip)
        return old.with_arrays(new), Verdict(taken, guard)

    def _whole_gradients(self) -> dict[KeyPath, Array]:
        if self._differentiated is self.entries:
            return self._gradients
        return {path: self._differentiated.spread(path, x) for path, x in self._gradients.items()}

    def _optimised(self, gradients: dict[KeyPath, Array]) -> tuple[Stepped, dict[KeyPath, Array]]:
        """What the optimiser gives, and the rows that are present."""
        unfrozen, old = self.unfrozen.items(), self.old
        present = {path: self.entries.take(path, x) for path, x in unfrozen if path in gradients}
        if self.objective.state.sparse:
            present |= self.entries.used(gradients, present)
        arguments = self.objective.arguments(self.outcome, gradients, old.opt_state, old.parameters)
        return self.optimiser(arguments, present, old.counts), present

    def _skips_nan(self) -> Array:
        """Whether the optimiser would come through a gradient that is all NaN."""
        poison = {path: jnp.full_like(x, jnp.nan) for path, x in self._whole_gradients().items()}
        stepped, _ = self._optimised(poison)
        return has_no_nan((list(stepped.updates.values()), stepped.state))


def _sparse_entries(objective: Objective, optimiser: Update) -> Entries:
    """The rows that the loss looks up, unless the optimiser must be given all."""
    in_banks = {path for path in objective.parameters if entry_levels(objective.levels[path])}
    if optimiser.pools(in_banks):
        raise ValueError(
            "This optimiser keeps one state for all parameters together, as `optax.flatten` "
            "does, so the entries of a bank cannot rest. Use one whose state is shaped like "
            "the parameters, or leave `sparse` off."
        )
    return objective.looked_up() if optimiser.treats_alike(in_banks) else objective.whole


def _check_same_arrays(old: optax.OptState, new: optax.OptState) -> None:
    before, after = ({p for p, x in by_path(s).items() if eqx.is_array(x)} for s in (old, new))
    if changed := before ^ after:
        raise changed_state(changed.pop())


def _new_if(chosen: Any, new: Any, old: Any) -> Any:
    return new if chosen is None or new is old else choose(chosen, new, old)
