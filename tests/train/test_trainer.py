import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations, unrolled
from funcnets.testing._layers import WIDTH, Gated, Noisy

from ..reference import KEY, normal

X = normal(0, WIDTH)
SCALE = 1.0


def squared(model, x):
    return (model(x) ** 2).sum()


@pytest.mark.parametrize("make", [Noisy, Gated])
@pytest.mark.parametrize(
    "optimiser",
    [optax.sgd(0.1, 0.9), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))],
)
def test_steps_equal_a_plain_optax_loop_on_the_list(make, optimiser):
    stack = fn.Stack(make, 3, key=KEY)
    trainer = fn.Trainer(stack, optimiser, lambda m, x, key: jnp.sin(m(x, key=key)).sum(), key=KEY)
    layers = list(stack)
    state = optimiser.init(eqx.filter(layers, eqx.is_inexact_array))
    apply = lambda x, layer, key: unrolled.call(layer, x, key)
    loss = lambda m, key: jnp.sin(unrolled.fold(apply, X, m, key=key)).sum()
    for i in range(3):
        value, gradients = eqx.filter_value_and_grad(loss)(layers, jax.random.fold_in(KEY, i))
        updates, state = optimiser.update(
            gradients, state, eqx.filter(layers, eqx.is_inexact_array)
        )
        layers = eqx.apply_updates(layers, updates)
        trainer, metrics = trainer.step(X)
        assert_close((metrics, trainer.model), ({"loss": value}, layers))


def test_step_is_pure_also_when_it_fails():
    model = np.ones(2, np.float32)
    old = fn.Trainer(model, optax.sgd(0.5), lambda w, x: w @ x)
    model[:] = 7
    with pytest.raises(TypeError):
        old.step(jnp.ones(3))
    assert (
        old.step(jnp.ones(2))[0].model.tolist()
        == old.step(jnp.ones(2))[0].model.tolist()
        == [0.5] * 2
    )
    assert old.model.tolist() == [1, 1]


def test_metrics():
    loss = lambda w, batch: fn.Loss(w * batch["x"], metrics={"w": w})
    _, metrics = fn.Trainer(jnp.float32(2), optax.sgd(1.0), loss).step({"x": 3.0})
    assert metrics == {"loss": 6, "w": 2}


def test_equal_configuration_does_not_compile():
    def run():
        model = fn.Stack(Gated, 2, key=KEY)
        trainer = fn.Trainer(model, optax.adam(1e-3), lambda m, x: squared(m, x))
        return trainer.step(X)[0].step(X)

    run()
    with compilations() as events:
        run()
    assert not events


def test_changed_configuration_is_never_stale(monkeypatch):
    settings = {"factor": 1.0}
    loss = lambda model: model["w"] * model["static"] * settings["factor"] * SCALE

    def moved(rate=1.0, static=1.0):
        model = {"w": jnp.zeros(()), "static": static}
        return -fn.Trainer(model, optax.sgd(rate), loss).step()[0].model["w"]

    assert [moved(), moved(rate=2.0), moved(static=3.0)] == [1, 2, 3]
    settings["factor"] = 5.0
    assert moved() == 5
    monkeypatch.setitem(globals(), "SCALE", 7.0)
    assert moved() == 35


def test_mutable_state_is_read_when_a_step_is_traced():
    settings = {"factor": 1.0}
    trainer = fn.Trainer(jnp.ones(()), optax.sgd(0.0), lambda w: w * settings["factor"])
    trainer, _ = trainer.step()
    settings["factor"] = 2.0
    assert trainer.step()[1]["loss"] == 1


def test_names_and_numbers_in_a_batch_do_not_compile():
    bank = fn.Bank.of({f"mouse{i}": jnp.float32(i) for i in range(50)})
    trainer = fn.Trainer(bank, optax.sgd(1.0), lambda bank, name, x: bank[name] * x)
    trainer, _ = trainer.step("mouse0", 0.0)
    with compilations() as events:
        for i in range(1, 50):
            trainer, _ = trainer.step(f"mouse{i}", 2.0 * i)
    assert not events
    assert [w for _, w in trainer.model.items()] == [-i for i in range(50)]
    with pytest.raises(KeyError, match="Did you mean 'mouse7'"):
        trainer.step("mous7", 1.0)


@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_one_name_per_example(form):
    bank = fn.Bank(lambda key: fn.nn.Linear(WIDTH, 1, key=key), ["a", "b"], key=KEY)
    trainer = fn.Trainer(bank, optax.sgd(1.0), lambda bank, ids, x: bank(ids, x).sum())
    model = trainer.step(form(["b", "a", "b"]), jnp.ones((3, WIDTH)))[0].model
    assert (model["a"].bias, model["b"].bias) == (-1, -2)


def test_static_values_in_a_batch():
    trainer = fn.Trainer(jnp.ones(()), optax.sgd(0.0), lambda w, mode: w * len(str(mode)))
    assert [trainer.step(mode)[1]["loss"] for mode in ("ab", "abc", True, None)] == [2, 3, 4, 4]


def test_a_trainer_made_under_jit_counts_its_steps():
    def trained(w):
        trainer = fn.Trainer(w, optax.sgd(lambda count: 1.0 + count), lambda w: w)
        return trainer.step()[0].step()[0].model

    assert jax.jit(trained)(0.0) == -3


def test_an_optimiser_that_searches_along_a_line():
    trainer = fn.Trainer(jnp.zeros(2), optax.lbfgs(), lambda w: ((w - 3) ** 2).sum())
    assert_close(trainer.step()[0].step()[0].model, jnp.array([3.0, 3.0]))


def test_complex_parameters_descend():
    trainer = fn.Trainer(jnp.complex64(1 + 2j), optax.sgd(0.25), lambda z: jnp.abs(z) ** 2)
    assert_close(trainer.step()[0].model, jnp.complex64(0.5 + 1j))


def test_a_trainer_works_inside_loops_and_transforms():
    def trained(w, target):
        trainer = fn.Trainer(w, optax.sgd(0.25), lambda w, y: (w - y) ** 2)
        return fn.repeat(lambda trainer: trainer.step(target)[0], trainer, 3).model

    # Each step halves the distance to the target.
    assert trained(jnp.float32(8), 0.0) == 1
    assert jax.jit(jax.grad(trained, (0, 1)))(8.0, 0.0) == (0.125, 0.875)
    assert jax.vmap(trained, (0, None))(jnp.array([8.0, 16.0]), 0.0).tolist() == [1, 2]


def test_a_used_trainer_obeys_jaxs_settings_as_jit_does():
    def loss(w):
        precise = jax.config.jax_default_matmul_precision == "highest"
        return w * precise + (jnp.ones(2) + jnp.ones((1, 2))).sum() * 0

    with jax.numpy_rank_promotion("allow"):
        trainer = fn.Trainer(jnp.ones(()), optax.sgd(0.0), loss).fit([()], progress=False)
        losses = lambda: [
            trainer.step()[1]["loss"],
            trainer.evaluate([()])["loss"],
            trainer.fit([()], progress=False).history["loss"][0],
        ]
        assert losses() == [1, 1, 1]
        with jax.default_matmul_precision("bfloat16"):
            assert losses() == [0, 0, 0]
        with compilations(at_most=0):
            assert losses() == [1, 1, 1]
    with pytest.raises(ValueError, match="rank_promotion"):
        trainer.step()
