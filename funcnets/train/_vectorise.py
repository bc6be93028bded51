"""Runs a function that is written for lists of layers on stacks.

The function is traced on two layers and on three. If both traces make the same graph, and it never
singles out a layer, then it is the graph for any number, and runs once on whole stacks. Otherwise
the function is traced on every layer, and only what all of them share is vectorised.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..loops import as_array, stack_arrays, trace
from ..tree import Skeleton, choose, fingerprint, split
from ._graph import Graph, Member, Node, Reducer, Value
from ._levels import Level, Path
from ._view import Axes, Axis, Layers, View, axis_by_size, restack, unstack

_SAMPLES = 2, 3
Task = tuple[Node, Member | None]  # a node, and whom to compute it for
Counts = Callable[[Path], Iterable[Axes] | None]


@dataclasses.dataclass(eq=False)
class Partly:
    """A parameter or gradient. Only the layers that are `present` take part in reductions."""

    array: Array
    present: Bool[Array, "*layers"] | None


@dataclasses.dataclass(eq=False)
class Count:
    """An argument or result that every bank entry has its own copy of, by the axes of its group."""

    array: Array
    own: dict[Axes, Array]


@dataclasses.dataclass(eq=False)
class _Column:
    """One leaf of the result, over all layers."""

    axes: Axes
    kind: Any
    values: list[Value]


class _Traced(NamedTuple):
    graph: Graph
    result: Skeleton
    kinds: list[tuple[Axes, Any]]
    roots: list[list[tuple[Task, int]]]  # for each array: one source for all layers, or one each


def over_layers(
    f: Callable[..., PyTree],
    args: Sequence[PyTree],
    axis_of: Callable[[Level], Axis] = axis_by_size,
    counts: Counts = lambda _: None,
) -> PyTree:
    """`f(view, *args)` with lists for Stacks, in the arguments and the result.

    For a leaf of the result that is a Count, `counts(path)` gives the groups that have their own.
    """
    errors = []
    for view in get_args(View):
        try:
            return _over_layers(f, args, axis_of, counts, view)
        except Exception as error:
            errors.append(error)
    # A mask that does not fit a view is a ValueError. Any other error tells more.
    raise next((error for error in errors if not isinstance(error, ValueError)), errors[0])


def _over_layers(f: Any, args: Any, axis_of: Any, counts: Any, view: View) -> PyTree:
    nodes: dict[Hashable, Node] = {}
    long: set[Axis] = set()

    def traced(n: int | None, chosen: Callable[[Axis], bool]) -> _Traced:
        def sample(axis: Axis) -> int | None:
            if axis.size > max(_SAMPLES) and chosen(axis):
                long.add(axis)
                return n

        show = lambda tree, leaf: unstack(tree, leaf, axis_of, sample, view)
        graph = Graph(nodes, lambda axis: sample(axis) or axis.size)
        return _trace(functools.partial(f, view), args, show, graph, counts)

    for chosen in (lambda _: True), (lambda axis: axis.in_bank):
        long.clear()
        try:
            small = traced(_SAMPLES[0], chosen)
            tasks = _tasks(small)
            if not long or _is_general(small, traced(_SAMPLES[1], chosen), tasks, long):
                break
        except Exception:
            if not long:
                raise
    else:
        tasks = _tasks(small := traced(None, lambda _: False))
    return _run(small, tasks)


def _trace(f: Callable[..., PyTree], args: Any, show: Any, graph: Graph, counts: Any) -> _Traced:
    inputs: list[Value] = []
    in_types = []

    def leaf(x: Any, axes: Axes, index: tuple[int, ...]) -> Any:
        array = x.array if isinstance(x, (Partly, Count)) else x
        if not eqx.is_array(array):
            return x
        member = Member(axes, index) if axes or isinstance(x, Partly) else None
        inputs.append(graph.input((id(x), axes), x, member, isinstance(x, Count)))
        in_types.append(_layer_type(jax.typeof(array), len(axes)))
        return _Input(len(inputs) - 1)

    shown = [show(arg, leaf) for arg in args]

    def flat(arrays: list[Array]) -> tuple[list[Array], Skeleton]:
        fill = lambda x: arrays[x.number] if isinstance(x, _Input) else x
        return split(f(*jax.tree.map(fill, shown)))

    program, consts, skeleton = trace(flat, in_types)
    consts = map(graph.constant, consts, program.in_types)
    values = graph.read(program.jaxpr, [*consts, *inputs])
    columns = (_Column((), t, [v]) for t, v in zip(program.out_types, values, strict=True))
    result = restack(skeleton.fill(columns), _join, _describe)
    kinds, roots = [], []

    def output(path: Path, x: Any) -> Any:
        def root(axes: Axes, values: list[Value]) -> _Input:
            kinds.append((axes, x.kind))
            roots.append(_sources(graph, axes, values))
            return _Input(len(roots) - 1)

        if not isinstance(x, _Column):
            return x
        groups, main = counts(path), root(x.axes, x.values)
        if groups is None:
            return main
        repeated = lambda axes: x.values * len(_indices(graph, axes))
        return Count(main, {axes: root(axes, repeated(axes)) for axes in groups})  # pyright: ignore

    leaves, treedef = jax.tree.flatten(jax.tree.map_with_path(output, result))
    return _Traced(graph, Skeleton(treedef, tuple(leaves)), kinds, roots)


@dataclasses.dataclass(frozen=True)
class _Input:
    number: int


def _layer_type(kind: Any, depth: int) -> Any:
    sharding = kind.sharding.update(spec=jax.P(*kind.sharding.spec[depth:]))
    return kind.update(shape=kind.shape[depth:], sharding=sharding)


def _join(layers: Layers, *leaves: Any) -> Any:
    first = leaves[0]
    if not isinstance(first, _Column):
        return first
    values = [value for column in leaves for value in column.values]
    return _Column((layers.shell.axis, *first.axes), first.kind, values)


def _describe(x: Any) -> Hashable:
    return (x.axes, x.kind.shape, x.kind.dtype) if isinstance(x, _Column) else fingerprint(x)


def _indices(graph: Graph, axes: Axes) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(graph.shown(axis)) for axis in axes)))


def _sources(graph: Graph, axes: Axes, values: list[Value]) -> list[tuple[Task, int]]:
    members = [Member(axes, index) for index in _indices(graph, axes)]
    node, out, _ = values[0]
    own = graph.is_whole(node) and [x.member for x in values] == members
    if axes and {x[:2] for x in values} == {(node, out)} and (own or node.axes is None):
        return [(_task(Value(node, out, None), Member(axes, None)), out)]
    return [(_task(x, member), x.out) for x, member in zip(values, members, strict=True)]


def _task(operand: Value, member: Member | None) -> Task:
    """What to compute for an operand, when its user is computed for `member`."""
    node = operand.node
    if node.axes is None:
        return node, member.entry() if member and node.counts else None
    return node, operand.member or member


def _tasks(traced: _Traced) -> dict[Task, list[Task]]:
    """Each task that the result needs, with those that it reads, in an order to run them in."""

    def reads(node: Node, member: Member | None) -> list[Task]:
        if member and member.at and (node.operands is None or traced.graph.is_whole(node)):
            return [(node, Member(member.axes, None))]
        return [_task(x, member) for x in node.operands or ()]

    roots = [_task(x, None) for x in traced.graph.effects]
    roots += [task for sources in traced.roots for task, _ in sources]
    todo: list[tuple[Task, list[Task] | None]] = [(task, None) for task in reversed(roots)]
    order: dict[Task, list[Task]] = {}
    while todo:
        task, needs = todo.pop()
        if needs is not None:
            order[task] = needs
        elif task not in order:
            needs = reads(*task)
            todo += [(task, needs), *((need, None) for need in reversed(needs))]
    return order


def _is_general(small: _Traced, large: _Traced, tasks: Iterable[Task], sampled: set[Axis]) -> bool:
    singled_out = (m.axes for _, m in tasks if m and m.at)
    listed = (axes for (axes, _), rs in zip(small.kinds, small.roots, strict=True) if len(rs) > 1)
    return (
        not (small.graph.effects or large.graph.effects)
        and all(map(sampled.isdisjoint, itertools.chain(singled_out, listed)))
        and (small.kinds, small.roots) == (large.kinds, large.roots)
        and fingerprint(small.result) == fingerprint(large.result)
    )


class _Result(NamedTuple):
    arrays: list[Any]
    depth: int  # how many leading axes of layers they have
    present: Any  # which of those layers take part in reductions; None for all


def _run(traced: _Traced, tasks: dict[Task, list[Task]]) -> PyTree:
    results: dict[Task, _Result] = {}
    for task, needs in tasks.items():
        results[task] = _compute(*task, needs, [results[need] for need in needs])

    def array(kind: tuple[Axes, Any], sources: list[tuple[Task, int]]) -> Array:
        sizes, shape = tuple(axis.size for axis in kind[0]), kind[1].shape
        arrays = [as_array(results[task].arrays[out]) for task, out in sources]
        if len(arrays) > 1:
            return stack_arrays(arrays).reshape(*sizes, *shape)
        missing = range(results[sources[0][0]].depth, len(sizes))
        return jnp.broadcast_to(jax.lax.expand_dims(arrays[0], missing), (*sizes, *shape))

    arrays = list(map(array, traced.kinds, traced.roots))

    def fill(x: Any) -> Any:
        if isinstance(x, Count):
            return Count(fill(x.array), {axes: fill(own) for axes, own in x.own.items()})
        return arrays[x.number] if isinstance(x, _Input) else x

    return traced.result.treedef.unflatten(map(fill, traced.result.leaves))


def _compute(node: Node, member: Member | None, needs: list[Task], got: list[_Result]) -> _Result:
    depth = len(member.axes) if member and member.at is None else 0
    if member and needs and needs[0][0] is node:  # one layer of a result for all
        one = lambda x: x if x is None else x[member.at]
        return _Result(list(map(one, got[0].arrays)), 0, one(got[0].present))
    if node.operands is None:
        source = node.run
        if isinstance(source, Count):
            return _Result([source.own[member.axes] if member else source.array], depth, None)
        if isinstance(source, Partly):
            return _Result([source.array], depth, source.present)
        return _Result([source], depth, None)
    args = [result.arrays[x.out] for x, result in zip(node.operands, got, strict=True)]
    if isinstance(reducer := node.run, Reducer):
        terms = (
            x if r.present is None else choose(r.present, x, reducer.neutral)
            for x, r in zip(map(as_array, args), got, strict=True)
        )
        return _Result([functools.reduce(reducer.combine, map(reducer.reduce, terms))], 0, None)
    run = node.run
    for level in reversed(range(depth)):
        run = jax.vmap(run, [0 if result.depth > level else None for result in got])
    masks = (r.present for r in got if r.present is not None and node.axes is not None)
    return _Result(run(*args), depth, next(masks, None))
