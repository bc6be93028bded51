"""The kit passes on funcnets, and fails on what is wrong."""

import itertools
import os
import subprocess
import sys

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import assert_close, check_layer, compilations, strategies, unrolled
from funcnets.testing._suite import PROPERTIES

from .. import faults
from ..reference import KEY

X = jnp.linspace(-1, 1, 4)


def command(*args):
    env = {**os.environ, "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    return subprocess.run(
        [sys.executable, "-m", "funcnets.testing", *args], capture_output=True, text=True, env=env
    )


@pytest.mark.slow
def test_the_suite_passes():
    done = command("--examples=1")
    assert done.returncode == 0 and "70 passed, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("products", ["tf32", "bfloat16"])
def test_the_suite_passes_and_still_bites_where_products_round_coarsely(products):
    rows = ["fixed_point", "attention", "layers", "steps", "training", "sparse_training"]
    arguments = [faults.COARSE, products, "--examples=1", "--dtypes=float32", "--only", *rows]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    shown = {"tf32": "0.0049", "bfloat16": "0.039"}[products]
    assert done.returncode == 0 and f"operations: {shown}" in done.stdout, done.stdout + done.stderr
    assert faults.is_caught(faults.FAULTS["the Trainer does nothing"], products)


def test_an_absent_device_is_an_error():
    done = command("--device", "gpu" if jax.default_backend() == "tpu" else "tpu")
    assert done.returncode == 2 and "Install JAX for that device" in done.stderr and not done.stdout


def test_generated_programs():
    PROPERTIES["nestings"].run("float32", hypothesis.settings().max_examples)


Program = strategies.Program
# What generated programs have found.
FOUND = [
    (Program("stack", Program("repeat", grad_steps=1), remat="policy"), jnp.complex64),
    (Program("vmap", Program("jvp", Program("while_loop", traced=True))), jnp.float32),
    (Program("vmap", Program("grad", Program("repeat", traced=True))), jnp.float32),
]


@pytest.mark.parametrize("program, dtype", FOUND)
def test_programs_that_once_failed(program, dtype):
    program.check(dtype)


@hypothesis.given(strategies.stacks(), strategies.banks(), strategies.layers(), strategies.arrays())
@hypothesis.settings(max_examples=2)
def test_drawn_models_can_be_called(stack, bank, layer, x):
    name = bank.names[0]
    expected = unrolled.fold(lambda x, f, key: unrolled.call(f, x, key), x, list(stack), key=KEY)
    assert_close(stack(x, key=KEY), expected)
    assert_close(bank(name, x, key=KEY), unrolled.call(bank[name], x, KEY))
    assert unrolled.call(layer, x, KEY).shape == (strategies.WIDTH,)


def test_a_layer_with_statistics_and_dropout_passes():
    make = lambda key: fn.nn.Sequential(
        fn.nn.Linear(2, 2, key=key), fn.nn.BatchNorm(2), jnp.tanh, fn.nn.Dropout(0.1)
    )
    check_layer(make, jax.random.normal(KEY, (8, 2)), examples=2)


def test_mixed_precision_and_keyword_arguments_pass():
    def make(key):
        attention = fn.nn.MultiHeadAttention(2, 4, dtype=jnp.bfloat16, key=key)
        return eqx.Partial(residual, attention)

    def residual(f, x, mask, key):
        return x + f(x, mask=mask)

    check_layer(make, jnp.stack([X, -X]), mask=jnp.tri(2, dtype=bool), examples=1)


def test_no_error_hides_behind_a_tolerance_of_zero_or_a_masked_logit():
    for actual, rtol in (X.at[0].set(-1e30) + 1e-7, 0.0), (-X.at[0].set(1e30), None):
        with pytest.raises(AssertionError):
            assert_close(actual, X.at[0].set(-1e30), rtol)


class Layer(eqx.Module):
    w: jax.Array
    f: object = eqx.field(static=True)

    def __call__(self, x):
        return {"h": self.f(x["h"] * self.w)}


@jax.custom_vjp
def drifting(x):
    return x


drifting.defvjp(lambda x: (x, None), lambda _, g: (g * next(CALLS),))
CALLS = itertools.count()
WRONG = {
    "As built, layer 0.w is": lambda _: Layer(
        jnp.float32(np.random.default_rng().random()), jnp.sin
    ),
    r"In step 0, the output\['h'\] is": lambda _: Layer(X, counting),
    r"In step 0, the output\['h'\] is .*e-0": lambda _: Layer(X, faint),
    "The gradient of layer 0.w is": lambda _: Layer(X, drifting),
    "compiles again: it holds a new function": lambda _: Layer(X, lambda x: x),
}


def faint(x):
    return 1e-6 * (x + next(CALLS) % 7)


def counting(x):
    return x + next(CALLS)


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_layer_fails_in_the_smallest_example(message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_layer(WRONG[message], {"h": X}, examples=1)
    assert "depth=2" in "".join(caught.value.__notes__)


@pytest.mark.parametrize(
    "actual, message",
    [
        ({"a": [X, X + 1e-4]}, r"\['a'\]\[1\] is -0.999\d* at \(0,\), not -1.0 within 1.9e-05"),
        ({"a": [X, X * jnp.nan]}, "is nan"),
        ({"a": [X, X.astype(jnp.bfloat16)]}, "is bfloat16 of shape"),
        ({"a": [X]}, r"nothing stands for `\[.a.\]\[1\]`"),
    ],
)
def test_assert_close_names_the_leaf(actual, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, {"a": fn.Stack.of([X, X])})


def test_too_many_compilations_fail():
    def square(x):
        return x * x

    with pytest.raises(AssertionError, match=r"at most 1 .*square"), compilations(at_most=1):
        jax.jit(square)(X), jax.jit(square)(np.ones(7))
