"""The running statistics that a loss hands back, and those that it forgets to."""

import itertools
from collections.abc import Iterator, Sequence

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ...checkpoint import named_arrays
from ...optim import Trainable
from ...tracing import Program
from ...tree import (
    KeyPath,
    by_path,
    first_difference,
    is_running_state,
    outline,
    show_path,
    thaw,
    unwrap,
)

_FIX = (
    "Return the model that the forward pass gave, as `fn.Loss(value, model=model)`. If they are to "
    "stay as they are, freeze them, or give the Trainer that layer in `eqx.nn.inference_mode`."
)


def new_statistics(parts: Trainable, returned: PyTree) -> dict[KeyPath, Array]:
    """What has changed among the statistics of the model that the loss returned."""
    if returned is None:
        return {}
    before, after = (_statistics(model) for model in (parts.plain, thaw(returned)))
    for path in before | after:
        left, right = outline(before.get(path)), outline(after.get(path))
        if not (found := first_difference(left, right, path)):
            continue
        raise ValueError(
            f"`fn.Loss(model=)` must be the whole model, but its statistics differ at "
            f"{show_path('model', found.path)}: the trainer's model has {found.left}, and "
            f"the returned one has {found.right}."
        )
    changed = {}
    for outer, node in before.items():
        for (own, old), new in zip(
            by_path(node).items(), jax.tree.leaves(after[outer]), strict=True
        ):
            if eqx.is_array(new) and new is not old and not parts.is_frozen(outer + own):
                changed[outer + own] = new
    return changed


def check_statistics(
    parts: Trainable, changed: Sequence[KeyPath] | None, loss: Program, inputs: Sequence[KeyPath]
) -> None:
    """Refuses a loss that drops statistics. `changed` is None if it returned no model.

    What its value depends on tells which layers ran. One that ran without reading its statistics
    was in training mode. `inputs` are the arrays of the model that `loss` takes last.
    """
    holds = lambda outer, paths: any(path[: len(outer)] == outer for path in paths)
    stale = [pair for pair in _in_training(parts) if not holds(pair[0], changed or ())]
    if not stale:
        return
    taken = loss.only([i == 0 for i in range(len(loss.out_types))], False)[1]
    read = list(itertools.compress(inputs, taken[len(taken) - len(inputs) :]))
    nodes = _statistics(parts.plain)
    for path, layer in stale:
        ran, reads_them = holds(layer, read), holds(path, read)
        if changed is None:
            has_others = any(holds(layer, [x]) and not holds(path, [x]) for x in inputs)
            in_inference = reads_them and getattr(nodes[path], "_only_for_inference", False)
            if (ran or not has_others) and not in_inference:
                raise ValueError(
                    f"The model has running statistics, such as {_shown(parts, path)}, but the "
                    f"loss returns no model, so they would never change. {_FIX}"
                )
        elif ran and not reads_them:
            raise ValueError(
                "The loss runs a layer in training mode, but returns its running statistics, such "
                f"as {_shown(parts, path)}, as they were. Each module around that layer must pass "
                f"the updated one on. {_FIX}"
            )


def _shown(parts: Trainable, statistics: KeyPath) -> str:
    """One of their arrays, named as in lists and dicts."""
    arrays = named_arrays(parts.plain).items()
    names = (x.names for path, x in arrays if path[: len(statistics)] == statistics)
    return f"`model.{next(itertools.chain.from_iterable(names), '')}`"


def _statistics(model: PyTree) -> dict[KeyPath, PyTree]:
    nodes = jax.tree.leaves_with_path(model, is_running_state)
    return {path: x for path, x in nodes if is_running_state(x)}


def _in_training(parts: Trainable) -> Iterator[tuple[KeyPath, KeyPath]]:
    """The statistics that should change in a step, each with the layer that they are for."""

    def visit(path: KeyPath, layer: PyTree) -> Iterator[tuple[KeyPath, KeyPath]]:
        is_part = lambda x: x is not layer and (isinstance(x, eqx.Module) or is_running_state(x))
        for own, node in jax.tree.leaves_with_path(layer, is_part):
            if is_running_state(node):
                arrays = (p for p, x in by_path(node).items() if eqx.is_array(x))
                moves = any(not parts.is_frozen(path + own + p) for p in arrays)
                # Equinox keeps a State apart from the layers that use it.
                where, user = ((), parts.plain) if isinstance(node, eqx.nn.State) else (path, layer)
                if moves and not _in_inference(user):
                    yield path + own, where
            elif is_part(node):
                yield from visit(path + own, node)

    return visit((), parts.plain)


def _in_inference(layer: PyTree) -> bool:
    """By its own flag, or without one, by those of all the layers in it."""
    has_flag = lambda x: isinstance(x, eqx.Module) and "inference" in vars(x)
    flags = [unwrap(x.inference) for x in jax.tree.leaves(layer, has_flag) if has_flag(x)]
    return bool(flags) and all(flag is True for flag in flags)
