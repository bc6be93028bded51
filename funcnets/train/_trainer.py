import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..checkpoint import carry_over, injected
from ..containers.bank import banks_in
from ..engine import check_count, check_key
from ..optim import PerLayerOptimiser, State, Trainable, check_padding, shaped_like, start_optimiser
from ..tracing import initialise, is_transformed
from ..tree import (
    Fixed,
    arrays_of,
    by_path,
    fingerprint,
    is_array,
    is_traced,
    named_sharding,
    outline,
    put,
    split,
    within,
)
from ._buffers import Buffers
from ._core import Core
from ._evaluate import evaluate
from ._fit import fit
from ._keeping import FitOptions
from ._mesh import automatic, checked_axes, mesh_of, sharding_on, split_like
from ._setup import Setup
from .step import Method


@jax.tree_util.register_pytree_node_class
class Trainer[Model](Core):
    """Trains any model with any Optax optimiser.

    `step` equals this, with lists for the stacks and dicts for the banks:

        value, gradients = eqx.filter_value_and_grad(loss)(model, *batch)
        updates, opt_state = optimiser.update(gradients, opt_state, model)
        model = optax.apply_updates(model, updates)

    `loss` returns a scalar or a `fn.Loss`. Given `key`, step `i` passes it `key=fold_in(key, i)`.

    With `microbatches`, the same step is taken a part of the batch at a time, in less memory.
    `monitor(step, gradients, opt_state)` returns further metrics, such as the gradient's norm.

    With `sparse`, a bank's entry rests, with its optimiser state, in the steps that give it no
    gradient. `mesh` splits each batch over devices: over its `data_axis`, or by default all its
    axes. With `donate`, a step reuses the memory of the trainer that takes it, and so uses it up.
    With `explain`, each compilation prints its cause.

    >>> loss = lambda w, x: (w * x - 6.0) ** 2
    >>> trainer, metrics = fn.Trainer(jnp.array(1.0), optax.sgd(0.125), loss).step(2.0)
    >>> metrics["loss"].item(), trainer.model.item()
    (16.0, 3.0)
    """

    __slots__ = ()

    def __init__(
        self,
        model: Model,
        optimiser: optax.GradientTransformation,
        loss: Callable[..., object],
        *,
        key: PRNGKeyArray | None = None,
        microbatches: int = 1,
        monitor: Callable[[Array, PyTree, optax.OptState], Mapping[str, Any]] | None = None,
        sparse: bool = False,
        mesh: Mesh | None = None,
        data_axis: str | Sequence[str] | None = None,
        donate: bool = False,
        explain: bool = False,
    ):
        if not hasattr(optimiser, "update") or not callable(loss):
            raise TypeError(
                "Expected `fn.Trainer(model, optimiser, loss)` with an optimiser such as "
                f"`optax.adam(1e-3)` and a loss function, but got {outline((optimiser, loss))!r}."
            )
        if key is not None:
            check_key(key, "`fn.Trainer`")
        mesh = mesh_of(model) if mesh is None else automatic(mesh)
        if data_axis is not None and mesh is None:
            raise ValueError("`data_axis` names axes of a mesh. Pass `mesh=`, or a sharded model.")
        data_axes = checked_axes(mesh, data_axis or mesh.axis_names) if mesh else ()
        n = check_count(microbatches, "microbatches", lowest=1)
        method = Method(optimiser, None, loss, bool(sparse), n, data_axes, monitor)
        if isinstance(optimiser, PerLayerOptimiser):
            method = method._replace(optimiser=optimiser.inner, rates=optimiser.rates)
        is_shape = lambda x: isinstance(x, jax.ShapeDtypeStruct)
        start = _start_by_shapes if any(map(is_shape, jax.tree.leaves(model))) else _start
        setup = Setup(method, state := start(method, model, key, mesh), mesh, donate, explain)
        self._become(setup, Buffers(split(state, is_array)[0]))

    @property
    def model(self) -> Model:
        """The model so far. It stays valid whatever steps follow."""
        return self._state().model

    @property
    def opt_state(self) -> optax.OptState:
        """A copy of the optimiser's state, with stacks and banks where the model has them."""
        opt_state = self._state().opt_state
        self._lent = [(x.hyperparams, dict(x.hyperparams)) for x in injected(opt_state)]
        return opt_state

    @property
    def steps(self) -> Any:
        """How many steps have been taken: an int, or for a traced or stacked trainer, an array."""
        steps = self._arrays.peek()[0]
        return steps + 0 if is_traced(steps) or steps.ndim else self._steps()

    @property
    def history(self) -> dict[str, np.ndarray]:
        """Each scalar metric, at each step of the `fit` that gave this trainer, resumed or not."""
        return self._history.table() if self._history else {}

    def step(self, *batch: Any) -> tuple["Trainer[Model]", dict[str, Any]]:
        """Takes one step. Returns a new trainer, and the metrics from before the update.

        Buffers, tensors and numbers in the batch are traced, and a bank's names become ids. Other
        values are static: each new one compiles the step again, except text that is not read.

        >>> start = fn.Trainer(jnp.array(0.0), optax.sgd(0.25), lambda w, y: (w - y) ** 2)
        >>> trainer, metrics = start.step(8.0)
        >>> start.model.item(), trainer.model.item(), metrics["loss"].item()
        (0.0, 4.0, 64.0)
        """
        read = self._setup.read(batch)
        compiled = self._compiled("step", read)
        trainer, outputs = self._advance(compiled, read.data)
        return trainer, compiled.metrics.fill(outputs.metrics)

    def fit(
        self,
        batches: Iterable[object] | Callable[[int], object],
        steps: int | None = None,
        *,
        callback: Callable[["Trainer[Model]", dict[str, object]], object] | None = None,
        callback_every: int = 1,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        validation: Iterable[object] | None = None,
        validation_every: int = 1000,
        keep_best: bool | str = False,
        keep_last: int = 0,
        progress: bool = True,
    ) -> "Trainer[Model]":
        """Takes a step for each batch, or for the first `steps` of them. It equals:

            for batch in batches:  # or batches(trainer.steps)
                trainer, metrics = trainer.step(*batch)  # or step(batch), if it is no tuple or list
                if callback(trainer, metrics) is True:
                    break

        The trainer is saved to `checkpoint`, and if that is there already, the run goes on from it.
        `validation` is evaluated into the history. Beside the checkpoint, `keep_best` keeps the
        trainer with the lowest validation loss, or named metric, and `keep_last` the last few.

        A step that is not finite raises `FloatingPointError`. Whatever stops the run, Ctrl-C too,
        has the last good trainer as its attribute `trainer`, and the rest as `batches`.

        >>> trainer = fn.Trainer(jnp.array(0.0), optax.sgd(0.25), lambda w, y: (w - y) ** 2)
        >>> trainer.fit([8.0] * 3, progress=False).history["loss"].tolist()
        [64.0, 16.0, 4.0]
        """
        periodic = callback, callback_every, checkpoint, checkpoint_every
        options = FitOptions(
            *periodic, progress, validation, validation_every, keep_best, keep_last
        )
        return fit(self, batches, steps, options)

    def evaluate(self, batches: Iterable[object], *, inference: bool = True) -> dict[str, float]:
        """The mean of the loss and of each scalar metric, with the model in inference mode.

        A batch weighs what `fn.Loss(weight=)` says, or else as much as it has examples.

        >>> trainer = fn.Trainer(jnp.array(2.0), optax.sgd(0.1), lambda w, x: (w * x).mean())
        >>> trainer.evaluate([jnp.ones(3), jnp.zeros(1)])
        {'loss': 1.5}
        """
        return evaluate(self, batches, "inference" if inference else "training")

    def with_model(self, model: PyTree) -> "Trainer[Any]":
        """The same run, for a changed model: with entries added or removed, or other parts frozen.

        An array keeps its optimiser state if it keeps its name and shape. The others start afresh.
        If only numbers change, it is cheap, and works under `jit` and in loops.

        >>> bank = fn.Bank.of({"a": jnp.ones(2)})
        >>> trainer = fn.Trainer(bank, optax.adam(0.1), lambda bank, name: bank[name].sum())
        >>> trainer.with_model(trainer.model.add({"b": jnp.ones(2)})).step("b")[0].steps
        1
        """
        setup, state = self._setup, self._state()
        if (same := _with_numbers_of(state.model, model)) is not None:
            arrays = arrays_of(state._replace(model=same))
            arrays = list(map(put, arrays, setup.shardings)) if setup.shardings else arrays
            return self._follower(Buffers(arrays), None)
        if is_transformed():
            raise TypeError(
                "Under a JAX transform, `with_model` can change only the model's numbers. Change "
                "its structure, shapes or dtypes outside."
            )
        fresh = self._with_state(_start(setup.method, model, self._state().key, setup.mesh))
        return carry_over(self, fresh)

    def with_opt_state(self, opt_state: optax.OptState) -> "Trainer[Model]":
        """The same run, with other values in the optimiser's state, such as an injected rate.

        >>> sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)
        >>> trainer = fn.Trainer(jnp.zeros(()), sgd, lambda w: w)
        >>> slower = trainer.with_opt_state(optax.tree.set(trainer.opt_state, learning_rate=0.25))
        >>> slower.step()[0].model.item()
        -0.25
        """
        self._lent = ()
        state = self._state()
        state = state._replace(opt_state=shaped_like(state.opt_state, opt_state))
        tuned = self._follower(Buffers(arrays_of(state)), None)
        tuned._note(self._past._replace(course=self._past.course._replace(tuned=True)))
        return tuned

    def tree_flatten(self) -> tuple[list[Array], Setup]:
        _ = self._setup.meaning  # now, and not when JAX compares it with a later one
        return self._share(), self._setup

    @classmethod
    def tree_unflatten(cls, setup: Setup, arrays: Any) -> "Trainer[Any]":
        return object.__new__(cls)._become(setup, Buffers(list(arrays)))


def _with_numbers_of(old: PyTree, new: PyTree) -> PyTree | None:
    """`new` on the device, if it differs from `old` in nothing but its arrays' numbers."""
    (before, skeleton), (after, own) = split(old), split(new)
    kinds = lambda arrays: [(x.shape, jax.typeof(x).dtype) for x in arrays]
    is_moved = lambda a, b: named_sharding(b) not in (None, named_sharding(a))
    if kinds(before) != kinds(after) or any(map(is_moved, before, after)):
        return None
    if fingerprint(skeleton) != fingerprint(own):
        return None
    return skeleton.fill(x if isinstance(x, jax.Array) else jnp.array(x) for x in after)


def _start(method: Method, model: PyTree, key: Any, mesh: Mesh | None) -> State:
    def own(x: Any) -> Any:
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind not in "OTU":
            x = jax.device_put(np.array(x))  # a copy, since NumPy arrays can be changed in place
        return put(x, sharding_on(mesh, x)) if mesh and eqx.is_array(x) else x

    with within(mesh):
        steps, key, model = jax.tree.map(own, (np.int32(0), key, model))
        parameters = (parts := Trainable.of(model)).parameters
        if not jax.tree.leaves(parameters):
            raise ValueError(
                f"The model, a {type(model).__name__}, has no floating-point array to train. Make "
                "it a pytree of arrays, such as an `eqx.Module`, and leave some of them unfrozen."
            )
        check_padding(method.optimiser, parameters)
        sparse = method.sparse and bool(banks_in(model))

        def make() -> tuple[optax.OptState, dict[str, PyTree], Fixed]:
            state = start_optimiser(method.optimiser, parts, sparse)
            return split_like(state, by_path(parameters), mesh) if mesh else state

        return State(steps, key, model, sparse or None, *initialise(make))


def _start_by_shapes(method: Method, model: PyTree, key: Any, mesh: Mesh | None) -> State:
    """A state that holds no numbers, for lowering a step or as the `like` of `fn.load`."""
    state = eqx.filter_eval_shape(lambda model: _start(method, model, key, None), model)
    if mesh is None:
        return state
    own = by_path(model)
    placed = lambda path, x: put(x, sharding_on(mesh, own[path])) if is_array(x) else x
    model = jax.tree.map_with_path(placed, state.model)
    arrays = {path: x for path, x in by_path(model).items() if is_array(x)}
    return split_like(state._replace(model=None), arrays, mesh)._replace(model=model)
