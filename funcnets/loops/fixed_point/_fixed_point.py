import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...engine import Report, add_twin, check_body, convert, nan_if, raise_if, without_checks
from ...tracing import (
    Arrays,
    Op,
    Passing,
    Program,
    Sparse,
    batch_max,
    check_no_manual_axes,
    compile_once,
    detach,
    inner_rounding,
    jvp_of,
    passed_on,
    refuse_derivative,
    replace,
    scatter,
    sections,
    select,
)
from ...tree import choose, fingerprint, is_traced
from ..while_loop import Result, check_cap, trace_stages
from ._solvers import Anderson, Noise, Solver, largest

_UNSURE = (
    "A leaf of `fn.fixed_point`'s state goes only through primitives that funcnets does not know, "
    "so it may be an input that `f` passes on. Close over it, or put `init` under `stop_gradient`."
)


def fixed_point[Point](
    f: Callable[[Point], Point],
    init: Point,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 1000,
    solver: object = None,
    throw: bool = True,
) -> Result[Point]:
    """Finds `z = f(z)`. With the default `solver`, plain iteration, the value equals:

        z = init
        for steps in range(1, max_steps + 1):
            z, last = f(z), z
            if max(abs(z - last)) <= atol + rtol * max(abs(z)):  # in every leaf
                return Result(z, steps, converged=True)

    A state that has only grown until that test passes counts as diverged.

    Derivatives are those of the exact fixed point, found by a second solve in constant memory.
    `solver` may be a `fn.Anderson` or an Optimistix solver. The default tolerances suit each
    leaf's dtype. Where `f` rounds more coarsely than that, as products in bfloat16 or TF32 do, the
    iteration also ends once it only jitters about one point, by as much as that rounding explains.

    A solve that fails raises. With `throw=False`, `converged` is then false, and derivatives are
    NaN.

    >>> solve = lambda a: fn.fixed_point(lambda z: a * z + 1, 0.0).value
    >>> round(solve(0.5).item(), 3), round(jax.grad(solve)(0.5).item(), 3)
    (2.0, 4.0)
    """
    check_body(f, None, "`fn.fixed_point`", positional=1)
    cap = check_cap(max_steps, "`fn.fixed_point`")
    if not (solver is None or isinstance(solver, Anderson) or _is_optimistix(solver)):
        raise TypeError(
            f"`solver` must be None, `fn.Anderson()` or an Optimistix solver, but is {solver!r}."
        )
    method = Solver(solver, _tolerance(rtol, "rtol"), _tolerance(atol, "atol"), cap)
    z, (*_, step) = trace_stages(lambda z, _: f(z), init)

    check_no_manual_axes([*step.consts, *z], "`fn.fixed_point`")
    z = list(map(convert, z, step.program.out_types))
    program, z, moves = _without_carried_inputs(step.program, z)
    if not any(moves):
        return Result(init, jnp.int32(1), jnp.array(True))
    consts = [*step.consts, *select(z, [not x for x in moves])]
    if rtol is None:
        method = method._replace(
            noise=Noise(*(inner_rounding(program, len(consts), x) for x in Noise._fields))
        )
    problem, args = _Problem(program, len(consts), method, bool(throw)), (consts, select(z, moves))
    out, failed, excess = compile_once(problem.solve, [program], problem.settings, args)(*args)
    if throw:
        names = tuple(select(step.after.names(), moves))
        report = Report(_did_not_converge, ("solve", cap, names))
        *_, steps, _ = out
        out = raise_if(out, failed, report, steps, excess)
    *found, steps, converged = out
    return Result(step.after.skeleton.fill(replace(z, moves, found)), steps, converged)


def _without_carried_inputs(f: Program, z: Arrays) -> tuple[Program, Arrays, list[bool]]:
    """Makes constants of the leaves that `f` passes on as they are. Also says which are left.

    Any value of such a leaf is a fixed point, so the answer does depend on where it starts.
    """
    *consts, position = range(len(f.in_types))
    consts, inputs = sections(consts, len(consts) - len(z))
    z, moves = list(z), []
    for k, own in enumerate(inputs):
        passing = passed_on(f, k)
        moves.append(passing != Passing(own, is_sure=True))
        if passing == Passing(own, is_sure=False):
            z[k] = refuse_derivative(z[k], _UNSURE)
    carried = select(inputs, [not x for x in moves])
    order = [*consts, *carried, *select(inputs, moves), position]
    return f.with_variables(order, select(range(len(z)), moves)), z, moves


class _Problem:
    def __init__(self, f: Program, n_consts: int, solver: Solver, throw: bool):
        self.checked, self.f = f, without_checks(f)
        self.n_consts, self.solver, self.throw = n_consts, solver, throw
        self.settings = "fixed_point", n_consts, fingerprint(solver), throw
        types = [
            *f.out_types,
            jax.typeof(np.int32(0)),
            jax.typeof(np.zeros(len(f.out_types), np.float32)),
        ]
        self.op = Op(self._run, types, self.f.jaxpr, self.settings, jvp=self._jvp)

    def solve(self, consts: Arrays, z: Arrays) -> tuple[Arrays, Array, Array]:
        # Where the search starts does not move the answer.
        start = list(map(detach, z))
        *z, steps, excess = self.op(*consts, *start)

        def twin(_: object) -> None:
            f = lambda z: self.checked(*map(detach, [*consts, *z]), np.int32(0))
            if self.solver.method is None:
                jax.lax.fori_loop(0, batch_max(steps), lambda _, z: f(z), start)
            else:  # its own path is hidden, and plain iteration may diverge
                f(start)
                f(z)

        add_twin(self.checked, twin)
        converged = (excess <= 1).all()
        return [*z, steps, converged], ~converged, excess

    def _apply(self, consts: Any, z: Arrays) -> Arrays:
        return self.f(*consts, *z, np.int32(0))

    def _run(self, *args: Array) -> Arrays:
        consts, start = sections(args, self.n_consts)
        z, steps, excess = self.solver.solve(functools.partial(self._apply, consts), start)
        return [*z, steps, excess]

    def _jvp(self, primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        """The tangent `t` solves `t = J t + b`, where `b` is how the constants move `f(z)`."""
        outs = self.op(*primals)
        (consts, starts), (*z, _, excess) = sections(primals, self.n_consts), outs
        found = (excess <= 1).all()
        # A solve that diverged must not put NaN in the gradient of a loss that leaves it out.
        z = [choose(found, x, detach(start)) for x, start in zip(z, starts, strict=True)]
        floats = list(map(eqx.is_inexact_array, z))
        _, moved = jvp_of(lambda *consts: self._apply(consts, z))(consts, tangents[: len(consts)])
        if all(t is None for t in moved):
            return outs, [None] * len(outs)
        pairs = select(list(zip(z, moved, strict=True)), floats)
        # To transpose the solve, JAX wants all of `b` to depend on the tangents, its zeros too.
        zero = next(t for t in moved if t is not None).ravel()[:0].sum().real
        b = [jnp.full_like(x, zero) if t is None else t for x, t in pairs]
        # Linearised once, so that each step of the solve is only a product.
        f = lambda values: select(self._apply(consts, replace(z, floats, values)), floats)
        jacobian = jax.linearize(f, select(z, floats))[1]
        transposed = lambda u: jax.linear_transpose(jacobian, u)(u)[0]
        t = jax.lax.custom_linear_solve(
            lambda t: list(map(jnp.subtract, t, jacobian(t))),
            b,
            solve=lambda _, b: self._solve_linear(jacobian, b, found, False),
            transpose_solve=lambda _, b: self._solve_linear(transposed, b, found, True),
        )
        return outs, [*scatter(floats, t), None, None]

    def _solve_linear(
        self, product: Callable[[Arrays], Arrays], b: Arrays, found: Array, adjoint: bool
    ) -> Arrays:
        # At unit size, `atol` cannot swallow a small gradient.
        size = functools.reduce(jnp.maximum, map(largest, b))
        scale = jnp.where(size > 0, size, 1)
        b = [(x / scale).astype(x.dtype) for x in b]
        t, steps, excess = self.solver.solve(lambda t: list(map(jnp.add, product(t), b)), b)
        t = [jnp.where(size > 0, x * scale, 0).astype(x.dtype) for x in t]
        failed = (size > 0) & ~(excess <= 1).all()
        if self.throw:
            report = Report(
                _did_not_converge, ("solve for the derivative", self.solver.max_steps, ())
            )
            return raise_if(t, failed, report, steps, excess)
        used = size > 0 if adjoint else True
        return [nan_if(failed | (used & ~found), x) for x in t]


def _is_optimistix(solver: object) -> bool:
    return isinstance(solver, eqx.Module) and hasattr(solver, "terminate")


def _tolerance(value: Any, name: str) -> float | None:
    if value is not None and (is_traced(value) or not value >= 0):
        raise ValueError(f"`{name}` must be a Python number, 0 or more, but is {value}.")
    return None if value is None else float(value)


def _did_not_converge(what: str, cap: int, names: tuple[str, ...], steps: int, excess: Any) -> str:
    worst = int(np.argmax(excess))  # the first NaN, if there is one
    leaf = f"`z{names[worst]}`" if names else "it"
    if np.isnan(excess[worst]):
        cause = (
            f"{leaf} diverged or met NaN, at step {steps}. Check the inputs for NaN, and make `f` "
            "a contraction with one fixed point: use smaller weights, and no residual connection"
        )
    else:
        fix = "Raise `max_steps`" if steps >= cap else "Tighten the solver's own tolerances"
        cause = (
            f"after {steps} of max_steps={cap} steps, {leaf} still changes by {excess[worst]:.3g} "
            f"times the tolerance. {fix}, loosen `rtol`, or if it is only slow try `fn.Anderson()`"
        )
    return (
        f"The {what} in `fn.fixed_point` did not converge: {cause}. With `throw=False`, you get "
        "`result.converged` and NaN derivatives instead of this error."
    )
