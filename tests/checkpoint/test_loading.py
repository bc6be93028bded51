"""Partial loads, and safetensors files from other programs."""

import json
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import funcnets as fn
from funcnets.testing import assert_close

from ..optim.test_optimisers import same_bits
from ..reference import KEY, normal
from .test_checkpoints import linear

X = normal(0, 3, 2)


def network(seed):
    stack = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 3, key=jax.random.key(seed))
    return fn.nn.Sequential(stack, linear(seed))


@pytest.mark.parametrize("saved_as", ["model", "trainer"])
def test_an_adapted_model_fills_from_its_base(saved_as, path):
    trainer = lambda model: fn.Trainer(model, optax.adam(0.1), lambda model: model(X).sum())
    fn.save(path, network(0) if saved_as == "model" else trainer(network(0)))
    like = fn.nn.add_lora(network(1), 1, key=KEY)
    assert_close(fn.load(path, like, partial=True)(X), network(0)(X))
    if saved_as == "trainer":
        assert_close(fn.load(path, trainer(like), partial=True).model(X), network(0)(X))


def test_a_partial_load_says_what_it_left(tmp_path, capsys):
    fn.save(tmp_path / "file", {"body": linear(0), "old": linear(1)})
    loaded = fn.load(tmp_path / "file", {"body": linear(2), "new": linear(3)}, partial=True)
    assert same_bits(loaded, {"body": linear(0), "new": linear(3)})
    kept, passed = capsys.readouterr().err.splitlines()
    assert kept.endswith("kept from `like`: new.kernel, new.bias")
    assert passed.endswith("passed over in the file: old.bias, old.kernel")


@pytest.mark.parametrize("like", [[linear(0, 3)] * 2, fn.Stack.of([linear(0, 3)] * 2)])
def test_a_renamed_leaf_is_refused(like, tmp_path):
    arrays = {"weight": np.ones((3, 2), np.float32), "bias": np.ones(3, np.float32)}
    flat = {f"{i}.{name}": x for i in range(2) for name, x in arrays.items()}
    safetensors.numpy.save_file(flat, tmp_path / "file")
    with pytest.raises(ValueError, match=r"1\.kernel: not in the file, which has 1\.weight"):
        fn.load(tmp_path / "file", like, partial=True)


def test_other_entries_of_a_bank_are_not_renamed_ones(tmp_path):
    bank = lambda names, x: fn.Bank.of(dict.fromkeys(names, jnp.full(2, x)))
    fn.save(tmp_path / "file", bank("ab", 1.0))
    loaded = fn.load(tmp_path / "file", bank("bc", 0.0), partial=True)
    assert [x[0] for x in loaded.values()] == [1, 0]


TENSORS = {f"layers.{i}.w": np.full(2, i, np.float32) for i in range(4)}
LIKE = {"layers": fn.Stack.of([{"w": jnp.zeros(2)}] * 4)}


def hub_folder(folder, shards):
    """As the Hub's cache has it: links to blobs, beside other files."""
    (folder / "blobs").mkdir()
    (snapshot := folder / "snapshot").mkdir()
    (snapshot / "config.json").write_text("{}")
    name = lambda i: f"model-{i % shards + 1:05}-of-{shards:05}" if shards > 1 else "model"
    places = {tensor: f"{name(i)}.safetensors" for i, tensor in enumerate(TENSORS)}
    files = {
        file: safetensors.numpy.save({k: x for k, x in TENSORS.items() if places[k] == file})
        for file in places.values()
    }
    if shards > 1:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode(
            "utf-8-sig"
        )
    for i, (file, data) in enumerate(files.items()):
        (folder / "blobs" / str(i)).write_bytes(data)
        (snapshot / file).symlink_to(folder / "blobs" / str(i))
    return snapshot


@pytest.mark.parametrize("read", [fn.load, lambda path, like: fn.flax.port(like, path)])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_hugging_face_folder(read, shards, tmp_path):
    folder = hub_folder(tmp_path, shards)
    for source in folder, *folder.glob("model.safetensors*"):
        assert [layer["w"][0] for layer in read(source, LIKE)["layers"]] == [0, 1, 2, 3]


def test_a_folder_that_is_not_whole_is_not_called_damaged(tmp_path):
    folder = hub_folder(tmp_path, 3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.safetensors, which is not there"):
        fn.load(folder, LIKE)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../blobs/0"}}')
    with pytest.raises(ValueError, match="outside its folder"):
        fn.load(folder, LIKE)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match="no index of them"):
        fn.load(folder, LIKE)
    with pytest.raises(FileNotFoundError):
        fn.load(folder / "absent", LIKE)
    (folder / "model.bin").write_bytes(b"PK\3\4" + bytes(40))
    with pytest.raises(ValueError, match="is a zip or pickle file"):
        fn.load(folder / "model.bin", LIKE)


WIDE = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The numbers 1, 2, 1, 2, written out from each format's exponent bias.
NARROW = {
    "F8_E4M3": ("float8_e4m3fn", [0x38, 0x40] * 2),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", [0x40, 0x48] * 2),
    "F8_E5M2": ("float8_e5m2", [0x3C, 0x40] * 2),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", [0x40, 0x44] * 2),
    "F8_E8M0": ("float8_e8m0fnu", [127, 128] * 2),
    "F6_E2M3": ("float6_e2m3fn", 0b010000_001000_010000_001000.to_bytes(3, "little")),
    "F6_E3M2": ("float6_e3m2fn", 0b010000_001100_010000_001100.to_bytes(3, "little")),
    "F4": ("float4_e2m1fn", [0b0100_0010] * 2),
}


@pytest.mark.parametrize("name", [*WIDE, *NARROW])
def test_every_dtype_of_safetensors(name, tmp_path):
    expected = np.array([[1, 2], [1, 2]]).astype(jnp.dtype(WIDE.get(name) or NARROW[name][0]))
    data = expected.tobytes() if name in WIDE else bytes(NARROW[name][1])
    entry = {"dtype": name, "shape": [2, 2], "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + data)
    like = {"w": np.zeros_like(expected)}
    for tree in fn.load(tmp_path / "file", like), fn.flax.read_checkpoint(tmp_path / "file"):
        assert tree["w"].dtype == expected.dtype and tree["w"].tolist() == expected.tolist()


def test_a_flat_dict_loads_from_the_file_that_it_was_saved_to(tmp_path):
    flat = {"a": np.ones(1), "a.b": np.ones(2), "50%": np.ones(3)}
    safetensors.numpy.save_file(flat, tmp_path / "file")
    assert eqx.tree_equal(fn.load(tmp_path / "file", {k: 0 * x for k, x in flat.items()}), flat)


def test_adapters_that_were_saved_alone_load(tmp_path):
    make = lambda: fn.nn.add_lora(fn.freeze(network(0)), 1, key=KEY)
    trained = fn.Trainer(make(), optax.sgd(0.1), lambda model: model(X).sum()).step()[0].model
    own = lambda path, x: x if "lora_" in str(path[-1]) else None
    fn.save(tmp_path / "file", jax.tree.map_with_path(own, fn.unfreeze(trained)))
    assert same_bits(fn.load(tmp_path / "file", make(), partial=True), trained)


def test_port_does_not_read_past_our_checkpoint_in_a_folder(tmp_path):
    fn.save(folder := hub_folder(tmp_path, 1), LIKE)
    with pytest.raises(ValueError, match="holds a checkpoint of funcnets"):
        fn.flax.port(LIKE, folder)


def adapted(scale, model=None):
    return fn.nn.add_lora(
        fn.freeze(network(0) if model is None else model), 1, scale=scale, key=KEY
    )


def tuning(model):
    return fn.Trainer(model, optax.adam(0.1), lambda model: model(X).sum())


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("into", ["model", "trainer"])
def test_an_adapters_scale_loads_with_it(into, frozen, tmp_path):
    trainer, path = tuning(adapted(3.0)).step()[0], tmp_path / "file"
    fn.save(path, trainer, frozen=frozen)
    if into == "model":
        loaded = fn.load(path, adapted(1.0), partial=not frozen)
    else:
        loaded = fn.load(path, tuning(adapted(1.0)), partial=True).model
    assert_close([loaded(X), fn.nn.merge_lora(loaded)(X)], [trainer.model(X)] * 2)


def test_a_run_does_not_resume_with_another_scale(tmp_path):
    tuning(adapted(3.0)).fit([()] * 2, checkpoint=tmp_path / "run", progress=False)
    with pytest.raises(ValueError, match=r"scale: 3\.0 in the file, but 1\.0 in the trainer"):
        tuning(adapted(1.0)).fit([()] * 4, checkpoint=tmp_path / "run", progress=False)


def test_an_adapter_on_a_frozen_one_loads_alone(tmp_path):
    first = tuning(adapted(2.0)).step()[0].model
    second = tuning(adapted(3.0, first)).step()[0].model
    fn.save(tmp_path / "file", second, frozen=False)
    assert_close(fn.load(tmp_path / "file", adapted(1.0, first), partial=True)(X), second(X))


def test_adapters_that_were_saved_without_a_scale_open():
    stack = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 2, key=KEY)
    like = fn.Trainer(adapted(2.0, stack), optax.adam(0.1), lambda m: m(jnp.ones(2)).sum())
    loaded = fn.load(pathlib.Path(__file__).parent / "formats/3-adapters.safetensors", like)
    assert loaded.steps == 1
    assert_close(loaded.model(jnp.ones(2)), jnp.array([-1.3584983, -0.8131140]))


def test_another_programs_names_point_to_port(tmp_path):
    safetensors.numpy.save_file({"fc.weight": np.ones((2, 2), np.float32)}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"If its names differ, use `fn\.port`"):
        fn.load(tmp_path / "file", linear(0))


def test_a_frozen_adapter_keeps_its_own_scale(tmp_path):
    first, other = (tuning(adapted(scale)).step()[0].model for scale in (4.0, 2.0))
    fn.save(tmp_path / "file", adapted(3.0, first), frozen=False)  # whose correction is zero
    assert_close(fn.load(tmp_path / "file", adapted(1.0, other), partial=True)(X), other(X))


def test_adapters_are_not_dropped_on_the_way(tmp_path):
    fn.save(tmp_path / "file", adapted(3.0))
    with pytest.raises(ValueError, match="whose scale `port` would drop"):
        fn.port(adapted(1.0), tmp_path / "file")
    with pytest.raises(ValueError, match=r"call `fn\.nn\.add_lora` first"):
        fn.load(tmp_path / "file", network(0))


def test_a_setting_that_matches_is_not_enough_for_a_partial_load(tmp_path):
    settings = {"drop": fn.nn.Dropout(0.5), "gain": 2.0}
    fn.save(tmp_path / "file", settings | {"old": linear(0)})
    with pytest.raises(ValueError, match="some name must match"):
        fn.load(tmp_path / "file", settings | {"new": linear(1)}, partial=True)
    assert fn.load(tmp_path / "file", {"gain": 1.0}, partial=True) == {"gain": 2.0}


def test_a_trainers_count_and_key_are_not_enough_for_a_partial_load(tmp_path):
    def trainer(name):
        loss = lambda model, key: model[name](X).sum()
        return fn.Trainer({name: linear(0)}, optax.adam(0.1), loss, key=KEY)

    fn.save(tmp_path / "file", trainer("old").step()[0])
    with pytest.raises(ValueError, match="some name must match"):
        fn.load(tmp_path / "file", trainer("new"), partial=True)
