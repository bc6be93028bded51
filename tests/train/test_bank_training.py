"""By default, a bank trains exactly as the dict of its entries does under plain Optax."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._suite import PROPERTIES

from ..optim.test_optimisers import FLAT, apply, by_path, layer
from ..reference import KEY, code_size, normal

X = normal(0, 1, 3)
ZEROS = {str(i): jnp.zeros(()) for i in range(200)}


def distance(bank, name):
    return (bank[name] - 1) ** 2


@pytest.mark.parametrize("row", ["bank_training", "sparse_training"])
@pytest.mark.slow
def test_generated_runs(row):
    """More cases of what the kit's suite checks, without the fixed ones."""
    generated = PROPERTIES[row]._replace(corners=())
    generated.run("float32", max(2, hypothesis.settings().max_examples // 4))


def test_a_rare_entry_learns_under_a_warm_up():
    optimiser = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, 400, 4000))
    visits = np.arange(4000) % 200
    end = fn.Trainer(fn.Bank.of(ZEROS), optimiser, distance).fit(map(str, visits), progress=False)
    expected = unrolled.train(optimiser, jnp.zeros(200), distance, zip(visits))
    assert_close(jnp.stack(list(end.model.values())), expected, 1e-3)
    assert 0.87 < expected.min() < expected.max() < 0.92


def test_nothing_moves_once_the_schedule_has_reached_zero():
    for sparse in False, True:
        optimiser = optax.adamw(optax.linear_schedule(0.1, 0.0, 2))
        trainer = fn.Trainer(fn.Bank.of(ZEROS), optimiser, distance, sparse=sparse)
        trainer = trainer.fit(["0", "1", "2"], progress=False)
        later = trainer.fit(["0", "3", "4"], progress=False)
        assert (jax.tree.leaves(later.model)[0] == jax.tree.leaves(trainer.model)[0]).all()


BY_NAME = {
    "a mask on the path": optax.masked(
        optax.set_to_zero(), by_path(lambda path: "'c'" in jax.tree_util.keystr(path))
    ),
    "labels written out": optax.partition(
        {"x": optax.adam(0.1), "y": optax.sgd(0.1, 0.9)},
        lambda m: {"core": "x", "heads": {n: "x" if n in "af" else "y" for n in m["heads"]}},
    ),
    "noise": FLAT["noise"],
    "every second": FLAT["every second"],
    "flattened": optax.flatten(optax.adam(0.1)),
}


@pytest.mark.parametrize("name", BY_NAME)
def test_a_bank_of_two_shapes_trains_as_its_dict(name):
    heads = {n: layer(i) for i, n in enumerate("fcadb")}
    heads |= {n: {"w": normal(9, 3, 2), "b": normal(9, 2)} for n in "eg"}
    loss = lambda m, n: (apply(apply(X, m["core"]), m["heads"][n]) ** 2).sum()
    optimiser, plain = BY_NAME[name], {"core": layer(20), "heads": heads}
    trainer = fn.Trainer({**plain, "heads": fn.Bank.of(heads)}, optimiser, loss)
    state = optimiser.init(plain)
    for n in "acea":
        updates, state = optimiser.update(jax.grad(loss)(plain, n), state, plain)
        plain, (trainer, _) = optax.apply_updates(plain, updates), trainer.step(n)
    assert_close((trainer.model, trainer.opt_state), (plain, state), 1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_code_does_not_grow_with_the_entries(sparse):
    labels = lambda bank: {name: name < "b" for name in bank}
    by_name = optax.partition({True: FLAT["adamw, masked"], False: FLAT["noise"]}, labels)

    def size(optimiser, n):
        bank = fn.Bank(lambda _: layer(0), [c + str(i) for c in "ab" for i in range(n)], key=KEY)
        trainer = fn.Trainer(bank, optimiser, lambda b, i: apply(X, b[i]).sum(), sparse=sparse)
        return code_size(lambda trainer, i: trainer.step(i), trainer, bank.id("a0"))

    for optimiser in FLAT["adamw, masked"], by_name:
        assert size(optimiser, 40) <= size(optimiser, 5)


@pytest.mark.slow
def test_two_hundred_heads_learn_as_under_plain_optax():
    """The other run holds the heads as one array, and has no loop or container of ours."""
    random = np.random.default_rng(0)
    truth = random.standard_normal((200, 8, 2)) / 8**0.5
    mixing = random.standard_normal((8, 8)) / 8**0.5

    def batch(step):
        x = np.random.default_rng(step).standard_normal((32, 8))
        return step % 200, np.float32(x), np.float32(np.tanh(x @ mixing) @ truth[step % 200])

    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, 400, 4000)
    steps, held_out = list(map(batch, range(4000))), list(map(batch, range(5000, 5200)))
    plain = tuple(np.float32(random.standard_normal(n) / 8**0.5) for n in [(8, 8), (200, 8, 2)])
    model = plain[0], fn.Bank.of(dict(zip(ZEROS, plain[1], strict=True)))
    error = lambda m, i, x, y: ((jnp.tanh(x @ m[0]) @ m[1][i] - y) ** 2).mean()
    plain = unrolled.train(optax.adamw(rate), plain, error, steps)
    expected = np.mean([error(plain, *one) for one in held_out])

    named = lambda batches: [(str(i), x, y) for i, x, y in batches]
    trainer = fn.Trainer(model, optax.adamw(rate), error)
    untrained = trainer.evaluate(named(held_out))["loss"]
    actual = trainer.fit(named(steps), progress=False).evaluate(named(held_out))["loss"]
    assert actual < 1.1 * expected < untrained / 10
