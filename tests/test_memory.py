"""What gradients store, and whose memory a step may use."""

import copy

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.train import _rewrite
from funcnets.train._entries import COPIES_FOR_ONE_ROW
from funcnets.tree import aligned_empty

from .reference import normal, scratch_bytes
from .test_optimisers import FLAT, OTHERS


def block(x, layer):
    return x + jax.nn.gelu(x @ layer["w"] + layer["b"][None])


def layers(depth, width):
    return [
        {"w": normal(i, width, width) / width, "b": normal(-i % 99, width)} for i in range(depth)
    ]


def test_a_gradient_stores_the_products_and_the_carry_alone():
    stack, x = fn.Stack.of(layers(64, 16)), normal(0, 512, 16)
    stored = scratch_bytes(jax.grad(lambda stack: fn.fold(block, x, stack).sum()), stack)
    assert stored < 2.3 * 64 * x.nbytes


def test_an_effect_in_the_body_is_not_repeated_by_the_gradient():
    seen = []

    def body(x, w):
        jax.debug.callback(lambda x: seen.append(x.item()), x, ordered=True)
        return jnp.square(w * x)

    jax.grad(lambda x: fn.fold(body, x, jnp.array([2.0, 1.0, 1.0])))(1.0)
    jax.effects_barrier()
    assert seen == [1, 4, 16]


@pytest.fixture
def moved(monkeypatch):
    """Makes every model count as large. Lists the loops that an update moves into."""
    moves, pays = [], _rewrite._pays
    monkeypatch.setattr(_rewrite, "LARGE_BYTES", 1)
    monkeypatch.setattr(_rewrite, "_pays", lambda move: pays(move) and not moves.append(move))
    return moves


MOVES = "adamw, masked", "lars", "adafactor", "block clipping", "unit clipping", "sm3", "noise"
STAYS = "lamb, clipped", "clipped updates", "every second", "flattened"


@pytest.mark.parametrize("name", [*MOVES, *STAYS])
def test_an_update_in_the_backward_loop_equals_the_plain_one(name, moved):
    """All axes are equally long, so that none can be told from the layers' by its size."""
    optimiser, blocks = (FLAT | OTHERS)[name], layers(4, 4)
    donate = [*MOVES, *STAYS].index(name) % 2 == 0
    loss = lambda fold: lambda model, x: (fold(block, x, model) ** 2).mean()
    batches = [(normal(i, 4, 4),) for i in range(3)]
    trainer = fn.Trainer(fn.Stack.of(blocks), optimiser, loss(fn.fold), donate=donate)
    for batch in batches:
        trainer, _ = trainer.step(*batch)
    assert_close(trainer.model, unrolled.train(optimiser, blocks, loss(unrolled.fold), batches))
    assert bool(moved) == (name in MOVES) or (donate and COPIES_FOR_ONE_ROW)


def test_two_stacks_of_which_one_is_partly_frozen_and_one_is_used_twice(moved):
    model = layers(3, 4), layers(4, 4)[::-1]
    run = lambda fold: lambda m, x: fold(block, fold(block, fold(block, x, m[1]), m[0]), m[1]).std()
    stacks = fn.freeze(tuple(map(fn.Stack.of, model)), lambda m: m[0][1])
    batches, optimiser = [(normal(i, 4, 4),) for i in range(3)], optax.adamw(0.1, eps=1e-3)
    trained = [dict.fromkeys("wb", on) for on in (True, False, True, *[True] * 4)]
    expected = unrolled.train(
        optimiser, model, run(unrolled.fold), batches, (trained[:3], trained[3:])
    )
    actual = fn.Trainer(stacks, optimiser, run(fn.fold)).step(*batches[0])[0]
    assert len(moved) == 2
    actual = actual.step(*batches[1])[0].step(*batches[2])[0]
    assert_close(fn.unfreeze(actual.model), expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="updates move on CPU only")
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    "optimiser", [optax.adamw(0.1), optax.lion(0.1), optax.lamb(0.1)], ids=["adamw", "lion", "lamb"]
)
def test_a_large_step_never_holds_the_whole_gradient(optimiser, donate):
    if donate and COPIES_FOR_ONE_ROW:
        pytest.skip("this XLA cannot update a layer in place")
    stack, x = fn.Stack.of([{"w": jnp.eye(256), "b": jnp.ones(256)}] * 64), normal(0, 2, 256)
    trainer = fn.Trainer(stack, optimiser, lambda s, x: fn.fold(block, x, s).mean(), donate=donate)
    step, arrays = trainer._compiled("step", trainer._setup.read((x,))), trainer._arrays.peek()
    old, read = ([arrays[i] for i in indices] for indices in step.access[:2])
    lowered = step.call.func.lower(*step.call.args, old, read, [] if donate else old, [x])
    assert not step.access.workspace
    assert lowered.compile().memory_analysis().temp_size_in_bytes < fn.summary(stack).bytes / 4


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


def test_batches_of_two_sizes_take_turns_with_one_workspace(moved):
    blocks, optimiser = layers(4, 4), FLAT["lamb, clipped"]
    loss = lambda fold: lambda model, x: (fold(block, x, model) ** 2).mean()
    batches = [(normal(i, size, 4),) for i, size in enumerate([4, 4, 2, 4, 2, 2])]
    first = fn.Trainer(fn.Stack.of(blocks), optimiser, loss(fn.fold)).step(*batches[0])[0]
    assert first._arrays._workspace
    expected = unrolled.train(optimiser, blocks, loss(unrolled.fold), batches)
    for _ in range(2):
        trainer = first
        for batch in batches[1:]:
            trainer, _ = trainer.step(*batch)
        assert_close(trainer.model, expected)


@pytest.mark.parametrize("large", [False, True], ids=["packed", "spare"])
def test_whatever_is_held_keeps_its_values(large, monkeypatch):
    """Every step adds one to each weight, so a weight must equal its trainer's count."""
    if large:
        monkeypatch.setattr(_rewrite, "LARGE_BYTES", 1)
        monkeypatch.setattr("funcnets.train._step._MOST_HELD", 0)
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


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="memory is reused on CPU only")
def test_a_step_writes_over_the_trainer_that_nobody_holds(moved):
    trainer, places = fn.Trainer(jnp.zeros(99), optax.sgd(1.0), lambda w: -w.sum()), []
    for _ in range(6):
        trainer, _ = trainer.step()
        places.append(trainer._arrays.peek()[-1].unsafe_buffer_pointer())
    assert places[2:] == places[:2] * 2 and (trainer.model == 6).all()


def test_a_trainer_that_has_stepped_can_be_closed_over():
    start = fn.Trainer([jnp.zeros(3)] * 9, optax.sgd(1.0), lambda m: -sum(m).sum()).step()[0]
    assert jax.jit(lambda: start.step()[0].model[0])().tolist() == [2] * 3
    assert start.model[0].tolist() == [1] * 3


def test_branches_of_a_run_share_one_workspace(moved):
    loss = lambda w, x: fn.repeat(lambda x: jnp.tanh(x @ w), x, 5).sum()
    start = fn.Trainer(jnp.eye(3), optax.sgd(0.1), loss)
    branches = [start.step(jnp.ones((2, 3)))[0] for _ in range(3)]
    assert_close(branches[0].model, branches[2].model, 0)
    assert [bool(branch._arrays._workspace) for branch in branches] == [False, False, True]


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


def test_a_step_that_raises_spoils_no_memory_for_the_next(moved):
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
