"""Reads what other libraries save, without them."""

import contextlib
import functools
import math
import mmap
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..checkpoint import is_adapter_scale, is_dropout_rate
from ..checkpoint.files import (
    damaged,
    holds_tensors,
    import_orbax,
    local_path,
    of_another_kind,
    orbax_saves,
    read_safetensors,
    start_of,
)
from ._source import Unread, flat_parts

MAX_FILE_NESTING = 100
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's msgpack extension types
_STEP = re.compile(r"(.*?)([0-9]+(?:\.[0-9]+)?)", re.DOTALL)
_MSGPACK_DICT = re.compile(rb"[\x81-\x8f\xde\xdf]")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A msgpack or safetensors file, or an Orbax or Hugging Face folder, as nested dicts of arrays.

    Keys are strings, and the boxes around NNX and partitioned variables are gone. From a folder of
    numbered steps, it reads the last.

    >>> import flax, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "state.msgpack")
    ...     _ = path.write_bytes(flax.serialization.to_bytes({"params": [jnp.ones(1)]}))
    ...     fn.flax.read_checkpoint(path)
    {'params': {'0': array([1.], dtype=float32)}}
    """
    tree = read_as_named(path, "read_checkpoint(path)")
    return _plain(_nested(tree), pathlib.Path(path), 0) if isinstance(tree, Flat) else tree


class Flat(dict[str, np.ndarray | Unread]):
    """A safetensors file's tensors."""


def read_as_named(
    path: str | os.PathLike[str], call: str, files: contextlib.ExitStack | None = None
) -> dict[str, Any]:
    """As `read_checkpoint`, but a safetensors file keeps its flat names.

    Given `files` to keep it open in, its tensors are `Unread`.
    """
    path = local_path(path, call)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path}. For a model on the Hugging Face Hub, pass the "
            "folder that `huggingface_hub.snapshot_download` returns."
        )
    tree = _read(path, files)
    if isinstance(tree, Flat) and tree:
        return tree
    tree = _plain(tree, path, 0)
    has_array = any(isinstance(x, np.ndarray) for x in jax.tree.leaves(tree))
    if not isinstance(tree, dict) or not has_array:
        raise ValueError(f"{path} holds no named arrays. Give the path of a model's checkpoint.")
    return tree


def _read(path: pathlib.Path, files: contextlib.ExitStack | None) -> Any:
    if _is_orbax(path):
        return _orbax(path)
    if path.is_dir() and orbax_saves(path):
        raise ValueError(f"The folder {path} holds a checkpoint of funcnets. Read it by `fn.load`.")
    if holds_tensors(path):
        return _safetensors(path, files)
    if not path.is_dir():
        if start_of(path) and not _MSGPACK_DICT.match(start_of(path)):
            raise of_another_kind(path, "a msgpack or safetensors file")
        return _msgpack(path)
    entries = sorted(entry for entry in path.iterdir() if not entry.is_symlink() or entry.is_file())
    numbered = ((_STEP.fullmatch(entry.name), entry) for entry in entries)
    if steps := [(m[1], float(m[2]), entry) for m, entry in numbered if m and _is_step(entry)]:
        if len(series := sorted({prefix for prefix, *_ in steps})) > 1:
            raise ValueError(
                f"The folder {path} holds several series, {series}. Give one checkpoint's path."
            )
        return _read(max(steps)[2], files)
    items = {entry.name: _orbax(entry) for entry in entries if _is_orbax(entry)}
    if not items:
        raise FileNotFoundError(
            f"The folder {path} holds no Orbax checkpoint, no numbered steps and no safetensors "
            "file. Give the path of the file itself."
        )
    return items.popitem()[1] if len(items) == 1 else items


def _is_orbax(path: pathlib.Path) -> bool:
    return path.is_dir() and (path / "_METADATA").exists()


def _is_step(entry: pathlib.Path) -> bool:
    """Logs have numbers in their names too, as do saves that did not finish."""
    if ".orbax-checkpoint-tmp" in entry.name:
        return False
    if entry.is_dir():
        return any(map(_is_orbax, (entry, *entry.iterdir()))) or holds_tensors(entry)
    return holds_tensors(entry) or bool(_MSGPACK_DICT.match(start_of(entry)))


def _msgpack(path: pathlib.Path) -> PyTree:
    import msgpack

    def extension(code: int, data: bytes) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            raise ValueError(f"it holds an unknown type, {code}")
        # (shape, dtype, bytes). Reading just the first two saves a copy of the third.
        (head := msgpack.Unpacker()).feed(data[:1024])
        _, shape, dtype = head.read_array_header(), head.unpack(), jnp.dtype(head.unpack())
        start = head.tell() + {0xC4: 2, 0xC5: 3, 0xC6: 5}[data[head.tell()]]
        if len(data) - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"an array of shape {shape} has {len(data) - start} bytes")
        return np.frombuffer(data, dtype, offset=start).reshape(shape)

    # Lengths that the file declares are held to its own size.
    with (
        damaged(path),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return msgpack.unpackb(data, ext_hook=extension, strict_map_key=False)


def _safetensors(path: pathlib.Path, files: contextlib.ExitStack | None) -> Flat:
    with contextlib.ExitStack() as own:
        checkpoint = (files or own).enter_context(read_safetensors(path))
        names = tensors = checkpoint.contents([]).tensors
        if files and checkpoint.version:  # our settings and keys, which are never ported
            if any(is_adapter_scale(name, checkpoint.names) for name in checkpoint.names):
                raise ValueError(
                    f"{path} holds LoRA adapters, whose scale `port` would drop. Read it by "
                    "`fn.load`. To port it, first save the result of `fn.nn.merge_lora`."
                )
            names = [n for n in tensors if n != "record" or not checkpoint.course]
            names = [n for n in names if not (tensors[n].kind or is_dropout_rate(n))]
        read = lambda name: tensors[name].array
        return Flat({n: Unread(functools.partial(read, n)) if files else read(n) for n in names})


def _nested(flat: Flat) -> dict[str, Any]:
    tree = {}
    for name, (*outer, last) in flat_parts(flat).items():
        node = functools.reduce(_inner, outer[: MAX_FILE_NESTING + 1], tree)
        node, last = (node[last], "") if last in node else (node, last)
        node[last] = flat[name]
    return tree


def _inner(node: dict[str, Any], key: str) -> dict[str, Any]:
    """Beside `a.b`, the tensor `a` goes under the empty key."""
    if not isinstance(node.setdefault(key, {}), dict):
        node[key] = {"": node[key]}
    return node[key]


def _orbax(path: pathlib.Path) -> PyTree:
    orbax = import_orbax()
    checkpointer = orbax.PyTreeCheckpointer()
    as_numpy = lambda x: orbax.RestoreArgs(np.ndarray if hasattr(x, "shape") else None)
    with damaged(path):
        shapes = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, restore_args=jax.tree.map(as_numpy, shapes))


def _plain(node: PyTree, path: pathlib.Path, depth: int) -> Any:
    if depth > MAX_FILE_NESTING:
        raise ValueError(f"{path} is nested more than {MAX_FILE_NESTING} deep, which is the limit.")
    if isinstance(node, (list, tuple)):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return node
    if "__msgpack_chunked_array__" in node:
        in_order = lambda parts: [parts.pop(str(i)) for i in range(len(parts))]
        with damaged(path):
            return np.concatenate(in_order(node["chunks"])).reshape(in_order(node["shape"]))
    tree = {str(key): _plain(x, path, depth + 1) for key, x in node.items()}
    return (
        tree["value"]
        if tree.keys() == {"value"} and isinstance(tree["value"], np.ndarray)
        else tree
    )
