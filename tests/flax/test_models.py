"""Train in Flax, save, port in a process without Flax, and go on along the same curve."""

import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest

import funcnets as fn

from ..reference import KEY
from . import originals, ours


def assert_relative(actual, expected):
    """Within 1e-5 of the largest value of all leaves: some gradients are zero but for rounding."""
    actual, expected = (
        np.concatenate([*map(np.ravel, jax.tree.leaves(x))]) for x in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ours.MODELS)
def test_a_port_goes_on_along_flaxs_curve(name, tmp_path, request):
    if name == "cnn":
        request.getfixturevalue("nnx")
    train = originals.train_nnx if name == "cnn" else originals.train_linen
    variables, gradients, output, losses = train(name, tmp_path / name)
    subprocess.run([sys.executable, "-m", ours.__name__, tmp_path, name], check=True)
    like = eqx.filter_eval_shape(ours.MODELS[name], KEY), output, output, losses
    found = fn.load(tmp_path / f"{name}.results", like)
    statistics = ["*.mean", "*.var"] if name in ("cnn", "resnet") else []
    assert_relative(
        fn.flax.export(found[0], gradients, ours.RULES[name], ignore=statistics), gradients
    )
    assert_relative(found[1], output)
    np.testing.assert_allclose(found[3], losses, rtol=1e-5)
    if name == "transformer":
        assert_relative(found[2], originals.decoded(variables, *ours.batch(name, ours.SAVED_AT)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "cnn")) for n in ours.MODELS]
)
def test_a_right_port_compares_equal(name, request):
    if name == "cnn":
        request.getfixturevalue("nnx")
        original = originals.nnx_cnn()
    else:
        original = fn.flax.wrap(originals.LINEN[name](), originals.initial(name))
    model = fn.flax.port(ours.MODELS[name](KEY), original, ours.RULES[name])
    mode = {"train": False} if name == "resnet" else {}
    runs = {"run": lambda m, *x: m.loss(*x), "run_flax": lambda m, *x: m.loss(*x, **mode)}
    result = fn.flax.compare(model, original, *ours.batch(name, 0), rules=ours.RULES[name], **runs)
    assert result and result.layer is None and result.error < 1e-5, result


@pytest.fixture(scope="module")
def compare():
    original = fn.flax.wrap(originals.Transformer(), originals.initial("transformer"))

    def compare(change=lambda blocks: blocks, rules=None, **options):
        rules = ours.RULES["transformer"] | (rules or {})
        model = fn.flax.port(ours.Transformer(KEY, **options), original, rules)
        model = eqx.tree_at(lambda m: m.blocks, model, replace_fn=change)
        return fn.flax.compare(model, original, *ours.batch("transformer", 0), rules=rules)

    return compare


def test_compare_finds_a_transposed_square_kernel(compare):
    transposed = lambda block: eqx.tree_at(lambda b: b.up.kernel, block, block.up.kernel.T)
    result = compare(lambda blocks: blocks.at[2].set(transposed(blocks[2])))
    assert not result and result.layer == "blocks.2.up" and "its input agrees" in str(result)
    assert "`blocks.2.up.kernel` is the transpose of" in str(result)


def test_compare_finds_a_wrong_epsilon_that_changes_too_little_to_show(compare):
    result = compare(epsilon=1e-5)
    assert result.layer is None
    assert result.differences == ("`blocks.*.norm2` has epsilon=1e-05, but in Flax it is 1e-06",)


def test_compare_finds_swapped_layers(compare):
    result = compare(lambda blocks: blocks.at[1].set(blocks[3]).at[3].set(blocks[1]))
    assert result.layer.startswith("blocks.1.attention.")
    assert "holds what belongs in `blocks.3.attention.query.kernel`" in str(result)
    result = compare(rules={"up": "Dense_1", "down": "Dense_0"})
    assert result.layer == "blocks.0.up" and "our `blocks.0.down`. The two are swapped" in str(
        result
    )


def test_compare_finds_what_lies_between_layers_in_an_nnx_scan(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            return self.dropout(nnx.gelu(self.linear(x)))

    class Scanned(nnx.Module):
        def __init__(self):
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(KEY, 3))

        def __call__(self, x):
            return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.blocks
            )

    make = lambda key: fn.nn.Sequential(
        fn.nn.Linear(3, 3, key=key), jax.nn.relu, fn.nn.Dropout(0.2)
    )
    rules = {"": "blocks", "layers": "", "layers.0": "linear"}
    model = fn.flax.port(fn.Stack(make, 3, key=KEY), original := Scanned(), rules)
    result = fn.flax.compare(model, original, np.ones(3, np.float32), rules=rules)
    assert result.layer == "1.layers.0" and "comes after `0.layers.0`" in str(result)
    assert "has rate=0.2, but Flax's `blocks/dropout` has rate=0.1" in str(result)


class Tagger(nn.Module):
    masks: bool

    @nn.compact
    def __call__(self, tokens, lengths):
        x = nn.Dropout(0.1, deterministic=True, name="drop")(nn.Embed(5, 3, name="embed")(tokens))
        x = nn.RNN(nn.LSTMCell(4, name="cell"))(x, seq_lengths=lengths)
        for i in range(2):
            x = nn.Dropout(0.1, deterministic=True)(nn.Dense(4, name=f"layers_{i}")(x))
        return originals.real_steps(x, lengths) if self.masks else x


class OurTagger(eqx.Module):
    embed: fn.nn.Embed
    rnn: fn.nn.RNN
    layers: fn.Stack
    dropouts: tuple

    def __call__(self, tokens, lengths):
        x = self.rnn(self.dropouts[0](self.embed(tokens)), seq_lengths=lengths)
        return fn.fold(lambda x, layer: self.dropouts[1](layer(x)), x, self.layers)


def compare_tagger(masks=True, first_rate=0.1):
    inputs = np.arange(10).reshape(2, 5) % 5, np.array([5, 2])
    original = fn.flax.wrap(Tagger(masks), Tagger(masks).init(KEY, *inputs))
    like = OurTagger(
        fn.nn.Embed(5, 3, key=KEY),
        fn.nn.RNN(fn.nn.LSTMCell(3, 4, key=KEY)),
        fn.Stack(lambda key: fn.nn.Linear(4, 4, key=key), 2, key=KEY),
        (fn.nn.Dropout(first_rate), fn.nn.Dropout(0.1)),
    )
    run = lambda model, *x: originals.real_steps(model(*x), x[1]) if masks else model(*x)
    model = fn.flax.port(like, original, {"rnn": ""})
    return fn.flax.compare(model, original, *inputs, rules={"rnn": ""}, run=run)


def test_compare_looks_past_an_rnns_padding_unless_the_result_reads_it():
    assert (result := compare_tagger()), result
    result = compare_tagger(masks=False)
    assert result.layer == "output" and "in the padding" in str(result)


def test_compare_names_the_dropout_that_is_missing():
    differences = compare_tagger(first_rate=0.0).differences
    assert differences == ("Flax's `drop` has rate=0.1, but we have none there",)
