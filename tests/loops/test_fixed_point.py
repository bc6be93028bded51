import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._check import total
from funcnets.testing._layers import WIDTH
from funcnets.tracing import inner_rounding, trace

from .. import strategies as some
from ..reference import KEY, normal, scratch_bytes
from ..strategies import transformed

SOLVERS = [None, fn.Anderson(), optimistix.Newton(rtol=1e-6, atol=1e-6)]


def linear(a, b=1.0, start=0.0, **options):
    return fn.fixed_point(lambda z: a * z + b, start, **options)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_scalar_map(solver):
    z = lambda a, b=1.0: linear(a, b, solver=solver).value
    assert_close(jax.value_and_grad(z, (0, 1))(0.5, 1.0), (2.0, (4.0, 2.0)))
    for outer, inner in (jax.grad, jax.grad), (jax.jacfwd, jax.grad), (jax.grad, jax.jacfwd):
        assert_close(outer(inner(z))(0.5), 16.0)


def test_second_derivatives_inside_a_scan():
    twice = lambda a: fn.fold(lambda c, x: c + linear(a * x).value, 0.0, jnp.ones(2))
    assert_close(jax.grad(jax.grad(twice))(0.5), 32.0)


def test_steps_follow_the_python_loop():
    # The changes are 1, 1/2, 1/4, ..., and the fifth is the first within 0.1.
    assert linear(0.5, rtol=0, atol=0.1) == (2 - 1 / 16, 5, True)


@pytest.mark.parametrize("a", [2.0, -1.0, jnp.nan])
def test_a_failed_solve_never_passes(a):
    assert not linear(a, throw=False).converged
    for derivative in jax.grad, jax.jacfwd:
        assert jnp.isnan(derivative(lambda a: linear(a, throw=False).value)(a))
    for transform in jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f)):
        with pytest.raises(Exception, match="did not converge"):
            jax.block_until_ready(transform(lambda a: linear(a).value)(a))


@pytest.mark.parametrize("position", [0, 517, 4999])
@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_one_nan_among_many_is_seen(position, solver):
    b = jnp.ones(5000).at[position].set(jnp.nan)
    assert not linear(0.5, b, jnp.zeros(5000), solver=solver, throw=False).converged


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_failed_adjoint_never_passes(derivative):
    # Starting on the unstable fixed point, the forward solve succeeds and the adjoint diverges.
    z = lambda a, **options: linear(a, start=-1.0, **options).value
    assert z(2.0) == -1
    assert jnp.isnan(derivative(lambda a: z(a, throw=False))(2.0))
    with pytest.raises(Exception, match="for the derivative"):
        jax.block_until_ready(derivative(z)(2.0))
    assert_close(derivative(lambda a: z(a, solver=fn.Anderson()))(2.0), 1.0)


def test_a_value_that_did_not_converge_has_no_good_gradient():
    # Far from the answer the map is flat, so the adjoint converges although the solve does not.
    f = lambda b: lambda z: jnp.where(z > 10, jax.lax.stop_gradient(z) - b, b)
    assert jnp.isnan(jax.grad(lambda b: fn.fixed_point(f(b), 1e4, throw=False).value)(1.0))


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_size_of_the_gradient_does_not_matter(scale):
    assert_close(jax.grad(lambda a: scale * linear(a).value)(0.5) / scale, 4.0)


@pytest.mark.slow
@given(
    some.makers,
    st.sampled_from([None, fn.Anderson(), fn.Anderson(2)]),
    st.lists(st.sampled_from(list(some.TRANSFORMS)), max_size=2),
)
def test_implicit_derivatives_equal_long_unrolling(make, solver, nesting):
    def program(solve):
        def run(module, x):
            def f(z):
                h = 0.15 * jnp.tanh(unrolled.call(module, z["h"] + x, KEY)) + 0.1 * z["mean"]
                return {"h": h, "mean": z["h"].mean(), "label": z["label"]}

            return solve(f, {"h": jnp.zeros(WIDTH), "mean": 0.0, "label": jnp.int32(7)})

        module, x = make(KEY), normal(0, WIDTH)
        by_module = eqx.filter_grad(lambda module: total(run(module, x)))(module)
        return by_module, transformed(lambda x: run(module, x), nesting)(x)

    ours = lambda f, init: fn.fixed_point(f, init, solver=solver).value
    assert_close(program(ours), program(lambda f, init: unrolled.repeat(f, init, 25)))


def equilibrium(w, x, **options):
    return fn.fixed_point(lambda z: jnp.tanh(z @ w + x), jnp.zeros_like(x), **options)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_derivatives_equal_finite_differences(solver):
    with jax.enable_x64():
        w, x, direction = (normal(i, 6, 6, dtype=jnp.float64) for i in range(3))
        loss = jax.jit(
            lambda t: jnp.sin(equilibrium((w + t * direction) / 4, x, solver=solver).value).sum()
        )
        h = 1e-4
        assert_close(jax.grad(loss)(0.0), (loss(h) - loss(-h)) / (2 * h), 1e-6)
        assert_close(jax.hessian(loss)(0.0), (loss(h) - 2 * loss(0.0) + loss(-h)) / h**2, 1e-3)


@pytest.mark.parametrize("solver", SOLVERS[:2])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("gain", [0.5, 0.9])
def test_default_tolerances_suit_the_dtype(dtype, solver, gain):
    w, x = normal(0, 128, 128, dtype=dtype) * (gain / 128**0.5), normal(1, 32, 128, dtype=dtype)
    z, pull = jax.vjp(lambda x: equilibrium(w, x, solver=solver).value, x)
    wide = lambda x: unrolled.repeat(lambda z: jnp.tanh(z @ w.astype(float) + x), 0 * x, 100)
    exact, pull_exact = jax.vjp(wide, x.astype(float))
    assert z.dtype == dtype
    actual = z.astype(float), pull(jnp.ones_like(z))[0].astype(float)
    assert_close(
        actual, (exact, pull_exact(jnp.ones_like(exact))[0]), max(6 * jnp.finfo(dtype).eps, 5e-5)
    )


def test_anderson_takes_fewer_steps_on_a_slow_map():
    a = jnp.linspace(0.5, 0.98, 20)
    plain, fast = (linear(a, start=jnp.zeros(20), solver=solver) for solver in SOLVERS[:2])
    assert fast.steps < plain.steps / 3
    assert_close(fast.value, 1 / (1 - a), 1e-3)


def test_complex_numbers():
    z = lambda a, **options: linear(a * 1j, **options).value  # 1 / (1 - ai)
    for solver in SOLVERS[:2]:
        assert_close(jax.grad(lambda a: z(a, solver=solver).imag)(0.5), 0.75 / 1.25**2)  # noqa: B023


def test_each_example_converges_or_fails_alone():
    a = jnp.array([0.1, 0.5, 2.0])
    result = jax.vmap(lambda a: linear(a, throw=False))(a)
    assert result.converged.tolist() == [True, True, False] and result.steps[0] < result.steps[1]
    gradient = jax.grad(lambda a: jax.vmap(lambda a: linear(a, throw=False).value)(a).sum())(a)
    np.testing.assert_allclose(gradient, [1 / 0.81, 4, np.nan], rtol=1e-4)


def test_a_failed_example_that_the_loss_leaves_out_does_no_harm():
    def loss(w):
        result = jax.vmap(lambda a: linear(w * a, throw=False))(jnp.array([0.5, 2.0]))
        return jnp.where(result.converged, result.value, 0).sum()

    assert_close(jax.grad(loss)(1.0), 2.0)


def test_memory_does_not_grow_with_the_steps():
    def memory(cap):
        loss = lambda w, xs: jax.vmap(lambda x: equilibrium(w, x, max_steps=cap).value)(xs).sum()
        return scratch_bytes(jax.grad(loss), jnp.ones((500, 500)), jnp.ones((64, 500)))

    assert memory(10) == memory(10**6) < 4 * 1e6


def test_a_stack_and_a_while_loop_inside_the_map():
    stack = fn.Stack(lambda key: fn.nn.Linear(3, 3, key=key), 2, key=KEY)

    def run(solve, repeat, stack):
        return jnp.sin(solve(lambda z: 0.2 * repeat(lambda h: jnp.tanh(stack(h)), z + 1))).sum()

    ours = (
        lambda f: fn.fixed_point(f, jnp.zeros(3)).value,
        lambda f, x: fn.repeat(f, x, 2, max_steps=4),
    )
    python = lambda f: unrolled.repeat(f, jnp.zeros(3), 20), lambda f, x: f(f(x))
    assert_close(*(jax.value_and_grad(run, 2)(*how, stack) for how in (ours, python)))


@pytest.mark.parametrize(
    ("f", "start", "options"),
    [
        (lambda z: z + 2 + jnp.tanh(z), jnp.zeros(3), {"solver": fn.Anderson()}),
        (
            lambda z: z + jax.nn.sigmoid(normal(0, 3, 3) @ jnp.tanh(z)),
            jnp.zeros(3),
            {"solver": fn.Anderson()},
        ),
        (lambda z: z + 1, jnp.zeros(2, jnp.bfloat16), {}),
        (lambda z: z + 1, 0.0, {"rtol": 1e-2}),
    ],
)
def test_a_state_that_runs_away_is_not_converged(f, start, options):
    assert not fn.fixed_point(f, start, throw=False, **options).converged


def test_a_singular_adjoint_is_not_a_gradient():
    stationary = lambda logits: fn.fixed_point(
        lambda p: p @ jax.nn.softmax(logits), jnp.ones(4) / 4, solver=fn.Anderson(), throw=False
    ).value[0]
    assert jnp.isnan(jax.grad(stationary)(normal(0, 4, 4))).all()


def test_a_huge_constant_does_not_loosen_the_tolerance():
    masked = lambda z: jnp.where(jnp.array([True, False]), z / 2 + 1, -1e9)
    assert abs(fn.fixed_point(masked, jnp.zeros(2)).value[0] - 2) < 1e-3


def test_a_warm_start_and_a_start_near_zero():
    assert linear(0.5, start=2.0) == (2, 1, True)
    assert_close(fn.fixed_point(lambda z: 2 * z * (1 - z), 1e-6).value, 0.5)


ROUNDED = {
    "bfloat16": (lambda x: x.astype(jnp.bfloat16), 2.0**-7),
    "TF32": (lambda x: jax.lax.reduce_precision(x, 8, 10), 2.0**-10),
}


@pytest.mark.parametrize("solver", [None, fn.Anderson()])
@pytest.mark.parametrize("products", ROUNDED)
def test_it_converges_as_closely_as_its_products_allow(products, solver):
    rounded, epsilon = ROUNDED[products]
    w, xs = 0.9 * normal(0, 128, 128) / 128**0.5, normal(1, 32, 128)

    def solve(rounded, w, x):
        f = lambda z: jnp.tanh((rounded(z) @ rounded(w)).astype(jnp.float32) + x)
        return fn.fixed_point(f, jnp.zeros_like(x), solver=solver).value

    def both(rounded):
        z, pull = jax.vjp(lambda w: jax.vmap(lambda x: solve(rounded, w, x))(xs), w)
        return z, pull(xs)[0], solve(rounded, w, xs)

    assert_close(jax.jit(both, static_argnums=0)(rounded), both(lambda x: x), 4 * epsilon)


def test_coarse_rounding_excuses_no_more_than_it_explains():
    coarse = lambda z: jnp.asarray(z, jnp.bfloat16).astype(jnp.float32)
    converged = lambda f, **options: fn.fixed_point(f, 1.0, throw=False, **options).converged
    assert not converged(lambda z: 2.2 - coarse(z))  # it jumps between 1 and 1.2
    assert not converged(lambda z: 2.001 - z)  # a small jump, but in full precision
    assert not converged(lambda z: z + 1 + 0 * coarse(z))
    assert not converged(lambda z: 2.01 - coarse(z), rtol=1e-5)
    # While it improves, it goes on.
    slow = fn.fixed_point(lambda z: 0.98 * z + 1 + 0 * coarse(z), 0.0).value
    assert abs(slow - 50) < 0.02


def test_a_devices_own_products_count_as_rounding():
    def noise(platform, precision):
        product = lambda z: ([jnp.dot(z, z, precision=precision)], None)
        return inner_rounding(trace(product, jnp.ones((2, 2)))[0], 0, platform)

    assert [noise(name, "default") for name in ("cpu", "gpu", "tpu")] == [None, 2**-10, 2**-7]
    assert noise("gpu", "highest") is None and noise("cpu", "BF16_BF16_F32") == 2**-7


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_input_that_the_state_carries_gets_its_gradient(wrap):
    """z = a z + b has dz/da = 4 and dz/db = 2."""
    step = lambda a: wrap(lambda state: (a * state[0] + state[1], state[1]))
    solve = lambda a, b: fn.fixed_point(step(a), (jnp.zeros(()), b)).value[0]
    a, b = jnp.float32(0.5), jnp.float32(1)
    assert_close(jax.grad(solve, (0, 1))(a, b), (4.0, 2.0), 1e-4)
    assert_close(jax.jit(jax.grad(lambda b: solve(0.5, b)))(b), 2.0, 1e-4)


def test_slow_growth_and_slow_spirals_are_not_taken_for_rounding():
    coarse = lambda z: jnp.asarray(z, jnp.bfloat16).astype(jnp.float32)
    leaves_a_saddle = lambda z: 0.9 * z + 0.1 * jnp.tanh(coarse(1.2 * z))
    assert abs(fn.fixed_point(leaves_a_saddle, jnp.float32(0.01)).value - 0.657) < 0.01
    assert not fn.fixed_point(lambda z: z + 0.01 * coarse(z), 1.0, throw=False).converged
    for angle in 0.05, 1.0:
        turn = 0.99 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        spiral = lambda z, turn=turn: turn @ z + 1 + 0 * coarse(z)
        z = fn.fixed_point(spiral, jnp.zeros(2), max_steps=5000).value
        assert_close(z, np.linalg.solve(np.eye(2) - turn, np.ones(2)), 1e-3)
