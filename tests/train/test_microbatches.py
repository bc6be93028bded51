"""A step in microbatches equals the step on the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal, scratch_bytes

X = normal(0, 6, 3)


def masked_loss(model, ids, x, real):
    errors = (model["heads"](ids, model["blocks"](x)) ** 2).sum(-1)
    metrics = {
        "each": errors,
        "by feature": jax.lax.stop_gradient(x * real[:, None]).sum(0) / real.sum(),
        "count": real.sum(),
        "any": real.any(),
        "nested": {"python": 2},
    }
    return fn.Loss((errors * real).sum() / real.sum(), metrics, weight=real.sum())


@settings(max_examples=4)
@given(
    st.sampled_from([2, 3, 6]),
    st.lists(st.booleans(), min_size=6, max_size=6).filter(any),
    st.booleans(),
)
@example(3, [False, False, True, False, True, True], True)
def test_unequal_counts_banks_and_metrics(n, real, sparse):
    make = lambda key: fn.nn.Linear(3, 3, key=key)
    model = {
        "blocks": fn.Stack(make, 2, key=KEY),
        "heads": fn.Bank(make, list("abcdefgh"), key=KEY),
    }
    optimiser = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, eps=1e-3))

    def step(n):
        trainer = fn.Trainer(model, optimiser, masked_loss, microbatches=n, sparse=sparse)
        trainer, metrics = trainer.step(list("abacca"), X, np.array(real))
        return trainer.model, trainer.opt_state, metrics

    assert_close(step(n), step(1))


def test_keys_and_statistics_follow_the_python_loop():
    model = fn.nn.Sequential(fn.nn.Linear(3, 3, key=KEY), fn.nn.BatchNorm(3), fn.nn.Dropout(0.5))

    def loss(model, x, scale, key):
        y, model = model(x, key=key)
        return fn.Loss(scale * jnp.sin(y).mean(), model=model)

    trainer = fn.Trainer(model, optax.sgd(1.0), loss, key=KEY, microbatches=2)
    actual = trainer.fit([(X, 2.0)], progress=False).model
    kernel, now = model[0].kernel, model
    for j, x in enumerate(X.reshape(2, 3, 3)):
        key = jax.random.fold_in(jax.random.fold_in(KEY, 0), j)
        kernel -= jax.grad(lambda m, x=x, key=key: loss(m, x, 2.0, key).value)(now)[0].kernel / 2
        now = loss(now, x, 2.0, key).model
    assert_close((actual[0].kernel, actual[1].mean), (kernel, now[1].mean))


def test_a_line_search_sees_the_whole_batch():
    loss = lambda w, x: ((x @ w - 1) ** 2).mean()
    step = lambda n: fn.Trainer(jnp.ones(3), optax.lbfgs(), loss, microbatches=n).step(X)[0].model
    assert_close(step(3), step(1), 1e-4)


def test_memory_falls_with_the_number_of_parts():
    stack = fn.Stack(
        lambda key: fn.nn.Sequential(fn.nn.Linear(8, 8, key=key), jnp.tanh), 32, key=KEY
    )
    start = lambda n: fn.Trainer(stack, optax.sgd(0.1), lambda m, x: m(x).mean(), microbatches=n)
    memory = lambda n: scratch_bytes(lambda t, x: t.step(x), start(n), jnp.ones((4096, 8)))
    assert memory(8) < memory(1) / 7


@pytest.mark.parametrize(
    "batch, message",
    [
        ((X[:5],), "5 examples, which do not divide"),
        ((X, X[0]), r"`?batch\[1\]`? has 3"),
        ((1.0,), "needs an array"),
    ],
)
def test_a_batch_that_cannot_be_cut(batch, message):
    with pytest.raises(ValueError, match=message):
        fn.Trainer(jnp.ones(()), optax.sgd(0.1), lambda w, *_: w, microbatches=2).step(*batch)
