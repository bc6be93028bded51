import pathlib
import subprocess
import sys
import time

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import funcnets as fn
from funcnets.testing import assert_close

from ..optim.test_optimisers import same_bits
from ..reference import KEY
from .formats import counting

FORMATS = pathlib.Path(__file__).parent / "formats"


def linear(seed, n=2):
    return fn.nn.Linear(2, n, key=jax.random.key(seed))


def blank(tree):
    return jax.tree.map(lambda x: jnp.zeros_like(x) if eqx.is_array(x) else x, tree)


def test_leaves_are_named_as_in_lists_and_dicts(tmp_path):
    heads = fn.Bank.of({"a.b": linear(0), "../c": linear(1, 3)})
    fn.save(tmp_path / "file", {"blocks": fn.Stack.of([linear(2), linear(3)]), "heads": heads})
    tensors = safetensors.numpy.load_file(tmp_path / "file")
    stems = ["blocks.0", "blocks.1", "heads.a%2Eb", "heads.%2E%2E/c"]
    assert set(tensors) == {f"{stem}.{leaf}" for stem in stems for leaf in ("kernel", "bias")}
    assert (tensors["blocks.1.kernel"] == linear(3).kernel).all()


FORMS = [list, tuple, fn.roll, fn.Stack.of]


@hypothesis.given(st.sampled_from(FORMS), st.sampled_from(FORMS), st.permutations("abc"), st.data())
def test_any_form_loads_from_any_other(tmp_path_factory, saved_as, loaded_as, order, data):
    rates = data.draw(st.lists(st.sampled_from([0.1, 0.2]), min_size=1, max_size=6))
    path = tmp_path_factory.mktemp("forms") / "file"
    layers = [fn.nn.Sequential(linear(i), fn.nn.Dropout(rate)) for i, rate in enumerate(rates)]
    heads = {"a": linear(7), "b": linear(8, 3), "c": linear(9)}
    named = st.sampled_from([dict, fn.Bank.of])
    fn.save(path, (saved_as(layers), data.draw(named)(heads)))
    like = [fn.nn.Sequential(linear(99), fn.nn.Dropout(0.5))] * len(rates)
    like = loaded_as(like), data.draw(named)({name: blank(heads[name]) for name in order})
    loaded = fn.load(path, like)
    assert_close((list(loaded[0]), dict(loaded[1])), (layers, heads), 1e-30)


def test_periods_of_a_rolled_list_keep_their_positions(path):
    layers = [linear(9, 3), *(f for i in range(3) for f in (linear(i), linear(i + 3), jnp.tanh))]
    fn.save(path, fn.roll(layers))
    assert_close(fn.load(path, blank(layers)), layers)
    assert_close(list(fn.load(path, fn.roll(blank(layers)))), layers)


def every_kind():
    dtypes = ["bfloat16", "float16", "complex64", "int8", "uint32", "bool", "float8_e4m3fn", "int4"]
    return {
        **{dtype: jnp.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes},
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.complex128(1j), np.zeros((0, 2))],
        "keys": [jax.random.split(KEY), jax.random.key(3, impl="rbg")],
        "python": [7, 0.1, True, 2j, "naïve", "", None, jnp.tanh],
    }


def test_every_kind_of_leaf(path):
    tree = every_kind()
    like = {**blank(tree), "numpy": [x * 0 for x in tree["numpy"]]}
    like["python"] = [0, 0.0, False, 0j, "x", "y", None, jnp.tanh]
    fn.save(path, blank(tree))
    fn.save(path, tree)
    assert eqx.tree_equal(fn.load(path, like), tree, typematch=True)


def test_like_may_be_shapes_and_keeps_its_mode_and_frozen_parts(path):
    make = lambda: fn.Stack(lambda key: fn.nn.Sequential(fn.nn.BatchNorm(2), linear(0)), 3, key=KEY)
    fn.save(path, eqx.nn.inference_mode(fn.freeze(make())))
    assert eqx.tree_equal(fn.load(path, eqx.filter_eval_shape(make)), make())
    partly = fn.freeze(make(), lambda s: s[0])
    assert eqx.tree_equal(fn.load(path, partly), partly)


def test_a_trainer_of_a_list_resumes_as_one_of_a_stack(path):
    def run(layers, x):
        for layer in layers:
            x = layer(x)
        return (x**2).sum()

    layers, x = [linear(i) for i in range(4)], jnp.ones(2)
    listed = fn.Trainer(layers, optax.lamb(0.1), run).step(x)[0]
    fn.save(path, listed)
    stacked = fn.load(path, fn.Trainer(fn.Stack.of(blank(layers)), optax.lamb(0.1), run))
    assert_close(stacked.step(x)[0].model, listed.step(x)[0].model)
    assert same_bits(fn.load(path, blank(layers)), listed.model)


def test_one_error_lists_every_mismatch(path):
    fn.save(path, {"blocks": [linear(0), linear(1, 3), linear(2)], "scale": jnp.ones(2), "n": 1})
    like = {"blocks": fn.Stack.of([linear(0)] * 2), "scales": jnp.ones(2), "n": jnp.ones(())}
    with pytest.raises(ValueError) as caught:
        fn.load(path, like)
    assert sorted(str(caught.value).split("\n  ")[1:]) == [
        "blocks.1.bias: float32 of shape (3,) in the file, but float32 of shape (2,) in `like`",
        "blocks.1.kernel: float32 of shape (2, 3) in the file, "
        "but float32 of shape (2, 2) in `like`",
        "blocks.2.bias: in the file only",
        "blocks.2.kernel: in the file only",
        "n: a Python int in the file, but float32 of shape () in `like`",
        "scale: in the file only",
        "scales: not in the file, which has scale",
    ]


def test_a_partial_load_must_find_something(tmp_path):
    fn.save(tmp_path / "file", {"old": linear(0)})
    with pytest.raises(ValueError, match="bias: not in the file, which has old"):
        fn.load(tmp_path / "file", {"new": linear(0)}, partial=True)


def test_a_later_format_is_refused(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "file", {"funcnets": "4"})
    with pytest.raises(ValueError, match="Upgrade funcnets"):
        fn.load(tmp_path / "file", {"w": np.ones(1)})


SAVES_FOREVER = """
import itertools, sys, numpy as np, funcnets as fn
for i in itertools.count():
    fn.save(sys.argv[1], [np.full(2**22, i, np.int32)] * 2)
"""


@pytest.mark.slow
def test_a_process_killed_while_it_saves_leaves_a_whole_checkpoint(tmp_path):
    path = tmp_path / "file"
    with subprocess.Popen([sys.executable, "-c", SAVES_FOREVER, path]) as process:
        while process.poll() is None and not (path.exists() and len([*tmp_path.iterdir()]) > 1):
            time.sleep(0.001)
        process.kill()
    first, second = fn.load(path, [np.zeros(2**22, np.int32)] * 2)
    assert (first == second[-1]).all()


def stored_trainer(sparse=True):
    """What `formats/` holds, after one step on "b"."""
    model = {
        "blocks": fn.Stack.of({"w": jnp.float32(w), "rate": w / 10} for w in (2, 3)),
        "heads": fn.Bank.of({"a.1": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}),
    }
    loss = lambda m, name, key: m["blocks"][0]["w"] * m["blocks"][1]["w"] + m["heads"][name].sum()
    optimiser = optax.sgd(optax.constant_schedule(0.5), momentum=0.5)
    return fn.Trainer(model, optimiser, loss, key=jax.random.key(7), sparse=sparse)


@pytest.mark.parametrize(
    "stored", [f"{n}.{kind}" for n in "123" for kind in ("safetensors", "orbax")]
)
def test_every_released_format_opens(stored):
    trainer = fn.load(FORMATS / stored, blank(stored_trainer()))
    model, momentum = trainer.model, trainer.opt_state[0].trace
    assert [(layer["w"], layer["rate"]) for layer in model["blocks"]] == [(0.5, 0.2), (2, 0.3)]
    assert [x.tolist() for x in model["heads"].values()] == [[1, 1], [0.5, 0.5]]
    assert [layer["w"] for layer in momentum["blocks"]] == [3, 2] and trainer.steps == 1
    assert same_bits(trainer, stored_trainer().step("b")[0])
    with pytest.raises(ValueError, match="build the Trainer with `sparse=True`"):
        fn.load(FORMATS / stored, stored_trainer(sparse=False))
    assert fn.load(FORMATS / stored, stored_trainer(sparse=False), partial=True).steps == 1


@pytest.mark.parametrize("stored", ["1-counts.safetensors", "2-counts.safetensors"])
def test_every_released_format_keeps_each_entrys_count(stored):
    """With a constant gradient, Adam's step is the rate only if the count fits the moments."""
    trainer = fn.load(FORMATS / stored, counting.trainer(sparse=True))
    before, after = trainer.model, trainer.step("a", "x")[0].model
    at = lambda m: [m["inner"]["a"]["w"], m["inner"]["a"]["inner"]["x"], m["blocks"][1]]
    assert_close(at(before), [jnp.float32(-0.125 * n) for n in (3, 1, 5)], 1e-4)
    assert_close(at(after), [jnp.float32(-0.125 * n) for n in (4, 2, 6)], 1e-4)
    freed = trainer.with_model(fn.unfreeze(before)).step("a", "x")[0].model
    assert_close(freed["blocks"][0], jnp.float32(-0.125), 1e-4)


def test_a_format_1_bank_that_rested_without_a_count_needs_sparse_too():
    bank = fn.Bank.of({"a": jnp.zeros(()), "b": jnp.zeros(())})
    like = lambda sparse: fn.Trainer(bank, optax.sgd(1.0, 0.5), lambda b, i: b[i], sparse=sparse)
    with pytest.raises(ValueError, match="`sparse=True`"):
        fn.load(FORMATS / "1-momentum.safetensors", like(False))
    end = fn.load(FORMATS / "1-momentum.safetensors", like(True)).step("b")[0].model
    assert dict(end) == {"a": -1, "b": -1}


def test_a_run_does_not_turn_sparse_unasked(path):
    fn.save(path, stored_trainer(sparse=False))
    with pytest.raises(ValueError, match="`sparse=False`"):
        fn.load(path, stored_trainer())


def test_a_misfit_gives_advice_that_can_be_followed(tmp_path):
    trainer = lambda optimiser: fn.Trainer(jnp.ones(2), optimiser, lambda w: w.sum())
    fit = lambda optimiser: trainer(optimiser).fit(
        [()] * 2, checkpoint=tmp_path / "run", progress=False
    )
    assert len(fit(optax.sgd(0.1)).history["loss"]) == 2
    assert len(fit(optax.sgd(0.1)).history["loss"]) == 2
    with pytest.raises(ValueError, match="does not fit this trainer"):
        fit(optax.adam(0.1))
    with pytest.raises(ValueError, match="some name must match"):
        fn.load(tmp_path / "run", {"other": jnp.ones(2)}, partial=True)


def frozen_trainer():
    """What `formats/3-frozen.safetensors` holds, after two steps on 8."""
    model = {"base": fn.freeze(jnp.full(2, 3.0)), "w": jnp.zeros(())}
    return fn.Trainer(model, optax.sgd(0.25), lambda m, y: (m["w"] - y) ** 2)


def test_format_3_has_the_history_and_finds_its_frozen_arrays():
    trainer = fn.load(FORMATS / "3-frozen.safetensors", blank(frozen_trainer()))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(fn.unfreeze(trainer.model))) == {
        "base": [3, 3],
        "w": 6,
    }
    assert trainer.history["loss"].tolist() == [64, 16]
