"""An Optax optimiser on a model with stacks and banks, as on its lists and dicts."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PyTree

from ..containers.bank import Bank
from ..containers.roll import Rolled
from ..containers.stack import Stack
from ..tree import KeyPath, by_path, choose, fingerprint, show_path, stack_arrays
from ._counts import Counts, MomentTree, find_moments
from ._sample import NeedsEveryLayer, SampleGuard
from .graph import Evaluation, Node, Output, Plan, Traced
from .view import SAMPLE_SIZES, Column, Sampled, Slot, View, has_layers

Unfrozen = Mapping[KeyPath, Bool[np.ndarray, "*layers"]]  # for the arrays that are partly frozen


class Arguments(NamedTuple):
    """Those of `optimiser.update`."""

    gradients: PyTree
    state: optax.OptState
    parameters: PyTree
    extra: Mapping[str, Any]


class Stepped(NamedTuple):
    updates: dict[KeyPath, Array]
    state: optax.OptState
    counts: Counts


def first_state(
    optimiser: optax.GradientTransformation, parameters: PyTree, unfrozen: Unfrozen
) -> tuple[optax.OptState, tuple[MomentTree, ...]]:
    """The optimiser's first state, and where in it the moments and their counts are."""

    def plan_of(init: Callable[..., object], view: View, nodes: dict[Hashable, Node]) -> Plan:
        plan = Plan(functools.partial(_initial_state, init), parameters, view, nodes)
        columns = jax.tree.leaves(_folded(plan))
        plan.outputs = [Output(x.items, x.sizes) for x in columns if isinstance(x.first(), Traced)]
        return plan

    if not has_layers(parameters):
        state = _initial_state(optimiser.init, parameters)
        return state, find_moments(View(parameters, {}), state)
    plan = _planned(optimiser.init, parameters, unfrozen, plan_of)
    run, outputs = Evaluation(plan, jax.tree.leaves(parameters), {}, {}), iter(plan.outputs)

    def leaf(column: Column) -> Any:
        is_array = isinstance(column.first(), Traced)
        return run.array(next(outputs), column.sizes) if is_array else column.first()

    return jax.tree.map(leaf, _folded(plan)), find_moments(plan.view, plan.result)


def _initial_state(init: Callable[..., object], parameters: PyTree) -> optax.OptState:
    state = init(parameters)
    is_lookahead = lambda x: isinstance(x, optax.LookaheadState)
    if any(map(is_lookahead, jax.tree.leaves(state, is_lookahead))):
        raise TypeError(
            "`optax.lookahead` needs two copies of the model as its parameters. Keep the slow one "
            "in the optimiser's state instead, as under 'Lookahead' in docs/optimisers.md."
        )
    return jax.tree.map(lambda x: jnp.asarray(x) if type(x) in (bool, int, float) else x, state)


def _folded(plan: Plan) -> PyTree:
    """The state that `init` gave, with each copy of the parameters stacked."""
    describe = lambda x: (x.shape, x.dtype) if isinstance(x, Traced) else fingerprint(x)
    state = plan.view.map_copies(lambda _, copy: plan.view.fold(copy, describe), plan.result)
    return jax.tree.map(lambda x: x if isinstance(x, Column) else Column([x], ()), state)


class Update:
    """`optimiser.update`, traced on arguments like these. Functions among the extras stay fixed."""

    def __init__(
        self, optimiser: optax.GradientTransformation, like: Arguments, unfrozen: Unfrozen
    ):
        self._optimiser, self._unfrozen = optimiser, unfrozen
        self._functions = {name: x for name, x in like.extra.items() if is_function(x)}
        self._like = self._without_functions(like)
        # By path, the numbers that these have among the leaves of all the arguments.
        self._gradients = {path: i for i, path in enumerate(by_path(like.gradients))}
        self._state = {path: i for i, path in enumerate(by_path(like.state), len(self._gradients))}

    def treats_alike(self, paths: set[KeyPath]) -> bool:
        """Whether these parameters may come with only some of their rows."""
        plan = self._plan
        extra = {name: x for name, x in plan.shown.extra.items() if name != "grad"}
        owners = {x.place.parameter for x in jax.tree.leaves(extra) if x.place}
        return (plan.singled_out | owners).isdisjoint(self._numbers(paths))

    def pools(self, paths: set[KeyPath]) -> bool:
        """Whether the state holds arrays for these parameters that are not shaped like them."""
        pooled = self._plan.reads(self._numbers(paths))
        shared = (x.items[0] for x in self._plan.outputs if x.owner is None)
        return any(x and x.shape and x.value.node in pooled for x in shared)

    def owners(self) -> dict[KeyPath, KeyPath]:
        """For the arrays of the state that belong to a parameter, that parameter's path."""
        slots = (x for x in jax.tree.leaves(self._plan.shown.state) if x.place)
        by_leaf = {x.leaf: self._plan.view.paths[x.place.parameter] for x in slots}
        return {path: by_leaf[i] for path, i in self._state.items() if i in by_leaf}

    def __call__(
        self, arguments: Arguments, present: Mapping[KeyPath, Any], counts: Counts
    ) -> Stepped:
        """Rows that are not `present` count for nothing, and keep their state and their counts."""
        if not counts and not has_layers(arguments.gradients):
            updates, state = self._call(self._optimiser.update, arguments, {})
            return Stepped(by_path(updates), state, counts)
        plan = self._plan
        number = {path: i for i, path in enumerate(plan.view.paths)}
        own_counts: dict[int, dict[int, Array]] = collections.defaultdict(dict)
        for count, arrays in counts.items():
            for path, array in arrays.items():
                own_counts[number[path]][self._state[count]] = array
        leaves = jax.tree.leaves(self._without_functions(arguments))
        run = Evaluation(plan, leaves, {number[path]: x for path, x in present.items()}, own_counts)
        # The outputs are the arrays of the gradients and the state, which come first.
        outputs = dict(zip(sorted(plan.first_slots), plan.outputs, strict=False))

        def new(leaf: int) -> Array:
            if leaf not in outputs:  # no array, or one of an empty stack
                return leaves[leaf]
            return run.array(outputs[leaf], leaves[leaf].shape[: len(outputs[leaf].sizes)])

        def kept(output: Output | None, new: Array, old: Array) -> Array:
            if not output or output.owner is None or output.owner not in run.present:
                return new
            rows = run.present[output.owner]
            if output.owner_rows:
                is_shown = np.array([item is not None for item in output.items])
                rows = (rows.ravel()[np.array(output.owner_rows)] & is_shown).reshape(output.sizes)
            return choose(rows, new, old)

        def new_count(count: KeyPath, path: KeyPath, old: Array) -> Array:
            output = outputs[self._state[count]]._replace(owner=number[path])
            return kept(output, run.array(output, old.shape), old)

        state = [kept(outputs.get(i), new(i), leaves[i]) for i in self._state.values()]
        return Stepped(
            {path: new(i) for path, i in self._gradients.items()},
            jax.tree.unflatten(jax.tree.structure(arguments.state), state),
            {c: {p: new_count(c, p, x) for p, x in own.items()} for c, own in counts.items()},
        )

    @functools.cached_property
    def _plan(self) -> Plan:
        return _planned(self._optimiser.update, self._like.gradients, self._unfrozen, self._plan_of)

    def _plan_of(
        self, update: Callable[..., object], view: View, nodes: dict[Hashable, Node]
    ) -> Plan:
        functions = {name: self._on_lists(f, view) for name, f in self._functions.items()}
        plan = Plan(lambda shown: self._call(update, shown, functions), self._like, view, nodes)
        slots, items = (
            by_path((plan.shown.gradients, plan.shown.state)),
            by_path(tuple(plan.result)),
        )
        arrays = {path for path, x in slots.items() if x.leaf in plan.first_slots}
        returned = {path for path, x in items.items() if isinstance(x, Traced)}
        if changed := arrays ^ returned:
            raise changed_state(changed.pop()[1:])
        rows = collections.defaultdict(list)
        for path in arrays:
            rows[slots[path].leaf].append((slots[path], items[path]))
        leaves = jax.tree.leaves(self._like)
        plan.outputs = [_output(rows[i], leaves[i].shape, view) for i in sorted(rows)]
        return plan

    def _call(self, update: Any, arguments: Arguments, functions: Mapping[str, Any]) -> Any:
        # MultiSteps passes extra arguments on, though its type does not say so.
        takes_extra = isinstance(self._optimiser, optax.GradientTransformationExtraArgs)
        takes_extra |= isinstance(getattr(update, "__self__", None), optax.MultiSteps)
        extra = {**arguments.extra, **functions} if takes_extra else {}
        while True:
            try:
                return update(arguments.gradients, arguments.state, arguments.parameters, **extra)
            except TypeError as error:
                # SAM refuses those that it does not use, and no signature shows that in a chain.
                refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                if not refused or refused[1] not in extra:
                    raise
                del extra[refused[1]]

    def _on_lists(self, f: Callable[..., object], view: View) -> Callable[..., object]:
        """A function of the stored parameters, such as the loss, as one of the plain ones."""

        @functools.wraps(f)
        def call(plain: PyTree, *args: object, **kwargs: object) -> object:
            if view.shortened:
                raise NeedsEveryLayer
            out = f(_restacked(plain, view, self._like.parameters), *args, **kwargs)
            if eqx.is_array(out):
                return out
            gradients = jax.tree.leaves(out)
            return jax.tree.map(lambda x: _row(gradients[x.leaf], x), view.show(out))

        return call

    def _without_functions(self, arguments: Arguments) -> Arguments:
        extra = {name: x for name, x in arguments.extra.items() if name not in self._functions}
        return arguments._replace(extra=extra)

    def _numbers(self, paths: set[KeyPath]) -> set[int]:
        return {i for i, path in enumerate(self._plan.view.paths) if path in paths}


def _planned(
    method: Callable[..., object],
    parameters: PyTree,
    unfrozen: Unfrozen,
    plan_of: Callable[[Callable[..., object], View, dict[Hashable, Node]], Plan],
) -> Plan:
    """The plan of an optimiser's `init` or `update`, traced on as few layers as is safe."""
    whole = View(parameters, unfrozen)
    guard, tried = SampleGuard(whole), [set()]
    for sampled in get_args(Sampled):
        views = [View(parameters, unfrozen, n, sampled) for n in SAMPLE_SIZES]
        if views[0].shortened in tried:
            continue
        tried.append(views[0].shortened)
        # An error may be the sample's fault. If not, the trace of all layers raises it again.
        with contextlib.suppress(Exception):
            guarded, nodes, plans = guard.guarded(method), {}, []
            for guard.sample in views:
                plans.append(plan_of(guarded, guard.sample, nodes))
            if plans[0].holds_for_all_layers(plans[1]):
                return plans[0]
    try:
        return plan_of(method, whole, {})
    except ValueError as error:
        if not any(repr(cls) in str(error) for cls in (Stack, Bank, Rolled)):
            error.add_note("The optimiser sees each stack as a list, and each bank as a dict.")
            raise
        raise TypeError(
            "The optimiser has a mask, labels or another tree with a Stack, a Bank or a rolled "
            "list in it. Its arrays have an axis too many, and show no index or name. Compute it "
            "from a function's argument, as in `mask=lambda model: jax.tree.map(lambda x: x.ndim "
            "> 1, model)`, or from `fn.unstack(fn.unfreeze(model))`."
        ) from None


def _output(rows: list[tuple[Slot, Traced]], shape: tuple[int, ...], view: View) -> Output:
    """What replaces a stored array of this shape, from what replaces each of its slots."""
    first = rows[0][0]
    n = math.prod(first.sizes)
    items: list[Traced | None] = [None] * n
    owner_rows = [0] * n
    for slot, item in rows:
        items[slot.row or 0], owner_rows[slot.row or 0] = item, (slot.place and slot.place.row) or 0
    if not first.place:
        return Output(items, shape[: len(first.sizes)])
    owner = first.place.parameter
    is_regrouped = first.sizes != view.sizes[owner]
    return Output(items, shape[: len(first.sizes)], owner, owner_rows if is_regrouped else None)


def _restacked(plain: PyTree, view: View, parameters: PyTree) -> PyTree:
    """The stored form of plain parameters. Frozen layers come from `parameters`."""
    given = collections.defaultdict(dict)
    for slot, x in zip(*map(jax.tree.leaves, (view.show(parameters), plain)), strict=True):
        given[slot.leaf][slot.row] = slot, x
    leaves, treedef = jax.tree.flatten(parameters)

    def stacked(old: Array, rows: dict[int | None, tuple[Slot, Array]]) -> Array:
        if None in rows or not rows:
            return rows[None][1] if rows else old
        sizes = next(iter(rows.values()))[0].sizes
        row = lambda i: rows[i][1] if i in rows else _row(old, Slot(0, i, sizes))
        return stack_arrays([row(i) for i in range(math.prod(sizes))]).reshape(old.shape)

    return treedef.unflatten(stacked(old, given[i]) for i, old in enumerate(leaves))


def _row(array: Array, slot: Slot) -> Array:
    return array if slot.row is None else array[np.unravel_index(slot.row, slot.sizes)]


def changed_state(path: KeyPath) -> TypeError:
    return TypeError(
        f"The optimiser's `update` adds or drops {show_path('state', path)}. A compiled step "
        "needs `init` to return every array that the state will hold."
    )


def is_function(x: object) -> bool:
    return callable(x) and not any(map(eqx.is_array, jax.tree.leaves(x)))
