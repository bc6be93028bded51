import functools
import pickle
import subprocess
import sys

import equinox as eqx
import flax
import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training.train_state import TrainState

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal
from . import originals

X = normal(0, 2, 3)


def linear(key=KEY, n=3):
    return fn.nn.Linear(3, n, key=key)


def dense(seed, *layers, n=3):
    return {"kernel": normal(seed, *layers, 3, n), "bias": normal(seed + 99, *layers, n)}


@hypothesis.given(
    n=st.integers(1, 12),
    theirs=st.sampled_from(["unrolled", "listed", "axis 0", "axis 1", "nested"]),
    form=st.sampled_from([list, fn.Stack.of, fn.roll]),
    widths=st.dictionaries(
        st.text("ab_.é", min_size=1, max_size=3).map("m{}x".format), st.integers(1, 2), max_size=3
    ),
    boxed=st.booleans(),
)
def test_port_and_export_undo_each_other(n, theirs, form, widths, boxed):
    layers, heads = [dense(i) for i in range(n)], {k: dense(w, n=w) for k, w in widths.items()}
    axis = int(theirs == "axis 1")
    scanned = jax.tree.map(lambda *xs: jnp.stack(xs, axis), *layers)
    if theirs == "nested":
        scanned = jax.tree.map(lambda x: x.reshape(2 - n % 2, -1, *x.shape[1:]), scanned)
    params = {
        "unrolled": {f"layers_{i}": x for i, x in enumerate(layers)},
        "listed": {"layers": dict(enumerate(layers))},
    }.get(theirs, {"layers": scanned}) | {f"heads_{name}": x for name, x in heads.items()}
    box = lambda x: nn.Partitioned(x, (None,) * x.ndim) if boxed else x
    variables = {"params": jax.tree.map(box, params)}
    bank = fn.Bank.of({name: linear(n=width) for name, width in widths.items()})
    model = fn.flax.port({"layers": form([linear()] * n), "heads": bank}, variables, axis=axis)
    fields = lambda layer: {"kernel": layer.kernel, "bias": layer.bias}
    assert eqx.tree_equal([*map(fields, model["layers"])], layers)
    assert eqx.tree_equal({name: fields(x) for name, x in model["heads"].items()}, heads)
    assert eqx.tree_equal(
        fn.flax.export(model, jax.tree.map(jnp.zeros_like, variables), axis=axis), variables
    )


class Layer(nn.Module):
    paired: bool

    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(3, bias_init=nn.initializers.normal())(x))
        return (x, None) if self.paired else x


@pytest.mark.parametrize("how", ["axis 1", "remat_scan"])
def test_flaxs_own_scans(how):
    if how == "axis 1":
        module = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=6)(
            True
        )
    else:
        module = nn.remat_scan(Layer, lengths=(2, 3))(False)
    variables, like = module.init(KEY, X), fn.Stack(linear, 6, key=KEY)
    stack = fn.flax.port(like, variables, {"": "Dense_0"}, axis={"": int(how == "axis 1")})
    assert_close(
        fn.fold(lambda x, f: jnp.tanh(f(x)), X, stack),
        jax.tree.leaves(module.apply(variables, X))[0],
    )
    if how == "axis 1":
        with pytest.raises(ValueError, match="pass `axis=1`"):
            fn.flax.port(like, variables, {"": "Dense_0"})


def test_one_error_accounts_for_everything_and_shapes_match_nothing():
    like = {"encoder": linear(), "head": linear(n=2), "same": linear()}
    params = {"Encoder_0": dense(0), "head": dense(1), "same": dense(2)}
    with pytest.raises(ValueError) as caught:
        fn.flax.port(like, {"params": params}, {"encodr": "Encoder_0"}, ignore=["nothing"])
    lines = str(caught.value).split("\n  ")[1:]
    assert [line.split(" ")[0] for line in lines] == ["misshapen:"] * 2 + ["missing:"] * 2 + [
        "unused:"
    ] * 2 + ["no", "nothing"]
    assert (
        lines[2].startswith("missing: encoder.kernel")
        and "perhaps params/Encoder_0/kernel" in lines[2]
    )
    model = fn.flax.port(like, params, {"encoder": "Encoder_0"}, ignore="head")
    assert (model["encoder"].bias == dense(0)["bias"]).all() and eqx.tree_equal(
        model["head"], like["head"]
    )


@pytest.mark.parametrize("n", [2, 4])
def test_a_stack_of_another_length_is_refused(n):
    for params in {"layers": dense(0, 3)}, {f"layers_{i}": dense(i) for i in range(3)}:
        with pytest.raises(ValueError, match="Cannot port"):
            fn.flax.port({"layers": fn.Stack(linear, n, key=KEY)}, params)


def test_rules_that_move_numbers():
    like = {name: eqx.nn.Linear(3, 2, use_bias=False, key=KEY) for name in "qk"}
    params = {"qk": {"kernel": normal(0, 3, 4)}}
    halves = {
        "q.weight": ("kernel", lambda x: x[:, :2].T),
        "k.weight": ("kernel", lambda x: x[:, 2:].T),
    }
    rules = {"q": "qk", "k": "qk", **halves}
    model = fn.flax.port(like, params, rules)
    assert_close(model["k"](X[0]), (X[0] @ params["qk"]["kernel"])[2:])
    assert eqx.tree_equal(
        fn.flax.export(model, jax.tree.map(jnp.zeros_like, params), rules), params
    )
    with pytest.raises(ValueError, match="has 12 numbers, but q"):
        fn.flax.port(like, params, rules, ignore="k")
    with pytest.raises(ValueError, match="computes new numbers"):
        fn.flax.export({"w": X}, {"w": X}, {"w": ("w", lambda x: x + 1)})


@pytest.mark.parametrize("sparse", [False, True])
def test_a_train_state_into_a_bank_and_back(sparse):
    params, optimiser = {"a": dense(0), "b": dense(1)}, optax.adam(lambda step: 0.1 / (1 + step))
    loss = lambda layer: (jnp.sin(X @ layer["kernel"] + layer["bias"])).sum()

    def step(state, name):
        return state.apply_gradients(grads=jax.grad(lambda p: loss(p[name]))(state.params))

    fresh = TrainState.create(apply_fn=None, params=params, tx=optimiser)
    state = step(step(fresh, "a"), "b")
    by_name = lambda bank, name: loss(bank[name])
    trainer = fn.flax.port(fn.Trainer(fn.Bank.of(params), optimiser, by_name, sparse=sparse), state)
    assert_close(jax.tree.leaves(fn.flax.export(trainer, fresh)), jax.tree.leaves(state))
    expected = step(step(state, "a"), "a").params | ({"b": state.params["b"]} if sparse else {})
    assert_close(trainer.step("a")[0].step("a")[0].model, expected)


def test_an_array_that_flax_lacks_takes_a_first_step_of_the_normal_size():
    adam, params = optax.adam(0.125), {"body": jnp.zeros(2)}
    late = optax.tree.set(adam.init(params), count=jnp.int32(5000))
    like = fn.Trainer(params | {"head": jnp.zeros(2)}, adam, lambda model: model["head"].sum())
    trainer = fn.flax.port(like, {"step": 5000, "params": params, "opt_state": late}, ignore="head")
    assert_close(trainer.step()[0].model["head"], jnp.full(2, -0.125))


def test_a_new_head_and_averaged_weights_from_a_train_state():
    params, adam = {"net": {"Dense_0": dense(0), "Dense_1": dense(1)}}, optax.adam(0.1)
    state = {
        "step": 7,
        "params": params,
        "opt_state": adam.init(params),
        "ema": jax.tree.map(jnp.sin, params),
    }
    like = fn.Trainer({"body": linear(), "head": linear(n=5)}, adam, lambda model: 0.0)
    rules = {"": "net", "body": "Dense_0", "head": "Dense_1"}
    for left_out, bias in ("ema", dense(0)["bias"]), ("params", jnp.sin(dense(0)["bias"])):
        trainer = fn.flax.port(like, state, rules, ignore=["head", left_out])
        assert trainer.steps == 7 and (trainer.model["body"].bias == bias).all()


def test_a_folder_of_steps(tmp_path):
    for step in 9, 10:
        (tmp_path / f"checkpoint_{step}").write_bytes(
            flax.serialization.to_bytes({"n": np.array(step)})
        )
    assert fn.flax.read_checkpoint(tmp_path) == {"n": 10}
    (tmp_path / "best_20").write_bytes(GOOD)
    with pytest.raises(ValueError, match="several series"):
        fn.flax.read_checkpoint(tmp_path)


def test_compare_sees_past_masked_logits_and_into_keys():
    original = fn.flax.wrap(nn.Dense(3), {"params": dense(0)})
    compare = functools.partial(fn.flax.compare, fn.flax.port(linear(), original), original, X)
    masked = lambda sign: lambda model, x: (sign * model(x)).at[:, 0].set(-1e9)
    assert compare(run=masked(1), run_flax=masked(1)) and not compare(
        run=masked(-1), run_flax=masked(1)
    )
    assert not compare(run=lambda m, x: {"a": m(x)}, run_flax=lambda m, x: {"b": m(x)})
    assert "1 times, but we call the model 2" in str(compare(run=lambda m, x: m(m(x))))


def test_into_wrapped_layers_and_back_to_nnx(nnx):
    module = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(3)))
    wrapped = lambda key: fn.flax.wrap(nn.Dense(3), nn.Dense(3).init(key, X))
    stack = fn.flax.port(fn.Stack(wrapped, 3, key=KEY), module, {"": "layers"})
    assert_close(stack(X), before := module(X))
    assert_close(fn.flax.export(stack[::-1], module, {"": "layers"})(X), stack[::-1](X))
    assert_close(module(X), before)


@pytest.mark.parametrize("name", ["vae", "bilstm", "transformer"])
def test_read_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 16)
    big, boxed = normal(0, 3, 7, dtype=jnp.bfloat16), nn.Partitioned(X, ("a", "b"))
    originals.SAVERS[name](tmp_path / "saved", {"layers": [{"big": big}], "value": {"w": boxed}})
    expected = {"layers": {"0": {"big": np.asarray(big)}}, "value": {"w": np.asarray(X)}}
    assert eqx.tree_equal(fn.flax.read_checkpoint(tmp_path / "saved"), expected, typematch=True)


GOOD = flax.serialization.to_bytes({"params": dense(0)})
array = lambda *parts: msgpack.packb({"a": msgpack.ExtType(1, msgpack.packb(parts))})
DAMAGED = "is cut short or damaged"
BAD = {
    "empty": (b"", DAMAGED),
    "cut short": (GOOD[:-3], DAMAGED),
    "two files": (GOOD * 2, DAMAGED),
    "pickle": (pickle.dumps({"a": 1}), "is a zip or pickle file"),
    "text": (b'{"a": [1, 2]}', "is not a msgpack or safetensors file"),
    "zip": (b"PK\3\4" + bytes(40), "is a zip or pickle file"),
    "a pointer": (b"version https://git-lfs.github.com/spec/v1", "is only a Git LFS pointer"),
    "no arrays": (msgpack.packb({"a": 1}), "holds no named arrays"),
    "deep": (b"\x81\xa1a" * 500 + GOOD, "is nested more than 100 deep"),
    "a long list": (b"\x81\xa1a\xdd\x7f\xff\xff\xff", DAMAGED),
    "a large array": (array([2**40], "float32", b"1234"), DAMAGED),
    "objects": (array([1], "object", bytes(8)), DAMAGED),
    "safetensors": ((10**6).to_bytes(8, "little") + b"{}", DAMAGED),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(name, tmp_path):
    data, message = BAD[name]
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ValueError, match=f"file {message}"):
        fn.flax.read_checkpoint(tmp_path / "file")


@pytest.mark.parametrize("prefix", [None, "step", "my-run.v2", "étape 1"])
def test_orbax_steps_with_any_prefix(prefix, tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in 9, 10:
            manager.save(step, args=ocp.args.StandardSave({"n": np.array([step])}))
    (tmp_path / "events.out.tfevents.99").write_text("a log")
    assert fn.flax.read_checkpoint(tmp_path) == {"n": 10}


@pytest.mark.parametrize("separator", [".", "/"])
def test_a_flat_dict_ports_as_its_file_does(separator, tmp_path):
    flat = {f"layer{separator}{name}": np.asarray(x) for name, x in dense(0).items()}
    safetensors.numpy.save_file(flat, tmp_path / "model.safetensors")
    for source in flat, tmp_path / "model.safetensors", tmp_path:
        layer = fn.flax.port({"layer": linear()}, source)["layer"]
        assert_close({"kernel": layer.kernel, "bias": layer.bias}, dense(0), 1e-30)


@pytest.mark.parametrize("names", [("a", "a.b"), ("a.b.c", "a.b", "a")])
def test_a_tensor_may_be_named_as_the_start_of_another(names, tmp_path):
    flat = {name: np.full(2, i, np.float32) for i, name in enumerate(names)}
    safetensors.numpy.save_file(flat, tmp_path / "file")
    rules = {f"w{i}": name.replace(".", "/") for i, name in enumerate(names)}
    for source in flat, tmp_path / "file":
        ported = fn.flax.port(dict.fromkeys(rules, jnp.ones(2)), source, rules)
        assert [x[0] for x in ported.values()] == list(range(len(names)))


def test_importing_funcnets_loads_no_extra():
    extras = "flax", "hypothesis", "matplotlib", "msgpack", "orbax", "funcnets.flax"
    extras += "torch", "grain", "datasets", "transformers"
    code = f"import funcnets, sys; assert not sys.modules.keys() & {set(extras)}"
    subprocess.run([sys.executable, "-c", code], check=True)
