"""Runs a plan on the stored arrays: each node once, under `vmap` over its rows."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ...tracing import as_array
from ...tree import choose, stack_arrays
from ._graph import ALL, Node, Operand, Reducer
from ._plan import Output, Plan

Present = Mapping[int, Bool[Array | np.ndarray, "*layers"]]  # by parameter, the rows that count
OwnCounts = Mapping[int, Mapping[int, Int[Array, "*layers"]]]  # by parameter, then by input leaf


class Evaluation:
    """A plan on stored arrays: the leaves of its arguments.

    Rows that are not `present` count for nothing in a reduction. Whatever follows from a count is
    computed again for each parameter that has its own.
    """

    def __init__(self, plan: Plan, leaves: Sequence[Any], present: Present, counts: OwnCounts):
        self.plan, self.leaves, self.present, self.counts = plan, leaves, present, counts
        self._results: dict[Node, list[Any]] = {}
        self._own_results: dict[tuple[Node, int], list[Any]] = {}
        self._from_counts: set[Node] = set()
        count_leaves = {leaf for own in counts.values() for leaf in own}
        for node in plan.nodes:
            self._results[node] = self._compute(node)
            if isinstance(node.run, int):
                follows = node.run in count_leaves
            else:
                is_shared = not (node.has_rows or node.owner is not None)
                is_shared = is_shared and not isinstance(node.run, Reducer)
                is_shared = is_shared and all(x.rows is None for x in node.operands)
                follows = is_shared and any(x.node in self._from_counts for x in node.operands)
            self._from_counts.update([node] * follows)

    def array(self, output: Output, sizes: tuple[int, ...]) -> Array:
        """An output, with leading axes of these sizes."""
        first, n = next(filter(None, output.items)), math.prod(sizes)
        own_rows = output.owner_rows or range(len(output.items))
        if not sizes and not first.value.node.has_rows and not output.owner_rows:
            return as_array(self._whole(Operand(first.value.node, first.value.out), output.owner))
        if source := self.plan.source(output):
            x = self._in_rows(source, n, output.owner, output.owner_rows, None)
            return x.reshape(sizes + first.shape) if len(sizes) != 1 else x
        rows_by_source = collections.defaultdict(list)
        for row, item in enumerate(output.items):
            rows_by_source[item and Operand(item.value.node, item.value.out)].append(row)

        def piece(source: Operand | None, rows: list[int]) -> Array:
            if source is None:
                return jnp.zeros((len(rows), *first.shape), first.dtype)
            reads = [item.value.row or 0 for row in rows if (item := output.items[row])]
            return self._in_rows(
                source, len(rows), output.owner, [own_rows[i] for i in rows], reads
            )

        pieces = [piece(*pair) for pair in rows_by_source.items()]
        order = np.argsort([row for rows in rows_by_source.values() for row in rows])
        return _at(stack_arrays(pieces, jnp.concatenate), order).reshape(sizes + first.shape)

    def _compute(self, node: Node) -> list[Any]:
        run, operands = node.run, node.operands
        is_aligned = node in self.plan.aligned
        reads = None if is_aligned else dict(sorted(self.plan.graph.rows[node].items()))
        if isinstance(run, int):
            return [self._input(run, node, reads)]
        if isinstance(run, Reducer):
            terms = (run.reduce(self._term(x, run.neutral)) for x in operands)
            return [functools.reduce(run.combine, terms)]
        if not any(x.node.has_rows and x.rows is None for x in operands):
            one = lambda x: self._take(x, x.rows)[0] if x.rows else self._whole(x, node.owner)
            return run(*map(one, operands))
        args, axes = [], []
        for k, x in enumerate(operands):
            if x.node.has_rows:
                args.append(self._take(x, reads and [own[k] for own in reads.values()]))
            elif self._is_own(x, node.owner):
                args.append(_at(self._whole(x, node.owner), reads))
            else:
                args.append(self._whole(x, None))
            axes.append(0 if x.node.has_rows or self._is_own(x, node.owner) else None)
        return jax.vmap(run, axes)(*args)

    def _input(self, leaf: int, node: Node, reads: Mapping[int, Any] | None) -> Any:
        if not node.has_rows:
            return self.leaves[leaf]
        x = _merged(self.leaves[leaf], len(self.plan.first_slots[leaf].sizes))
        return _at(x, reads and [stored or 0 for (stored,) in reads.values()])

    def _term(self, term: Operand, neutral: Any) -> Array:
        if term.rows is None:
            return as_array(self._whole(term, None))
        node, rows = term.node, None if term.rows == ALL else term.rows
        x = self._take(term, rows)
        if node.owner is None or node.owner not in self.present:
            return x
        if rows is None and node not in self.plan.aligned:
            rows = sorted(self.plan.graph.rows[node])
        return choose(_at(self.present[node.owner].ravel(), rows), x, neutral)

    def _take(self, operand: Operand, rows: Any) -> Array:
        """Some rows of a node, or with None all that it has."""
        if rows is not None and operand.node not in self.plan.aligned:
            rows = np.searchsorted(sorted(self.plan.graph.rows[operand.node]), rows)
        return _at(self._results[operand.node][operand.out], rows)

    def _in_rows(self, x: Operand, n: int, owner: int | None, own_rows: Any, reads: Any) -> Array:
        """`n` rows for an owner: those that it `reads` of the node, or the node's one value."""
        if x.node.has_rows:
            return self._take(x, reads)
        value = as_array(self._whole(x, owner))
        if self._is_own(x, owner) and self.plan.view.sizes[owner or 0]:
            return _at(value, own_rows)
        return jnp.broadcast_to(value[None], (n, *value.shape))

    def _is_own(self, operand: Operand, owner: int | None) -> bool:
        return owner in self.counts and operand.node in self._from_counts

    def _whole(self, operand: Operand, owner: int | None) -> Any:
        """A node that has no rows. If it is the owner's own, it has the owner's rows."""
        node = operand.node
        if owner is None or not self._is_own(operand, owner):
            return self._results[node][operand.out]
        if (node, owner) not in self._own_results:
            self._own_results[node, owner] = self._compute_own(node, owner)
        return self._own_results[node, owner][operand.out]

    def _compute_own(self, node: Node, owner: int) -> list[Any]:
        counts, run = self.counts[owner], node.run
        like = next(iter(counts.values()))
        if isinstance(run, int):
            count = counts[run] if run in counts else jnp.broadcast_to(self.leaves[run], like.shape)
            return [_merged(count, like.ndim) if like.ndim else count]
        assert not isinstance(run, Reducer)
        axes = [0 if self._is_own(x, owner) else None for x in node.operands]
        return (jax.vmap(run, axes) if like.ndim else run)(
            *(self._whole(x, owner) for x in node.operands)
        )


def _merged(x: Any, depth: int) -> Array:
    """With its `depth` leading axes as one."""
    return x if depth == 1 else x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])


def _at(x: Any, rows: Iterable[int] | None) -> Any:
    if rows is None:
        return x
    index = np.fromiter(rows, np.int32)
    if (np.diff(index) != 1).any():
        return x[index]
    return x if len(index) == len(x) else x[index[0] : index[-1] + 1]
