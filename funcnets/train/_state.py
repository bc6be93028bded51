"""What a trainer holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..loops import Stack
from ..tree import outline, show_path
from ._entries import Entries
from ._levels import Level, Levels, Path, by_path, rebuild, survey
from ._optimiser import only_present, start
from ._vectorise import Count
from ._view import Axes, Axis, Layers, Shell, is_layers


class State(NamedTuple):
    steps: Int[Array, ""]
    key: PRNGKeyArray | None
    model: PyTree
    opt_state: optax.OptState
    entries: PyTree  # shaped like the model, with each bank entry's own step counts


def start_optimiser(
    optimiser: optax.GradientTransformation, parameters: PyTree
) -> tuple[optax.OptState, PyTree]:
    """The optimiser's state, and the bank entries' copies of what in it belongs to no parameter."""
    is_number = lambda x: type(x) in (bool, int, float)
    state = jax.tree.map(
        lambda x: jnp.asarray(x) if is_number(x) else x, start(optimiser, parameters)
    )
    if not survey(parameters)[1]:
        return state, None
    names = _count_names(optimiser, parameters)
    counts = {_name(path): x for path, x in jax.tree.leaves_with_path(state)}
    return state, _copies(parameters, {name: counts[name] for name in names}, ())


class Memory:
    """The optimiser's state for one step: that of the entries used, each with its own counts."""

    def __init__(self, state: State, entries: Entries):
        self.state, self.entries = state, entries
        self.banks = {group[-1].path: group[-1] for group in entries.groups}
        around = survey(state.opt_state)[0]
        self.levels = {path: tuple(map(self._in_model, around[path])) for path in around}
        self.counts = dict(zip(entries.groups, _own_counts(state.entries), strict=True))
        self.names = next(iter(self.counts.values()), {}).keys()
        self.groups = {self._axes(group): group for group in self.counts if entries.takes(group)}
        self.before: dict[Path, Any] = {}

    def axis(self, level: Level) -> Axis:
        return self.entries.axis(self._in_model(level))

    def owners(self, path: Path) -> list[Axes] | None:
        """For a count in the `(updates, state)` that an optimiser returns, who has their own."""
        return list(self.groups) if path[0].idx == 1 and _name(path[1:]) in self.names else None

    def take(self) -> PyTree:
        entries = self.entries

        def take(path: Path, x: Any) -> Any:
            if (name := _name(path)) in self.names:
                own = {a: entries.take(self.counts[g][name], g) for a, g in self.groups.items()}
                self.before[path] = Count(x, own)
                return self.before[path]
            if not eqx.is_array(x):
                return x
            rows = entries.take(x, levels := self.levels[path])
            if not entries.takes(levels):
                return rows
            self.before[path] = rows
            return only_present(rows, entries.present(levels)) if levels else rows

        return jax.tree.map_with_path(take, self.state.opt_state)

    def put(self, opt_state: PyTree, keep: Callable[..., Array]) -> tuple[PyTree, PyTree]:
        """The whole state and counts. `keep(layers, new, old)` says what stays of a change."""
        entries, after = self.entries, by_path(opt_state)
        counts = {group: dict(own) for group, own in self.counts.items()}
        arrays = {path for path, x in after.items() if isinstance(x, Count) or eqx.is_array(x)}
        if changed := arrays ^ self.before.keys():
            raise TypeError(
                f"The optimiser's `update` adds or drops {show_path('state', changed.pop())}. A "
                "compiled step needs `init` to return every array that the state will hold."
            )

        def put(whole: Array, new: Array, old: Array, levels: Levels) -> Array:
            return entries.put(whole, keep(entries.present(levels), new, old), levels)

        def leaf(path: Path, x: Any) -> Any:
            new, old = after.get(path), self.before.get(path)
            if not (isinstance(new, Count) and isinstance(old, Count)):
                return x if old is None else put(x, new, old, self.levels[path])  # pyright: ignore
            for axes, group in self.groups.items():
                own, name = counts[group], _name(path)
                own[name] = put(own[name], new.own[axes], old.own[axes], group)
            return keep(None, new.array, x)

        opt_state = jax.tree.map_with_path(leaf, self.state.opt_state)
        flat = jax.tree.leaves(list(counts.values()))
        return opt_state, jax.tree.unflatten(jax.tree.structure(self.state.entries), flat)

    def _axes(self, group: Levels) -> Axes:
        return tuple(map(self.entries.axis, group))

    def _in_model(self, level: Level) -> Level:
        """For a bank in a copy of the model within some larger tree, the model's own."""
        if not level.in_bank:
            return level
        for i in range(len(level.path) + 1):
            if level.path[i:] in self.banks:
                return self.banks[level.path[i:]]
        raise ValueError(
            f"The optimiser treats the layers around the bank at {show_path('state', level.path)} "
            "unalike. Use `fn.freeze` or `fn.per_layer(optimiser, rates=...)` to single out layers."
        )


def _name(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _own_counts(entries: PyTree) -> list[dict[str, Array]]:
    """Each bank group's counts, in the order of `survey`."""
    found = []

    def on_stack(level: Level, stack: Stack[Any]) -> None:
        found.extend([stack._layers["counts"]] if level.in_bank else [])
        found.extend(_own_counts(stack._layers["inner"] if level.in_bank else stack._layers))

    rebuild(entries, lambda *_: None, on_stack)
    return found


def _copies(tree: PyTree, counts: dict[str, Array], sizes: tuple[int, ...]) -> PyTree:
    def on_stack(level: Level, stack: Stack[Any]) -> Stack[Any]:
        own = (*sizes, level.size)
        inner = _copies(stack._layers, counts, own)
        if not level.in_bank:
            return stack._with(inner)
        copies = {name: jnp.broadcast_to(x, own + x.shape) for name, x in counts.items()}
        return stack._with({"counts": copies, "inner": inner})

    return rebuild(tree, lambda *_: None, on_stack)


def _count_names(optimiser: optax.GradientTransformation, parameters: PyTree) -> list[str]:
    """With each parameter in a list, what lies in no list of the state belongs to no parameter."""
    depths = {path: len(levels) for path, levels in survey(parameters)[0].items()}

    def outside_lists(copies: int) -> dict[str, Any]:
        def listed(path: Path, x: Array) -> Layers:
            one = jnp.zeros(x.shape[depths[path] :], x.dtype)
            return Layers([one] * copies, Shell(Axis(None, copies, False), None, False, path[-1]))

        state = eqx.filter_eval_shape(
            lambda: optimiser.init(jax.tree.map_with_path(listed, parameters))
        )
        leaves = jax.tree.leaves_with_path(state, is_layers)
        is_count = lambda x: isinstance(x, (jax.ShapeDtypeStruct, bool, int, float))
        return {_name(path): x for path, x in leaves if is_count(x)}

    if (counts := outside_lists(1)) != outside_lists(2):
        raise ValueError(
            "This optimiser keeps one state for all parameters together, as `optax.flatten` does, "
            f"so the entries of a bank cannot each have their own: {outline(counts)!r:.200}. Use "
            "one whose state is shaped like the parameters."
        )
    return list(counts)
