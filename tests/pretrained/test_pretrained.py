"""The pretrained examples against their reference implementations. These download 900 MB once."""

import json
import pathlib
import subprocess
import sys
import time

import equinox as eqx
import gpt2
import gpt2_lora
import jax
import jax.numpy as jnp
import llama
import numpy as np
import pretrained
import pytest
import resnet
import scipy.io.wavfile
import whisper
from tensorboardX.proto.event_pb2 import Event

import funcnets as fn

from . import make_reference as inputs

pytestmark = pytest.mark.slow
REFERENCE = json.loads(pathlib.Path(__file__).with_name("reference.json").read_bytes())
TOKENS = jnp.array(inputs.TOKENS)


@pytest.fixture(scope="module")
def language_model():
    return gpt2.load(pretrained.find("distilbert/distilgpt2"))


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
    folder = pretrained.find("distilbert/distilgpt2")
    monkeypatch.setattr(
        "sys.argv",
        ["gpt2", f"--model={folder}", "--tokens=2", "--temperature=0"],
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
    model, _ = resnet.load(pretrained.find("microsoft/resnet-50"))
    logits = jax.jit(lambda model, x: model.update(x)[0])(model, inputs.images())
    np.testing.assert_allclose(
        logits[:, inputs.RESNET_COLUMNS], REFERENCE["resnet_logits"], rtol=0, atol=1e-3
    )


def test_resnet_rolls_its_stages_and_sees_a_palace(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["resnet"])
    resnet.main()
    out = capsys.readouterr().out
    assert "5 x Bottleneck" in out and "99.9%  palace" in out


def test_llama_answers_unequal_prompts_as_the_reference_does_each_alone():
    model = llama.load(folder := pretrained.find(llama.MODEL))
    prompts, lengths = llama.prompts_for(folder, inputs.QUESTIONS)
    rows = [row[:n].tolist() for row, n in zip(prompts, lengths, strict=True)]
    assert rows == REFERENCE["llama_prompts"] and len(set(lengths)) == 3
    logits = model(jnp.array(rows[0]))[::4, inputs.LLAMA_COLUMNS]
    np.testing.assert_allclose(logits, REFERENCE["llama_logits"], rtol=0, atol=1e-3)
    tokens = llama.generate(model, prompts, lengths, 2, 40).tolist()
    expected = [[token for token in row if token != 2] for row in REFERENCE["llama_greedy"]]
    assert tokens == [row + [-1] * (40 - len(row)) for row in expected]


def test_llama_from_the_command_line(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["llama", inputs.QUESTIONS[0]])
    llama.main()
    assert "Paris" in capsys.readouterr().out


def test_whisper_logits_and_tokens():
    model = whisper.load(folder := pretrained.find("openai/whisper-tiny"))
    options, expected = (
        pretrained.settings(folder, "generation_config"),
        REFERENCE["whisper_greedy"],
    )
    sound = whisper.spectrograms_of(
        inputs.SPEECH, pretrained.settings(folder, "preprocessor_config")
    )
    prompt = whisper.prompt_for(options, "en")
    caches = model["decoder"].start(model["encoder"](sound))
    logits = model["decoder"](jnp.array([[*prompt, *expected]]), caches)[0][0]
    np.testing.assert_allclose(
        logits[:, inputs.WHISPER_COLUMNS], REFERENCE["whisper_logits"], rtol=0, atol=1e-3
    )
    [tokens] = whisper.transcribe(model, sound, prompt, options)
    assert tokens[tokens >= 0].tolist() == expected


def test_whisper_reads_a_long_file_in_stereo_and_eight_bits(capsys, monkeypatch, tmp_path):
    rate, samples = scipy.io.wavfile.read(inputs.SPEECH)
    twice = np.concatenate([np.pad(samples, (0, 30 * rate - len(samples))), samples])
    scipy.io.wavfile.write(
        tmp_path / "a.wav", rate, np.uint8(np.stack([twice] * 2, 1) // 256 + 128)
    )
    monkeypatch.setattr("sys.argv", ["whisper", str(tmp_path / "a.wav")])
    whisper.main()
    assert capsys.readouterr().out.lower().count("thank you very much") == 2


def test_a_whole_lora_run_resumes_after_sigterm(tmp_path):
    (text := tmp_path / "text").write_text(f"{gpt2_lora.TEXT}\r\n\r\n" * 12, "utf-8-sig")
    script = pathlib.Path(llama.__file__).with_name("llama_lora.py")
    command = [
        sys.executable,
        script,
        text,
        f"--out={tmp_path}",
        "--steps=8",
        "--length=16",
        "--every=2",
    ]
    with subprocess.Popen(command) as first:
        while first.poll() is None and not (tmp_path / "run.best.safetensors").exists():
            time.sleep(0.05)
        first.terminate()
    done = subprocess.run(command, capture_output=True, text=True)
    assert (first.returncode, done.returncode) == (143, 0) and "resuming from" in done.stderr
    [frozen] = tmp_path.glob("*.frozen")
    sizes = [x.stat().st_size for x in tmp_path.glob("*.safetensors")]
    assert frozen.stat().st_size > 5e8 and len(sizes) == 3 and max(sizes) < 1e7

    logged = {}
    for data in (file.read_bytes() for file in tmp_path.glob("logs/events.*")):
        while data:  # a length, its checksum, an event, and that one's checksum
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            logged |= {(x.tag, event.step): x.simple_value for x in event.summary.value}
    assert {tag for tag, _ in logged} == {"loss", "norm", "rate", "validation/loss"}
    assert logged["validation/loss", 8] < max(
        logged["loss", 1], logged.get(("validation/loss", 2), 0)
    )
