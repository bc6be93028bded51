"""With `sparse=True`, each entry of a bank is a module that is stepped only when it is used."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations, unrolled

from ..optim.test_optimisers import apply, layer, matrices, same_bits
from ..reference import KEY, normal

sparse = functools.partial(fn.Trainer, sparse=True)
NAMES = list("fcadbeg")
OPTIMISERS = {
    "adamw": optax.adamw(0.1, weight_decay=1.0, mask=matrices),
    "lamb": optax.lamb(0.05),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=2),
    "every second": optax.MultiSteps(optax.adam(0.05), 2),
    "momentum": optax.sgd(0.1, 0.9),
}
ADAMW = OPTIMISERS["adamw"]
X = normal(0, 1, 3)
HEADS = {name: layer(i) for i, name in enumerate(NAMES)}


def head(x, entry):
    return (apply(x, entry) ** 2).sum()


def check(optimiser, loss, plain_loss, batches, used, clip=None, fit=False):
    """A core and a bank, against separate parts."""
    model = layer(20), fn.Bank.of(HEADS)
    chained = optimiser if clip is None else optax.chain(optax.clip_by_global_norm(clip), optimiser)
    trainer = sparse(model, chained, lambda m, *batch: loss(m[1], apply(X, m[0]), *batch))
    if fit:
        trainer = trainer.fit(batches, progress=False)
    for batch in () if fit else batches:
        trainer, _ = trainer.step(*batch)
    whole = lambda parts, *batch: plain_loss(parts, apply(X, parts["core"]), *batch)
    parts = {"core": layer(20), **HEADS}
    expected = unrolled.train_parts(
        optimiser, parts, whole, batches, lambda *b: ["core", *used(*b)], clip
    )
    core, bank = trainer.model
    assert_close({"core": core, **bank}, expected, 1e-4)
    for name in set(NAMES).difference(*(used(*batch) for batch in batches)):
        assert same_bits(bank[name], HEADS[name])
    return trainer


@hypothesis.given(
    name=st.sampled_from(sorted(OPTIMISERS)),
    clip=st.sampled_from([None, 0.3]),
    size=st.sampled_from([1, 3, 5, 9]),
    fit=st.booleans(),
    data=st.data(),
)
@hypothesis.settings(max_examples=max(2, hypothesis.settings().max_examples // 2))
def test_any_schedule_of_entries(name, clip, size, fit, data):
    names = st.lists(st.sampled_from(NAMES[:-1]), min_size=size, max_size=size)
    batches = [(ids,) for ids in data.draw(st.lists(names, min_size=3, max_size=5))]
    loss = lambda bank, x, ids: jax.vmap(lambda id: head(x, bank[id]))(ids).sum()
    plain = lambda parts, x, names: sum(head(x, parts[name]) for name in names)
    check(OPTIMISERS[name], loss, plain, batches, lambda names: names, clip, fit)


def recurrent(entry):
    return lambda x: fn.repeat(lambda x: apply(x, entry()), x, 9).sum()


# How the loss looks entries up, the same on a dict, and which that uses.
LOOKUPS = {
    "by id": (lambda b, x, i, _: head(x, b[i]), None, lambda i, _: i),
    "by name too": (lambda b, x, i, _: head(x, b[i]) * head(x, b["e"]), None, lambda i, _: i + "e"),
    "with no gradient": (
        lambda b, x, i, j: head(x, b[i]) + 0 * head(x, b[j]),
        None,
        lambda i, _: i,
    ),
    "in a loop": (lambda b, x, i, _: recurrent(lambda: b[i])(x), None, lambda i, _: i),
    "in remat and jit": (
        lambda b, x, i, _: jax.checkpoint(jax.jit(lambda b, i: head(x, b[i])))(b, i),
        lambda b, x, i, _: head(x, b[i]),
        lambda i, _: i,
    ),
    "one for each step": (
        lambda b, x, i, j: fn.fold(
            lambda x, id: apply(x, b[id]), x, jax.tree.map(lambda *xs: jnp.stack(xs), i, j, i)
        ).sum(),
        lambda b, x, i, j: apply(apply(apply(x, b[i]), b[j]), b[i]).sum(),
        lambda i, j: i + j,
    ),
    "in a branch": (
        lambda b, x, i, j: jax.lax.cond(i == "a", lambda: head(x, b[i]), lambda: head(x, b[j])),
        lambda b, x, i, j: head(x, b[i if i == "a" else j]),
        lambda i, j: i if i == "a" else j,
    ),
    "by a computed position": (
        lambda b, x, *_: head(x, b[x.argmax() * 0 + 2]),
        lambda b, x, *_: head(x, b[NAMES[2]]),
        lambda *_: NAMES[2],
    ),
    "in a while loop": (
        lambda b, x, i, _: fn.repeat(
            lambda x: apply(x, b[i]), x, jnp.int32(2) + (i == "g"), max_steps=3
        ).sum(),
        lambda b, x, i, _: apply(apply(x, b[i]), b[i]).sum(),
        lambda i, _: i,
    ),
    "with no gradient, in a while loop": (
        lambda b, x, i, j: (
            head(x, b[i]) + 0 * fn.repeat(lambda x: apply(x, b[j]), x, 2, max_steps=3).sum()
        ),
        lambda b, x, i, _: head(x, b[i]),
        lambda i, _: i,
    ),
    "not at all": (lambda b, x, *_: x.sum(), None, lambda *_: ""),
    "after a change to all": (
        lambda b, x, i, _: head(x, jax.tree.map(jnp.sin, b)[i]),
        None,
        lambda i, _: i,
    ),
    "with a penalty on all": (
        lambda b, x, i, _: head(x, b[i]) + optax.tree.norm(b, squared=True),
        lambda b, x, i, _: head(x, b[i]) + optax.tree.norm([b[n] for n in NAMES], squared=True),
        lambda *_: NAMES,
    ),
}


@pytest.mark.parametrize("how", LOOKUPS)
def test_ways_to_look_an_entry_up(how):
    loss, plain, used = LOOKUPS[how]
    check(ADAMW, loss, plain or loss, [("a", "b"), ("c", "a"), ("a", "a")], used, clip=0.3)


@pytest.mark.parametrize("how", list(LOOKUPS)[:8])
def test_a_step_needs_no_memory_for_the_entries_that_rest(how):
    names = [*NAMES, *map(str, range(2000))]
    bank = fn.Bank(lambda _: layer(0), names, key=KEY)
    trainer = sparse(bank, ADAMW, lambda b, i, j: LOOKUPS[how][0](b, X, i, j))
    step = jax.jit(lambda trainer, id: trainer.step(id, id), donate_argnums=0)
    memory = step.lower(trainer, bank.id("a")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < fn.summary(bank).bytes / 10


def test_a_lookup_stays_sparse_in_a_loop_with_a_large_shared_matrix():
    bank = fn.Bank.of({str(i): jnp.full(128, i / 4000) for i in range(4000)})

    def loss(model, i):
        step = lambda h: jnp.tanh(h @ model["core"] + model["bank"][i])
        return fn.repeat(step, jnp.ones(128), 5).sum()

    trainer = sparse({"core": jnp.eye(128), "bank": bank}, ADAMW, loss)
    step = jax.jit(lambda trainer, id: trainer.step(id), donate_argnums=0)
    memory = step.lower(trainer, bank.id("7")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < fn.summary(bank).bytes / 4


def test_the_state_of_a_resting_entry_is_untouched():
    trainer = sparse(fn.Bank.of(HEADS), ADAMW, lambda bank, i: head(X, bank[i])).step("a")[0]
    later = trainer.step("b")[0].step("c")[0]
    assert same_bits(later.opt_state[0].nu["a"], trainer.opt_state[0].nu["a"])
    assert same_bits(later.step("a")[0].model["a"], trainer.step("a")[0].model["a"])


def test_banks_in_stacks_in_banks():
    inner = lambda i: fn.Stack.of(
        fn.Bank.of({n: layer(i + j + 5 * k) for k, n in enumerate("wxyz")}) for j in range(2)
    )
    model = fn.Bank.of({name: inner(20 * i) for i, name in enumerate("abc")})
    flat = lambda m: {(a, j, x): m[a][j][x] for a in "abc" for j in range(2) for x in "wxyz"}
    loss = lambda m, a, x: (
        fn.fold(lambda h, bank: apply(h, bank[x]), X, m[a]).sum() + head(X, m[a][1]["z"])
    )
    plain = lambda p, a, x: apply(apply(X, p[a, 0, x]), p[a, 1, x]).sum() + head(X, p[a, 1, "z"])
    batches = [("a", "x"), ("b", "x"), ("a", "z"), ("a", "x")]
    trainer = sparse(model, optax.chain(optax.clip_by_global_norm(0.3), ADAMW), loss)
    used = lambda a, x: [(a, 0, x), (a, 1, x), (a, 1, "z")]
    expected = unrolled.train_parts(ADAMW, flat(model), plain, batches, used, 0.3)
    assert_close(flat(trainer.fit(batches, progress=False).model), expected, 1e-4)


def test_entries_that_are_stacks():
    model = fn.Bank.of(
        {n: fn.Stack.of(layer(9 * i + j) for j in range(4)) for i, n in enumerate("abcde")}
    )
    run = lambda layers: apply(apply(apply(apply(X, layers[0]), layers[1]), layers[2]), layers[3])
    batches, lamb = [("a",), ("b",), ("a",)], OPTIMISERS["lamb"]
    trainer = sparse(model, lamb, lambda m, i: fn.fold(apply, X, m[i]).sum())
    expected = unrolled.train_parts(
        lamb, unrolled.unstacked(dict(model)), lambda p, i: run(p[i]).sum(), batches, lambda i: i
    )
    assert_close(dict(trainer.fit(batches, progress=False).model), expected, 1e-4)


WIDTHS = {"a": 2, "b": 5, "c": 2, "d": 3}


def recordings(widths=WIDTHS):
    ones = jax.nn.initializers.ones
    read_in = fn.Bank(lambda key, n: fn.nn.Linear(n, 3, key=key), widths, key=KEY)
    read_out = fn.Bank(lambda key, n: fn.nn.Linear(3, n, bias_init=ones, key=key), widths, key=KEY)
    return read_in, read_out


def reconstruction(model, name, x, y):
    return ((model[1][name](jnp.tanh(model[0][name](x))) - y) ** 2).sum()


@pytest.mark.parametrize("padded", [False, True])
def test_two_banks_of_different_widths(padded):
    model, optimiser = recordings(), OPTIMISERS["lamb"]
    batches = [(n, normal(i, WIDTHS[n]), normal(i + 9, WIDTHS[n])) for i, n in enumerate("abcdab")]
    parts = {name: (model[0][name], model[1][name]) for name in WIDTHS}
    plain = lambda p, name, *xy: reconstruction([{name: x} for x in p[name]], name, *xy)
    expected = unrolled.train_parts(optimiser, parts, plain, batches, lambda name, *_: name)
    if padded:  # with something other than zeros, which must reach nothing
        pad = lambda x: np.pad(x, (0, 5 - len(x)), constant_values=7)
        model, batches = [b.padded() for b in model], [(n, pad(x), pad(y)) for n, x, y in batches]
    batches = [(name, np.asarray(x), np.asarray(y)) for name, x, y in batches]
    trainer = sparse(model, optimiser, reconstruction).step(*batches[0])[0]
    with compilations() as events:
        for batch in batches[1:]:
            trainer, _ = trainer.step(*batch)
    assert len(events) == (0 if padded else 2)
    ins, outs = (bank.unpadded() for bank in trainer.model)
    assert_close({name: (ins[name], outs[name]) for name in WIDTHS}, expected, 1e-4)


def test_a_padded_bank_takes_an_id_for_each_example_and_new_entries():
    bank = recordings()[0]
    more = dict(recordings({"narrow": 1, "wide": 9})[0])
    padded, x = bank.padded().add(more).remove("b"), normal(0, 3, 5)
    whole = {**bank, **more}
    names = ["d", "narrow", "a"]
    expected = [whole[name](x[i, : whole[name].in_features]) for i, name in enumerate(names)]
    assert_close(jax.jit(lambda b, ids: b(ids, x))(padded, padded.id(names)), jnp.stack(expected))
    assert_close(dict(padded.unpadded()), {n: e for n, e in whole.items() if n != "b"})


BY_SIZE = optax.adamw(0.1, mask=lambda tree: jax.tree.map(lambda x: x.size > 8, tree))


@pytest.mark.parametrize("optimiser", [optax.adafactor(0.1), optax.contrib.muon(0.1), BY_SIZE])
def test_optimisers_that_would_notice_padding_are_refused(optimiser):
    with pytest.raises(ValueError, match="depend on the size"):
        sparse([bank.padded() for bank in recordings()], optimiser, reconstruction)


def test_entries_come_and_go_while_the_rest_keep_their_state():
    loss = lambda m, i: head(apply(X, m[0]), m[1][i])
    trainer = sparse((layer(20), fn.Bank.of({n: HEADS[n] for n in "bcd"})), ADAMW, loss)
    trainer = trainer.fit(list("bcdd"), progress=False)
    core, bank = trainer.model
    trainer = trainer.with_model((core, bank.remove("c").add({"a": HEADS["a"]})))
    core, bank = trainer.fit(list("adba"), progress=False).model
    plain = lambda parts, i: head(apply(X, parts["core"]), parts[i])
    parts = {"core": layer(20), **{n: HEADS[n] for n in "abcd"}}
    expected = unrolled.train_parts(
        ADAMW, parts, plain, list(zip("bcddadba")), lambda i: ["core", i]
    )
    assert bank.names == ("b", "d", "a")
    assert_close({"core": core, **bank, "c": expected["c"]}, expected, 1e-4)


def test_an_entry_of_another_shape_starts_afresh():
    entry = lambda n: {"w": jnp.ones(n), "b": jnp.ones(())}
    loss = lambda bank, i: bank[i]["w"].sum() + bank[i]["b"]
    trainer = sparse(fn.Bank.of({"a": entry(2), "b": entry(5)}), optax.adam(0.125), loss)
    trainer = trainer.fit(["a"] * 20, progress=False)
    trainer = trainer.with_model(trainer.model.remove("a").add({"a": entry(3)}))
    assert_close(trainer.step("a")[0].model["a"], jax.tree.map(lambda x: x - 0.125, entry(3)))


def test_frozen_entries_and_rates_by_entry():
    bank = fn.freeze(fn.Bank.of({n: jnp.ones(()) for n in NAMES}), lambda bank: bank["b"])
    optimiser = fn.per_layer(optax.sgd(1.0), rates=lambda bank: [(bank["c"], 0.25)])
    trainer = sparse(bank.add({"new": jnp.ones(())}), optimiser, lambda bank, i: bank[i])
    end = fn.unfreeze(trainer.fit(["a", "b", "c", "new"], progress=False).model)
    assert [end[name] for name in ("a", "b", "c", "d", "new")] == [0, 1, 0.75, 1, 0]


def test_statistics_of_entries():
    def loss(bank, name, x):
        y, bank = bank.update(name, x)
        return fn.Loss((y**3).mean(), model=bank)

    bank, x = fn.Bank.of({n: fn.nn.BatchNorm(3) for n in NAMES}), 1 + normal(0, 8, 3)
    end = sparse(bank, ADAMW, loss).fit([("c", x)], progress=False).model
    assert_close(end["c"].mean, 0.01 * x.mean(0))
    assert same_bits(end["a"], bank["a"]) and (end["c"].scale != 1).all()


def test_a_bad_position_moves_no_entry():
    bank = fn.Bank.of(HEADS)
    trainer, metrics = sparse(bank, ADAMW, lambda bank, i: head(X, bank[i])).step(len(bank))
    assert np.isnan(metrics["loss"]) and same_bits(trainer.model, bank)


def scalars(optimiser, names, size=8):
    """Each step has the gradient 1 for one entry."""
    bank = fn.Bank.of({str(i): jnp.zeros(()) for i in range(size)})
    trainer = sparse(bank, optimiser, lambda bank, name: bank[name])
    return np.array(list(trainer.fit(list(names), progress=False).model.values()))


@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_schedules_follow_the_trainer_and_moments_the_entry(adam):
    """Adam's corrected step for a constant gradient is the rate: 0, 1, 2, 3, and then 0."""
    end = scalars(adam(lambda step: 1.0 * step * (step < 4)), "012101")
    np.testing.assert_allclose(end, [0, -4, -2, 0, 0, 0, 0, 0], atol=1e-4)


def test_each_entry_draws_the_noise_that_it_would_in_a_dict():
    noisy = optax.chain(optax.add_noise(1.0, 0.0, KEY), optax.sgd(1.0))
    loss = lambda bank, ids: jax.vmap(bank.__getitem__)(ids).sum()
    entries = dict.fromkeys("abcdefg", jnp.zeros(()))
    end = sparse(fn.Bank.of(entries), noisy, loss).step(["b", "e"])[0].model
    dense = unrolled.train(noisy, entries, lambda d: d["b"] + d["e"], [()])
    assert_close(end, entries | {name: dense[name] for name in "be"})
    assert end["b"] != end["e"]


def test_labels_by_name():
    labels = lambda bank: {name: "fast" if name in "13" else "slow" for name in bank}
    optimiser = optax.partition({"fast": optax.adam(1.0), "slow": optax.sgd(0.25, 0.5)}, labels)
    end = scalars(optimiser, "10310")
    np.testing.assert_allclose(end, [-0.625, -2, 0, -1, 0, 0, 0, 0], atol=1e-4)


def test_an_optimiser_of_the_users_own_steps_only_the_entries_in_use():
    def update(gradients, state, _):
        count, total = state[0] + 1, optax.tree.add(state[1], gradients)
        return jax.tree.map(lambda x: -x / count, total), (count, total)

    mean = optax.GradientTransformation(lambda p: (0, optax.tree.zeros_like(p)), update)
    assert scalars(mean, "3313").tolist() == [0, -1, 0, -3, 0, 0, 0, 0]


def test_an_entrys_first_step_is_the_optimisers_first_but_at_the_trainers_rate():
    assert scalars(optax.optimistic_gradient_descent(0.5), "0001")[1] == -0.5
    late = lambda step: 1.0 * (step >= 3)
    assert scalars(optax.contrib.madgrad(late, momentum=0.0), "0001")[1] < -1
