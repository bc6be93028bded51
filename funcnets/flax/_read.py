"""Reads what Flax programs save, without Flax."""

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
import safetensors

from ..train import damaged, import_orbax

MAX_NESTING = 100
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's msgpack extension types
_STEP = re.compile(r"(\w*_|)(\d+(?:\.\d+)?)")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A msgpack file, a safetensors file or an Orbax folder, as nested dicts of NumPy arrays.

    Keys are strings, and the boxes around NNX and partitioned variables are gone. From a folder of
    numbered steps, it reads the last.

    >>> import flax, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "state.msgpack")
    ...     _ = path.write_bytes(flax.serialization.to_bytes({"params": [jnp.ones(1)]}))
    ...     fn.flax.read_checkpoint(path)
    {'params': {'0': array([1.], dtype=float32)}}
    """
    path = pathlib.Path(path).expanduser().resolve()
    read = _reader(path)
    with damaged(path):
        tree = _plain(read(), 0)
        if not isinstance(tree, dict) or not any(
            isinstance(x, np.ndarray) for x in jax.tree.leaves(tree)
        ):
            raise ValueError("it holds no named arrays")
    return tree


def _reader(path: pathlib.Path) -> Any:
    if not path.is_dir():
        with path.open("rb") as file:
            start = file.read(9)
        if start[4:] == b"\0\0\0\0{":
            return lambda: _safetensors(path)
        import msgpack

        return lambda: _msgpack(msgpack, path)
    if (path / "_METADATA").exists():
        orbax = import_orbax()
        return lambda: _orbax(orbax, path)
    entries = sorted(entry for entry in path.iterdir() if not entry.is_symlink() or entry.is_file())
    if steps := [(m[1], float(m[2]), e) for e in entries if (m := _STEP.fullmatch(e.name))]:
        if len(series := sorted({prefix for prefix, *_ in steps})) > 1:
            raise ValueError(
                f"The folder {path} holds several series, {series}. Give one checkpoint's path."
            )
        return _reader(max(steps)[2])
    items = {entry.name: _reader(entry) for entry in entries if (entry / "_METADATA").exists()}
    if not items:
        raise FileNotFoundError(
            f"The folder {path} holds no Orbax checkpoint and no numbered steps. Give the path of "
            "the file itself."
        )
    if len(items) == 1:
        return items.popitem()[1]
    return lambda: {name: read() for name, read in items.items()}


def _msgpack(msgpack: Any, path: pathlib.Path) -> Any:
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
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return msgpack.unpackb(data, ext_hook=extension, strict_map_key=False)


def _safetensors(path: pathlib.Path) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        separator = "/" if any("/" in name for name in names) else "."
        for name in names:
            *outer, last = name.split(separator, MAX_NESTING + 1)
            node = functools.reduce(lambda node, part: node.setdefault(part, {}), outer, tree)
            node[last] = file.get_tensor(name)
    return tree


def _orbax(orbax: Any, path: pathlib.Path) -> Any:
    checkpointer = orbax.PyTreeCheckpointer()
    shapes = checkpointer.metadata(path).item_metadata.tree
    as_numpy = lambda x: orbax.RestoreArgs(np.ndarray if hasattr(x, "shape") else None)
    return checkpointer.restore(path, restore_args=jax.tree.map(as_numpy, shapes))


def _plain(node: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(node, (list, tuple)):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return node
    if "__msgpack_chunked_array__" in node:
        in_order = lambda parts: [parts.pop(str(i)) for i in range(len(parts))]
        return np.concatenate(in_order(node["chunks"])).reshape(in_order(node["shape"]))
    tree = {str(key): _plain(x, depth + 1) for key, x in node.items()}
    return (
        tree["value"]
        if tree.keys() == {"value"} and isinstance(tree["value"], np.ndarray)
        else tree
    )
