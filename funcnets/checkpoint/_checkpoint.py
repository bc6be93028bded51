"""`save` and `load`."""

import contextlib
import os
import pathlib
import sys
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree
from tqdm.auto import tqdm

from ..optim import Trainable
from ..tree import named_sharding, within
from . import _partial
from ._encoding import wanted_leaves
from ._filler import Filler, listed
from ._names import is_adapter_scale, named_arrays, split_name
from ._record import NAME as RECORD
from ._record import record_in
from ._restore import restore
from ._savable import savable_leaves
from ._saved import Past, Saved
from ._settings import differing_settings, with_settings_of
from .files import (
    Checkpoint,
    Course,
    Stored,
    by_name,
    local_path,
    make_folder,
    orbax_saves,
    read_orbax,
    read_safetensors,
    write_orbax,
    write_safetensors,
)


def save(path: str | os.PathLike[str], tree: PyTree, *, frozen: bool = True) -> None:
    """Writes a model, a Trainer or any other pytree to a safetensors file, all or nothing.

    A leaf that `load` could not give back is refused. Only a checkpoint of funcnets is replaced,
    and not by one with new NaNs. With several processes, all of them call this, and `path` becomes
    an Orbax folder. With `frozen=False`, arrays that are frozen in all layers are left out, which
    saves adapters alone. Load those with `partial=True`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fn.save(f"{folder}/model.safetensors", fn.Stack.of([jnp.ones(2), jnp.zeros(2)]))
    ...     fn.load(f"{folder}/model.safetensors", [jnp.zeros(2), jnp.zeros(2)])[0].tolist()
    [1.0, 1.0]
    """
    path = local_path(path, "fn.save(path, tree)").resolve()
    if frozen:
        return write(path, tree, savable_leaves(tree))
    rest, left_out = apart_from_frozen(tree)
    if not left_out:
        raise ValueError(
            "`frozen=False` leaves out frozen arrays, but there are none. Use `fn.freeze`."
        )
    if is_taken(path):
        _check_nothing_is_lost(path, left_out)
    write(path, tree, rest)


def apart_from_frozen(tree: PyTree) -> tuple[list[Stored], list[Stored]]:
    """The leaves that may change, and those that are frozen in all their layers."""
    is_trainer = isinstance(tree, Saved)
    parts = Trainable.of(tree._state().model if is_trainer else tree)
    arrays = named_arrays(parts.plain).items()
    names = {
        "model." * is_trainer + name
        for path, x in arrays
        if parts.is_frozen(path)
        for name in x.names
    }
    # An adapter's scale goes where its arrays go.
    names |= {
        x.removesuffix("lora_a") + "scale" for x in names if split_name(x)[-1:] == ("lora_a",)
    }
    stored, is_frozen = savable_leaves(tree), lambda leaf: names.issuperset(leaf.names)
    return [x for x in stored if not is_frozen(x)], list(filter(is_frozen, stored))


def write(
    path: pathlib.Path, tree: PyTree, stored: list[Stored], frozen: str | None = None
) -> None:
    if is_taken(path):
        _check_replaceable(path, stored)
    make_folder(path.parent)
    course, record = (
        (tree._past.course, tree._record()) if isinstance(tree, Saved) else (None, None)
    )
    stored = [*stored, record.stored()] if record else stored
    stamp = (
        write_orbax(path, stored, course)
        if needs_folder(path)
        else write_safetensors(path, stored, course, frozen)
    )
    if isinstance(tree, Saved):
        tree._note(tree._past._replace(stamps={**tree._past.stamps, path: stamp}))


def needs_folder(path: pathlib.Path) -> bool:
    return jax.process_count() > 1 or path.is_dir()


def _check_nothing_is_lost(path: pathlib.Path, left_out: list[Stored]) -> None:
    _check_replaceable(path, [])
    with opened(path) as checkpoint:
        for name in (x.names[0] for x in left_out if x.names[0] in checkpoint.names):
            raise FileExistsError(
                f"{path} holds frozen arrays, such as `{name}`, which `frozen=False` would drop. "
                "Use another path."
            )


def load[Tree](path: str | os.PathLike[str], like: Tree, *, partial: bool = False) -> Tree:
    """`like` with the arrays and numbers of a checkpoint, matched by name.

    A stack matches a list, a bank a dict, and a model the model in a Trainer's checkpoint. `like`
    may come from `eqx.filter_eval_shape`. With `partial`, what the file lacks stays as in `like`,
    what `like` lacks is passed over, and a line on stderr names both. `path` may also be another
    program's safetensors file, or a Hugging Face folder.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fn.save(f"{folder}/heads", {"a": jnp.ones(())})
    ...     like = fn.Bank.of({"b": jnp.zeros(()), "a": jnp.zeros(())})
    ...     [x.item() for x in fn.load(f"{folder}/heads", like, partial=True).values()]
    [0.0, 1.0]
    """
    fix = "Build `like` as what was saved. If only names are listed, pass `partial=True`."
    if partial:
        fix = (
            "Even with `partial`, some name must match among the weights, and where one does, so "
            "must the shape and the dtype. To leave a part out, call "
            "`fn.port(like, path, ignore=['head'])`."
        )
    path = local_path(path, "fn.load(path, like)")
    with opened(path) as checkpoint:
        if checkpoint.version is None:
            fix += " Another program wrote this file. If its names differ, use `fn.port`."
        return filled(path, checkpoint, like, partial, f"`like`. {fix}")


def is_taken(path: pathlib.Path) -> bool:
    """Whether saving there replaces anything. An empty file only reserves a name."""
    if path.is_dir():
        return bool(orbax_saves(path))
    return path.exists() and not (path.is_file() and path.stat().st_size == 0)


def opened(path: pathlib.Path) -> contextlib.AbstractContextManager[Checkpoint]:
    return (read_orbax if path.is_dir() and orbax_saves(path) else read_safetensors)(path)


def filled[Tree](
    path: pathlib.Path, checkpoint: Checkpoint, like: Tree, partial: bool, misfit: str
) -> Tree:
    root = ("model",) if checkpoint.course and not isinstance(like, Saved) else ()
    filler = Filler(_partial.contents(checkpoint, wanted_leaves(like, root), partial))
    tree = restore(filler, like, root)
    record = record_in(checkpoint, path) if isinstance(like, Saved) else None
    filler.read.update([RECORD] if record else [])
    if filler.other_settings and not partial:
        raise ValueError(f"{path} does not fit this trainer. {filler.other_settings[0]}")
    if problems := filler.problems(root, partial):
        if any(name.endswith("lora_a") for name in filler.unused(root)):
            misfit += " The file has LoRA adapters that `like` lacks: call `fn.nn.add_lora` first."
        raise ValueError(f"{path} does not fit {misfit}{listed(problems)}")
    if partial and (renamed := _partial.renamed(filler, root)):
        raise ValueError(
            f"{path} does not fit `like`: it seems to have some leaves under other names, which "
            "would be left out. To pair them, use `fn.port(like, path, rules)`."
            f"{listed(renamed)}"
        )
    settings = differing_settings(tree, like)
    course = checkpoint.course or Course()
    is_tuned = course.tuned and all(name.startswith("opt_state.") for name in settings)
    if settings and is_tuned and not partial:
        line = f"funcnets: going on with what `with_opt_state` set in {path}:"
        tqdm.write(line + listed(list(settings.values())), sys.stderr)
    elif settings and not partial:
        raise ValueError(
            f"{path} holds a run with other settings than this trainer's. Build the trainer with "
            "the run's, or for a new run, use a new path. To go on with the trainer's settings, "
            "call `fn.load(path, trainer, partial=True)`, which still takes an adapter's scale "
            f"from the file.{listed(list(settings.values()))}"
        )
    elif settings:  # an adapter's scale belongs with its arrays
        settings = {k: x for k, x in settings.items() if not is_adapter_scale(k, filler.names)}
        tree = with_settings_of(like, tree, settings)
    if partial and jax.process_index() == 0:
        for line in _partial.report(path, [*filler.missing, *settings], filler.unused(root)):
            tqdm.write(line, sys.stderr)
    for trainer in jax.tree.leaves(tree, lambda x: isinstance(x, Saved)):
        if isinstance(trainer, Saved):
            trainer._note(Past({path.resolve(): checkpoint.stamp}, course), shared=True)
    if record:
        cast(Saved, tree)._recall(record)
    return tree


def _check_replaceable(path: pathlib.Path, stored: list[Stored]) -> None:
    foreign = FileExistsError(
        f"{path} is there, and is not a whole checkpoint that this funcnets can read as its own. "
        "Use another path, or delete that file first."
    )
    with contextlib.ExitStack() as stack:
        try:
            checkpoint = (
                stack.enter_context(opened(path)) if path.is_file() or path.is_dir() else None
            )
        except ValueError as error:
            raise foreign from error
        if not checkpoint or checkpoint.version is None:
            raise foreign
        # Some leaves hold NaN on purpose, and then did so before.
        suspects = [leaf for leaf in stored if _has_nan(leaf.tensor.array)]
        by_layer = [Stored([name], 0, x) for leaf in suspects for name, x in by_name(leaf)]
        before = checkpoint.contents(by_layer) if suspects else None
        for (name,), _, (array, _) in by_layer:
            old = before and (before.whole.get((name,)) or before.tensors.get(name))
            if _has_nan(array) and not (old and _has_nan(old.array)):
                raise FloatingPointError(
                    f"`{name}` holds NaN, but does not in {path}, which is therefore left as it "
                    "is. To keep these values too, save them to another path."
                )


def _has_nan(x: jax.Array | np.ndarray) -> bool:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return False
    if sharding := named_sharding(x):  # so that all processes get one answer
        with within(cast(Mesh, sharding.mesh)):
            return bool(jnp.isnan(x).any())
    return bool(np.isnan(np.asarray(x)).any())
