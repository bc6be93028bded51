"""The pretrained examples against their reference implementations. These download 450 MB once."""

import json
import pathlib

import equinox as eqx
import gpt2
import gpt2_lora
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import pytest
import resnet

import funcnets as fn

from . import make_reference as inputs

pytestmark = pytest.mark.slow
REFERENCE = json.loads(pathlib.Path(__file__).with_name("reference.json").read_bytes())
TOKENS = jnp.array(inputs.TOKENS)


@pytest.fixture(scope="module")
def language_model():
    return gpt2.load()


def test_gpt2_logits_also_through_export(language_model):
    forward = jax.jit(lambda model, tokens: model(tokens))
    leaves, treedef = jax.tree.flatten(language_model)
    exported = jax.export.export(jax.jit(lambda w, t: treedef.unflatten(w)(t)))(leaves, TOKENS)
    for logits in forward(language_model, TOKENS), exported.call(leaves, TOKENS):
        np.testing.assert_allclose(
            logits[:, inputs.GPT2_COLUMNS], REFERENCE["gpt2_logits"], rtol=0, atol=1e-3
        )


def test_gpt2_generates_as_the_reference_does(language_model):
    tokens = gpt2.generate(language_model, jnp.stack([TOKENS, TOKENS]), 16)
    assert tokens.tolist() == [REFERENCE["gpt2_greedy"]] * 2
    with pytest.raises(ValueError, match="from 1 to 4"):
        gpt2.generate(language_model, TOKENS, 1020)


def test_gpt2_from_a_folder(capsys, monkeypatch):
    files = [
        pretrained.find("distilbert/distilgpt2", n)
        for n in ("model.safetensors", "config.json", "tokenizer.json")
    ]
    monkeypatch.setattr(
        "sys.argv",
        ["gpt2", f"--model={files[0].parent}", "--tokens=2", "--temperature=0"],
    )
    gpt2.main()
    assert (
        capsys.readouterr().out == "The best way to learn a language is to learn\n"
    )  # as in the reference


def test_lora_teaches_gpt2_a_sentence(language_model, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["gpt2_lora", f"--save={tmp_path / 'tuned'}"])
    gpt2_lora.main()
    assert capsys.readouterr().out.endswith(gpt2_lora.TEXT + "\n")
    tuned = fn.load(tmp_path / "tuned", language_model)
    moved = lambda part: not eqx.tree_equal(part(tuned), part(language_model))
    assert moved(lambda m: m.blocks[0].attention.value)
    assert not moved(lambda m: (m.tokens, m.blocks[0].attention.key, m.blocks[-1].up))


def test_resnet_logits():
    model, _ = resnet.load()
    logits = jax.jit(lambda model, x: model.update(x)[0])(model, inputs.images())
    np.testing.assert_allclose(
        logits[:, inputs.RESNET_COLUMNS], REFERENCE["resnet_logits"], rtol=0, atol=1e-3
    )


def test_resnet_rolls_its_stages_and_sees_a_palace(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["resnet"])
    resnet.main()
    out = capsys.readouterr().out
    assert "5 x Bottleneck" in out and "99.9%  palace" in out
