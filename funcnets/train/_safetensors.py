"""The checkpoint of one process: a safetensors file, with a tensor for each leaf of each layer."""

import contextlib
import functools
import json
import os
import pathlib
import uuid
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ._tensors import VERSION, Contents, Stored, Tensor, by_name, check_version, damaged

# What safetensors can give back as NumPy. Other types are stored as their bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def write(path: pathlib.Path, stored: list[Stored], is_trainer: bool) -> None:
    arrays, notes = {}, {}
    for name, (array, kind) in (pair for leaf in stored for pair in by_name(leaf)):
        array = np.asarray(array, order="C")
        notes[name] = {"crc32": _checksum(array)} | ({"kind": kind} if kind else {})
        if (dtype := _name(array.dtype)) not in _NATIVE:
            notes[name]["dtype"], array = dtype, array[..., None].view(np.uint8)
        arrays[name] = array
    content = "trainer" if is_trainer else "tree"
    metadata = {"funcnets": str(VERSION), "content": content, "tensors": json.dumps(notes)}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # safetensors makes it private
        safetensors.numpy.save_file(arrays, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def read(path: pathlib.Path, _: Any) -> Iterator[Contents]:
    with damaged(path):
        file = safetensors.safe_open(path, "numpy")
    with file:
        metadata = file.metadata() or {}
        # Any safetensors file with the right names will do.
        version = check_version(path, metadata.get("funcnets", VERSION))
        with damaged(path):
            notes = json.loads(metadata["tensors"]) if "funcnets" in metadata else None
        is_trainer = metadata.get("content") == "trainer"
        yield Contents(_Tensors(path, file, notes), {}, is_trainer, version)


class _Tensors(Mapping[str, Tensor]):
    """Reads a tensor when it is asked for, so that loading takes little more than the model."""

    def __init__(self, path: pathlib.Path, file: Any, notes: Any):
        self.path, self.file, self.notes, self.names = path, file, notes, dict.fromkeys(file.keys())

    def __getitem__(self, name: str) -> Tensor:
        self.names[name]
        with damaged(self.path):
            array = self.file.get_tensor(name)
            if self.notes is None:
                return Tensor(array)
            note = self.notes[name]
            if note["crc32"] != _checksum(array):
                raise ValueError(f"the bytes of {name!r} are not those that were saved")
            if "dtype" in note:
                array = array.view(jnp.dtype(note["dtype"]))[..., 0]
            return Tensor(array, note.get("kind"))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


_name = functools.cache(lambda dtype: dtype.name)  # NumPy is slow to spell it
