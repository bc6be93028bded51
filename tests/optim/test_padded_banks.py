"""Which optimisers may train a padded bank."""

import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

BANK = fn.Bank.of({"a": normal(0, 3, 5), "b": normal(1, 3, 8), "c": normal(2, 3, 6)})
WARM_UP = optax.linear_schedule(0.0, 0.1, 10, transition_begin=40)
by_size = lambda tree: jax.tree.map(lambda x: x.size > 20, tree)
mean = lambda g, _: jax.tree.map(lambda x: x - x.sum() / jnp.ones_like(x).sum(), g)
NOTICE = {
    "a mean with no size among its constants": optax.stateless(mean),
    "a mask by size": optax.adamw(0.1, weight_decay=0.1, mask=by_size),
    "after a warm-up": optax.adafactor(WARM_UP),
    "after accumulating": optax.MultiSteps(optax.adafactor(0.1), 50),
    "past a threshold": optax.chain(optax.clip_by_block_rms(10.0), optax.sgd(0.1)),
}
BLIND = {
    "clipped LAMB": optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1)),
    "a size that cancels": optax.stateless(
        lambda g, _: jax.tree.map(lambda x: -x.mean() * x.size * x, g)
    ),
    "accumulating": optax.MultiSteps(optax.adamw(0.1), 2),
    "after a warm-up": optax.sgd(WARM_UP),
}


def loss(model, name):
    return jnp.sin(model["heads"][name] * model["scale"]).sum()


def trainer(bank, optimiser):
    return fn.Trainer({"heads": bank, "scale": jnp.ones(())}, optimiser, loss)


@pytest.mark.parametrize("name", NOTICE)
def test_one_that_would_notice_is_refused(name):
    with pytest.raises(ValueError, match="depend on the size"):
        trainer(BANK.padded(), NOTICE[name])


@pytest.mark.parametrize("name", BLIND)
def test_one_that_would_not_trains_it_as_unpadded(name):
    run = lambda bank: trainer(bank, BLIND[name]).fit(list("abca"), progress=False).model["heads"]
    assert_close(dict(run(BANK.padded()).unpadded()), dict(run(BANK)), 1e-4)


def test_noise_is_allowed_and_the_check_runs_under_jit():
    noisy = optax.chain(optax.add_noise(0.1, 0.5, KEY), optax.adam(0.1))
    padded = BANK.padded()
    entry = jax.jit(lambda bank: trainer(bank, noisy).step("a")[0].model["heads"]["a"])(padded)
    assert (entry[:, :5] != BANK["a"]).all() and not entry[:, 5:].any()
