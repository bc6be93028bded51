"""The checkpoint of several processes: an Orbax folder, to which each writes its own shards."""

import contextlib
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._tensors import VERSION, Contents, Stored, Tensor, check_version, contents_for, damaged


def write(path: pathlib.Path, stored: list[Stored], is_trainer: bool) -> None:
    ocp = import_orbax()
    if path.is_file() or (path.is_dir() and not is_unused(path) and not _steps(path)):
        raise FileExistsError(f"{path} is there, and is no folder of a checkpoint. Use a new path.")
    # Orbax takes no array that is empty, or that only one of the processes has.
    local = lambda x: not isinstance(x, jax.Array) or not isinstance(x.sharding, jax.NamedSharding)
    arrays = {str(i): leaf.tensor.array for i, leaf in enumerate(stored) if leaf.tensor.array.size}
    arrays = {i: np.array(x) if local(x) else x for i, x in arrays.items()}
    leaves = [
        {"names": names, "depth": depth, "kind": kind, "shape": x.shape, "dtype": x.dtype.name}
        for names, depth, (x, kind) in stored
    ]
    index = {"funcnets": VERSION, "content": "trainer" if is_trainer else "tree", "leaves": leaves}
    items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), index=ocp.args.JsonSave(index))
    # The manager deletes the old checkpoint only once the new one is whole.
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(path, options=options) as manager:
        manager.save(max(manager.all_steps(), default=-1) + 1, args=items)


@contextlib.contextmanager
def read(path: pathlib.Path, wanted: Callable[[bool], list[Stored]]) -> Iterator[Contents]:
    if not _steps(path):
        raise FileNotFoundError(
            f"The folder {path} holds no checkpoint. Give the path of the file."
        )
    ocp, folder = import_orbax(), path / str(max(_steps(path)))
    with damaged(path):
        index = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(folder / "index")
        version, is_trainer = index["funcnets"], index["content"] == "trainer"
    version = check_version(path, version)
    like = wanted(is_trainer)
    targets = {tuple(leaf.names): leaf.tensor.array for leaf in like}

    def how(leaf: dict[str, Any]) -> Any:
        target = targets.get(tuple(leaf["names"]))
        sharding = getattr(target, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and np.shape(target) == tuple(leaf["shape"]):  # pyright: ignore
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    with damaged(path):
        leaves = {str(i): leaf for i, leaf in enumerate(index["leaves"])}
        hows = {i: how(leaf) for i, leaf in leaves.items() if 0 not in leaf["shape"]}
        arrays = ocp.PyTreeCheckpointer().restore(folder / "arrays", restore_args=hows)
        array = lambda i, x: arrays[i] if i in hows else np.zeros(x["shape"], jnp.dtype(x["dtype"]))
        stored = [
            Stored(x["names"], x["depth"], Tensor(array(i, x), x["kind"]))
            for i, x in leaves.items()
        ]
        contents = contents_for(stored, like, is_trainer)
    yield contents._replace(version=version)


def is_unused(path: pathlib.Path) -> bool:
    """Whether a folder is empty, but for a first save that was cut short."""
    return all(".orbax-checkpoint-tmp" in entry.name for entry in path.iterdir())


def _steps(path: pathlib.Path) -> list[int]:
    return [int(e.name) for e in path.iterdir() if e.name.isdecimal() and (e / "index").is_dir()]


def import_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        error.add_note("A checkpoint in a folder needs Orbax: `pip install orbax-checkpoint`.")
        raise
    return orbax.checkpoint
