"""Training a Stack equals training the list of its layers."""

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

from ..reference import KEY, code_size, normal

matrices = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
by_path = lambda f: lambda tree: jax.tree.map_with_path(lambda path, _: f(path), tree)
clipped = lambda optimiser: optax.chain(optax.clip_by_global_norm(0.5), optimiser)

# Those whose code is as long for any depth.
FLAT = {
    "adamw, masked": optax.adamw(0.05, weight_decay=1.0, mask=matrices),
    "lamb, clipped": clipped(optax.lamb(0.05, weight_decay=0.1)),
    "lars": optax.lars(5.0),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.05),
    "block clipping": optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.1)),
    "unit clipping": optax.chain(optax.adaptive_grad_clip(0.05), optax.sgd(0.5)),
    "clipped updates": optax.chain(optax.adam(0.05), optax.clip_by_global_norm(0.1)),
    "every second": optax.MultiSteps(clipped(optax.lamb(optax.linear_schedule(0.1, 0, 3))), 2),
    "if finite": optax.apply_if_finite(clipped(optax.novograd(0.05)), 3),
    "injected": optax.inject_hyperparams(optax.lamb)(optax.cosine_decay_schedule(0.1, 5)),
    "by field": optax.adamw(0.05, weight_decay=1.0, mask=by_path(lambda p: p[-1].key == "w")),
    "by name": optax.adamw(
        0.05, weight_decay=1.0, mask=by_path(lambda p: "'w'" in jax.tree_util.keystr(p))
    ),
    "noise": optax.chain(optax.add_noise(0.1, 0.5, KEY), optax.sgd(0.1)),
}
OTHERS = {
    "by index text": optax.masked(
        optax.adam(0.05), by_path(lambda p: "[4]" not in jax.tree_util.keystr(p))
    ),
    "by index": optax.masked(
        optax.scale(0.1),
        by_path(lambda p: any(isinstance(k, jax.tree_util.SequenceKey) and k.idx > 3 for k in p)),
    ),
    "by slice": optax.masked(
        optax.scale(0.1),
        lambda m: eqx.tree_at(lambda m: m["blocks"][4]["b"], matrices(m), True),
    ),
    "written out": optax.partition(
        {0: optax.lamb(0.1), 1: optax.adam(0.01)}, {"blocks": [0, 1, 1, 0, 0, 1], "head": 0}
    ),
    "by size": optax.stateless(lambda g, _: jax.tree.map(lambda x: x / optax.tree.size(g), g)),
    "rbg noise": optax.chain(
        optax.add_noise(0.1, 0.5, jax.random.key(0, impl="rbg")), optax.sgd(0.1)
    ),
    "flattened": optax.flatten(optax.lamb(0.05)),
    "l-bfgs": optax.lbfgs(),
    "plateau": optax.chain(optax.lamb(0.05), optax.contrib.reduce_on_plateau(patience=1)),
    "sm3": optax.sm3(0.05),
    "prodigy": optax.contrib.prodigy(1.0, estim_lr0=0.01),
}
BATCHES = [(normal(i, 2, 3),) for i in range(4)]


def layer(seed):
    return {"w": normal(seed, 3, 3) / 2, "b": normal(seed + 50, 3)}


def network(depth):
    return {"blocks": fn.Stack.of(map(layer, range(depth))), "head": layer(99)}


def apply(x, layer):
    return jnp.tanh(x @ layer["w"] + layer["b"][None])


def loss(model, x):
    blocks = model["blocks"]
    if isinstance(blocks, list):
        for block in blocks:
            x = apply(x, block)
    else:
        x = fn.fold(apply, x, blocks)
    return (apply(x, model["head"]) ** 2).sum()


def trained(model, optimiser, loss=loss):
    trainer = fn.Trainer(model, optimiser, loss)
    for batch in BATCHES:
        trainer, _ = trainer.step(*batch)
    return trainer


def by_hand(model, optimiser):
    @eqx.filter_jit
    def step(model, state, x):
        updates, state = optimiser.update(eqx.filter_grad(loss)(model, x), state, model)
        return eqx.apply_updates(model, updates), state

    state = optimiser.init(model)
    for batch in BATCHES:
        model, state = step(model, state, *batch)
    return model


def same_bits(a, b):
    pairs = zip(*(jax.tree.leaves(fn.unfreeze(x)) for x in (a, b)), strict=True)
    is_key = lambda x: jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
    bits = lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()
    return all(bits(x) == bits(y) for x, y in pairs)


@pytest.mark.parametrize(
    "name", [*FLAT, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_a_stack_trains_as_its_list(name):
    optimiser, model = (FLAT | OTHERS)[name], network(6)
    expected = unrolled.train(optimiser, unrolled.unstacked(model), loss, BATCHES)
    assert_close(trained(model, optimiser).model, expected, 1e-4)


@pytest.mark.parametrize("name", [name for name in FLAT if name != "noise"])
def test_code_does_not_grow_with_depth(name):
    def size(depth):
        model = jax.eval_shape(lambda: fn.Stack(lambda _: layer(0), depth, key=KEY))
        optimiser = fn.per_layer(FLAT[name])
        return code_size(lambda m: optimiser.update(m, optimiser.init(m), m), _zeros(model))

    assert size(20) == size(200)


def _zeros(shapes):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


@hypothesis.given(
    name=st.sampled_from(sorted(FLAT)),
    frozen=st.lists(st.sampled_from(["", "w", "b", "wb"]), min_size=1, max_size=6),
    head=st.booleans(),
    hand_written=st.booleans(),
)
@hypothesis.settings(max_examples=max(2, hypothesis.settings().max_examples // 2))
def test_any_freezing_equals_leaving_those_arrays_out(name, frozen, head, hand_written):
    model = network(len(frozen))
    chosen = lambda m: [m["blocks"][i][k] for i, keys in enumerate(frozen) for k in keys]
    start = fn.freeze(model, lambda m: [chosen(m), [m["head"]["w"]] * head])
    free = {
        "blocks": [{k: k not in keys for k in "wb"} for keys in frozen],
        "head": {"w": not head, "b": True},
    }
    optimiser = FLAT[name]
    end = (
        by_hand(start, fn.per_layer(optimiser)) if hand_written else trained(start, optimiser).model
    )
    expected = unrolled.train(optimiser, unrolled.unstacked(model), loss, BATCHES, free)
    assert_close(fn.unfreeze(end), expected, 1e-4)
    assert same_bits(chosen(fn.unfreeze(end)), chosen(model))


def test_stacks_in_stacks_and_rolled_lists():
    linear = lambda i: fn.nn.Linear(3, 3, bias_init=jax.nn.initializers.ones, key=jax.random.key(i))
    layers = [f for i in range(5) for f in (linear(3 * i), linear(3 * i + 1), jnp.tanh)]
    run = lambda layers, x: fn.nn.Sequential(*layers)(x).sum()
    arrays, rest = eqx.partition(layers, eqx.is_array)
    free = jax.tree.map_with_path(lambda path, _: path[0].idx >= 4, arrays)
    optimiser = FLAT["lamb, clipped"]
    expected = unrolled.train(
        optimiser, arrays, lambda m, x: run(eqx.combine(m, rest), x), BATCHES, free
    )
    rolled = fn.freeze(fn.roll(layers), lambda m: [m[i] for i in range(4)])
    end = trained(rolled, optimiser, lambda m, x: m(x).sum()).model
    assert_close(list(fn.unfreeze(end)), eqx.combine(expected, rest), 1e-4)


def moved(start, end):
    """For each layer, 1 if it has changed."""
    return "".join(str(int(not same_bits(a, b))) for a, b in zip(start, end, strict=True))


def linears(n, ins=3, outs=3):
    return [fn.nn.Linear(ins, outs, key=jax.random.key(i)) for i in range(n)]


def only(mask):
    return optax.partition({True: optax.sgd(0.1), False: optax.set_to_zero()}, mask)


def squared(model, x):
    return (model(x) ** 2).sum()


def test_a_mask_that_counts_leaves():
    def past_eight(tree):
        leaves, treedef = jax.tree.flatten(tree)
        return treedef.unflatten(i >= 8 for i in range(len(leaves)))

    stack = fn.Stack.of(linears(12))
    assert moved(stack, trained(stack, only(past_eight), squared).model) == "000011111111"


def test_an_update_that_counts_leaves():
    slower_if_deep = lambda g, _: optax.tree.scale(-0.1 if len(g["blocks"]) > 5 else -1.0, g)
    model, optimiser = network(6), optax.stateless(slower_if_deep)
    expected = unrolled.train(optax.sgd(0.1), fn.unstack(model), loss, BATCHES)
    assert_close(trained(model, optimiser).model, expected, 1e-4)


def test_a_rolled_list_shows_its_positions():
    rolled = fn.roll([*linears(1, 3, 4), *linears(6, 4, 4), *linears(1, 4, 1)])
    end = trained(rolled, only(by_path(lambda path: path[-2].idx >= 3)), squared).model
    assert moved(rolled, end) == "00011111"


def test_a_mask_is_shown_all_layers_while_optax_is_traced_on_a_few(monkeypatch):
    shown, traced = [], []
    mask = lambda layers: shown.append(len(layers)) or matrices(layers)
    moment = optax.tree.update_moment
    monkeypatch.setattr(
        optax.tree, "update_moment", lambda g, *a: traced.append(len(g)) or moment(g, *a)
    )
    schedule = lambda step: 0.1 / (1 + step)
    optimiser = optax.MultiSteps(clipped(optax.adamw(schedule, mask=mask)), 2)
    fn.Trainer(fn.Stack.of(linears(40)), optimiser, squared).step(*BATCHES[0])
    assert set(shown) == {40} and 0 < max(traced) <= 3


@pytest.mark.parametrize("form", [fn.Stack.of, fn.roll])
def test_a_mask_that_is_a_tree_is_made_from_the_lists(form):
    """On stacked arrays, `ndim > 1` would take the biases for matrices."""
    layers = [eqx.nn.MLP(3, 3, 2, 1, key=jax.random.key(i)) for i in range(5)]
    decay = lambda mask: optax.chain(optax.add_decayed_weights(0.5, mask), optax.sgd(1.0))
    step = lambda mask: fn.Trainer([form(layers)], decay(mask), lambda _: 0.0).step()[0].model[0]
    end = step(matrices(eqx.filter(fn.unstack([form(layers)]), eqx.is_array)))
    before, after = layers[4].layers[0], end[4].layers[0]
    assert_close((after.weight, after.bias), (before.weight / 2, before.bias))
    for stacked in matrices([form(layers)]), lambda _: matrices([form(layers)]):
        with pytest.raises(TypeError, match="an axis too many"):
            step(stacked)


def test_a_penalty_on_the_matrices_of_a_stack():
    on_matrices = lambda tree: sum(x.sum() for x in jax.tree.leaves(tree) if x.ndim > 1)
    stack = network(4)["blocks"]
    for penalty in lambda s: on_matrices(fn.unstack(s)), lambda s: s.map(on_matrices).sum():
        end = fn.Trainer(stack, optax.sgd(1.0), penalty).step()[0].model
        assert_close(end, [{"w": layer["w"] - 1, "b": layer["b"]} for layer in stack])


def test_multi_steps_gets_the_extra_arguments():
    plateau = optax.contrib.reduce_on_plateau(patience=1, rtol=0.9)
    optimiser, model = optax.MultiSteps(optax.chain(optax.sgd(0.1), plateau), 2), network(4)
    by_hand = optax.GradientTransformationExtraArgs(optimiser.init, optimiser.update)
    expected = unrolled.train(by_hand, fn.unstack(model), loss, BATCHES)
    for form in optimiser, optimiser.gradient_transformation():
        assert_close(trained(model, form).model, expected, 1e-4)


sam = lambda **options: optax.contrib.sam(optax.lamb(0.05), optax.lars(0.1), **options)
ASK_FOR_FUNCTIONS = {
    "sam": (sam(), "grad_fn"),
    "opaque sam": (sam(opaque_mode=True), "grad_fn"),
    "opaque sam in a chain": (clipped(sam(opaque_mode=True)), "grad_fn"),
    "sophia": (optax.contrib.sophia(0.05, gamma=10.0, update_interval=1), "obj_fn"),
}


@pytest.mark.parametrize("name", ASK_FOR_FUNCTIONS)
def test_optimisers_get_the_function_that_they_ask_for(name):
    model, (optimiser, argument) = network(3), ASK_FOR_FUNCTIONS[name]

    @jax.jit
    def step(plain, state, batch):
        value_fn = lambda plain, _=None: loss(plain, *batch)
        extra = {argument: jax.grad(value_fn) if argument == "grad_fn" else value_fn}
        updates, state = optimiser.update(jax.grad(value_fn)(plain), state, plain, **extra)
        return optax.apply_updates(plain, updates), state

    expected = fn.unstack(model)
    state = optimiser.init(expected)
    for batch in BATCHES:
        expected, state = step(expected, state, batch)
    assert_close(trained(model, optimiser).model, expected, 1e-4)


def test_lookahead_is_refused():
    with pytest.raises(TypeError, match="two copies of the model"):
        fn.Trainer(network(4), optax.lookahead(optax.sgd(0.1), 2, 0.5), loss)


@pytest.mark.parametrize("name", ["by size", "noise", "sm3", "l-bfgs"])
def test_no_optimiser_sees_a_frozen_layer(name):
    model, optimiser = network(4), (FLAT | OTHERS)[name]
    free = {
        "blocks": [dict.fromkeys("wb", i > 1) for i in range(4)],
        "head": dict.fromkeys("wb", 1),
    }
    expected = unrolled.train(optimiser, fn.unstack(model), loss, BATCHES[:2], free)
    trainer = fn.Trainer(fn.freeze(model, lambda m: m["blocks"][:2]), optimiser, loss)
    end = trainer.step(*BATCHES[0])[0].step(*BATCHES[1])[0].model
    assert_close(fn.unfreeze(end), expected, 1e-4)


@pytest.mark.parametrize("how", ["trainer", "chained", "by hand"])
def test_rates_by_layer(how):
    model, rates = network(5), [0.0, 0.25, 0.5, 1.0, 2.0]
    pairs = lambda m: [*zip(m["blocks"], rates, strict=True), (m["head"]["b"], 3.0)]
    labels = {"blocks": rates, "head": {"w": 1.0, "b": 3.0}}
    each = optax.partition({rate: optax.lamb(0.05 * rate) for rate in [*rates, 3.0]}, labels)
    optimiser = fn.per_layer(optax.lamb(0.05), rates=pairs)
    optimiser = optax.chain(optimiser) if how == "chained" else optimiser
    end = by_hand(model, optimiser) if how == "by hand" else trained(model, optimiser).model
    assert_close(end, unrolled.train(each, unrolled.unstacked(model), loss, BATCHES), 1e-4)


def test_a_hand_written_line_search():
    model, optimiser = network(4), fn.per_layer(optax.lbfgs())
    value_fn = lambda model: loss(model, *BATCHES[0])
    value, grad = jax.value_and_grad(value_fn)(model)
    step = lambda m: optimiser.update(
        grad, optimiser.init(m), m, value=value, grad=grad, value_fn=value_fn
    )
    expected = unrolled.train(optax.lbfgs(), unrolled.unstacked(model), loss, BATCHES[:1])
    assert_close(optax.apply_updates(model, jax.jit(step)(model)[0]), expected, 1e-4)


def test_the_loss_gives_the_optimiser_arguments():
    update = lambda g, state, _, *, rate, step, **__: (-g * rate * (step + 1), state)
    optimiser = optax.GradientTransformationExtraArgs(lambda _: (), update)
    trainer = fn.Trainer(jnp.zeros(()), optimiser, lambda w, r: fn.Loss(w, extra={"rate": r}))
    assert trainer.step(2.0)[0].step(10.0)[0].model == -22


def test_whole_frozen_arrays_have_no_state_and_no_share_in_the_norm():
    model = fn.freeze({"a": jnp.full(1, -0.0), "b": jnp.zeros(1)}, lambda m: m["a"])
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.0), optax.scale(-1))
    trainer, _ = fn.Trainer(model, optimiser, lambda m: (1e6 * m["a"] + 2 * m["b"]).sum()).step()
    assert trainer.model["b"] == -1 and same_bits(trainer.model["a"], model["a"])
    assert len(jax.tree.leaves(trainer.opt_state)) == 1


class Scaled(eqx.Module):
    weights: list
    conv: eqx.nn.Conv1d

    def __call__(self, x):
        return self.conv(jax.lax.mul(self.weights[0], x))


def test_a_frozen_model_is_used_as_before():
    make = lambda key: Scaled([jnp.ones((2, 4))], eqx.nn.Conv1d(2, 2, 1, key=key))
    stack, x = fn.Stack(make, 3, key=KEY), normal(0, 2, 4)
    frozen = fn.freeze(stack, lambda s: s[1:])
    assert isinstance(frozen[2], Scaled) and isinstance(frozen[2].conv.weight, jax.Array)
    assert_close([frozen(x), jax.jit(lambda s: s[1](x))(frozen)], [stack(x), stack[1](x)])
    halved = lambda layer: eqx.tree_at(lambda m: m.conv.bias, layer, layer.conv.bias / 2)
    assert_close(frozen.map(halved)(x), stack.map(halved)(x))
    assert jax.tree.structure(fn.unfreeze(frozen)) == jax.tree.structure(stack)


def test_marks_follow_layers_through_edits():
    layers = [fn.nn.Linear(2, 2, key=jax.random.key(i)) for i in range(4)]
    stack = fn.Stack.of([layers[0], fn.freeze(layers[1]), *layers[2:]])
    moving = lambda s: [fn.summary(layer).trainable > 0 for layer in s]
    assert moving(stack) == [True, False, True, True]
    assert moving(stack[1:3]) == [False, True]
    assert moving(stack.at[3].set(stack[1])) == [True, False, True, False]
    assert moving(jax.jit(lambda i: fn.freeze(stack).at[i].set(layers[0]))(2)) == [False] * 4
    assert (
        moving(jax.tree.map(jnp.zeros_like, stack))
        == moving(stack.map(lambda x: x))
        == moving(stack)
    )
    assert len(jax.tree.leaves(stack)) == 2
    assert moving(fn.unfreeze(fn.freeze(stack), lambda s: s[::2])) == [True, False, True, False]
    assert fn.summary(fn.nn.add_lora(fn.freeze(stack), 1, key=KEY)).trainable == 4 * 4


def test_frozen_statistics_stay_and_a_dropout_rate_is_never_trained():
    make = lambda _, rate: fn.nn.Sequential(fn.nn.BatchNorm(2), fn.nn.Dropout(rate))
    stack = fn.Stack(make, 2, xs=jnp.array([0.1, 0.2]), key=KEY)

    def loss(stack, x, key):
        y, stack = stack.update(x, key=key)
        return fn.Loss((y**3).mean(), model=stack)

    start = fn.freeze(fn.unfreeze(stack), lambda s: s[0])
    trainer = fn.Trainer(start, optax.adamw(0.1, weight_decay=1.0), loss, key=KEY)
    end = trainer.step(1 + normal(0, 8, 2))[0].model
    assert same_bits(end[0], stack[0]) and same_bits(end[1][1], stack[1][1])
    assert (end[1][0].var != 1).all() and (end[1][0].scale != 1).all()


def average_weights():
    halfway = lambda u, mean, p: (u, optax.incremental_update(optax.apply_updates(p, u), mean, 0.5))
    return optax.GradientTransformation(lambda p: p, halfway)


@pytest.mark.parametrize("how", ["trainer", "by hand", "as a list", "in a bank"])
def test_the_state_of_frozen_layers_rests(how):
    """Each free weight goes 1, 0, -1, so its average goes 1, 0.5, -0.25."""
    stack = fn.freeze(fn.Stack.of([{"w": jnp.ones(())}] * 4), lambda s: s[:2])
    total, average = lambda s: sum(layer["w"] for layer in s), average_weights()
    if how == "as a list":
        average = optax.masked(average, [True, True, True, False])
    optimiser = optax.chain(optax.sgd(1.0), average)
    if how == "by hand":
        optimiser = fn.per_layer(optimiser)
        state = optimiser.init(stack)
        for _ in range(2):
            updates, state = optimiser.update(jax.tree.map(jnp.ones_like, stack), state, stack)
            stack = eqx.apply_updates(stack, updates)
    elif how == "in a bank":
        bank = fn.Bank.of(dict.fromkeys("abc", stack))
        trainer = fn.Trainer(bank, optimiser, lambda bank, id: total(bank[id]), sparse=True)
        state = trainer.step("b")[0].step("b")[0].opt_state[-1]["b"]
    else:
        state = fn.Trainer(stack, optimiser, total).step()[0].step()[0].opt_state
    # Layers that differ in their state stay apart, and then the frozen ones need none.
    expected = [-0.25] if how == "as a list" else [1, 1, -0.25, -0.25]
    assert np.hstack(jax.tree.leaves(state)).tolist() == expected
