"""The checkpoint of several processes: an Orbax folder, to which each writes its own shards.

The folder may hold the user's files too. Each save makes a new subfolder, and once that is on the
disk, takes our files out of the earlier ones. Orbax's own manager would delete any numbered folder.
"""

import contextlib
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._files import Checkpoint, Course, check_version, course_in, damaged, header_of, sync
from ._tensors import Contents, Stored, Tensor, contents_for

_PREFIX = "funcnets-"  # format 1 has none
_SUBFOLDER = re.compile(f"({_PREFIX})?([0-9]+)")
_OURS = "arrays", "_CHECKPOINT_METADATA", "commit_success.txt", "index"


def write_orbax(path: pathlib.Path, stored: list[Stored], course: Course | None) -> str:
    """Returns the stamp."""
    ocp = import_orbax()
    if path.is_file():
        raise FileExistsError(
            f"{path} is a file, but several processes need a folder. Use a new path."
        )
    # Orbax takes no array that is empty, or that only one of the processes has.
    local = lambda x: not isinstance(x, jax.Array) or not isinstance(x.sharding, jax.NamedSharding)
    arrays = {str(i): leaf.tensor.array for i, leaf in enumerate(stored) if leaf.tensor.array.size}
    arrays = {i: np.array(x) if local(x) else x for i, x in arrays.items()} or {"none": 0}
    leaves = [
        {"names": names, "depth": depth, "kind": kind, "shape": x.shape, "dtype": x.dtype.name}
        for names, depth, (x, kind) in stored
    ]
    # The first process's stamp is the one that is written.
    index = {**header_of(course), "leaves": leaves, "stamp": uuid.uuid4().hex}
    items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), index=ocp.args.JsonSave(index))

    earlier = orbax_saves(path)
    taken = (_SUBFOLDER.fullmatch(entry.name) for entry in path.glob(f"{_PREFIX}*"))
    new = path / f"{_PREFIX}{max((int(m[2]) for m in taken if m), default=-1) + 1}"
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(new, args=items)
    if jax.process_index() == 0:
        for entry in *new.rglob("*"), new, path:
            sync(entry)
        # Of the folders with no prefix, all but the one that is replaced may be the user's copies.
        for old in earlier:
            if old.name.startswith(_PREFIX) or old == earlier[-1]:
                _remove(old)
    return _index(new)["stamp"]


def orbax_saves(path: pathlib.Path) -> list[pathlib.Path]:
    """The subfolders that hold a checkpoint, from the oldest to the newest."""
    named = ((_SUBFOLDER.fullmatch(entry.name), entry) for entry in path.glob("*[0-9]"))
    ordered = sorted((bool(match[1]), int(match[2]), entry) for match, entry in named if match)
    return [x for *_, x in ordered if (x / "index").is_dir() and (x / "arrays").is_dir()]


@contextlib.contextmanager
def read_orbax(path: pathlib.Path) -> Iterator[Checkpoint]:
    folder = orbax_saves(path)[-1]
    index = _index(folder)
    with damaged(path):
        version = index["funcnets"]
    version = check_version(path, version)
    with damaged(path):
        stored, course = list(map(_described, index["leaves"])), course_in(index)
        names = dict.fromkeys(name for leaf in stored for name in leaf.names)
    arrays: dict[str, Any] = {}  # those that have been read

    def contents(wanted: list[Stored]) -> Contents:
        needed = {name for leaf in wanted for name in leaf.names}
        targets = {tuple(leaf.names): leaf.tensor.array for leaf in wanted}
        # A trainer's counts and flags are taken by name, and are small.
        is_count = lambda x: x.tensor.array.ndim == x.depth and x.tensor.array.dtype.kind in "bi"
        is_needed = lambda x: not needed.isdisjoint(x.names) or (course and is_count(x))
        hows = {
            str(i): _how(leaf.tensor.array, targets.get(tuple(leaf.names)))
            for i, leaf in enumerate(stored)
            if leaf.tensor.array.size and is_needed(leaf) and str(i) not in arrays
        }
        with damaged(path):
            arrays.update(_restore(folder / "arrays", hows) if hows else {})
            filled = [
                leaf._replace(tensor=leaf.tensor._replace(array=arrays[str(i)]))
                if str(i) in arrays
                else leaf
                for i, leaf in enumerate(stored)
            ]
            return contents_for(filled, wanted)._replace(version=version)

    yield Checkpoint(names, course, version, index.get("stamp", folder.name), contents)


def _described(leaf: dict[str, Any]) -> Stored:
    """With only the type of its array, unless that is empty."""
    shape, dtype = tuple(leaf["shape"]), jnp.dtype(leaf["dtype"])
    array = np.zeros(shape, dtype) if 0 in shape else jax.ShapeDtypeStruct(shape, dtype)
    return Stored(leaf["names"], leaf["depth"], Tensor(array, leaf["kind"]))


def _how(array: jax.ShapeDtypeStruct, target: Any) -> object:
    ocp, sharding = import_orbax(), getattr(target, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and target.shape == array.shape:
        return ocp.ArrayRestoreArgs(sharding=sharding)
    return ocp.RestoreArgs(restore_type=np.ndarray)


def _restore(folder: pathlib.Path, hows: dict[str, object]) -> dict[str, object]:
    ocp = import_orbax()
    args = ocp.args.PyTreeRestore(dict.fromkeys(hows, 0), hows, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(folder, args=args)


def _index(folder: pathlib.Path) -> dict[str, Any]:
    ocp = import_orbax()
    with damaged(folder.parent):
        return ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(folder / "index")


def remove_orbax(path: pathlib.Path) -> None:
    """Our files, and the folder unless the user's are in it."""
    for folder in orbax_saves(path):
        _remove(folder)
    if not any(path.iterdir()):
        path.rmdir()


def _remove(folder: pathlib.Path) -> None:
    for entry in (folder / name for name in _OURS):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def import_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        error.add_note("A checkpoint in a folder needs Orbax: `pip install orbax-checkpoint`.")
        raise
    return orbax.checkpoint
