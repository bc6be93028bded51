"""Nestings of loops, containers and transforms, each with two meanings: ours, and Python's.

A program maps `(x, w, tag, key)` to a new `x`. The loops close over `w`. `tag` is an integer that
differs by step and by example, and from which counts and ids are computed at run time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array, DTypeLike, PRNGKeyArray, PyTree

from ..containers.bank import Bank
from ..containers.roll import roll
from ..containers.stack import Stack
from ..engine import Static
from ..loops import fold, repeat, scan
from ..loops.fixed_point import fixed_point
from ..loops.while_loop import while_loop
from . import unrolled
from ._assertions import assert_close

WIDTH = 3
Tag = Any  # an integer: traced in ours, and of NumPy in plain Python
Function = Callable[[Array, Array, Tag, PRNGKeyArray], Array]
_REMATS = {
    "policy": jax.checkpoint_policies.dots_saveable,
    "offload": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """`kind` around `body`, or around one small layer. Each kind reads the options that it has.

    >>> Program = fn.testing.strategies.Program
    >>> Program("vmap", Program("scan", n=3, reverse=True)).check()
    """

    kind: str
    body: "Program | None" = None
    n: int = 2
    traced: bool = False  # its count, or its id, is known only at run time
    closed: bool = False  # or else its count is an array that it closes over
    reverse: bool = False
    keyed: bool = False
    remat: Any = False
    unroll: int = 1
    grad_steps: int | None = None

    def __repr__(self) -> str:
        changed = (f for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default)
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in changed)
        return f"Program({self.kind!r}{options})"

    def function(self, ours: bool, checks: bool = False) -> Function:
        """The program in funcnets if `ours`, and otherwise in plain Python."""
        # JAX cannot checkify a while loop under `vmap`.
        checks = ours and (
            self.kind == "checkify" or (checks and self.kind not in ("vmap", "bank"))
        )
        layer = _checked_layer if checks else _layer
        body = layer if self.body is None else self.body.function(ours, checks)
        return functools.partial(KINDS[self.kind], self, ours, body)

    def length(self) -> int:
        """About how many operations lie between its input and its gradient."""
        steps = {"grad": 3, "jvp": 2, "fixed_point": 4}.get(
            self.kind, 1 if self.kind in TRANSFORMS else self.n + 1
        )
        return steps * (25 if self.body is None else self.body.length())

    def check(self, dtype: DTypeLike = jnp.float32, jit: bool = True) -> None:
        """Asserts that both meanings agree, in the value and in its gradients."""
        x, w = (jnp.asarray(_numbers(seed, dtype, WIDTH)) for seed in range(2))

        def run(ours: bool, x: Array, w: Array, tag: Tag, key: PRNGKeyArray) -> Any:
            y, pull = jax.vjp(lambda x, w: self.function(ours)(x, w, tag, key), x, w)
            return dict(zip(("value", "d/dx", "d/dw"), (y, *pull(x)), strict=True))

        actual = (jax.jit if jit else lambda f: f)(functools.partial(run, True))
        args = x, w, np.int32(1), jax.random.key(0)
        assert_close(actual(*args), run(False, *args), length=self.length())

    def check_export(self) -> None:
        """Likewise through `jax.export`, for a batch of symbolic size. No loop may `throw`."""
        xs, w, key = (
            _numbers(0, np.float32, 2, WIDTH),
            _numbers(1, np.float32, WIDTH),
            jax.random.key(0),
        )
        run = lambda ours, x, tag: jax.grad(
            lambda x: self.function(ours)(x, jnp.asarray(w), tag, key).sum()
        )(x)
        (batch,), tags = jax.export.symbolic_shape("batch"), np.arange(2, dtype=np.int32)
        kinds = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (xs, tags))
        exported = jax.export.export(jax.jit(jax.vmap(functools.partial(run, True))))(*kinds)
        expected = jnp.stack([run(False, *example) for example in zip(xs, tags, strict=True)])
        assert_close(exported.call(xs, tags), expected, length=3 * self.length())

    def _speed(self) -> dict[str, Any]:
        return {"remat": _REMATS.get(self.remat, self.remat), "unroll": self.unroll}

    def _count(self, tag: Tag) -> Any:
        if self.traced:
            return self.n - (tag - 1) % (self.n + 1)
        with jax.ensure_compile_time_eval():
            return jnp.int32(self.n) if self.closed else self.n


def _numbers(seed: int, dtype: DTypeLike, *shape: int) -> np.ndarray:
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, *shape))
    return (real + 1j * imaginary if jnp.issubdtype(dtype, jnp.complexfloating) else real).astype(
        dtype
    )


def _squash(x: Array) -> Array:
    """Smooth and bounded for complex numbers too."""
    return x * jax.lax.rsqrt(1 + x * jnp.conj(x))


def _layer(x: Array, w: Array, tag: Tag, key: PRNGKeyArray) -> Array:
    noise = jax.random.uniform(key, dtype=jnp.float32).astype(x.dtype)
    return _squash(x @ _numbers(2, x.dtype, WIDTH, WIDTH) * w + x + noise)


def _checked_layer(x: Array, w: Array, tag: Tag, key: PRNGKeyArray) -> Array:
    checkify.check(tag >= 0, "a tag is negative")
    return _layer(x, w, tag, key)


def _scan(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    def step(h: Array, inputs: PyTree, key: PRNGKeyArray = outer) -> tuple[Array, Array]:
        h = body(h + inputs[0], w, tag + inputs[1], key)
        return h, h * inputs[0]

    data, n = _numbers(3, x.dtype, p.n, WIDTH) * w[None], p._count(tag)
    options = {"key": outer if p.keyed else None, "reverse": p.reverse}
    if ours:
        padded = jnp.where(np.arange(p.n)[:, None] < n, data, jnp.nan) if p.traced else data
        xs, valid = (padded, np.arange(p.n, dtype=np.int32)), n if p.traced or p.closed else None
        x, ys = scan(step, x, xs, valid=valid, **options, **p._speed())
    else:
        x, ys = unrolled.scan(step, x, [(data[i], i) for i in range(int(n))], **options)
        ys = [*ys, *[0 * x] * (p.n - len(ys))]
    return sum((ys[i] / (i + 2) for i in range(p.n)), x)


def _static(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    def step(h: Array, shift: int, key: PRNGKeyArray = outer) -> Array:
        return body(jnp.roll(h, shift), w, tag, key) if shift else _squash(h + w)

    shifts = [1, 0, 1, 0, 1, 0, 0][: p.n + 2 * p.traced]  # enough of them need a switch
    options = {"key": outer if p.keyed else None, "reverse": p.reverse}
    return (
        fold(step, x, Static(shifts), **options, **p._speed())
        if ours
        else unrolled.fold(step, x, shifts, **options)
    )


def _repeat(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    step = lambda h, key=outer: body(h + x / 2, w, tag, key)
    options = {"key": outer if p.keyed else None, "reverse": p.reverse, "grad_steps": p.grad_steps}
    if not ours:
        return unrolled.repeat(step, x, int(p._count(tag)), **options)
    return repeat(
        step, x, p._count(tag), max_steps=p.n if p.traced else None, **options, **p._speed()
    )


def _while(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    def step(
        carry: tuple[Tag, Array, Array], key: PRNGKeyArray = outer
    ) -> tuple[Tag, Array, Array]:
        # `h` forgets its early steps, but their gradient must show, and does through the sum.
        i, h, total = carry
        h = body(h + x / 2, w, tag + i, key)
        return i + 1, h, total + h / (p.n + 1)

    loop = unrolled.while_loop
    if ours:
        loop = functools.partial(while_loop, throw=not p.reverse, remat=p._speed()["remat"])
    cap = max(p.n - 1, 0) if p.reverse else 100  # a cap that may be hit, or one past a whole tape
    result = loop(
        lambda c: c[0] < p._count(tag),
        step,
        (np.int32(0), x, 0 * x),
        max_steps=cap,
        key=outer if p.keyed else None,
    )
    _, h, total = result.value
    return (h + total) / 2 + jnp.where(result.converged, 0, 0.5).astype(x.dtype)


def _fixed_point(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, key: PRNGKeyArray
) -> Array:
    step = lambda z: x + _squash(body(z / 64, w, tag, key)) / 2
    if ours:
        return fixed_point(step, x, throw=not p.reverse).value
    # Each step gains about five bits, in the value and in its derivatives.
    return unrolled.repeat(step, x, 1 + math.ceil(jnp.finfo(x.dtype).nmant / 5))


class _Layer(eqx.Module):
    scale: Array
    rate: float
    body: Function = eqx.field(static=True)

    def __call__(
        self, x: Array, tag: Tag, outer: PRNGKeyArray, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.body(x * self.rate, self.scale, tag, outer if key is None else key)


def _layers(p: Program, body: Function, w: Array, n: int) -> list[_Layer]:
    rate = lambda i: 1 - i / 8 if p.traced else 1.0
    return [_Layer(w + _numbers(i, w.dtype, WIDTH) / 2, rate(i), body) for i in range(n)]


def _chain(layers: Any, x: Array, tag: Tag, outer: PRNGKeyArray, key: PRNGKeyArray | None) -> Array:
    return unrolled.fold(lambda x, layer, key=None: layer(x, tag, outer, key), x, layers, key=key)


def _stack(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    layers, key = _layers(p, body, w, p.n), outer if p.keyed else None
    order = slice(None, None, -1 if p.reverse else 1)
    if ours:
        return Stack.of(layers, **p._speed())[order](x, tag, outer, key=key)
    return _chain(layers[order], x, tag, outer, key)


def _shift(x: Array, tag: Tag, outer: PRNGKeyArray, key: PRNGKeyArray | None = None) -> Array:
    return jnp.roll(x, 1)


def _roll(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    layers = [f for layer in _layers(p, body, w, p.n) for f in (layer, _shift)[: 1 + p.reverse]]
    layers, key = [_shift, *layers], outer if p.keyed else None
    return (
        roll(layers, **p._speed())(x, tag, outer, key=key)
        if ours
        else _chain(layers, x, tag, outer, key)
    )


def _bank(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, outer: PRNGKeyArray
) -> Array:
    entries = dict(zip("bca", _layers(p, body, w, 3), strict=True))
    names, key = ["c", "a", "b", "c"], outer if p.keyed else None
    picks, xs = tag % 3 + np.arange(2, dtype=np.int32), jnp.stack([x, -x / 2])
    if ours:
        bank = Bank.of(entries)
        ids = bank.id(names)[picks]
        ys = (
            bank(ids, xs, tag, outer, key=key)
            if p.reverse
            else bank(ids[0], x, tag, outer, key=key)[None]
        )
    elif p.reverse:  # here: an id for each example
        own = lambda i: None if key is None else jax.random.fold_in(key, i)
        ys = [entries[names[picks[i]]](xs[i], tag, outer, own(i)) for i in range(2)]
    else:
        ys = [entries[names[picks[0]]](x, tag, outer, key)]
    return ys[0] - ys[-1] / 4


def _vmap(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, key: PRNGKeyArray
) -> Array:
    xs, ws, tags = jnp.stack([x, -x / 2]), jnp.stack([w, w / 2]), tag + np.arange(2, dtype=np.int32)
    if ours:
        ys = jax.vmap(body, (0, 0 if p.reverse else None, 0, None))(
            xs, ws if p.reverse else w, tags, key
        )
    else:
        ys = [body(xs[i], ws[i] if p.reverse else w, tags[i], key) for i in range(2)]
    return ys[0] - ys[1] / 2


def _grad(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, key: PRNGKeyArray
) -> Array:
    y, pull = jax.vjp(lambda x, w: body(x, w, tag, key), x, w)
    return _squash(y + sum(pull(x)) / 4)


def _jvp(
    p: Program, ours: bool, body: Function, x: Array, w: Array, tag: Tag, key: PRNGKeyArray
) -> Array:
    y, tangent = jax.jvp(lambda x, w: body(x, w, tag, key), (x, w), (w, x))
    return _squash(y + tangent / 4)


def _same_in_python(transform: Any) -> Any:
    return lambda p, ours, body, *args: (transform(body) if ours else body)(*args)


TRANSFORMS = {
    "jit": _same_in_python(jax.jit),
    "remat": _same_in_python(jax.checkpoint),
    "checkify": _same_in_python(lambda f: lambda *args: checkify.checkify(f)(*args)[1]),
    "vmap": _vmap,
    "grad": _grad,
    "jvp": _jvp,
}
LOOPS = {
    "scan": _scan,
    "static": _static,
    "repeat": _repeat,
    "while_loop": _while,
    "fixed_point": _fixed_point,
    "stack": _stack,
    "roll": _roll,
    "bank": _bank,
}
KINDS = LOOPS | TRANSFORMS
