"""What is frozen stays so, gets no gradient, and starts normally once it is freed."""

import copy
import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

X = normal(0, 3)


class Net(eqx.Module):
    weights: list
    bias: jax.Array = eqx.field(converter=jnp.asarray)
    label: str = eqx.field(static=True, default="")

    def __call__(self, x):
        return jnp.tanh(self.weights[0] @ x + self.weights[1] * self.bias)


def net(key):
    return Net([jax.random.normal(key, (3, 3)), jnp.ones(3)], jnp.ones(3))


COPIES = {
    "replace": lambda model: dataclasses.replace(model, label=model.label),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deep copy": copy.deepcopy,
    "tree_at": lambda model: eqx.tree_at(lambda m: m.bias, model, model.bias + 0),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_frozen_where_the_original_is(how):
    frozen = fn.freeze(net(KEY), lambda m: (m.weights[0], m.bias))
    assert eqx.tree_equal(COPIES[how](frozen), frozen) and fn.summary(frozen).trainable == 3
    assert isinstance(COPIES[how](frozen).bias, jax.Array)


def test_a_partly_frozen_stack_keeps_its_marks_in_copies():
    stack = fn.freeze(fn.Stack(net, 3, key=KEY), lambda s: s[1])
    for other in COPIES["pickle"](stack), stack.map(COPIES["replace"]):
        assert [fn.summary(layer).trainable for layer in other] == [15, 0, 15]


def with_penalty(model):
    return model(X).sum() + optax.tree.norm(model, squared=True)


GRADIENTS = {
    "grad": lambda model, where: jax.grad(with_penalty)(fn.freeze(model, where)),
    "filter_grad": lambda model, where: eqx.filter_grad(with_penalty)(fn.freeze(model, where)),
    "jit of grad": lambda model, where: jax.jit(jax.grad(with_penalty))(fn.freeze(model, where)),
    "grad of jit": lambda model, where: jax.grad(jax.jit(with_penalty))(fn.freeze(model, where)),
    "forward": lambda model, where: jax.jacfwd(with_penalty)(fn.freeze(model, where)),
    "frozen inside": lambda model, where: jax.grad(
        jax.jit(lambda model: with_penalty(fn.freeze(model, where)))
    )(model),
}


@pytest.mark.parametrize("how", GRADIENTS)
def test_what_is_frozen_has_no_gradient(how):
    stack = fn.Stack(net, 3, key=KEY)
    expected = list(jax.grad(with_penalty)(stack))
    expected[0] = optax.tree.zeros_like(expected[0])
    expected = [dataclasses.replace(layer, bias=jnp.zeros(3)) for layer in expected]
    actual = GRADIENTS[how](stack, lambda s: [s[0], *(layer.bias for layer in s)])
    assert_close(fn.unfreeze(actual), expected)


def test_reordered_and_batched_stacks_lose_only_their_frozen_gradients():
    stack = fn.freeze(fn.Stack.of(jnp.ones((3, 3))), lambda s: s[0])
    gradient = lambda f, x: jax.tree.leaves(jax.grad(f)(x))[0][..., 0].tolist()
    assert gradient(lambda s: s[::-1].map(jnp.sum).sum(), stack) == [0, 1, 1]
    three = jax.tree.map(lambda x: jnp.stack([x] * 3), stack)
    each = jax.vmap(lambda s: s.map(jnp.sum).sum())
    assert gradient(lambda stacks: each(stacks).sum(), three) == [[0, 1, 1]] * 3


def total(model, *_):
    return sum(x.sum() for x in jax.tree.leaves(model))


def run(model, steps=5000, **options):
    """With a constant gradient, each step of Adam is its rate, unless its count is wrong."""
    adam = optax.adam(lambda step: jnp.where(step < steps, 0.0, 0.125))
    trainer = fn.Trainer(model, optax.chain(optax.clip_by_global_norm(1e3), adam), total, **options)
    return trainer.fit([()] * steps, progress=False)


def zeros():
    entry = {"w": jnp.zeros(2), "b": jnp.zeros(())}
    bank = fn.Bank.of({"0": entry, "1": entry})
    return {"plain": entry, "stack": fn.Stack.of([entry] * 5), "inner": bank}


def assert_steps_are_normal(trainer):
    start, end = trainer.model, trainer.fit([()] * 3, progress=False).model
    assert_close(end, jax.tree.map(lambda x: x - 0.375, start), 1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_freed_arrays_take_steps_of_the_normal_size(sparse, tmp_path):
    parts = lambda m: [m["plain"]["w"], m["stack"][1], m["inner"]["0"], m["inner"]["1"]["b"]]
    trainer = run(fn.freeze(zeros(), parts), sparse=sparse)
    freed = trainer.with_model(fn.unfreeze(trainer.model))
    assert_steps_are_normal(freed)
    fn.save(tmp_path / "run", freed.step()[0])
    assert_steps_are_normal(fn.load(tmp_path / "run", run(zeros(), 0, sparse=sparse)))


@pytest.mark.parametrize("sparse", [False, True])
def test_new_and_reshaped_entries_start_afresh_and_the_others_go_on(sparse):
    trainer = run(zeros(), sparse=sparse)
    wider = {"w": jnp.zeros(3), "b": jnp.zeros(())}
    bank = trainer.model["inner"].remove("0").add({"0": wider, "2": zeros()["plain"]})
    grown = trainer.with_model(trainer.model | {"inner": bank})
    moments = grown.opt_state[1][0].mu["inner"]
    assert [round(float(moments[name]["b"]), 3) for name in "012"] == [0, 1, 0]
    assert_steps_are_normal(grown)


def test_arrays_that_a_partial_load_lacks_start_afresh(tmp_path):
    fn.save(tmp_path / "run", run({"old": jnp.zeros(2)}))
    like = run({"old": jnp.zeros(2), "new": jnp.zeros(2)}, 0)
    assert_steps_are_normal(fn.load(tmp_path / "run", like, partial=True))


def test_a_model_that_is_one_array_starts_afresh_in_another_shape():
    assert_steps_are_normal(run(jnp.zeros(2)).with_model(jnp.zeros(3)))


@pytest.mark.parametrize("form", [list, fn.Stack.of])
def test_a_layer_that_was_frozen_for_a_while_starts_afresh(form):
    loss = lambda layers, sign: sign * total(layers)
    trainer = fn.Trainer(form([jnp.zeros(())] * 2), optax.adam(0.125), loss)
    for change in lambda m: m, lambda m: fn.freeze(m, lambda m: m[0]):
        trainer = trainer.with_model(change(trainer.model)).fit([1.0] * 8, progress=False)
    end = trainer.with_model(fn.unfreeze(trainer.model)).step(-1.0)[0].model
    assert_close(end[0], jnp.float32(-1 + 0.125), 1e-4)


def test_a_padded_entry_keeps_its_state_by_its_own_shape():
    bank = lambda **widths: fn.Bank.of({name: jnp.zeros(n) for name, n in widths.items()}).padded()
    loss = lambda bank: sum(x.sum() for x in bank.values())
    trainer = fn.Trainer(bank(a=2, b=4, c=4), optax.sgd(1.0, momentum=0.5), loss).step()[0]
    momentum = lambda bank: [x.sum() for x in trainer.with_model(bank).opt_state[0].trace.values()]
    assert momentum(bank(a=2, b=4, d=7)) == [2, 4, 0]
    assert momentum(bank(a=3, b=3, c=4)) == [0, 0, 4]
    assert momentum(bank(a=2).unpadded()) == [2]


def test_a_change_to_a_frozen_model_has_a_gradient_once_that_is_unfrozen():
    def loss(model, change):
        return jax.tree.map(lambda w: w + change, fn.unfreeze(model))["w"].sum()

    base, change = jax.grad(loss, (0, 1))(fn.freeze({"w": jnp.ones(2)}), 0.0)
    assert fn.unfreeze(base)["w"].tolist() == [0, 0] and change == 2
