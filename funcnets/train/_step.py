"""One optimiser step, on pytrees.

The step takes out the rows that it works on, steps them, and puts them back. Those are all rows of
all parameters, unless the step is sparse. Of the rows taken, only those that are *present* change:
the others are frozen, or belong to a bank's entry that rests.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool

from ..tree import choose
from ._counts import Counts, read_counts, stored_counts
from ._entries import Entries
from ._levels import Path, by_path, entry_levels
from ._objective import Method, Objective
from ._optimiser import Stepped, Update, changed_state
from ._per_layer import rate_factors, scaled
from ._state import State


class Guard(NamedTuple):
    finite: Bool[Array, ""]
    holds: bool  # a step that is not finite leaves the state as it was


# Holding a step back takes further passes over what it changes. Past this many numbers, it is
# faster to write new arrays and keep the old ones, unless that would copy a bank.
_MOST_HELD = 2**18


class _Trained(NamedTuple):
    """What the optimiser changes."""

    parameters: Mapping[Path, Array]
    opt_state: optax.OptState
    counts: Counts

    def map(
        self, f: Callable[..., Array], owners: Mapping[Path, Path], *others: "_Trained"
    ) -> "_Trained":
        """`f(its parameter's path, array, *the same array of the others)` for each array.

        `owners` gives those paths for the optimiser's state. For the rest of it they are None.
        """
        each = lambda own, *more: {p: f(p, x, *(m[p] for m in more)) for p, x in own.items()}
        states = [by_path(other.opt_state) for other in others]

        def in_state(path: Path, x: Any) -> Any:
            return f(owners.get(path), x, *(s[path] for s in states)) if eqx.is_array(x) else x

        return _Trained(
            each(self.parameters, *(other.parameters for other in others)),
            jax.tree.map_with_path(in_state, self.opt_state),
            {c: each(own, *(x.counts[c] for x in others)) for c, own in self.counts.items()},
        )


def update(
    method: Method, state: State, batch: Any, guarded: bool, excused: bool
) -> tuple[State, dict[str, Any], Guard | None]:
    """With `excused`, the guard passes any loss if the optimiser skips such steps itself."""
    objective = Objective(method, state, batch)
    parts, unfrozen = objective.parts, objective.parts.unfrozen()
    optimiser = Update(method.optimiser, objective.stand_ins(), unfrozen)
    entries = _sparse_entries(objective, optimiser) if state.sparse else objective.whole
    owners = optimiser.owners() if entries.rows else {}
    counts = read_counts(state.counts, state.moments.value)
    whole = _Trained(objective.parameters, state.opt_state, counts)

    old = whole.map(entries.take, owners)
    if entries.rows:
        outcome, gradients = objective.differentiate(entries, old.parameters)
    else:
        outcome, gradients = objective.whole_gradient()
    present = {path: entries.take(path, x) for path, x in unfrozen.items() if path in gradients}
    if state.sparse:
        present |= entries.used(gradients, present)
    arguments = objective.arguments(outcome, gradients, old.opt_state, old.parameters)
    updates, opt_state, counts = optimiser(arguments, present, old.counts)
    _check_same_arrays(old.opt_state, opt_state)
    if method.rates:
        rates = rate_factors(parts.plain, method.rates)
        rates = {
            path: entries.take(path, rates[path]) for path in updates if (rates[path] != 1).any()
        }
        updates = scaled(updates, rates)
    stepped = {
        path: _unless(present.get(path), optax.apply_updates(x, updates[path]), x)
        for path, x in old.parameters.items()
    }

    plain = by_path(parts.plain)
    before = {path: plain[path] for path in objective.statistics}
    statistics = {
        path: _unless(unfrozen.get(path), x, before[path])
        for path, x in zip(objective.statistics, outcome.statistics, strict=True)
    }

    guard, loss = None, outcome.value
    if excused:
        poison = {path: jnp.full_like(x, jnp.nan) for path, x in gradients.items()}
        arguments = objective.arguments(outcome, poison, old.opt_state, old.parameters)
        loss = jnp.where(_is_unharmed(optimiser(arguments, present, old.counts)), 0, loss)
    if guarded:
        floats = {p: x for p, x in statistics.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        guard = _guard(loss, {**old.parameters, **before}, stepped | floats, bool(entries.rows))
    keep = functools.partial(_unless, guard.finite if guard and guard.holds else None)

    put = lambda path, whole, new, old: entries.put(path, whole, keep(new, old))
    new = whole.map(put, owners, _Trained(stepped, opt_state, counts), old)
    statistics = {path: keep(x, before[path]) for path, x in statistics.items()}
    state = state._replace(
        steps=keep(state.steps + 1, state.steps),
        model=parts.with_leaves(state.model, {**statistics, **new.parameters}),
        opt_state=new.opt_state,
        counts=stored_counts(new.counts, parts.parameters),
    )
    return state, {"loss": outcome.value, **outcome.metrics}, guard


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


def _is_unharmed(stepped: Stepped) -> Bool[Array, ""]:
    floats = filter(
        eqx.is_inexact_array, [*stepped.updates.values(), *jax.tree.leaves(stepped.state)]
    )
    return ~functools.reduce(jnp.logical_or, (jnp.isnan(x).any() for x in floats), jnp.array(False))


def _guard(
    loss: Array, old: Mapping[Path, Array], new: Mapping[Path, Array], in_place: bool
) -> Guard:
    def stays_finite() -> Bool[Array, ""]:
        # A mask may be infinite from the start.
        checks = (jnp.isfinite(x) | ~jnp.isfinite(old[path]) for path, x in new.items())
        return functools.reduce(jnp.logical_and, map(jnp.all, checks), jnp.isfinite(loss))

    if in_place or sum(x.size for x in new.values()) <= _MOST_HELD:
        return Guard(stays_finite(), holds=True)
    # A sum is the quickest pass. It goes by layer first, which can move into a loop.
    total = sum(
        (
            x.sum(range(1, x.ndim), dtype=jnp.promote_types(x.dtype, jnp.float32)).sum()
            for x in new.values()
        ),
        loss,
    )
    return Guard(
        jax.lax.cond(jnp.isfinite(total), lambda: jnp.array(True), stays_finite), holds=False
    )


def _unless(chosen: Any, new: Any, old: Any) -> Any:
    return new if chosen is None or new is old else choose(chosen, new, old)
