"""safetensors files: the checkpoint of one process, and those of other programs."""

import contextlib
import functools
import hashlib
import json
import math
import pathlib
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ._files import (
    Checkpoint,
    Course,
    check_version,
    course_in,
    damaged,
    header_of,
    of_another_kind,
    start_of,
    sync,
)
from ._tensors import Contents, Stored, Tensor, by_name

# What safetensors can give back as NumPy. We store other types as their bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# Its other types, which files from elsewhere may hold.
_NARROW = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_INDEX = ".safetensors.index.json"


def frozen_name(stored: list[Stored]) -> str:
    """Of the file for these arrays. It follows from their contents, so checkpoints can share it."""
    digest = hashlib.sha256()
    for name, (array, kind) in (pair for leaf in stored for pair in by_name(leaf)):
        array = np.asarray(array, order="C")
        digest.update(json.dumps([name, array.shape, _name(array.dtype), kind]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return f"{digest.hexdigest()[:32]}.frozen"


def write_safetensors(
    path: pathlib.Path, stored: list[Stored], course: Course | None, frozen: str | None = None
) -> str:
    """Returns the stamp. `frozen` names a file beside this one, which has the other arrays."""
    arrays, notes = {}, {}
    for name, (array, kind) in (pair for leaf in stored for pair in by_name(leaf)):
        array = np.asarray(array, order="C")
        notes[name] = {"crc32": _checksum(array)} | ({"kind": kind} if kind else {})
        if (dtype := _name(array.dtype)) not in _NATIVE:
            notes[name]["dtype"], array = dtype, array[..., None].view(np.uint8)
        arrays[name] = array
    metadata = header_of(course) | {"tensors": json.dumps(notes)}
    metadata |= {"frozen": frozen} if frozen else {}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # safetensors makes it private
        safetensors.numpy.save_file(arrays, partial, metadata)
        sync(partial)
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
    return _stamp(metadata)


def holds_tensors(path: pathlib.Path) -> bool:
    """Whether a path is such a file, an index of them, or a folder with either."""
    if path.is_dir():
        return bool(_candidates(path))
    return path.name.endswith(_INDEX) or start_of(path)[4:9] == b"\0\0\0\0{"


@contextlib.contextmanager
def read_safetensors(path: pathlib.Path) -> Iterator[Checkpoint]:
    """A file, or the shards that an index lists. A folder stands for its model's file or index."""
    path = _in_folder(path) if path.is_dir() else path
    with contextlib.ExitStack() as stack:
        if path.name.endswith(_INDEX):
            tensors, metadata = _Tensors(_shards(path, stack)), {}
        else:
            file = _File(path, stack)
            files = *_frozen_beside(file, stack), file
            tensors, metadata = _Tensors({n: x for x in files for n in x.names}), file.metadata
        version = int(metadata["funcnets"]) if "funcnets" in metadata else None
        with damaged(path):
            course = course_in(metadata)
        contents = Contents(tensors, {}, version)
        yield Checkpoint(tensors.files, course, version, _stamp(metadata), lambda _: contents)


def _frozen_beside(file: "_File", stack: contextlib.ExitStack) -> list["_File"]:
    if "funcnets" not in file.metadata or (name := file.metadata.get("frozen")) is None:
        return []
    path = file.path.resolve().with_name(name) if re.fullmatch(r"\w+\.frozen", name) else None
    if not (path and path.is_file()):
        raise FileNotFoundError(
            f"{file.path} keeps its frozen arrays in {name!r:.60}, which is not beside it. "
            "Copy that file too. `fn.save(path, trainer)` writes one file that has everything."
        )
    return [_File(path, stack)]


def _candidates(folder: pathlib.Path) -> list[pathlib.Path]:
    """By preference. Hidden files are what macOS and interrupted downloads leave."""
    patterns = "model.safetensors", f"model{_INDEX}", f"[!.]*{_INDEX}", "[!.]*.safetensors"
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])


def _in_folder(folder: pathlib.Path) -> pathlib.Path:
    found = _candidates(folder)
    if not found:
        raise FileNotFoundError(
            f"The folder {folder} holds no checkpoint, and no `*.safetensors` file. Give the path "
            "of the file."
        )
    if len(found) > 1:
        raise ValueError(
            f"The folder {folder} holds {found[0].name} and {found[1].name}, and no index of them. "
            f"Give the path of one, or if they are shards, add their `model{_INDEX}`."
        )
    return found[0]


def _shards(index: pathlib.Path, stack: contextlib.ExitStack) -> dict[str, "_File"]:
    with damaged(index):
        places = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {shard: pathlib.PurePath(shard) for shard in places.values()}
    for shard in shards.values():
        if shard.anchor or ".." in shard.parts:
            raise ValueError(f"{index} lists {shard}, which is outside its folder. Move it in.")
        if not (index.parent / shard).is_file():
            raise FileNotFoundError(f"{index} lists {shard}, which is not there. Download it too.")
    files = {shard: _File(index.parent / shard, stack) for shard in shards}
    for name, shard in places.items():
        if name not in files[shard].names:
            raise ValueError(
                f"{index} puts {name!r} in {shard}, which lacks it. Download the folder again."
            )
    return {name: files[shard] for name, shard in places.items()}


class _File:
    """Reads a tensor when it is asked for, so that loading takes little more than the model."""

    def __init__(self, path: pathlib.Path, stack: contextlib.ExitStack):
        if not holds_tensors(path) and len(start_of(path)) > 8:
            error = of_another_kind(path, "a safetensors file")
            error.add_note("Flax's checkpoints are read by `fn.port`.")
            raise error
        with damaged(path):
            self._file = stack.enter_context(safetensors.safe_open(path, "numpy"))
        self.path, self.names = path, dict.fromkeys(self._file.keys())
        self.metadata = self._file.metadata() or {}
        self._notes = None
        if "funcnets" in self.metadata:
            check_version(path, self.metadata["funcnets"])
            with damaged(path):
                self._notes = json.loads(self.metadata["tensors"])

    def tensor(self, name: str) -> Tensor:
        with damaged(self.path):
            if self._notes is None:
                is_narrow = self._file.get_slice(name).get_dtype() in _NARROW
                return Tensor(self._narrow(name) if is_narrow else self._file.get_tensor(name))
            array, note = self._file.get_tensor(name), self._notes[name]
            if note["crc32"] != _checksum(array):
                raise ValueError(f"the bytes of {name!r} are not those that were saved")
            if "dtype" in note:
                array = array.view(jnp.dtype(note["dtype"]))[..., 0]
            return Tensor(array, note.get("kind"))

    def _narrow(self, name: str) -> np.ndarray:
        start, header = self._header
        (first, end), shape = header[name]["data_offsets"], header[name]["shape"]
        dtype = jnp.dtype(_NARROW[header[name]["dtype"]])
        data = np.fromfile(self.path, np.uint8, end - first, offset=start + first)
        if (bits := jnp.finfo(dtype).bits) < 8:  # packed, with the first number in the lowest bits
            numbers = np.unpackbits(data, bitorder="little").reshape(math.prod(shape), bits)
            data = np.packbits(numbers, axis=1, bitorder="little")
        return data.view(dtype).reshape(shape)

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the tensors start, and their table, which safetensors has checked."""
        with self.path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            return file.tell(), json.loads(header)


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, files: dict[str, _File]):
        self.files = files

    def __getitem__(self, name: str) -> Tensor:
        return self.files[name].tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def _stamp(metadata: Mapping[str, str]) -> str:
    """Of the checksums."""
    return hashlib.sha256(
        (metadata.get("tensors", "") + metadata.get("frozen", "")).encode()
    ).hexdigest()


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


_name = functools.cache(lambda dtype: dtype.name)  # NumPy is slow to spell it
