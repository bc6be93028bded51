"""Whose memory a step may use, and how `fit` stops on a good trainer though it works in place."""

import copy
import gc

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.optim import keeps_finite
from funcnets.testing import assert_close
from funcnets.tree import aligned_empty

from ..optim.test_optimisers import FLAT, OTHERS, same_bits
from ..reference import normal


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Makes a model of a few numbers count as either."""
    if request.param == "large":
        monkeypatch.setattr("funcnets.train.step._guard._MOST_IN_SMALL", 0)


ACTIONS = (
    "step",
    "step",
    "step",
    "other step",
    "fit",
    "bad fit",
    "read",
    "keep",
    "copy",
    "back",
    "jit",
)


def test_whatever_is_held_keeps_its_values(size):
    """Every step adds one to each weight, so a weight must equal its trainer's count."""
    loss = lambda model, x: -x.mean() * sum(w.sum() for w in model)
    start = fn.Trainer([jnp.zeros(3)] * 9, optax.sgd(1.0), loss)
    under_jit = jax.jit(lambda trainer: trainer.step(jnp.ones(1))[0])

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.lists(st.sampled_from(ACTIONS), min_size=4, max_size=12))
    def check(actions):
        trainer, trainers, models = start, [start], []
        for action in actions:
            if action.endswith("step"):
                trainer = trainer.step(jnp.ones(len(action)))[0]
            elif action == "fit":
                trainers.append(trainer)
                trainer = trainer.fit([jnp.ones(1)] * 3, progress=False)
            elif action == "bad fit":
                with pytest.raises(FloatingPointError) as caught:
                    trainer.fit([jnp.ones(1)] * 3 + [jnp.full(1, jnp.nan)], progress=False)
                assert caught.value.trainer.steps == trainer.steps + 3
                trainer = caught.value.trainer
            elif action == "read":
                models.append((trainer.steps, trainer.model))
            elif action == "back":
                trainer = trainers[-1]
            elif action == "jit":
                trainer = under_jit(trainer)
            else:
                trainers.append(copy.copy(trainer) if action == "copy" else trainer)
        for steps, model in models + [(t.steps, t.model) for t in (trainer, *trainers)]:
            np.testing.assert_array_equal(model, steps)

    check()


def test_a_trainer_that_has_stepped_can_be_closed_over():
    start = fn.Trainer([jnp.zeros(3)] * 9, optax.sgd(1.0), lambda m: -sum(m).sum()).step()[0]
    assert jax.jit(lambda: start.step()[0].model[0])().tolist() == [2] * 3
    assert start.model[0].tolist() == [1] * 3


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_outlives_a_donating_trainer(copied):
    model = fn.nn.Linear(1, 1, key=jax.random.key(0))
    trainer = fn.Trainer(model, optax.sgd(1.0), lambda m: -m.bias.sum(), donate=True).step()[0]
    best = copied(trainer)
    assert (trainer.step()[0].model.bias, best.model.bias, best.step()[0].model.bias) == (2, 1, 2)


def test_a_batch_may_be_refilled_as_soon_as_step_returns():
    loss = lambda w, x: -w * fn.repeat(jnp.sin, w * jnp.ones(99), 9999).max().clip(1, 1) * x[-1]
    trainer, batch = (
        fn.Trainer(jnp.zeros(()), optax.sgd(1.0), loss),
        aligned_empty((1024,), np.dtype("f4")),
    )
    for i in range(1, 6):
        batch[:] = i
        trainer, _ = trainer.step(batch)
    assert trainer.model == 15


def test_a_step_that_raises_spoils_no_memory_for_the_next():
    def loss(w, x):
        x = eqx.error_if(x, x.min() < 0, "negative")
        return -w.sum() + 0 * fn.repeat(lambda x: jnp.tanh(x @ w), x, 5).sum()

    trainer, x = fn.Trainer(jnp.zeros((3, 3)), optax.sgd(1.0), loss), jnp.ones((2, 3))
    for _ in range(3):
        trainer, _ = trainer.step(x)
        with pytest.raises(Exception, match="negative"):
            failed = trainer.step(-x)
            jax.block_until_ready(failed[1])
    assert (trainer.step(x)[0].model == 4).all()


def refuses_negatives(x):
    return eqx.error_if(x, x < 0, "negative")


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("check", [lambda x: x, refuses_negatives], ids=["plain", "raising"])
def test_fit_holds_one_copy_of_the_state(check, donate):
    """Beside the trainer that it was called on, unless that is donated."""
    n, seen = 2**20 + 1, []

    def batch(step):
        live = {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (n,)}
        seen.append(frozenset(live))
        return 1.0

    gc.collect()
    gc.disable()  # a reference cycle must not hold an array either
    try:
        loss = lambda w, x: w.sum() * check(x)
        start = fn.Trainer(jnp.zeros(n), optax.adam(0.1), loss, donate=donate)
        start.fit(batch, 6, progress=False)
    finally:
        gc.enable()
    assert len(set(seen[1:])) == 1 and len(seen[-1]) == (3 if donate else 6)


@pytest.mark.parametrize("name", ["adamw, masked", "lamb, clipped", "adafactor", "every second"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_step_that_fails_leaves_every_array_as_it_was(name, bad, size):
    def loss(stack, x):
        y = fn.fold(lambda y, w: jnp.tanh(y @ w), jnp.ones(3), stack)
        return y.sum() * refuses_negatives(x)

    start = fn.Trainer(fn.Stack.of(normal(0, 4, 3, 3)), (FLAT | OTHERS)[name], loss)
    with pytest.raises(Exception, match=r"negative|not taken") as caught:
        start.fit([1.0, 2.0, bad, 3.0], progress=False)
    assert same_bits(caught.value.trainer, start.fit([1.0, 2.0], progress=False))
    stepped = start.step(1.0)[0].step(2.0)[0].step(3.0)[0]
    assert_close(caught.value.trainer.fit([3.0], progress=False).model, stepped.model)


def test_a_schedule_that_turns_to_nan_stops_the_run_before_it_writes(size):
    start = fn.Trainer(jnp.zeros(2), optax.sgd(lambda t: jnp.sqrt(1 - t / 2)), jnp.sum)
    with pytest.raises(FloatingPointError, match="step 3") as caught:
        start.fit([()] * 9, progress=False)
    assert_close(caught.value.trainer.model, jnp.full(2, -1 - 0.5**0.5))


def test_a_huge_gradient_that_the_optimiser_clips_is_taken(size):
    start = fn.Trainer(jnp.zeros(2), optax.chain(optax.clip(1), optax.sgd(1)), jnp.vdot)
    assert start.fit([jnp.full(2, 1e30)] * 2, progress=False).model.tolist() == [-2, -2]


@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_an_optimiser_without_an_epsilon_stops_on_the_last_good_trainer(adam, size):
    """Without moments, a zero gradient gives 0 / 0."""
    start = fn.Trainer(jnp.zeros(2), adam(1.0, b1=0.0, b2=0.0, eps=0.0), jnp.vdot, donate=True)
    with pytest.raises(FloatingPointError, match="step 2") as caught:
        start.fit([jnp.ones(2), jnp.ones(2), jnp.zeros(2), jnp.ones(2)], progress=False)
    assert caught.value.trainer.model.tolist() == [-2, -2]


@pytest.mark.parametrize("name", ["adamw, masked", "lamb, clipped"])
def test_the_usual_optimisers_are_decided_from_the_gradient(name):
    assert keeps_finite(FLAT[name], FLAT[name].init([jnp.ones(2)]))


@pytest.mark.parametrize("steps", [1, 3])
def test_nan_that_optax_makes_of_a_finite_gradient_is_never_returned_or_saved(
    steps, size, tmp_path, monkeypatch
):
    monkeypatch.setattr("funcnets.train.step._guard.keeps_finite", lambda *_: True)
    start = fn.Trainer(jnp.zeros(2), optax.adam(0.1, eps=0), lambda w: (w * jnp.arange(2)).sum())
    with pytest.raises(FloatingPointError) as caught:
        start.fit([()] * steps, checkpoint=tmp_path / "run", checkpoint_every=1, progress=False)
    last = caught.value.trainer or start
    assert last.model.tolist() == [0, 0] and not [*tmp_path.iterdir()]
