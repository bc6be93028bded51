"""One JAX primitive, for operations that bring their own rules for `jvp`, `vmap` and transposing.

`jax.custom_vjp` would lose forward mode, `custom_vmap` has no reverse mode, and before jax 0.12 a
`custom_jvp` inside `lax.scan` is dropped at second order.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive, no_effects, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ..tree import choose

Arrays = list[Array]
Sparse = list[Array | None]  # None stands for zeros, or for a linear argument when transposing
Axes = tuple[int | None, ...]
JVP = Callable[[Arrays, Sparse], tuple[Arrays, Sparse]]


@dataclasses.dataclass(frozen=True)
class Batch:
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

    def batched(self, kind: Any) -> Any:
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
    out_types: Sequence[Any]
    source: Jaxpr | None
    settings: Hashable
    jvp: JVP | None = None
    batch: Callable[[Batch, Arrays, Axes], tuple[Arrays, Axes]] | None = None  # default: map it
    transpose: Callable[[Sparse, Sparse], Sparse] | None = None
    run_example: Callable[..., Arrays] | None = None  # what to map, if not `run`
    # In place of `jvp`: an equal function to differentiate. It is mapped first, since a `cond` that
    # is differentiated and then mapped cannot be transposed.
    smooth: Callable[..., Arrays] | None = None

    def __call__(self, *args: Any) -> Arrays:
        return op_p.bind(*args, source=self.source, settings=self.settings, op=self)

    def __repr__(self) -> str:
        return "..."

    def mapped(self, batch: Batch, axes: Axes) -> "Op":
        """This operation on each example. Its outputs are all batched."""

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            assert self.transpose is not None
            per_example = batch.map(self.transpose, (list(axes), 0))(args, cotangents)
            pairs = zip(per_example, axes, strict=True)
            return [x if x is None or axis == 0 else x.sum(0) for x, axis in pairs]

        return Op(
            run=batch.map(self.run_example or self.run, axes),
            out_types=list(map(batch.batched, self.out_types)),
            source=self.source,
            settings=(self.settings, batch.name, axes),
            jvp=self.jvp and batch.map(self.jvp, (list(axes), list(axes))),
            transpose=self.transpose and transpose,
            smooth=self.smooth and batch.map(self.smooth, axes),
        )


def jvp_of(f: Callable[..., Arrays]) -> JVP:
    """A rule that differentiates `f`, and keeps zero tangents symbolic: `0 * inf` would be NaN."""

    def rule(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        moving = [t is not None for t in tangents]
        reached: set[int] = set()

        def note(outs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
            reached.update(i for i, t in enumerate(tangents) if t is not None)
            return outs, tangents

        def probed(*values: Array) -> Arrays:
            outs = f(*replace(primals, moving, values))
            if not any(isinstance(x, ad.JVPTracer) for x in outs):
                return outs
            return Op(lambda *xs: list(xs), list(map(jax.typeof, outs)), None, "probe", note)(*outs)

        outs, out_tangents = jax.jvp(probed, select(primals, moving), select(tangents, moving))
        return outs, [t if i in reached else None for i, t in enumerate(out_tangents)]

    return rule


def select(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [x for x, chosen in zip(values, mask, strict=True) if chosen]


def replace(values: Sequence[Any], mask: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`values` with those that `mask` chooses taken from `new` instead."""
    fresh = iter(new)
    return [next(fresh) if chosen else x for x, chosen in zip(values, mask, strict=True)]


def scatter(mask: Sequence[bool], values: Sequence[Any]) -> Sparse:
    return replace([None] * len(mask), mask, values)


def batch_max(x: Array) -> Array:
    """`x`, or under `vmap` its maximum over all examples, so that control flow stays unbatched."""
    rule = lambda _, args, axes: ([batch_max(args[0].max(0))], (None,))
    return Op(lambda x: [x], [jax.typeof(x)], None, "batch_max", batch=rule)(x)[0]


def refuse_derivative(x: Any, why: str) -> Any:
    """`x`, which raises if it is differentiated."""

    def refuse(*_: Any) -> Any:
        raise NotImplementedError(why)

    if not eqx.is_inexact_array(x):
        return x
    return Op(lambda x: [x], [jax.typeof(x)], None, why, jvp=refuse)(x)[0]


def zeros(kind: Any) -> Array:
    """Zeros of an abstract type, its sharding included."""
    if jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
        # JAX's own zeros would be one key, whatever the shape.
        return jnp.zeros(kind.shape, kind.dtype)
    return ad.zeros_like_aval(kind)


def detach(x: Array) -> Array:
    return jax.lax.stop_gradient(x) if eqx.is_inexact_array(x) else x


def borrow(active: Array, x: Array) -> Array:
    """Gives the idle examples of a batch an active one's `x`, with no gradient.

    What is computed for them is then as finite as some real computation is. Masking the result
    alone would leave their NaNs in the gradient, as `0 * NaN`.
    """
    lender = whole_first_axis(detach(x))[jnp.argmax(whole_first_axis(active))]
    return choose(active, x, lender[None])


def whole_first_axis(array: Array) -> Array:
    """Explicit sharding refuses to slice or scan a sharded axis, so every device gets all of it."""
    if not isinstance(array, jax.Array) or (sharding := jax.typeof(array).sharding).spec[0] is None:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(None, *sharding.spec[1:])))


def check_no_manual_axes(arrays: Sequence[Any], owner: str) -> None:
    """With `check_vma`, JAX sums a weight's gradient over devices inside each step.

    Devices that take different numbers of steps would then wait for each other forever.
    """
    if any(jax.typeof(x).manual_axis_type.varying for x in arrays):
        raise NotImplementedError(
            f"Inside `jax.shard_map`, {owner} needs `check_vma=False`. Pass that, or use `jax.jit` "
            "on sharded arrays."
        )


op_p = Primitive("funcnets")
op_p.multiple_results = True


def _run(*args: Array, op: Op, **_: Any) -> Arrays:
    return op.run(*args)


def _types(*_: Any, op: Op, **__: Any) -> tuple[Any, Any]:
    return list(op.out_types), no_effects if op.source is None else op.source.effects


def _jvp(primals: Any, tangents: Any, *, op: Op, **_: Any) -> tuple[Arrays, list[Any]]:
    tangents = [None if _is_zero(t) else t for t in tangents]
    rule = jvp_of(op.smooth) if op.smooth else op.jvp
    if all(t is None for t in tangents) or rule is None:
        outs = op(*primals)
        out_tangents = [None] * len(outs)
    else:
        outs, out_tangents = rule(list(primals), tangents)
    zero = lambda x: ad.Zero(jax.typeof(x).to_tangent_aval())
    return outs, [zero(x) if t is None else t for x, t in zip(outs, out_tangents, strict=True)]


def _transpose(cotangents: Any, *args: Any, op: Op, **_: Any) -> Sparse:
    assert op.transpose is not None
    known = [None if ad.is_undefined_primal(x) else x for x in args]
    return op.transpose(known, [None if _is_zero(c) else c for c in cotangents])


def _batch(axis: Any, args: Any, dims: Any, *, op: Op, **_: Any) -> tuple[Arrays, Any]:
    batch = Batch(axis.name, axis.size, axis.explicit_mesh_axis)
    axes = tuple(None if dim is None else 0 for dim in dims)
    if 0 not in axes and not batch.is_named_in(op.source):
        return op(*args), [None] * len(op.out_types)
    args = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)
    ]
    if op.batch is not None:
        return op.batch(batch, args, axes)
    return op.mapped(batch, axes)(*args), [0] * len(op.out_types)


def _is_zero(x: Any) -> bool:
    return isinstance(x, ad.Zero) or jax.typeof(x).dtype == jax.dtypes.float0


op_p.def_impl(_run)
op_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(op_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.fancy_primitive_batchers[op_p] = _batch
