"""Value and gradient of an equilibrium layer, `z = tanh(z @ w + x)`.

Optimistix iterates to the same residual, and is timed with each linear solver that suits it.
BiCGStab fails on this problem.
"""

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

import funcnets as fn

from .measure import Row, normal, side_by_side

TOLERANCE = 1e-4


def layer(z, args):
    w, x = args
    return jnp.tanh(z @ w + x)


def ours(w, x):
    return fn.fixed_point(
        lambda z: layer(z, (w, x)), jnp.zeros_like(x), rtol=0, atol=TOLERANCE
    ).value


def theirs(linear_solver):
    solver = optx.FixedPointIteration(rtol=0, atol=TOLERANCE)
    adjoint = optx.ImplicitAdjoint(linear_solver)
    return lambda w, x: (
        optx.fixed_point(
            layer, solver, jnp.zeros_like(x), (w, x), adjoint=adjoint, max_steps=1000
        ).value
    )


def rows(repeats):
    for batch, width in (1, 32), (64, 128):
        w, x = 0.9 * normal(0, width, width) / width**0.5, normal(1, batch, width)
        solvers = {
            "GMRES": lx.GMRES(TOLERANCE, TOLERANCE, restart=20 if batch == 1 else 5),
            "normal CG": lx.Normal(lx.CG(TOLERANCE, TOLERANCE)),
        } | ({"LU": lx.LU()} if batch == 1 else {})
        solves = {"funcnets": ours} | {f"Optimistix, {k}": theirs(s) for k, s in solvers.items()}
        for solve in solves.values():
            z = solve(w, x)
            assert abs(layer(z, (w, x)) - z).max() <= TOLERANCE
        gradients = {
            k: jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1)) for k, f in solves.items()
        }
        yield Row(
            f"fixed point and gradient, {batch} x {width}",
            side_by_side(gradients, (w, x), 3 * repeats, 10 * TOLERANCE),
        )
