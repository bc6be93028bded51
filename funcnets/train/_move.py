"""Moves into a scan what is done to its stacked outputs, where that treats each layer by itself."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import Array

from ..loops import ARITHMETIC, as_array, bind, interpret, scan_sizes

_ELEMENTWISE = ARITHMETIC | {"and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge"}
_ELEMENTWISE |= {"is_finite", "log", "pow"}
# By name, the parameter that lists the axes that they drop, and the one that gives their shape.
_DROPS = {f"reduce_{name}": "axes" for name in ("sum", "max", "min", "and", "or")}
_DROPS["squeeze"] = "dimensions"
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_MOVABLE = {*_ELEMENTWISE, *_DROPS, *_SHAPES}


class Move:
    """Sorts a program's equations into those before one scan, inside it, and after it.

    `replaces` gives, for outputs, the input to write them over. `run` is the program, rearranged.
    """

    def __init__(
        self, jaxpr: Any, scan: JaxprEqn, replaces: Mapping[int, int], consumers: bool = True
    ):
        self.jaxpr, self.scan, self.length = jaxpr, scan, scan.params["length"]
        self.before, self.after, inside = [], [], set()
        by_layer, late = set(stacked_outputs(scan)), set(scan.outvars)
        for eqn in jaxpr.eqns:
            if waits_for := late.intersection(_variables(eqn.invars)):
                late.update(eqn.outvars)
                if consumers and waits_for <= by_layer.intersection(self._sliced(eqn) or ()):
                    by_layer.update(eqn.outvars)
                    inside.add(id(eqn))
                else:
                    self.after.append(eqn)
            elif eqn is not scan:
                self.before.append(eqn)
        # What feeds them, such as a decayed moment, is computed by layer too.
        self.inside, needed = [], set()
        for eqn in reversed(jaxpr.eqns):
            feeds = not needed.isdisjoint(eqn.outvars) and self._sliced(eqn) is not None
            if id(eqn) in inside or feeds:
                self.inside.insert(0, eqn)
                needed.update(self._sliced(eqn) or ())
        used = [*(v for eqn in self.after for v in eqn.invars), *jaxpr.outvars]
        leaving = dict.fromkeys(v for v in _variables(used) if v in by_layer)
        pairs = ((jaxpr.outvars[k], jaxpr.invars[j]) for k, j in replaces.items())
        alike = ((new, old) for new, old in pairs if _variables([new]) and new.aval == old.aval)
        self.overwrites = {new: old for new, old in alike if new in leaving}
        self.collected = [v for v in leaving if v not in self.overwrites]

    def run(self, *args: Array) -> list[Array]:
        values = _Values(zip(self.jaxpr.invars, args, strict=True))
        values.run(self.before)
        n_consts, n_carry = scan_sizes(self.scan)
        operands = values.read(self.scan.invars)

        def step(state: Any, i: Array) -> Any:
            carry, arrays = state
            row = lambda x: lax.dynamic_slice_in_dim(x, i, 1, allow_negative_indices=False)
            # Without the barrier, XLA copies whole arrays to keep these reads before the writes.
            pairs = zip(self.overwrites.values(), arrays, strict=True)
            rows = {v: lax.optimization_barrier(row(x)) for v, x in pairs}
            layer = lambda v: rows[v] if v in rows else row(values[v])
            xs = (layer(v)[0] for v in self.scan.invars[n_consts + n_carry :])
            body = [*operands[:n_consts], *carry, *xs]
            outs = list(map(as_array, interpret(self.scan.params["jaxpr"], body, bind)))
            rows.update(
                zip(stacked_outputs(self.scan), (y[None] for y in outs[n_carry:]), strict=True)
            )
            for eqn in self.inside:
                sliced = self._sliced(eqn) or ()
                own = (layer(v) if v in sliced else values.read([v])[0] for v in eqn.invars)
                rows.update(zip(eqn.outvars, bind(_for_one_layer(eqn), *own), strict=True))
            arrays = [
                lax.dynamic_update_slice_in_dim(x, rows[new], i, 0, allow_negative_indices=False)
                for x, new in zip(arrays, self.overwrites, strict=True)
            ]
            return (outs[:n_carry], arrays), [rows[v][0] for v in self.collected]

        start = operands[n_consts:][:n_carry], values.read(self.overwrites.values())
        options = {name: self.scan.params[name] for name in ("reverse", "unroll")}
        (carry, arrays), ys = lax.scan(step, start, jnp.arange(self.length), **options)
        names = *self.scan.outvars[:n_carry], *self.overwrites, *self.collected
        values.update(zip(names, (*carry, *arrays, *ys), strict=True))
        values.run(self.after)
        return values.read(self.jaxpr.outvars)

    def _sliced(self, eqn: JaxprEqn) -> list[Var] | None:
        """The operands of which each layer reads only its own row. None if it mixes layers."""
        name, parameters = eqn.primitive.name, eqn.params
        has_layers = lambda v: v.aval.shape[:1] == (self.length,)
        if name not in _MOVABLE or not has_layers(eqn.outvars[0]):
            return None
        if name in _DROPS and 0 in parameters[_DROPS[name]]:
            return None
        if name == "reshape" and (parameters["dimensions"] or not has_layers(eqn.invars[0])):
            return None
        if name == "broadcast_in_dim" and 0 not in parameters["broadcast_dimensions"][:1]:
            return None if 0 in parameters["broadcast_dimensions"] else []
        sliced = list(filter(has_layers, eqn.invars))
        return _variables(sliced) if len(_variables(sliced)) == len(sliced) else None


class _Values(dict[Var, Any]):
    def read(self, atoms: Iterable[Any]) -> list[Array]:
        return [v.val if isinstance(v, Literal) else self[v] for v in atoms]

    def run(self, eqns: Iterable[JaxprEqn]) -> None:
        for eqn in eqns:
            self.update(zip(eqn.outvars, bind(eqn, *self.read(eqn.invars)), strict=True))


def _for_one_layer(eqn: JaxprEqn) -> JaxprEqn:
    if not (shape := _SHAPES.get(eqn.primitive.name)):
        return eqn
    return eqn.replace(params={**eqn.params, shape: (1, *eqn.params[shape][1:])})


def stacked_outputs(scan: JaxprEqn) -> list[Var]:
    return list(scan.outvars[scan_sizes(scan)[1] :])


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [v for v in atoms if not isinstance(v, Literal)]
