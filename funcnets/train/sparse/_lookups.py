"""Follows a bank's arrays through a traced loss, to where entries are looked up in them.

The gradient of `bank[id]` is as large as the bank, and zero but for one row. To differentiate with
respect to that row alone, the loss is evaluated with a `Table` for each of the bank's arrays, which
holds the `full` array beside a `part` of its rows. A lookup reads the part:

    loss(w, i) = w[i].sum()     runs as     part[place(i)].sum(), where part = w[rows]

A `Reader` does this twice. Without `place`, it only notes the indices that it has `found`, from
which the caller picks the rows. With `place`, it reads them. It holds that:

- The values are the loss's own, whatever is recognised. An equation with no rule here, or whose
  rule returns None, gets the full array.
- If the loss's value then depends on a full array, the caller takes all the rows of that bank. So
  an unknown primitive costs time, and never a gradient.
- An index that is out of range stays so, and reads NaN.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ...containers import Level, Levels
from ...tracing import (
    Arrays,
    Equation,
    Jaxpr,
    as_array,
    bind,
    interpret,
    operation_of,
    plain_loop_in,
    scan_sizes,
    sections,
    trace,
)
from ...tree import TAKE

Index = Int[Array, "..."]
Found = tuple[Levels, tuple[Index, ...]]  # down to a bank, and indices on each that broadcast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A parameter of a bank. Lookups read `part`, and every other use reads `full`."""

    full: Array
    part: Array
    taken: tuple[Index, ...]  # the indices so far, where the bank is inside a stack or another
    levels: Levels = dataclasses.field(metadata={"static": True})

    @property
    def level(self) -> Level:
        return self.levels[len(self.taken)]


Readable = Table | Array


class Reader:
    """Evaluates a jaxpr on Tables. `place` gives the row of `part` for a row of `full`."""

    def __init__(self, place: Callable[[Level, Index], Index] | None):
        self.place = place
        self.found: list[Found] = []  # only without `place`

    def __call__(self, jaxpr: Jaxpr, args: Sequence[object]) -> list[Array]:
        return list(map(_full, interpret(jaxpr, args, self._equation)))

    def _equation(self, eqn: Equation, *args: Readable) -> Sequence[Readable]:
        has_table = any(isinstance(x, Table) for x in args)
        rule = _RULES.get(operation_of(eqn).name) if has_table else None
        outs = rule and rule(self, eqn, *args)
        return (
            bind(eqn, *(_full(x) if isinstance(x, Table) else x for x in args))
            if outs is None
            else outs
        )

    def _gather(self, eqn: Equation, table: Table, indices: Array) -> Sequence[Readable] | None:
        numbers, index = eqn.params["dimension_numbers"], as_array(indices)[..., 0]
        taken = (*table.taken, index)
        last = len(taken) == len(table.levels)
        if not (
            numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
            and not numbers.operand_batching_dims
            and eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
            and (last or (not index.ndim and eqn.params["slice_sizes"][1:] == table.full.shape[1:]))
        ):
            return None
        if table.level.in_bank and self.place:
            index = self.place(table.level, index)
        elif table.level.in_bank:
            alike = (jnp.reshape(i, i.shape or (1,) * index.ndim) for i in taken)
            self.found.append((table.levels[: len(taken)], tuple(alike)))
        if last:
            return bind(eqn, table.part, index[..., None])
        part = table.part.at[index].get(mode="fill", wrap_negative_indices=False)
        return [Table(bind(eqn, table.full, indices)[0], part, taken, table.levels)]

    def _jit(self, eqn: Equation, *args: Readable) -> Sequence[Readable]:
        before = len(self.found)
        outs = interpret(eqn.params["jaxpr"], args, self._equation)
        if eqn.params["name"] == TAKE:  # one index for all the arrays
            self.found[before:] = dict(self.found[before:]).items()
        return outs

    def _custom_jvp(self, eqn: Equation, *args: Readable) -> Sequence[Readable] | None:
        """The rule for a loop's shared weights only saves time. Any other must be kept."""
        loop = plain_loop_in(eqn)
        return loop and interpret(loop, args, self._equation)

    def _checkpoint(self, eqn: Equation, *args: Readable) -> list[Any]:
        params = operation_of(eqn).params
        run = lambda args: self(params["jaxpr"], args)
        if not self.place:
            return run(args)
        prevent_cse = params["prevent_cse"] is not False
        return jax.checkpoint(run, policy=params["policy"], prevent_cse=prevent_cse)(args)

    def _cond(self, eqn: Equation, chosen: Array, *args: Readable) -> Sequence[Readable] | None:
        if eqn.params.get("branches_platforms"):
            return None
        branches = eqn.params["branches"]
        for k, branch in enumerate(() if self.place else branches):
            (inner := Reader(None))(branch, args)
            for levels, (*outer, index) in inner.found:
                self.found.append(
                    (levels, (*outer, jnp.where(chosen == k, index, levels[-1].size)))
                )
        return jax.lax.switch(chosen, [lambda b=b: Reader(self.place)(b, args) for b in branches])

    def _scan(self, eqn: Equation, *args: Readable) -> list[Readable] | None:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        if not length:
            return None
        consts, init, stacked = sections(args, *scan_sizes(eqn))
        init = list(map(_full, init))
        # A scan over a stack leaves the banks in its layers as Tables.
        tables = [x if isinstance(x, Table) and not x.level.in_bank else None for x in stacked]
        pairs = zip(tables, stacked, strict=True)
        xs = jnp.arange(length), [(t.full, t.part) if t else _full(x) for t, x in pairs]
        where: list[Levels] = []

        def step(carry: Arrays, x: PyTree) -> tuple[Arrays, tuple[Arrays, PyTree]]:
            i, rows = x
            pairs = zip(tables, rows, strict=True)
            own = [
                Table(*row, taken=(*t.taken, i), levels=t.levels) if t else row for t, row in pairs
            ]
            reader = Reader(self.place)
            carry, ys = sections(reader(body, [*consts, *carry, *own]), len(init))
            where[:] = [levels for levels, _ in reader.found]
            return carry, (ys, [indices for _, indices in reader.found])

        def indices_of(carry: Arrays, x: PyTree) -> tuple[Arrays, None]:
            _, (_, found) = step(carry, x)
            return jax.tree.leaves(found), None

        options = {name: eqn.params[name] for name in ("reverse", "unroll")}
        carry, (ys, found) = jax.lax.scan(step, init, xs, **options)
        if found:
            # An index that is the same in every step counts once, and needs no loop.
            first = jax.tree.leaves((init, x := jax.tree.map(lambda a: a[0], xs)))
            program, held, _ = trace(indices_of, init, x)
            varies = program.reached([False] * len(held) + [True] * len(first))
            each = zip(varies, jax.tree.leaves(found), program(*held, *first), strict=True)
            indices = [every if varying else one[None] for varying, every, one in each]
            self.found += zip(where, jax.tree.structure(found).unflatten(indices), strict=True)
        return [*carry, *ys]


_RULES: dict[str, Callable[..., Sequence[Readable] | None]] = {
    "gather": Reader._gather,
    "jit": Reader._jit,
    "custom_jvp_call": Reader._custom_jvp,
    "remat2": Reader._checkpoint,
    "cond": Reader._cond,
    "scan": Reader._scan,
}


def _full(x: object) -> Array:
    return x.full if isinstance(x, Table) else as_array(x)
