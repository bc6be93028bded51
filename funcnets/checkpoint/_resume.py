"""`fit(checkpoint=)`: going on from a run's checkpoint, and never replacing another run's.

Each checkpoint has a stamp. A trainer knows the stamps of those that it, or one that it follows
from, was saved as or loaded from. Only those may be replaced.
"""

import os
import pathlib
from typing import TypeVar

import jax
import numpy as np

from ..tree import on_host
from ._checkpoint import filled, is_taken, opened, save
from ._encoding import stored_leaves
from ._savable import savable_leaves
from ._saved import Saved
from .files import Checkpoint, Stored, Tensor, import_orbax, local_path, make_folder

Resumed = TypeVar("Resumed", bound=Saved)
_MISFIT = (
    "this trainer. Resume with the model and optimiser that it was saved with, or use a new path."
)


def resume(path: str | os.PathLike[str], trainer: Resumed) -> Resumed:
    """The trainer at `path` if that is ahead, or else this one, once it is sure to be savable."""
    path = local_path(path, "checkpoint=").resolve()
    savable_leaves(trainer)
    make_folder(path.parent)
    if not os.access(folder := path if path.is_dir() else path.parent, os.W_OK):
        raise PermissionError(f"No checkpoint can be written to {folder}.")
    if path.is_dir() or jax.process_count() > 1:
        import_orbax()
    if not is_taken(path):
        return trainer
    with opened(path) as checkpoint:
        if not checkpoint.course or "steps" not in checkpoint.names:
            raise ValueError(f"{path} is not a trainer's checkpoint. Use another path, to keep it.")
        steps = _steps(checkpoint)
        if steps <= trainer._steps() and checkpoint.stamp in trainer._past.stamps.values():
            return trainer
        if steps < trainer._steps():
            raise _another_run(path, steps, trainer)
        loaded = filled(path, checkpoint, trainer, False, _MISFIT)
    if steps == trainer._steps() and not _is_same(loaded, trainer):
        raise _another_run(path, steps, trainer)
    if not _is_same(loaded._state().key, trainer._state().key):
        raise ValueError(
            f"{path} holds a run with another `key` than this trainer's. Give it that run's key, "
            "or for a new run, use a new path."
        )
    return loaded


def save_run(path: str | os.PathLike[str], trainer: Saved) -> None:
    path = local_path(path, "checkpoint=")
    if is_taken(path):
        with opened(path) as checkpoint:
            if checkpoint.stamp not in trainer._past.stamps.values():
                raise FileExistsError(
                    f"Another run, or a call of `fn.save`, has written to {path} since this run "
                    "began. Give each its own path."
                )
    save(path, trainer)


def _steps(checkpoint: Checkpoint) -> int:
    contents = checkpoint.contents([Stored(["steps"], 0, Tensor(np.int32(0)))])
    return int((contents.whole.get(("steps",)) or contents.tensors["steps"]).array)


def _is_same(a: Saved | jax.Array | None, b: Saved | jax.Array | None) -> bool:
    a_leaves, b_leaves = stored_leaves(a), stored_leaves(b)
    bits = lambda leaf: (leaf.names, on_host(leaf.tensor.array).tobytes())
    pairs = zip(map(bits, a_leaves), map(bits, b_leaves), strict=False)
    return len(a_leaves) == len(b_leaves) and all(x == y for x, y in pairs)


def _another_run(path: pathlib.Path, steps: int, trainer: Saved) -> FileExistsError:
    return FileExistsError(
        f"{path} holds step {steps} of a run that this trainer, at step {trainer._steps()}, was "
        "not saved as or loaded from. Use another path, or to replace it, call "
        "`fn.save(path, trainer)`."
    )
