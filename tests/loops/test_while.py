"""`while_loop`, and `repeat` with a traced count."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, compilations, unrolled
from funcnets.testing._check import total
from funcnets.testing._layers import WIDTH
from funcnets.tracing import trace

from .. import strategies as some
from ..reference import KEY, normal, scratch_bytes
from ..strategies import transformed


def grow(w, start=1.0, **options):
    return fn.while_loop(lambda x: x < 100, lambda x: w * x, start, **{"max_steps": 20, **options})


def test_doubling():
    assert grow(2.0) == (128, 7, True)
    assert grow(2.0, max_steps=7) == (128, 7, True)
    assert grow(2.0, max_steps=5, throw=False) == (32, 5, False)
    assert grow(2.0, max_steps=0, throw=False) == (1, 0, False)
    assert grow(2.0, start=200.0) == (200, 0, True)


@pytest.mark.parametrize("first", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("second", [jax.grad, jax.jacfwd])
def test_derivatives_of_doubling(first, second):
    value = lambda w: grow(w).value  # w ** 7
    assert first(value)(2.0) == 448
    assert second(first(value))(2.0) == 7 * 6 * 32
    in_a_scan = lambda w: fn.fold(lambda c, x: c + x * value(w), 0.0, jnp.ones(2))
    assert second(first(in_a_scan))(2.0) == 2 * 7 * 6 * 32


def test_a_third_derivative():
    assert jax.grad(jax.grad(jax.grad(lambda w: grow(w).value)))(2.0) == 7 * 6 * 5 * 16


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_a_cap_that_is_hit_raises_under_transforms(transform):
    with pytest.raises(Exception, match=r"after max_steps=5 steps.* 32 in"):
        jax.block_until_ready(transform(lambda w: grow(w, max_steps=5).value)(2.0))


def test_one_example_at_the_cap_raises_for_the_batch():
    run = jax.vmap(lambda w: grow(w, max_steps=5).steps)
    assert run(jnp.array([10.0, 4.0])).tolist() == [2, 4]
    with pytest.raises(Exception, match=" 32 in"):
        jax.block_until_ready(run(jnp.array([10.0, 2.0])))


@given(
    some.makers,
    st.sampled_from([0, 1, 3, 40]),
    st.sampled_from([2, 50, 10**6]),
    some.keys,
    st.lists(st.sampled_from(list(some.TRANSFORMS)), max_size=2),
)
def test_while_loop_equals_python(make, steps, cap, key, nesting):
    def program(loop):
        def run(module, x):
            def f(carry, key=None):
                noise = 0.0 if key is None else jax.random.uniform(key)
                h = 0.9 * carry["h"] + 0.1 * jnp.tanh(
                    unrolled.call(module, carry["h"] + x + noise, KEY)
                )
                return {"h": h, "sum": carry["sum"] + h.mean() / 10, "i": carry["i"] + 1}

            result = loop(
                lambda c: c["i"] < steps, f, {"h": x, "sum": 0.0, "i": 0}, max_steps=cap, key=key
            )
            return some.numbers_as_arrays(result._replace(converged=1 * result.converged))

        module, x = make(KEY), normal(0, WIDTH)
        by_module = eqx.filter_grad(lambda module: total(run(module, x)))(module)
        return by_module, transformed(lambda x: run(module, x), nesting)(x)

    ours = lambda *args, **options: fn.while_loop(*args, throw=False, **options)
    assert_close(program(ours), program(unrolled.while_loop))


def descend(loop, w, x, floor):
    """Takes the root of `x - floor`, so that one step more than `cond` allows gives NaN."""
    f = lambda x: jnp.sqrt(x - floor) * w
    return loop(lambda x: x > floor, f, x, max_steps=100).value


@given(
    st.lists(st.sampled_from([-1.0, 0.5, 1.5, 3.0, 50.0, 1e6]), min_size=1, max_size=4),
    st.sampled_from(["grad of vmap", "vmap of grad", "jvp of vmap", "hessian", "vmap of vmap"]),
)
def test_each_example_stops_alone_and_its_nans_stay_out(starts, how):
    xs, floors, w = jnp.array(starts), 1 + jnp.arange(len(starts)) / 8, jnp.float32(0.9)
    ours = lambda *args: descend(fn.while_loop, *args)
    python = lambda *args: descend(unrolled.while_loop, *args)
    mapped = jax.vmap(ours, (None, 0, 0))
    looped = lambda w, xs, floors, f=python: stack(
        [f(w, *pair) for pair in zip(xs, floors, strict=True)]
    )
    stack = lambda items: jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)
    summed = lambda f: lambda *args: jnp.sin(f(*args)).sum()
    gradient = lambda f: jax.value_and_grad(summed(f), (0, 1, 2))
    if how == "vmap of grad":
        actual = jax.vmap(gradient(ours), (None, 0, 0))(w, xs, floors)
        assert_close(actual, looped(w, xs, floors, gradient(python)))
        return
    if how == "vmap of vmap":
        mapped = lambda w, *args: jax.vmap(jax.vmap(ours, (None, 0, 0)), (None, 0, 0))(
            w, *(a[:, None] for a in args)
        )[:, 0]
    transform = {
        "jvp of vmap": lambda f: lambda *args: jax.jvp(f, args, args),
        "hessian": lambda f: jax.hessian(summed(f)),
    }.get(how, gradient)
    assert_close(transform(mapped)(w, xs, floors), transform(looped)(w, xs, floors), 1e-4)


@pytest.mark.parametrize("cap", [65, 2200, 70_000, 2**30])
def test_the_tape_at_every_boundary(cap):
    # Each step has its own slope, so a state restored from the wrong slot would show.
    f = lambda w: lambda c: (c[0] + 1, c[1] + 1e-3 * jnp.sin(w * c[1] + 0.01 * c[0]))
    ours = jax.jit(jax.value_and_grad(lambda w, n: fn.repeat(f(w), (0, w), n, max_steps=cap)[1]))

    @jax.jit
    def forward_mode(w, n):
        run = lambda w: jax.lax.fori_loop(0, n, lambda _, c: f(w)(c), (0, w))[1]
        return jax.jvp(run, (w,), (1.0,))

    for n in 0, 1, 63, 64, 65, 128, 129, 2047, 2048, 2049, 2200, 4161, 65_536, 65_537, 70_000:
        if n <= cap:
            assert_close(ours(0.7, n), forward_mode(0.7, n), 2e-4)


def test_a_large_cap_costs_little_memory():
    def memory(cap, transform):
        run = lambda w: fn.while_loop(
            lambda x: x.sum() < 1e6, lambda x: x * w + 1, w, max_steps=cap
        )
        return scratch_bytes(transform(lambda w: run(w).value.sum()), jnp.ones(10_000)) / 40_000

    # In carries: one chunk of residuals, and 31 saved states per base-32 digit of the cap.
    assert memory(10**6, jax.grad) < 300
    assert memory(10**6, lambda f: lambda w: jax.jvp(f, (w,), (w,))) < 300


def test_weights_stay_off_the_tape_and_are_shared_by_a_batch():
    def loss(w, xs):
        f = lambda x: jnp.tanh(x @ w)
        return jax.vmap(lambda x: fn.while_loop(jnp.any, f, x, max_steps=1000).value)(xs).sum()

    assert scratch_bytes(jax.grad(loss), jnp.ones((1000, 1000)), jnp.ones((16, 1000))) < 10 * 4e6


def test_a_measure_that_only_cond_reads_does_not_spoil_the_gradient():
    def run(target):
        def f(carry):
            new = jnp.minimum(carry[0] + 1, target)
            return new, jnp.linalg.norm(new - carry[0])  # its slope at the last step is NaN

        return (
            fn.while_loop(lambda c: c[1] > 0, f, (jnp.zeros(2), jnp.inf), max_steps=9)
            .value[0]
            .sum()
        )

    assert jax.grad(run)(jnp.array([2.5, 1.5])).tolist() == [1, 1]


def test_a_part_of_the_carry_that_no_input_moves_has_no_tangent():
    f = lambda w: lambda c: (c[0] + 1, c[1] + w * jnp.sqrt(c[0]))
    run = lambda w: fn.while_loop(lambda c: c[0] < 2, f(w), (0.0, 0.0), max_steps=9).value[1]
    assert jax.jacfwd(run)(3.0) == jax.grad(run)(3.0) == 1


def test_a_dtype_that_settles():
    f = lambda x: x + jnp.float32(x.dtype.itemsize)
    for limit, expected in (0, 0), (1, 2), (9, 10):
        value = fn.while_loop(lambda x: x < limit, f, jnp.bfloat16(0), max_steps=9).value  # noqa: B023
        assert (value, value.dtype) == (expected, jnp.float32)


def test_python_flags_and_modules_in_the_carry():
    mlp = eqx.nn.MLP(2, 2, 3, 1, key=KEY)
    f = lambda c: (False, c[1], c[1](c[2]))
    again, module, x = fn.while_loop(lambda c: c[0], f, (True, mlp, jnp.ones(2)), max_steps=9).value
    assert not again and module.activation is mlp.activation
    assert_close(x, mlp(jnp.ones(2)))


def test_custom_vjp_in_the_body():
    halve_gradient = jax.custom_vjp(lambda x: x)
    halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    assert jax.grad(lambda x: fn.repeat(halve_gradient, x, 3, max_steps=100))(1.0) == 1 / 8


def test_a_collective_in_cond_stops_the_batch_together():
    cond = lambda x: jax.lax.pmin(x, "batch") < 100
    run = lambda x: fn.while_loop(cond, lambda x: 2 * x, x, max_steps=20).value
    assert jax.vmap(run, axis_name="batch")(jnp.array([1.0, 50.0])).tolist() == [128, 6400]


@given(
    st.integers(0, 5),
    st.none() | st.integers(0, 6),
    some.keys,
    st.booleans(),
    some.remats,
    st.sampled_from([jnp.float32, jnp.bfloat16]),
    st.lists(st.sampled_from(list(some.TRANSFORMS)), max_size=2),
)
def test_repeat_with_a_traced_count(n, grad_steps, key, reverse, remat, dtype, nesting):
    def program(repeat):
        def run(x):
            f = lambda h, key=None: jnp.sin(h * x + (0 if key is None else jax.random.uniform(key)))
            out = repeat(f, x.astype(dtype), grad_steps=grad_steps, key=key, reverse=reverse)
            return out.astype(jnp.float32)

        return transformed(run, ["grad", *nesting[:1]] if grad_steps else nesting)(normal(0, 3))

    ours = lambda f, x, **kw: jax.jit(lambda n: fn.repeat(f, x, n, max_steps=5, remat=remat, **kw))(
        n
    )
    python = lambda f, x, **kw: unrolled.repeat(f, x, n, **kw)
    assert_close(program(ours), program(python), None if dtype == jnp.float32 else 4e-2)


def test_a_count_per_example():
    run = lambda w: jax.vmap(
        lambda n: fn.repeat(lambda x: w * x, 1.0, n, max_steps=9, grad_steps=2)
    )
    counts = jnp.array([0, 1, 4])
    assert run(2.0)(counts).tolist() == [1, 2, 16]
    assert jax.jacrev(lambda w: run(w)(counts))(2.0).tolist() == [0, 1, 16]


@pytest.mark.parametrize("n", [-1, 6, 2**31 - 1])
def test_a_traced_count_out_of_range(n):
    run = lambda x, n: fn.repeat(lambda x: 2 * x, x, n, max_steps=5)
    assert np.isnan(jax.jit(jax.value_and_grad(run))(1.0, n)).all()
    with pytest.raises(Exception, match="`n` must be from 0 to `max_steps`"):
        jax.block_until_ready(jax.jit(run)(1, n))


def test_a_random_recycling_count_does_not_compile():
    stack = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 2, key=KEY)
    x = jnp.ones(2)
    loss = lambda stack, n: fn.repeat(stack, x, n, max_steps=8, grad_steps=1).sum()
    trainer = fn.Trainer(stack, optax.sgd(0.1), loss)
    trainer.step(1), loss(stack, 1)
    with compilations() as events:
        models = [(trainer.step(n)[0].model, loss(stack, n)) for n in (2, 5, 8)]
    assert not events
    gradient = jax.grad(lambda stack: unrolled.repeat(stack, x, 5, grad_steps=1).sum())(stack)
    assert_close(models[1][0], jax.tree.map(lambda p, g: p - 0.1 * g, stack, gradient))


def test_while_loops_nest():
    def run(loop, w):
        inner = lambda x: loop(lambda y: y < 2 * x, lambda y: w * y, x, max_steps=50).value
        return loop(lambda x: x < 30, inner, w, max_steps=50).value

    both = lambda loop: jax.value_and_grad(lambda w: run(loop, w))(jnp.float32(1.3))
    assert_close(both(fn.while_loop), both(unrolled.while_loop))


def test_a_loop_that_does_not_throw_exports():
    run = jax.jit(jax.value_and_grad(lambda w: grow(w, throw=False).value))
    assert jax.export.export(run)(2.0).call(2.0) == (128, 448)


def test_a_key_in_the_carry():
    def run(repeat, w):
        f = lambda c: (c[0] + w * jax.random.uniform(c[1]), jax.random.split(c[1])[0])
        return repeat(f, (0.0, KEY), 70)[0]

    ours = lambda w: run(lambda *args: fn.repeat(*args, max_steps=5000), w)
    assert_close(jax.vmap(jax.grad(ours))(jnp.ones(2))[1], run(unrolled.repeat, 1.0))


@pytest.mark.parametrize("options", [{}, {"reverse": True, "grad_steps": 5, "remat": True}])
def test_a_traced_count_unrolls(options):
    step = lambda w: lambda x, key: jnp.sin(w * x + jax.random.uniform(key))
    ours = lambda w, n, k: fn.repeat(step(w), w, n, max_steps=11, key=KEY, unroll=k, **options)
    equations = lambda k: trace(lambda n: ([ours(0.5, n, k)], None), 3)[0].equations()
    sines = lambda k: sum(eqn.primitive.name == "sin" for eqn in equations(k))
    assert sines(4) == 5 * sines(1)  # a block of four, and one for the rest
    meaning = {name: x for name, x in options.items() if name != "remat"}
    compiled = jax.jit(jax.value_and_grad(lambda w, n: ours(w, n, 4)))
    for n in 0, 3, 4, 11:
        python = lambda w, n=n: unrolled.repeat(step(w), w, n, key=KEY, **meaning)
        assert_close(compiled(jnp.float32(0.5), n), jax.value_and_grad(python)(jnp.float32(0.5)))


@pytest.mark.parametrize("remat", [True, "nested", jax.checkpoint_policies.nothing_saveable])
def test_remat_stores_less_for_the_same_gradient(remat):
    def gradient(remat):
        step = lambda w: lambda c: (c[0] + 1, jnp.sin(jnp.sin(jnp.sin(jnp.sin(c[1] * w)))))
        run = lambda w, x: fn.while_loop(
            lambda c: c[0] < 70, step(w), (0, x), max_steps=99, remat=remat
        )
        return jax.grad(lambda w, x: run(w, x).value[1].sum())

    args = jnp.float32(1.5), normal(0, 4096)
    assert_close(gradient(remat)(*args), gradient(False)(*args))
    assert scratch_bytes(gradient(remat), *args) < scratch_bytes(gradient(False), *args) / 2
