"""Trainers stack, and work under transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, compilations

from ..reference import KEY, normal

XS = normal(0, 3, 4, 2)


def start(key, rate, optimiser=None):
    model = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 2, key=key)
    optimiser = optimiser or optax.inject_hyperparams(optax.adam)(jnp.float32(rate), eps=1e-3)
    loss = lambda m, x, key: fn.Loss(
        (m(x + jax.random.normal(key)) ** 2).mean(), weight=(x > 0).sum()
    )
    return fn.Trainer(model, optimiser, loss, key=key)


def train(trainer):
    trainer = fn.fold(lambda trainer, x: trainer.step(x)[0], trainer, XS)
    return trainer, trainer.steps, trainer.evaluate([XS[0], XS[1, :2], -abs(XS[2])])["loss"]


@settings(max_examples=3)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0.1, 0.01])), min_size=2, max_size=2),
    st.booleans(),
)
def test_a_stacked_sweep_equals_its_members(settings, by_vmap):
    seeds, rates = zip(*settings, strict=True)
    members = [start(jax.random.key(seed), rate) for seed, rate in settings]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *members)
    if by_vmap:
        stacked = jax.vmap(start)(jax.vmap(jax.random.key)(jnp.array(seeds)), jnp.array(rates))
    ends, steps, scores = jax.jit(jax.vmap(train))(stacked)
    assert steps.tolist() == ends.steps.tolist() == [3, 3]
    for i, member in enumerate(members):
        end = member.fit(list(XS), progress=False)
        assert_close(jax.tree.map(lambda x, i=i: x[i], ends).model, end.model)
        assert_close(scores[i], np.float32(end.evaluate([XS[0], XS[1, :2], -abs(XS[2])])["loss"]))


def test_structures_are_equal_only_for_equal_configurations(tmp_path):
    structure = lambda rate: jax.tree.structure(start(KEY, 0, optax.adam(rate)))
    assert structure(0.1) == structure(0.1) != structure(0.2)
    fn.save(tmp_path / "run", start(KEY, 0.1))
    assert jax.tree.structure(fn.load(tmp_path / "run", start(KEY, 0.1))) != jax.tree.structure(
        start(KEY, 0.1)
    )


def test_a_traced_rate_in_a_closure():
    sweep = jax.vmap(lambda rate: start(KEY, 0, optax.adam(rate)))(jnp.ones(2))
    with pytest.raises(jax.errors.UnexpectedTracerError, match=r"optax\.inject_hyperparams"):
        jax.vmap(train)(sweep)


def test_changing_numbers_under_jit_and_without_compiling():
    def halved(trainer):
        trainer = trainer.with_model(jax.tree.map(lambda w: w / 2, trainer.model))
        return trainer.with_opt_state(optax.tree.set(trainer.opt_state, learning_rate=0.0))

    trainer = start(KEY, 0.1).step(XS[0])[0]
    end = jax.jit(lambda trainer: fn.repeat(lambda t: halved(t).step(XS[0])[0], trainer, 2))(
        trainer
    )
    assert_close(end.model, jax.tree.map(lambda w: w / 4, trainer.model))
    on_host = jax.device_get(trainer.model)
    trainer.with_model(on_host).step(XS[0])
    with compilations(at_most=0):
        trainer.with_model(on_host).step(XS[0])
    with pytest.raises(TypeError, match="only the model's numbers"):
        jax.jit(lambda t: t.with_model(t.model[:1]))(trainer)


def test_trainers_that_differ_in_a_global_run_their_own_code():
    step, scope, ends = jax.jit(lambda trainer: trainer.step()[0].model), {}, []
    loss = eval("lambda w: c * w", scope)
    for scope["c"] in 1.0, 2.0:
        ends.append(step(fn.Trainer(jnp.zeros(()), optax.sgd(1.0), loss)))
    assert ends == [-1, -2]


def test_a_global_array_that_is_replaced_is_not_taken_for_the_old_one():
    scope, structures = {}, []
    loss = eval("lambda w: (c * w).sum()", scope)
    for value in range(8):
        scope.pop("c", None)  # so that the next array may get its address
        scope["c"] = np.full(2, value, np.float32)
        structures.append(jax.tree.structure(fn.Trainer(jnp.zeros(2), optax.sgd(1.0), loss)))
    assert [structures.count(x) for x in structures] == [1] * 8


def test_a_global_array_that_changes_in_place_is_read_anew():
    scope, ends = {"c": np.zeros((2, 3), np.float32).T}, []
    step, loss = (
        jax.jit(lambda trainer: trainer.step()[0].model),
        eval("lambda w: c.sum() * w", scope),
    )
    for scope["c"][-1, -1] in 1.0, 2.0:
        ends.append(step(fn.Trainer(jnp.zeros(()), optax.sgd(1.0), loss)))
    assert ends == [-1, -2]
