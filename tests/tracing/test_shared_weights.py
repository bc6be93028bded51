"""A shared matrix's gradient is one product after the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._suite import PROPERTIES
from funcnets.tracing import trace

W = jax.random.normal(jax.random.key(0), (128, 128)) / 11
XS = jax.random.normal(jax.random.key(1), (6, 2, 128))


def loss(w, xs=XS, loop=fn.fold, **options):
    return loop(lambda h, x: jnp.tanh(h @ w + x), xs[0], xs, **options).sum()


def sums_in_a_loop(f, w=W):
    """Whether a loop of the gradient multiplies its way to an array of the matrix's shape."""
    program = trace(lambda w: ([jax.grad(f)(w)], None), w).program
    loops = [eqn for eqn in program.equations() if eqn.primitive.name == "scan"]
    return any("f32[128,128] = dot_general" in str(eqn.params["jaxpr"]) for eqn in loops)


@pytest.mark.parametrize("case", PROPERTIES["shared_weights"].corners, ids=lambda case: case.body)
def test_derivatives_equal_those_of_the_python_loop(case):
    PROPERTIES["shared_weights"].check(case, jnp.float32)


@pytest.mark.skipif(jax.config.values["jax_custom_jvp3"], reason="the rule is off")
def test_only_a_small_batch_without_remat_leaves_the_product_for_afterwards():
    assert not sums_in_a_loop(loss)
    assert sums_in_a_loop(lambda w: loss(w, remat=True))
    assert sums_in_a_loop(lambda w: loss(w, jnp.ones((6, 64, 128))))


def test_a_very_long_loop_stores_no_more_for_it():
    long = lambda w: fn.repeat(lambda h: jnp.tanh(h @ w), XS[0], 10**6).sum()
    assert sums_in_a_loop(long)


@pytest.mark.parametrize("unused", [jax.lax.stop_gradient, jnp.zeros_like])
def test_an_infinite_operand_of_a_product_without_a_gradient_spoils_nothing(unused):
    def f(loop, w):
        def step(h, x):
            aside = (x * jnp.inf) @ w
            return jnp.tanh(h @ w + x) + jnp.nan_to_num(unused(aside), posinf=0, neginf=0), aside

        return loop(step, XS[0], XS)[0].sum()

    actual, expected = (jax.grad(f, 1)(loop, W) for loop in (fn.scan, unrolled.scan))
    assert np.isfinite(actual).all()
    assert_close(actual, expected, length=50)


def test_an_output_that_the_matrix_does_not_reach_has_no_tangent():
    def f(w):
        step = lambda c, x: (jnp.tanh(c[0] @ w + x), c[1] * 0.0)
        h, zero = fn.fold(step, (XS[0], jnp.float32(1)), XS)
        return h.sum() + jnp.sqrt(zero)  # whose slope is infinite

    expected = jax.jvp(lambda w: loss(w, loop=unrolled.fold), [W], [W])
    assert_close(jax.jvp(f, [W], [W]), expected, length=50)


def test_checkify_sees_into_the_loop():
    checked = checkify.checkify(lambda w: loss(w, XS.at[3].set(jnp.nan)), checkify.nan_checks)
    assert "nan" in checked(W)[0].get()


def test_second_derivatives_through_an_outer_loop():
    def size(loop, w):
        outer = lambda w: loop(lambda y, _: loss(w, XS + y / 100, loop), 0.0, jnp.arange(2))
        return (jax.grad(outer)(w) ** 2).sum()

    actual, expected = (jax.grad(size, 1)(loop, W) for loop in (fn.fold, unrolled.fold))
    assert_close(actual, expected, length=100)


@pytest.mark.parametrize("steps", [0, 3, 64, 139])
def test_a_while_loop_over_several_chunks(steps):
    def step(w, h):
        aside = jax.lax.stop_gradient(jnp.nan_to_num((h * jnp.inf) @ w, posinf=0, neginf=0))
        return h + jnp.tanh(h @ jnp.sin(w)) / 50 + aside + w[:1] / 50

    ours = lambda w, n: fn.repeat(lambda h: step(w, h), XS[0], n, max_steps=200).std()
    plain = lambda w: jax.lax.fori_loop(0, steps, lambda _, h: step(w, h), XS[0]).std()
    assert_close(jax.jit(jax.grad(ours))(W, steps), jax.grad(plain)(W), length=1000)


def test_examples_of_a_while_loop_that_stop_apart_and_then_overflow():
    def run(w, n, loop):
        step = lambda c: (c[0] + 1, jnp.tanh(c[1] @ w) / (c[0] < n))
        return loop(step, (0, XS[0]), n)[1].std()

    ours = lambda step, start, n: fn.repeat(step, start, n, max_steps=20)
    each = jax.vmap(jax.grad(lambda w, n: run(w, n, ours)), (None, 0))(W, jnp.array([2, 11]))
    expected = [jax.grad(run)(W, n, unrolled.repeat) for n in (2, 11)]
    assert_close(each, jnp.stack(expected), length=100)


def refine(w, h, is_ours, stops):
    """Five steps with a matrix that is large enough for the rule."""
    step = lambda h: jnp.tanh(h @ w) + h / 2
    if not is_ours:
        return unrolled.repeat(step, h, 5)
    return fn.repeat(step, h, jnp.int32(5), max_steps=9) if stops else fn.repeat(step, h, 5)


def in_a_stack(run, ws, is_ours, **options):
    layers, fold = (fn.Stack.of(ws), fn.fold) if is_ours else (ws, unrolled.fold)
    return fold(lambda h, w: run(w, h), XS[0], layers, **(options if is_ours else {}))


def in_a_bank(run, ws, is_ours):
    if not is_ours:
        return jnp.stack([run(ws[i], x) for i, x in zip((2, 0, 2), XS, strict=False)])
    bank = fn.Bank.of(
        {name: jax.tree_util.Partial(run, w) for name, w in zip("abc", ws, strict=True)}
    )
    return bank(jnp.array([2, 0, 2]), XS[:3])


SURROUNDINGS = {
    "stack": in_a_stack,
    "stack with remat": lambda *args: in_a_stack(*args, remat=True),
    "stack with a policy": lambda *args: in_a_stack(
        *args, remat=jax.checkpoint_policies.dots_saveable
    ),
    "bank": in_a_bank,
    "checkpoint": lambda run, ws, _: jax.checkpoint(run)(ws[0] + ws[1], XS[0]),
    "untrained": lambda run, ws, _: run(W, ws[0][:2]),
}


@pytest.mark.parametrize("stops", [False, True], ids=["repeat", "while"])
@pytest.mark.parametrize("where", SURROUNDINGS)
def test_inside_other_features(where, stops):
    def gradient(is_ours):
        run = lambda w, h: refine(w, h, is_ours, stops)
        f = lambda ws: jnp.sin(SURROUNDINGS[where](run, ws, is_ours)).sum()
        return jax.jit(jax.grad(f))([W, W.T, -W / 2])

    assert_close(gradient(True), gradient(False), length=200)


@pytest.mark.parametrize("stops", [False, True], ids=["repeat", "while"])
def test_through_the_trainer(stops):
    def loss_of(is_ours):
        fold = fn.fold if is_ours else unrolled.fold
        return lambda m, x: fold(lambda h, w: refine(w, h, is_ours, stops), x, m).std()

    layers, optimiser, batches = [W, W.T], optax.sgd(0.5, momentum=0.9), [(x,) for x in XS[:3]]
    trainer = fn.Trainer(fn.Stack.of(layers), optimiser, loss_of(True)).fit(batches, progress=False)
    expected = unrolled.train(optimiser, layers, loss_of(False), batches)
    moved = lambda model: [w - old for w, old in zip(model, layers, strict=True)]
    assert_close(moved(trainer.model), moved(expected), length=1000)
