"""`save` and `load`."""

import os
import pathlib
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from . import _orbax, _safetensors
from ._names import Saved
from ._restore import restore, stored_leaves, wanted_leaves
from ._tensors import Filler, listed

Tree = TypeVar("Tree")


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Writes a model, a Trainer or any other pytree to a safetensors file, all or nothing.

    With several processes, all of them call this, and `path` becomes an Orbax folder.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fn.save(f"{folder}/model.safetensors", fn.Stack.of([jnp.ones(2), jnp.zeros(2)]))
    ...     fn.load(f"{folder}/model.safetensors", [jnp.zeros(2), jnp.zeros(2)])[0].tolist()
    [1.0, 1.0]
    """
    path = _path(path, "fn.save(path, tree)")
    stored = stored_leaves(tree)
    if not stored:
        raise ValueError(
            f"There is nothing to save in this {type(tree).__name__}: it has no array."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = _orbax if jax.process_count() > 1 else _format(path)
    writer.write(path, stored, isinstance(tree, Saved))
    _note_file(tree, path)


def load(path: str | os.PathLike[str], like: Tree, *, partial: bool = False) -> Tree:
    """`like` with the arrays and numbers of a checkpoint, matched by name.

    A stack matches a list, a bank a dict, and a model the model in a Trainer's checkpoint. `like`
    may come from `eqx.filter_eval_shape`. With `partial`, what the file lacks stays as in `like`,
    and what `like` lacks is passed over.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fn.save(f"{folder}/heads", {"a": jnp.ones(())})
    ...     like = fn.Bank.of({"b": jnp.zeros(()), "a": jnp.zeros(())})
    ...     [x.item() for x in fn.load(f"{folder}/heads", like, partial=True).values()]
    [0.0, 1.0]
    """
    fix = "Build `like` as what was saved, or to load what they share, pass `partial=True`."
    if partial:
        fix = "Even with `partial`, some name must match, and with it the shape and the dtype."
    return _load(_path(path, "fn.load(path, like)"), like, partial, f"`like`. {fix}")


def _load(path: pathlib.Path, like: Tree, partial: bool, misfit: str) -> Tree:
    in_trainer = lambda is_trainer: ("model",) if is_trainer and not isinstance(like, Saved) else ()
    wanted = lambda is_trainer: wanted_leaves(like, in_trainer(is_trainer))
    with _format(path).read(path, wanted) as contents:
        filler = Filler(contents)
        tree = restore(filler, like, root := in_trainer(contents.is_trainer))
        if filler.other_settings and not partial:
            raise ValueError(f"{path} does not fit this trainer. {filler.other_settings[0]}")
        if problems := filler.problems(root, partial):
            raise ValueError(f"{path} does not fit {misfit}{listed(problems)}")
    _note_file(tree, path)
    return tree


def resume(path: str | os.PathLike[str], trainer: Any) -> Any:
    """The trainer at `path` if that is ahead, or else this one, once it is sure to be savable."""
    path = _path(path, "checkpoint=")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"No checkpoint can be written to {path.parent}.")
    if not path.exists() or (path.is_dir() and _orbax.is_unused(path)):
        return trainer
    with _format(path).read(path, lambda _: []) as contents:
        if not contents.is_trainer or "steps" not in contents.tensors:
            raise ValueError(f"{path} is not a trainer's checkpoint. Use another path, to keep it.")
        steps = int(contents.tensors["steps"].array)
    if steps > trainer.steps:
        fix = "Resume with the model, optimiser and key that it was saved with, or use a new path."
        return _load(path, trainer, False, f"this trainer. {fix}")
    if steps and path not in trainer._files():
        raise FileExistsError(
            f"{path} holds step {steps} of a run that this trainer, at step {trainer.steps}, was "
            "not saved as or loaded from. Use another path, or delete that one."
        )
    return trainer


def _note_file(tree: PyTree, path: pathlib.Path) -> None:
    if isinstance(tree, Saved):
        tree._files().add(path)


def _format(path: pathlib.Path) -> Any:
    return _orbax if path.is_dir() else _safetensors


def _path(path: Any, call: str) -> pathlib.Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"`{call}` takes a path, but got a {type(path).__name__}.")
    return pathlib.Path(path).expanduser().resolve()
