import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations

from ..reference import KEY
from .test_stack import Scale

HEADS = fn.Bank.of({name: Scale(jnp.float32(w)) for name, w in zip("abc", (2, 3, 5), strict=True)})
lookup = jax.jit(lambda bank, index: bank[index])


def sized(key, width=2):
    return fn.nn.Linear(width, 2, key=key)


@pytest.mark.parametrize("index", [jnp.array([2, 0, 2]), HEADS.id(["c", "a", "c"])])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_each_example_takes_its_own_head(index, transform):
    run = lambda bank, index: bank(index, jnp.ones(3))
    assert transform(run)(HEADS, index).tolist() == [5, 2, 5]
    gradient = transform(jax.grad(lambda *args: run(*args).sum()))(HEADS, index)
    assert [gradient[name].w for name in "abc"] == [1, 0, 2]


def test_ways_to_name_an_entry():
    for index in "b", np.str_("b"), 1, jnp.int32(1), HEADS.id("b"), HEADS.id(["a", "b"])[1]:
        assert HEADS[index].w == HEADS(index, 1.0) == 3
    assert HEADS(["b", "a"], jnp.ones(2)).tolist() == [3, 2]
    assert (list(HEADS), len(HEADS), "a" in HEADS, "z" in HEADS) == (list("abc"), 3, True, False)
    assert {name: entry.w for name, entry in HEADS.items()} == {"a": 2, "b": 3, "c": 5}


def test_an_id_means_its_name_in_every_bank():
    other = fn.Bank.of({"z": jnp.float32(0), "c": jnp.float32(1), "a": jnp.float32(2)})
    assert [lookup(other, HEADS.id(name)) for name in "ac"] == [2, 1]
    assert jnp.isnan(lookup(other, HEADS.id("b")))


@pytest.mark.parametrize("position", [3, -1, -3, 2**31 - 1])
def test_a_bad_traced_position_is_nan_and_trains_nothing(position):
    assert jnp.isnan(lookup(HEADS, position).w)
    run = lambda bank, i: bank(jnp.stack([i, 0]), jnp.ones(2))
    np.testing.assert_array_equal(jax.jit(run)(HEADS, position), [np.nan, 2])
    gradient = jax.jit(jax.grad(lambda *args: run(*args).sum()))(HEADS, position)
    assert [gradient[name].w for name in "abc"] == [1, 0, 0]


def test_ids_in_a_loop():
    ids = HEADS.id(["a", "c", "c"])
    assert fn.fold(lambda x, id: HEADS[id](x), 1.0, ids) == 50
    assert jnp.isnan(jax.jit(lambda i: HEADS[ids[i]].w)(3))


def test_an_entrys_key_comes_from_its_name():
    first, second = (fn.Bank(sized, names, key=KEY) for names in (["a", "b"], ["z", "b", "a"]))
    ragged = fn.Bank(sized, {"b": 2, "y": 7}, key=KEY)
    assert_close(
        [second["a"], second["b"], ragged["b"]], [first["a"], first["b"], first["b"]], 1e-6
    )
    assert (first["a"].kernel != first["b"].kernel).all()


def test_one_compilation_per_shape():
    widths = {f"mouse{i}": 3 + i % 2 for i in range(200)}
    bank = fn.Bank(sized, widths, key=KEY)
    with compilations() as events:
        found = {name: lookup(bank, bank.id(name)) for name in widths}
    assert len(events) == 2
    assert_close(found, dict(bank.items()))
    assert {name: entry.in_features for name, entry in found.items()} == widths


def test_specs_that_give_one_shape_share_a_group():
    bank = fn.Bank(lambda key, w: jnp.float32(w), {"a": 1, "b": 2, "c": 1}, key=KEY)
    assert [lookup(bank, i) for i in range(3)] == [1, 2, 1]


def test_banks_whose_shapes_divide_differently():
    inputs = fn.Bank(sized, {"a": 3, "b": 3, "c": 4}, key=KEY)
    outputs = fn.Bank(sized, {"a": 5, "b": 6, "c": 6}, key=KEY)
    for name in "abc":
        id = fn.bank_id((inputs, outputs), name)
        assert_close([lookup(inputs, id), lookup(outputs, id)], [inputs[name], outputs[name]])
    with pytest.raises(ValueError, match=r"'a' or for 'b'.*fn\.bank_id"):
        lookup(outputs, inputs.id("a"))


def test_editing():
    new = Scale(jnp.float32(7))
    for bank in HEADS.at["b"].set(new), jax.jit(lambda id: HEADS.at[id].set(new))(HEADS.id("b")):
        assert [bank[name].w for name in "abc"] == [2, 7, 5]
    with pytest.raises(Exception, match="out of range"):
        jax.block_until_ready(eqx.filter_jit(lambda i: HEADS.at[i].set(new))(jnp.int32(-1)))


def test_banks_and_stacks_hold_each_other():
    stack = fn.Stack(lambda key: fn.Bank(sized, ["a", "b"], key=key), 3, key=KEY)
    run = lambda stack, id: fn.fold(lambda x, bank: bank[id](x), jnp.ones(2), stack)
    expected = stack[2]["b"](stack[1]["b"](stack[0]["b"](jnp.ones(2))))
    assert_close(jax.jit(run)(stack, fn.bank_id(stack, "b")), expected)
    bank = fn.Bank(lambda key: fn.Stack(sized, 2, key=key), ["a", "b"], key=KEY)
    out = bank(bank.id(["b"]), jnp.ones((1, 2)))
    assert_close(out[0], bank["b"][1](bank["b"][0](jnp.ones(2))))


def test_order_does_not_change_what_is_stored(tmp_path):
    saved = fn.Bank(sized, {"a": 2, "b": 3, "c": 2}, key=KEY)
    like = fn.Bank(sized, {"c": 2, "b": 3, "a": 2}, key=jax.random.key(1))
    eqx.tree_serialise_leaves(tmp_path / "bank.eqx", saved)
    assert_close(dict(eqx.tree_deserialise_leaves(tmp_path / "bank.eqx", like)), dict(saved))
    backwards = fn.Bank.of({"b": jnp.float32(0), "a": jnp.float32(1)})
    assert [lookup(backwards, i) for i in range(2)] == list(backwards.values()) == [0, 1]


def test_ids_compare_with_names():
    assert HEADS.id("a") == "a" and HEADS.id("a") != HEADS.id("b") and HEADS.id("a") in HEADS
    assert jax.jit(lambda id: id == "b")(HEADS.id(["a", "b"])).tolist() == [False, True]
    with pytest.raises(TypeError, match="per-name values in a bank"):
        {"a": 1}.get(HEADS.id("a"))
