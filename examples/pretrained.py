"""Finds a pretrained model's files, in a folder or on the Hugging Face Hub."""

import json
import pathlib

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

FILES = ["config.json", "*_config.json", "tokenizer.json", "chat_template.jinja", "model*.safe*"]


def find(source):
    """The model's folder. `source` is one, or else a name, such as "distilbert/distilgpt2"."""
    folder = pathlib.Path(source).expanduser()
    if folder.is_dir():
        return folder
    if str(source).startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no folder {source}.")
    return pathlib.Path(snapshot_download(str(source), allow_patterns=FILES))


def settings(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


def configuration(folder, model_type):
    config = settings(folder, "config")
    if config.get("model_type") != model_type:
        raise ValueError(f"{folder} has a {config.get('model_type')!r} model, not {model_type!r}.")
    return config


def tokenizer_in(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
