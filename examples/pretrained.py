"""Finds a pretrained model's files, in a folder or on the Hugging Face Hub."""

import json
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def find(source, name):
    """`source` is a folder, or else a model's name, such as "distilbert/distilgpt2"."""
    folder = pathlib.Path(source).expanduser()
    return folder / name if folder.is_dir() else pathlib.Path(hf_hub_download(str(source), name))


def read(source, model_type):
    """The model's configuration, and its weights by name."""
    config = json.loads(find(source, "config.json").read_bytes())
    if config.get("model_type") != model_type:
        raise ValueError(f"{source} is a {config.get('model_type')!r} model, not {model_type!r}.")
    return config, load_file(find(source, "model.safetensors"))


def fill(shapes, arrays):
    """A model from its shapes, as `jax.eval_shape` gives them, and its arrays in order."""
    slots, rest = eqx.partition(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    slots, treedef = jax.tree.flatten(slots)
    pairs = zip(slots, arrays, strict=True)
    arrays = [jnp.asarray(array.reshape(slot.shape), slot.dtype) for slot, array in pairs]
    return eqx.combine(treedef.unflatten(arrays), rest)
