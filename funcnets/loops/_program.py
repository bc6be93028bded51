"""Traces every time, compiles once.

A function's identity says nothing about what it computes: a fresh lambda may repeat old work, and
an old one may read a rebound variable. So each call is traced anew, and compiled code is found by
what the trace contains.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context, eval_jaxpr
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    get_opaque_trace_state,
    subjaxprs,
)
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from ..tree import fingerprint, is_traced

MAX_COMPILED = 256
_IMPLIED = ("weak_type", "op")  # an `Op` follows from the parameters beside it
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_PASS_THROUGH = {"closed_call", "jit", "remat2", "scan", "shard_map", *_CUSTOM_DERIVATIVES}
_PASS_THROUGH |= {"copy", "name", "reshard", "sharding_constraint", "transpose"}
with eval_context():
    _EAGER = get_opaque_trace_state()


class Program:
    """A traced function from arrays to arrays. What it closed over are its first arguments."""

    def __init__(self, jaxpr: Jaxpr):
        self.jaxpr = jaxpr

    def __call__(self, *arrays: Any) -> list[Array]:
        return [as_array(x) for x in eval_jaxpr(self.jaxpr, [], *arrays)]

    @property
    def in_types(self) -> tuple[Any, ...]:
        return tuple(v.aval for v in self.jaxpr.invars)

    @property
    def out_types(self) -> tuple[Any, ...]:
        return tuple(v.aval for v in self.jaxpr.outvars)

    def reached(self, marked: Sequence[bool]) -> list[bool]:
        """Which outputs may depend on the marked inputs."""
        reached = {v for v, mark in zip(self.jaxpr.invars, marked, strict=True) if mark}
        is_reached = lambda v: not isinstance(v, Literal) and v in reached
        for eqn in self.jaxpr.eqns:
            if any(map(is_reached, eqn.invars)):
                reached.update(eqn.outvars)
        return list(map(is_reached, self.jaxpr.outvars))

    def only(self, outputs: Sequence[bool], effects: bool) -> tuple["Program", list[bool]]:
        """The part that computes the chosen outputs, and which of the inputs it takes."""
        outvars = list(itertools.compress(self.jaxpr.outvars, outputs))
        needed = {v for v in outvars if not isinstance(v, Literal)}
        eqns = []
        for eqn in reversed(self.jaxpr.eqns):
            if (effects and eqn.effects) or not needed.isdisjoint(eqn.outvars):
                eqns.append(eqn)
                needed.update(v for v in eqn.invars if not isinstance(v, Literal))
        # JAX would keep every effect, but it also sees into loops and calls.
        jaxpr, taken = dce_jaxpr(self.jaxpr.replace(outvars=outvars, eqns=eqns[::-1]), True)
        return Program(jaxpr), taken

    def passed_on(self, output: int) -> int | None:
        """The input that an output is, unchanged by the calls and loops that it went through."""
        may_pass = lambda eqn: eqn.primitive.name in _PASS_THROUGH
        v = self.jaxpr.outvars[output]
        if not all(may_pass(eqn) for eqn in self.jaxpr.eqns if any(v is x for x in eqn.outvars)):
            return None
        part, taken = self.only([k == output for k in range(len(self.out_types))], False)
        # A scan or a map over another axis moves that axis to the front, and back.
        moves = sum(eqn.primitive.name == "transpose" for eqn in part.equations())
        is_same = sum(taken) == 1 and moves % 2 == 0 and all(map(may_pass, part.equations()))
        return taken.index(True) if is_same else None

    def taking_also(self, types: Sequence[Any]) -> "Program":
        """With further inputs, which it ignores."""
        return Program(self.jaxpr.replace(invars=[*self.jaxpr.invars, *map(Var, types)]))

    def equations(self) -> Iterator[JaxprEqn]:
        """All of them, at any depth."""
        todo = [self.jaxpr]
        while todo:
            todo.extend(subjaxprs(jaxpr := todo.pop()))
            yield from jaxpr.eqns

    @functools.cached_property
    def computation(self) -> Hashable:
        """Equal for programs that compute the same values, whatever their weak types."""
        return _read(self.jaxpr)[0]

    def identity(self, differentiable: bool = False) -> Hashable:
        """Equal for programs that can stand in for each other."""
        types = self.in_types, self.out_types
        return self.computation, types, self._derivative() if differentiable else None

    def _derivative(self) -> Hashable:
        """Custom derivative rules are opaque Python until they run, so run them and compare."""
        rules = _read(self.jaxpr)[1]
        if not rules:
            return None

        def pullback(*arrays: Array) -> tuple[list[Array], None]:
            inexact = lambda xs: [x for x in xs if jnp.issubdtype(x.dtype, jnp.inexact)]
            out, vjp = jax.vjp(lambda *xs: inexact(self(*xs)), *arrays)
            return inexact(vjp(out)), None

        try:
            derivative, consts, _ = trace(pullback, *self.in_types)
        except Exception:  # no reverse mode: that is for the user's own transform to report
            return object()
        computation, inner_rules = _read(derivative.jaxpr)
        # Rules that only the derivative calls would matter at second order.
        return (computation, fingerprint(consts)) if inner_rules <= rules else object()


def trace(f: Callable[..., tuple[Any, Any]], *args: Any) -> tuple[Program, list[Array], Any]:
    """Traces `f(*args) -> (arrays, extra)`. Returns the program, what it closed over, and extra."""
    extras = []

    def body(*args: Any) -> Any:  # a fresh function, so JAX has no stale trace of it
        arrays, extra = f(*args)
        extras.append(extra)
        return arrays

    closed = jax.make_jaxpr(body)(*args)
    jaxpr = closed.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    # While its stand-in for a NumPy array lives, JAX reuses it, and misses changes made in place.
    consts: list[Any] = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
    return Program(jaxpr), consts, extras[0]


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """One equation's outputs, on other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def interpret(
    jaxpr: Any,
    args: Sequence[Any],
    run: Callable[..., Any],
    constant: Callable[..., Any] = lambda x, _: x,
) -> list[Any]:
    """Evaluates a jaxpr with `run(eqn, *operands)`, and `constant(value, type)` for constants."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = {v: constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, args, strict=True))
    read = lambda v: constant(v.val, v.aval) if isinstance(v, Literal) else values[v]
    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, run(eqn, *map(read, eqn.invars)), strict=True))
    return list(map(read, jaxpr.outvars))


def scan_sizes(scan: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    body = scan.params["jaxpr"]
    body = getattr(body, "jaxpr", body)
    unsliced = lambda *vs: sum(v.aval.ndim == w.aval.ndim for v, w in zip(*vs, strict=True))
    n_carry = unsliced(scan.outvars, body.outvars)
    return unsliced(scan.invars, body.invars) - n_carry, n_carry


def size_in_bytes(types: Iterable[Any]) -> int:
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in types)


def as_array(x: Any) -> Array:
    """A jaxpr hands back its literals as Python numbers, and NumPy inputs as they came."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def _is_staging() -> bool:
    """Whether operations are being recorded, as under `jax.jit`, rather than run."""
    return is_traced(jax.lax.stop_gradient(np.float32(0)))


def is_transformed() -> bool:
    """Whether any JAX transform is under way. It is quick enough to ask in every step."""
    return get_opaque_trace_state() != _EAGER


def compile_once(
    function: Callable[..., Any],
    programs: Sequence[Program],
    settings: Hashable,
    args: Any,
    **options: Any,
) -> Callable[..., Any]:
    """`function` for calling on `args`, compiled unless an outer `jax.jit` will compile it.

    `programs` and `settings` together must determine what `function` does, and the `options`
    for `jax.jit`, which apply only outside all transforms.
    """
    if _is_staging():
        return function
    differentiable = is_traced(*jax.tree.leaves(args))
    identities = tuple(program.identity(differentiable) for program in programs)
    return _jit(
        _Keyed((differentiable, identities, settings), function, {} if differentiable else options)
    )


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _jit(keyed: _Keyed) -> Callable[..., Any]:
    def funcnets_program(*args: Any) -> Any:
        return keyed.function(*args)

    return jax.jit(funcnets_program, **keyed.options)


_Reading = tuple[Hashable, frozenset[Hashable]]
_readings: "weakref.WeakKeyDictionary[Jaxpr, _Reading]" = weakref.WeakKeyDictionary()


def _read(jaxpr: Jaxpr) -> _Reading:
    """A jaxpr's contents without its variable names, and its calls with custom derivatives."""
    if jaxpr in _readings:
        return _readings[jaxpr]
    rules: set[Hashable] = set()
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    names: dict[Any, Hashable] = {v: i for i, v in enumerate(inputs)}

    def name(v: Any) -> Hashable:
        return _literal(v) if isinstance(v, Literal) else names[v]

    lines = []
    for eqn in jaxpr.eqns:
        operands = tuple(map(name, eqn.invars))
        if eqn.primitive.name == "convert_element_type" and (
            _strong(eqn.invars[0].aval) == _strong(eqn.outvars[0].aval)
        ):
            names[eqn.outvars[0]] = operands[0]
            continue
        names.update((v, (len(lines), i)) for i, v in enumerate(eqn.outvars))
        lines.append((operation(eqn, rules), operands))
    types = tuple(_strong(v.aval) for v in inputs)
    _readings[jaxpr] = (types, tuple(lines), tuple(map(name, jaxpr.outvars))), frozenset(rules)
    return _readings[jaxpr]


def operation(eqn: JaxprEqn, rules: set[Hashable]) -> Hashable:
    """Equal for equations that do the same to their operands. Adds their custom derivatives."""

    def parameter(value: Any) -> Hashable:
        if isinstance(value, (Jaxpr, ClosedJaxpr)):
            inner: Any = getattr(value, "jaxpr", value)
            contents, inner_rules = _read(inner)
            rules.update(inner_rules)
            return contents, fingerprint(tuple(getattr(value, "consts", ())))
        if isinstance(value, (tuple, list)):
            return tuple(map(parameter, value))
        # Not by fingerprint: two callbacks that look alike may write to different places.
        return (type(value), value) if _is_hashable(value) else object()

    if eqn.primitive.name in _CUSTOM_DERIVATIVES:
        parameters = parameter(eqn.params["call_jaxpr"])
        rules.add((eqn.primitive, parameters))
    else:
        parameters = tuple(
            (key, fingerprint(value) if key == "policy" else parameter(value))
            for key, value in eqn.params.items()
            if key not in _IMPLIED
        )
    return eqn.primitive, parameters, eqn.ctx


def _literal(v: Any) -> Hashable:
    return fingerprint(np.asarray(v.val, v.aval.dtype))


def _strong(aval: Any) -> Any:
    return aval.update(weak_type=False) if getattr(aval, "weak_type", False) else aval


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
