"""One JAX primitive, for operations that bring their own rules for `jvp`, `vmap` and transposing.

JAX's decorators each give up something that a loop needs. `jax.custom_vjp` loses forward mode,
and `custom_vmap` has no reverse mode. An `Op` holds all its rules as Python functions, and the one
primitive calls them:

    double = Op(lambda x: [2 * x], [jax.typeof(x)], None, "double", jvp=jvp_of(lambda x: [2 * x]))
    (y,) = double(x)

It holds that:

- `source` and `settings` decide all that an Op does. The program cache compares those, and never
  the functions.
- A rule gets and gives None for a zero tangent, so that no `0 * inf` makes a NaN.
- A `batch` rule gets each mapped axis in front. Without that rule, every other rule is mapped.
- For reverse mode, `jvp` computes its tangents by linear code, or by an Op that has a `transpose`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, Primitive, no_effects, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ..tree import platform_of
from ._arrays import Arrays, Sparse, replace, select, zeros
from ._interpret import Aval

InAxes = tuple[int | None, ...]
JVP = Callable[[Arrays, Sparse], tuple[Arrays, Sparse]]


@dataclasses.dataclass(frozen=True)
class MappedAxis:
    """The axis of a `vmap`."""

    name: Hashable
    size: int
    mesh_axis: Any  # what it is sharded over, under explicit sharding

    def map(self, f: Callable[..., Any], in_axes: Any, out_axes: Any = 0) -> Callable[..., Any]:
        return jax.vmap(f, in_axes, out_axes, axis_name=self.name, axis_size=self.size)

    def broadcast(self, x: Array, axis: int | None) -> Array:
        if axis == 0:
            return x
        kind = self.batched(jax.typeof(x))
        return jnp.broadcast_to(
            x, kind.shape, out_sharding=kind.sharding if self.mesh_axis else None
        )

    def batched(self, kind: Aval) -> Any:
        if self.mesh_axis:
            kind = kind.update(sharding=kind.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
        return unmapped_aval(self.size, 0, kind, self.mesh_axis)

    def is_named_in(self, jaxpr: Jaxpr | None) -> bool:
        """Whether a collective, or `axis_index`, there makes values differ along this axis."""
        return jaxpr is not None and any(
            getattr(e, "name", None) == self.name for e in jaxpr.effects
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function from arrays to arrays. `source` and `settings` must determine all that it does."""

    run: Callable[..., Arrays]
    out_types: Sequence[Aval]
    source: Jaxpr | None
    settings: Hashable
    jvp: JVP | None = None
    batch: Callable[[MappedAxis, Arrays, InAxes], tuple[Arrays, InAxes]] | None = None
    transpose: Callable[[Sparse, Sparse], Sparse] | None = None
    run_example: Callable[..., Arrays] | None = None  # what to map, if not `run`
    # In place of `jvp`: an equal function to differentiate. It is mapped first, since a `cond` that
    # is differentiated and then mapped cannot be transposed.
    smooth: Callable[..., Arrays] | None = None
    # In place of `run`, where the program is lowered for one of these platforms.
    run_on: Mapping[str, Callable[..., Arrays]] = dataclasses.field(default_factory=dict)
    ways: Sequence[Callable[..., Arrays]] = ()  # the branches, if `by_shortcut` made it

    def __call__(self, *args: object) -> Arrays:
        return op_p.bind(*args, source=self.source, settings=self.settings, op=self)

    def __repr__(self) -> str:
        return "..."

    def mapped(self, axis: MappedAxis, axes: InAxes) -> "Op":
        """This operation on each example. Its outputs are all batched."""

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            assert self.transpose is not None
            per_example = axis.map(self.transpose, (list(axes), 0))(args, cotangents)
            pairs = zip(per_example, axes, strict=True)
            return [x if x is None or own == 0 else x.sum(0) for x, own in pairs]

        run_on = {} if self.run_example else self.run_on
        return Op(
            run_on={platform: axis.map(run, axes) for platform, run in run_on.items()},
            run=axis.map(self.run_example or self.run, axes),
            out_types=list(map(axis.batched, self.out_types)),
            source=self.source,
            settings=(self.settings, axis.name, axes),
            jvp=self.jvp and axis.map(self.jvp, (list(axes), list(axes))),
            transpose=self.transpose and transpose,
            smooth=self.smooth and axis.map(self.smooth, axes),
        )


def jvp_of(f: Callable[..., Arrays]) -> JVP:
    """A rule that differentiates `f`, and keeps zero tangents symbolic: `0 * inf` would be NaN."""

    def rule(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        moving, seen = [t is not None for t in tangents], _Tangents()

        def watched(*values: Array) -> Arrays:
            outs = f(*replace(primals, moving, values))
            return seen.watch(outs) if any(isinstance(x, ad.JVPTracer) for x in outs) else outs

        outs, out_tangents = jax.jvp(watched, select(primals, moving), select(tangents, moving))
        return outs, seen.sparse(out_tangents)

    return rule


def linearize(
    f: Callable[..., tuple[Arrays, Arrays]], *primals: Array
) -> tuple[Arrays, Callable[..., Sparse], Arrays]:
    """`jax.linearize` with `has_aux`, whose linear function gives None for a zero tangent."""
    seen = _Tangents()

    def watched(*values: Array) -> tuple[Arrays, Arrays]:
        outs, aux = f(*values)
        return seen.watch(outs), aux

    outs, linear, aux = jax.linearize(watched, *primals, has_aux=True)
    return outs, lambda *tangents: seen.sparse(linear(*tangents)), aux


class _Tangents:
    """Notes which arrays have a tangent, before JAX fills in zeros for the others."""

    def __init__(self) -> None:
        self.reached: set[int] = set()

    def watch(self, arrays: Arrays) -> Arrays:
        def note(outs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
            self.reached.update(i for i, t in enumerate(tangents) if t is not None)
            return outs, tangents

        return Op(lambda *xs: list(xs), list(map(jax.typeof, arrays)), None, "watch", note)(*arrays)

    def sparse(self, tangents: Arrays) -> Sparse:
        return [t if i in self.reached else None for i, t in enumerate(tangents)]


def suits_op(arrays: Sequence[Array | Aval]) -> bool:
    """An Op would lose the types of arrays that are sharded explicitly, or vary over devices."""
    kinds = (x if isinstance(x, Aval) else jax.typeof(x) for x in arrays)
    return not any(kind.manual_axis_type.varying or any(kind.sharding.spec) for kind in kinds)


def batch_max(x: Array) -> Array:
    """`x`, or under `vmap` its maximum over all examples, so that control flow stays unbatched."""
    rule = lambda _, args, axes: ([batch_max(args[0].max(0))], (None,))
    return Op(lambda x: [x], [jax.typeof(x)], None, "batch_max", batch=rule)(x)[0]


def refuse_derivative(x: object, why: str) -> Any:
    """`x`, which raises if it is differentiated."""

    def refuse(*_: object) -> Any:
        raise NotImplementedError(why)

    if not eqx.is_inexact_array(x):
        return x
    return Op(lambda x: [x], [jax.typeof(x)], None, why, jvp=refuse)(x)[0]


op_p = Primitive("funcnets")
op_p.multiple_results = True


def _run(platform: str | None, *args: Array, op: Op, **_: object) -> Arrays:
    return op.run_on.get(platform or "", op.run)(*args)


def _run_now(*args: Array, op: Op, **_: object) -> Arrays:
    return _run(platform_of(args) if op.run_on else None, *args, op=op)


def _expand(*args: Array, op: Op, **_: object) -> Arrays:
    """JAX asks for this under `jax_custom_jvp3` and its kin, once all transforms are done."""
    if not op.run_on:
        return op.run(*args)
    return jax.lax.platform_dependent(*args, default=op.run, **op.run_on)


def _types(*_: object, op: Op, **__: object) -> tuple[object, object]:
    return list(op.out_types), no_effects if op.source is None else op.source.effects


def _jvp(primals: Any, tangents: Any, *, op: Op, **_: object) -> tuple[Arrays, list[object]]:
    tangents = [None if is_zero(t) else t for t in tangents]
    rule = _rule_for(op, op.smooth) if op.smooth else op.jvp
    if all(t is None for t in tangents) or rule is None:
        outs = op(*primals)
        out_tangents = [None] * len(outs)
    else:
        outs, out_tangents = rule(list(primals), tangents)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    return outs, [zero(x) if t is None else t for x, t in zip(outs, out_tangents, strict=True)]


def _rule_for(op: Op, smooth: Callable[..., Arrays]) -> JVP:
    """Under `jax_remat3`, `jvp` drops the checkpoints that bound memory. `vjp` keeps them."""
    if not jax.config.values["jax_remat3"]:
        return jvp_of(smooth)

    def rule(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        moving, n = [t is not None for t in tangents], len(primals)
        at = lambda primals: lambda *values: smooth(*replace(primals, moving, values))

        def push(*args: Array) -> Arrays:
            return jax.jvp(at(args[:n]), select(args[:n], moving), list(args[n:]))[1]

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            given = (zeros(t) if c is None else c for t, c in zip(types, cotangents, strict=True))
            pulled = jax.vjp(at(args[:n]), *select(args[:n], moving))[1](list(given))
            of_tangents = (c if t is None else None for t, c in zip(args[n:], pulled, strict=True))
            return [*[None] * n, *of_tangents]

        types, settings = [t.to_tangent_aval() for t in op.out_types], (op.settings, *moving)
        linear = Op(push, types, op.source, settings, transpose=transpose, smooth=push)
        return op(*primals), [*linear(*primals, *select(tangents, moving))]

    return rule


def _transpose(cotangents: Any, *args: Any, op: Op, **_: Any) -> Sparse:
    assert op.transpose is not None
    known = [None if ad.is_undefined_primal(x) else x for x in args]
    return op.transpose(known, [None if is_zero(c) else c for c in cotangents])


def _batch(data: Any, args: Any, dims: Any, *, op: Op, **_: object) -> tuple[Arrays, Any]:
    axis = MappedAxis(data.name, data.size, data.explicit_mesh_axis)
    axes = tuple(None if dim is None else 0 for dim in dims)
    if 0 not in axes and not axis.is_named_in(op.source):
        return op(*args), [None] * len(op.out_types)
    args = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)
    ]
    if op.batch is not None:
        return op.batch(axis, args, axes)
    return op.mapped(axis, axes)(*args), [0] * len(op.out_types)


def is_zero(x: Any) -> bool:
    return isinstance(x, (ad.Zero, SymbolicZero)) or jax.typeof(x).dtype == jax.dtypes.float0


op_p.def_impl(_run_now)
op_p.to_lojax = _expand  # pyright: ignore[reportAttributeAccessIssue]
op_p.def_effectful_abstract_eval(_types)
for _platform in None, "cpu", "cuda":
    _rule = mlir.lower_fun(functools.partial(_run, _platform), multiple_results=True)
    mlir.register_lowering(op_p, _rule, platform=_platform)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.fancy_primitive_batchers[op_p] = _batch
