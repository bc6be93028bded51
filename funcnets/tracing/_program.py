"""A traced function of arrays, which can be run, compared and taken apart."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
)
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from ..tree import fingerprint
from ._contents import read_jaxpr
from ._interpret import Aval, as_array, operation_of


class Program:
    """A traced function from arrays to arrays. What it closed over are its first arguments."""

    def __init__(self, jaxpr: Jaxpr):
        self.jaxpr = jaxpr

    def __call__(self, *arrays: object) -> list[Array]:
        return [as_array(x) for x in eval_jaxpr(self.jaxpr, [], *arrays)]

    @property
    def in_types(self) -> tuple[Aval, ...]:
        return tuple(cast(Aval, v.aval) for v in self.jaxpr.invars)

    @property
    def out_types(self) -> tuple[Aval, ...]:
        return tuple(cast(Aval, v.aval) for v in self.jaxpr.outvars)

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

    def with_variables(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Program":
        """With its inputs in another order, and some of its outputs."""
        invars = [self.jaxpr.invars[i] for i in inputs]
        outvars = [self.jaxpr.outvars[k] for k in outputs]
        return Program(self.jaxpr.replace(invars=invars, outvars=outvars))

    def giving(self, variables: Sequence[Var | Literal]) -> "Program":
        """With any of its variables as the outputs."""
        return Program(self.jaxpr.replace(outvars=list(variables)))

    def cut(self, n: int) -> tuple["Program", "Program"]:
        """Its first `n` equations, and the rest, which takes their results as further inputs."""
        jaxpr = self.jaxpr
        head, tail = jaxpr.eqns[:n], jaxpr.eqns[n:]
        made = {v for eqn in head for v in eqn.outvars}
        read = (*(v for eqn in tail for v in eqn.invars), *jaxpr.outvars)
        passed = list(dict.fromkeys(v for v in read if isinstance(v, Var) and v in made))
        first = Program(jaxpr.replace(eqns=head, outvars=passed))
        rest = Program(jaxpr.replace(eqns=tail, invars=[*jaxpr.invars, *passed]))
        return first._traced_again(), rest._traced_again()

    def _traced_again(self) -> "Program":
        """So that it lists only its own effects."""
        return program_of(self, *self.in_types)

    def equations(self) -> Iterator[JaxprEqn]:
        """All of them, at any depth."""
        todo = [self.jaxpr]
        while todo:
            for eqn in todo.pop().eqns:
                todo.extend(operation_of(eqn).jaxprs())
                yield eqn

    @functools.cached_property
    def computation(self) -> Hashable:
        """Equal for programs that compute the same values, whatever their weak types."""
        return read_jaxpr(self.jaxpr).computation

    def identity(self, differentiable: bool = False) -> Hashable:
        """Equal for programs that can stand in for each other."""
        types = self.in_types, self.out_types
        return self.computation, types, self._derivative() if differentiable else None

    def _derivative(self) -> Hashable:
        """Custom derivative rules are opaque Python until they run, so run them and compare."""
        rules = read_jaxpr(self.jaxpr).rules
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
        computation, inner_rules = read_jaxpr(derivative.jaxpr)
        # Rules that only the derivative calls would matter at second order.
        return (computation, fingerprint(consts)) if inner_rules <= rules else object()


class Trace[Extra](NamedTuple):
    program: Program
    consts: list[Array]  # what the function closed over, which the program takes first
    extra: Extra


def trace[Extra](f: Callable[..., tuple[Sequence[object], Extra]], *args: PyTree) -> Trace[Extra]:
    """Traces `f(*args) -> (arrays, extra)`, on arrays or on their types."""
    extras = []

    def body(*args: object) -> Any:  # a fresh function, so JAX has no stale trace of it
        arrays, extra = f(*args)
        extras.append(extra)
        return arrays

    closed = jax.make_jaxpr(body)(*args)
    jaxpr = closed.replace(constvars=[], invars=[*closed.constvars, *closed.invars])
    # While its stand-in for a NumPy array lives, JAX reuses it, and misses changes made in place.
    consts: list[Any] = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
    return Trace(Program(jaxpr), consts, extras[0])


def program_of(f: Callable[..., Sequence[object]], *args: PyTree) -> Program:
    """Traces `f(*args) -> arrays`, where the arrays that `f` closes over are not needed."""
    return trace(lambda *args: (f(*args), None), *args).program
