"""`fit(checkpoint=)`: going on from a run's checkpoint, and never replacing another run's.

Each checkpoint has a stamp. A trainer knows the stamps of those that it, or one that it follows
from, was saved as or loaded from. Only those may be replaced.
"""

import glob
import os
import pathlib
from collections.abc import Iterator

import jax
import numpy as np

from ..tree import on_host
from ._checkpoint import apart_from_frozen, filled, is_taken, needs_folder, opened, write
from ._encoding import stored_leaves
from ._savable import savable_leaves
from ._saved import Saved
from .files import (
    Checkpoint,
    Stored,
    Tensor,
    frozen_name,
    import_orbax,
    local_path,
    make_folder,
    remove_orbax,
    write_safetensors,
)

_MUCH_FROZEN = 2**24  # bytes. With fewer, a checkpoint stays one file.
_MISFIT = (
    "this trainer. Resume with the model and optimiser that it was saved with, or use a new path."
)


def resume[Resumed: Saved](path: pathlib.Path, trainer: Resumed) -> Resumed:
    """The trainer at `path` if that is ahead, or else this one, once it is sure to be savable."""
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


class RunFiles:
    """A run's checkpoint, such as `run.safetensors`, and what is kept beside it.

    Those are `run.best.safetensors`, `run.step-2000.safetensors` and the like, and one file for
    the frozen arrays, which they all share and which is written once.
    """

    def __init__(self, path: str | os.PathLike[str], keep_last: int, keeps_best: bool):
        self.path = local_path(path, "checkpoint=").resolve()
        self.keep_last, self.keeps_best, self._frozen = keep_last, keeps_best, None

    def resume[Resumed: Saved](self, trainer: Resumed) -> Resumed:
        kept = [*self._numbered()] * bool(self.keep_last) + [self._beside("best")] * self.keeps_best
        if not is_taken(self.path) and (taken := next(filter(is_taken, kept), None)):
            raise FileExistsError(f"{taken} is of another run. Delete it, or use another path.")
        return resume(self.path, trainer)

    def save(self, trainer: Saved, is_kept: bool) -> None:
        """`is_kept` if it counts among the last few."""
        parts = self._parts(trainer)  # first, since opening the checkpoint needs its frozen file
        if is_taken(self.path):
            with opened(self.path) as checkpoint:
                if checkpoint.stamp not in trainer._past.stamps.values():
                    raise FileExistsError(
                        f"Another run, or a call of `fn.save`, has written to {self.path} since "
                        "this run began. Give each its own path."
                    )
        if not (is_kept and self.keep_last):
            return write(self.path, trainer, *parts)
        course, steps = trainer._past.course, trainer._steps()
        kept = tuple(dict.fromkeys([*course.kept, steps]))
        trainer._note(trainer._past._replace(course=course._replace(kept=kept[-self.keep_last :])))
        for path in self.path, self._beside(f"step-{steps}"):
            write(path, trainer, *parts)
        dropped = kept[: -self.keep_last] if jax.process_index() == 0 else ()
        for path in (self._beside(f"step-{n}") for n in dropped):
            remove_orbax(path) if path.is_dir() else path.unlink(missing_ok=True)

    def save_best(self, trainer: Saved) -> None:
        write(self._beside("best"), trainer, *self._parts(trainer))

    def _beside(self, label: str) -> pathlib.Path:
        """The dot in "rate-0.1" starts no extension."""
        suffix = self.path.suffix if self.path.suffix[1:].isalpha() else ""
        return self.path.with_name(f"{self.path.name.removesuffix(suffix)}.{label}{suffix}")

    def _numbered(self) -> Iterator[pathlib.Path]:
        start, _, end = self._beside("step-0").name.rpartition("step-0")
        return self.path.parent.glob(f"{glob.escape(start)}step-*[0-9]{glob.escape(end)}")

    def _parts(self, trainer: Saved) -> tuple[list[Stored], str | None]:
        """What goes in a checkpoint, and the name of the frozen file, which this makes sure of."""
        rest, frozen = apart_from_frozen(trainer)
        if needs_folder(self.path) or sum(x.tensor.array.nbytes for x in frozen) < _MUCH_FROZEN:
            return [*rest, *frozen], None
        name = self._frozen or frozen_name(frozen)  # no step of a run changes them
        shared = self.path.with_name(name)
        if not (shared.exists() and (self._frozen or _is_whole(shared))):
            write_safetensors(shared, frozen, None)
        self._frozen = name
        return rest, name


def _is_whole(path: pathlib.Path) -> bool:
    """Reading a tensor checks it."""
    try:
        with opened(path) as checkpoint:
            return all(x.array is not None for x in checkpoint.contents([]).tensors.values())
    except ValueError:
        return False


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
