"""`save` and `load`."""

import os
import pathlib
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from . import _orbax, _safetensors
from ._names import Saved, named_leaves
from ._tensors import Filler, Stored, contents_for, encode, listed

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
    stored = _stored(tree)
    if not stored:
        raise ValueError(
            f"There is nothing to save in this {type(tree).__name__}: it has no array."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    (_orbax if jax.process_count() > 1 else _format(path)).write(
        path, stored, isinstance(tree, Saved)
    )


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
    path = _path(path, "fn.load(path, like)")
    in_trainer = lambda is_trainer: ("model",) if is_trainer and not isinstance(like, Saved) else ()
    wanted = lambda is_trainer: _stored(like, in_trainer(is_trainer))
    with _format(path).read(path, wanted) as contents:
        filler = Filler(contents)
        tree = filler.fill(like, root := in_trainer(contents.is_trainer))
        if problems := filler.problems(root, partial):
            fix = "Build `like` as what was saved, or to load what they share, pass `partial=True`."
            raise ValueError(f"{path} does not fit `like`. {fix}{listed(problems)}")
    return tree


def saved_steps(path: str | os.PathLike[str]) -> int:
    """The step that a trainer's checkpoint is at, or -1 if there is none yet."""
    path = _path(path, "checkpoint=")
    if not path.exists() or (path.is_dir() and _orbax.is_unused(path)):
        return -1
    with _format(path).read(path, lambda _: []) as contents:
        if not contents.is_trainer or "steps" not in contents.tensors:
            raise ValueError(f"{path} is not a trainer's checkpoint. Use another path, to keep it.")
        return int(contents.tensors["steps"].array)


def carry_over(old: Saved, fresh: Saved) -> Any:
    """`fresh` with all of `old` that has the same name and shape, but for the model."""
    without_model = lambda trainer: trainer._with_state(trainer._state()._replace(model=None))
    old, like = without_model(old), without_model(fresh)
    state = Filler(contents_for(_stored(old), _stored(like), True)).fill(like, ())._state()
    return fresh._with_state(state._replace(model=fresh._state().model))


def _format(path: pathlib.Path) -> Any:
    return _orbax if path.is_dir() else _safetensors


def _stored(tree: PyTree, root: tuple[str, ...] = ()) -> list[Stored]:
    pairs = ((named, encode(named)) for named in named_leaves(tree, root) if named.names)
    return [Stored(named.names, len(named.lengths), tensor) for named, tensor in pairs if tensor]


def _path(path: Any, call: str) -> pathlib.Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"`{call}` takes a path, but got a {type(path).__name__}.")
    return pathlib.Path(path).expanduser().resolve()
