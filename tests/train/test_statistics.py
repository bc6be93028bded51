"""Running statistics move, or the Trainer says why they would not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

X = 1 + normal(0, 8, 3)
DECAY = optax.adamw(0.1, weight_decay=1.0)


class Forgetful(eqx.Module):
    norm: fn.nn.BatchNorm

    def __call__(self, x):
        return self.norm(x)[0], self


def norms(make=lambda norm: norm):
    return fn.Stack(lambda _: make(fn.nn.BatchNorm(3)), 2, key=KEY)


def returning(pick):
    def loss(stack):
        y, new = stack.update(X)
        return fn.Loss((y**3).mean(), model=pick(stack, new))

    return loss


@pytest.mark.parametrize(
    "model, pick, message",
    [
        (norms, lambda old, new: None, r"`model.0.stats.mean`, but the loss returns no model"),
        (norms, lambda old, new: old, "`model.0.stats.mean`, as they were"),
        (lambda: norms(Forgetful), lambda old, new: new, "`model.0.norm.stats.mean`, as they were"),
    ],
)
def test_forgotten_statistics_are_refused(model, pick, message):
    with pytest.raises(ValueError, match=message):
        fn.Trainer(model(), DECAY, returning(pick)).step()


@pytest.mark.parametrize("still", [eqx.nn.inference_mode, fn.freeze])
def test_statistics_that_are_to_stay_need_not_be_returned(still):
    loss = lambda m: m[1] * (m[0].update(X)[0] ** 3).mean()
    end = fn.Trainer((still(norms()), jnp.ones(())), DECAY, loss).step()[0].model
    assert end[0][0].mean.tolist() == [0] * 3 and end[1] != 1


def test_a_layer_that_does_not_run_or_that_the_loss_switches_may_keep_its_statistics():
    def loss(model):
        y, used = model["used"](eqx.nn.inference_mode(model["switched"])(X)[0])
        return fn.Loss((y**3).mean(), model=model | {"used": used})

    model = dict.fromkeys(["idle", "switched", "used"], fn.nn.BatchNorm(3))
    end = fn.Trainer(model, DECAY, loss).step()[0].model
    assert [bool(norm.mean.any()) for norm in end.values()] == [False, False, True]
    no_model = lambda model: (eqx.nn.inference_mode(model)["switched"](X)[0] ** 3).mean()
    assert fn.Trainer(model, DECAY, no_model).step()[0].steps == 1


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinoxs_state_is_taken_and_never_optimised(mode):
    make = lambda: eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode=mode)
    call = lambda layer, state: jax.vmap(layer, (0, None), (0, None), axis_name="batch")(X, state)

    def loss(model, reports=True):
        y, state = call(*model)
        return fn.Loss((y**3).mean(), model=(model[0], state) if reports else None)

    trainer = fn.Trainer(make(), DECAY, loss)
    layer, state = make()
    expected = call(layer, call(layer, state)[1])[1]
    assert_close(trainer.step()[0].step()[0].model[1], expected)
    assert fn.summary(make()).parameters == fn.summary(trainer.opt_state[0].mu).parameters == 6
    with pytest.raises(ValueError, match="returns no model"):
        trainer.step(False)
