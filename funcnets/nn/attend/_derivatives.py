"""Attention in tiles, for every transform.

A loop whose bounds vary has no reverse mode in JAX, so this is made of Ops, as the while loop is:

    attend: the inputs -> the output, and each query's largest logit and sum of weights
    push:   tangents of the inputs -> the output's tangent
    pull:   the transpose of `push`, which is the gradient

`push`, and every higher derivative, goes through the same tiles with none skipped, which JAX
differentiates itself.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ...tracing import Arrays, Op, Sparse, replace, sections, select, suits_op
from ...tree import Skeleton, fingerprint, split
from ._logits import Dropping, Heads, Reach
from ._tiles import Tiling


def attend_in_tiles(reach: Reach, x: Heads, dropout: Dropping, key: PRNGKeyArray | None) -> Array:
    """Equals `attend_at_once`, but for the numbers that dropout draws."""
    arrays, skeleton = split((x, dropout, key if dropout.is_active else None))
    if suits_op(arrays):
        y, _, total = Operations(reach, skeleton, arrays).attend()(*arrays)
    else:
        y, _, total = Tiling(reach, x, dropout, key, is_smooth=True).forward()
    filled = None if x.filled is None else x.filled.mT
    mean = x.v.mean(-2, keepdims=True, dtype=total.dtype, where=filled).astype(y.dtype)
    return jnp.where(total == 0, mean, y)


class Operations:
    """The three Ops, for flat arrays that start with `q, k, v` and `bias`."""

    def __init__(self, reach: Reach, skeleton: Skeleton, arrays: Arrays):
        self.reach, self.skeleton = reach, skeleton
        self.settings = "attention", reach, fingerprint(skeleton)
        self.source: Any = None
        self.types = list(map(jax.typeof, arrays))
        y = self.types[0].update(weak_type=False)
        row = y.update(shape=(*y.shape[:-1], 1), dtype=jnp.promote_types(y.dtype, jnp.float32))
        self.out_types = [y, row, row]
        self.n_differentiable = 3 + (skeleton.fill(arrays)[0].bias is not None)

    def tiling(self, arrays: Sequence[Array], **how: bool) -> Tiling:
        x, dropout, key = self.skeleton.fill(arrays)
        return Tiling(self.reach, x, dropout, key, **how)

    def forward(self, *arrays: Array, apart: bool = False) -> Arrays:
        return self.tiling(arrays, apart=apart).forward()

    def saved(self, tiling: Tiling, outputs: Arrays) -> Arrays:
        """What the tiles' gradient needs of the forward pass."""
        return outputs

    def platform_rules(self, run: Callable[..., Arrays], moving: list[bool] | None) -> Any:
        """For `attend`, or given which arrays are `moving`, for `pull`."""
        return {"run_on": {"cpu": functools.partial(run, apart=True)}}

    def op(self, name: Hashable, run: Callable[..., Arrays], types: Any, **rules: Any) -> Op:
        return Op(run, types, self.source, (name, self.settings), **rules)

    def attend(self) -> Op:
        def jvp(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
            moving = [t is not None and i < self.n_differentiable for i, t in enumerate(tangents)]
            outputs = op(*primals)
            if not any(moving):
                return outputs, [None] * len(outputs)
            (tangent,) = self.push(moving)(*primals, *outputs, *select(tangents, moving))
            return outputs, [tangent, *[None] * (len(outputs) - 1)]

        rules = self.platform_rules(self.forward, None)
        op = self.op("attend", self.forward, self.out_types, jvp=jvp, **rules)
        return op

    def push(self, moving: list[bool]) -> Op:
        """`(*primals, *outputs, *tangents) -> tangent`."""

        def run(*args: Array) -> Arrays:
            primals, _, tangents = sections(args, len(moving), len(self.out_types))
            f = lambda *values: self.tiling(
                replace(primals, moving, values), is_smooth=True
            ).forward()
            _, (tangent, _, _) = jax.jvp(f, select(primals, moving), tangents)
            return [tangent]

        def transpose(args: Sparse, cotangents: Sparse) -> Sparse:
            known, tangents = sections(args, len(moving) + len(self.out_types))
            if cotangents[0] is None:
                return [None] * len(args)
            pairs = zip(tangents, self.pull(moving)(*known, *cotangents), strict=True)
            return [None] * len(known) + [c if t is None else None for t, c in pairs]

        return self.op(("push", *moving), run, self.out_types[:1], smooth=run, transpose=transpose)

    def pull(self, moving: list[bool]) -> Op:
        """`(*primals, *outputs, cotangent) -> cotangents`."""
        types = [t.update(weak_type=False) for t in select(self.types, moving)]

        def run(*args: Array, is_smooth: bool = False, apart: bool = False) -> Arrays:
            primals, outputs, (cotangent,) = sections(args, len(moving), len(self.out_types))
            tiling = self.tiling(primals, is_smooth=is_smooth, apart=apart)
            # The outputs that it is given have no tangents.
            outputs = tiling.forward() if is_smooth else self.saved(tiling, outputs)
            gradient = tiling.backward(outputs, cotangent, needs_bias=moving[3])
            pairs = zip(select(gradient, moving[:4]), types, strict=True)
            return [jnp.asarray(x, t.dtype) for x, t in pairs]

        smooth, rules = functools.partial(run, is_smooth=True), self.platform_rules(run, moving)
        return self.op(("pull", *moving), run, types, smooth=smooth, **rules)
