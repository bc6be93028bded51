import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from ..containers import banks_in
from ..loops import check_key, initialise
from ..tree import outline, split
from . import _fit, _mesh
from ._arrays import Arrays
from ._batch import Batch
from ._carry_over import carry_over
from ._compiled import Compiled, Mode, Setup
from ._evaluate import evaluate
from ._freeze import Parts
from ._history import History
from ._names import Saved
from ._objective import Method
from ._padding import check_padding
from ._per_layer import PerLayer
from ._settings import injected
from ._state import Past, State, shaped_like, start_optimiser

Model = TypeVar("Model")


@jax.tree_util.register_pytree_node_class
class Trainer(Saved, Generic[Model]):
    """Trains any model with any Optax optimiser.

    `step` equals this, with lists for the stacks and dicts for the banks:

        value, gradients = eqx.filter_value_and_grad(loss)(model, *batch)
        updates, opt_state = optimiser.update(gradients, opt_state, model)
        model = optax.apply_updates(model, updates)

    `loss` returns a scalar or a `fn.Loss`. Given `key`, step `i` passes it `key=fold_in(key, i)`.

    With `sparse`, a bank's entry rests, with its optimiser state, in the steps that give it no
    gradient. `mesh` splits each batch over devices. With `donate`, a step reuses the memory of the
    trainer that takes it, and so uses it up. With `explain`, each compilation prints its cause.

    >>> loss = lambda w, x: (w * x - 6.0) ** 2
    >>> trainer, metrics = fn.Trainer(jnp.array(1.0), optax.sgd(0.125), loss).step(2.0)
    >>> metrics["loss"].item(), trainer.model.item()
    (16.0, 3.0)
    """

    __slots__ = ("_arrays", "_history", "_lent", "_past", "_setup", "_types")

    def __init__(
        self,
        model: Model,
        optimiser: optax.GradientTransformation,
        loss: Callable[..., Any],
        *,
        key: PRNGKeyArray | None = None,
        sparse: bool = False,
        mesh: Mesh | None = None,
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
        method = Method(optimiser, None, loss, bool(sparse))
        if isinstance(optimiser, PerLayer):
            method = method._replace(optimiser=optimiser.inner, rates=optimiser.rates)
        mesh = _mesh.mesh_of(model) if mesh is None else _mesh.automatic(mesh)
        state = _start(method, model, key, mesh)
        self._become(Setup(method, state, mesh, donate, explain), Arrays(split(state)[0]))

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
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._arrays.count())

    @property
    def history(self) -> dict[str, np.ndarray]:
        """Each scalar metric, at each step of the `fit` that gave this trainer."""
        return self._history.table() if self._history else {}

    def step(self, *batch: Any) -> tuple["Trainer[Model]", dict[str, Any]]:
        """Takes one step. Returns a new trainer, and the metrics from before the update.

        Arrays, tensors and numbers in the batch are traced, and a bank's names become ids. Other
        values are static: each new one compiles the step again, except text that is not read.

        >>> start = fn.Trainer(jnp.array(0.0), optax.sgd(0.25), lambda w, y: (w - y) ** 2)
        >>> trainer, metrics = start.step(8.0)
        >>> start.model.item(), trainer.model.item(), metrics["loss"].item()
        (0.0, 4.0, 64.0)
        """
        read = self._setup.read(batch)
        compiled = self._compiled("step", read)
        trainer, metrics = self._advance(compiled, read.data)
        return trainer, compiled.metrics.fill(metrics)

    def fit(
        self,
        batches: Iterable[Any] | Callable[[int], Any],
        steps: int | None = None,
        *,
        callback: Callable[["Trainer[Model]", dict[str, Any]], Any] | None = None,
        callback_every: int = 1,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        progress: bool = True,
    ) -> "Trainer[Model]":
        """Takes a step for each batch, or for the first `steps` of them. It equals:

            for batch in batches:  # or batches(trainer.steps)
                trainer, metrics = trainer.step(*batch)  # or step(batch), if it is no tuple or list
                if callback(trainer, metrics) is True:
                    break

        The trainer is saved to `checkpoint`, and if that is there already, the run goes on from it.
        A step that is not finite raises `FloatingPointError`. Whatever stops the run, Ctrl-C too,
        has the last good trainer as its attribute `trainer`, and the rest as `batches`.

        >>> trainer = fn.Trainer(jnp.array(0.0), optax.sgd(0.25), lambda w, y: (w - y) ** 2)
        >>> trainer.fit([8.0] * 3, progress=False).history["loss"].tolist()
        [64.0, 16.0, 4.0]
        """
        options = _fit.Options(callback, callback_every, checkpoint, checkpoint_every, progress)
        return _fit.fit(self, batches, steps, options)

    def evaluate(self, batches: Iterable[Any], *, inference: bool = True) -> dict[str, float]:
        """The mean of the loss and of each scalar metric, with the model in inference mode.

        A batch weighs what `fn.Loss(weight=)` says, or else as much as it has examples.

        >>> trainer = fn.Trainer(jnp.array(2.0), optax.sgd(0.1), lambda w, x: (w * x).mean())
        >>> trainer.evaluate([jnp.ones(3), jnp.zeros(1)])
        {'loss': 1.5}
        """
        return evaluate(self, batches, "inference" if inference else "training")

    def with_model(self, model: Any) -> "Trainer[Any]":
        """The same run, for a changed model: with entries added or removed, or other parts frozen.

        An array keeps its optimiser state if it keeps its name and shape. The others start afresh.

        >>> bank = fn.Bank.of({"a": jnp.ones(2)})
        >>> trainer = fn.Trainer(bank, optax.adam(0.1), lambda bank, name: bank[name].sum())
        >>> trainer.with_model(trainer.model.add({"b": jnp.ones(2)})).step("b")[0].steps
        1
        """
        setup = self._setup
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
        tuned = self._follower(Arrays(split(state)[0]), None)
        tuned._note(self._past._replace(course=self._past.course._replace(tuned=True)))
        return tuned

    def __copy__(self, *_: Any) -> "Trainer[Model]":
        copy = self._shared()
        copy._history = self._history
        return copy

    __deepcopy__ = __copy__  # nothing in it can be changed

    def _state(self) -> State:
        return self._setup.state.fill(self._share())

    def _share(self) -> list[Array]:
        self._check_lent()
        return self._arrays.share()

    def _check_lent(self) -> None:
        """Optax's docs set an injected rate in place, which here would silently do nothing."""
        lent, self._lent = self._lent, ()
        for now, before in lent:
            if changed := [name for name, x in now.items() if x is not before.get(name)]:
                raise TypeError(
                    f"`hyperparams[{changed[0]!r}]` was set in a copy of this trainer's "
                    "`opt_state`, which changes nothing. Write `trainer = trainer.with_opt_state("
                    f"optax.tree.set(trainer.opt_state, {changed[0]}=value))`."
                )
        self._lent = lent

    def _note(self, past: Past, shared: bool = False) -> None:
        self._past = past
        if shared:
            self._setup.past = past

    def _follower(self, arrays: Arrays, types: int | None) -> "Trainer[Any]":
        return object.__new__(Trainer)._become(self._setup, arrays, types, self._past)

    def _shared(self) -> "Trainer[Any]":
        """An equal trainer. Neither will overwrite the arrays that they share."""
        return self._follower(Arrays(self._share()), self._types)

    def _with_state(self, state: State) -> "Trainer[Any]":
        old = self._setup
        setup = Setup(old.method, state, old.mesh, old.donate, old.explain)
        setup.past = self._past
        return object.__new__(Trainer)._become(setup, Arrays(split(state)[0]))

    def _compiled(self, mode: Mode, batch: Batch) -> Compiled:
        if self._lent:
            self._check_lent()
        if self._types is None:
            self._types = self._setup.number(map(jax.typeof, self._arrays.peek()))
        return self._setup.compiled(mode, self._arrays, self._types, batch)

    def _advance(self, compiled: Compiled, *inputs: Any) -> tuple[Any, ...]:
        """The next trainer, and the call's other outputs."""
        arrays, others = self._arrays.advance(compiled.access, compiled.call, *inputs)
        return self._follower(arrays, compiled.types), *others

    def _become(
        self, setup: Setup, arrays: Arrays, types: int | None = None, past: Past | None = None
    ) -> "Trainer[Any]":
        self._history: History | None = None
        self._past = past or setup.past
        self._lent: Sequence[tuple[dict[str, Any], dict[str, Any]]] = ()  # now, and as given out
        self._setup, self._arrays, self._types = setup, arrays, types
        return self

    def tree_flatten(self) -> tuple[list[Array], Setup]:
        return self._share(), self._setup

    @classmethod
    def tree_unflatten(cls, setup: Setup, arrays: Any) -> "Trainer[Any]":
        return object.__new__(cls)._become(setup, Arrays(list(arrays)))


def _start(method: Method, model: Any, key: Any, mesh: Mesh | None) -> State:
    def own(x: Any) -> Any:
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind not in "OTU":
            x = jax.device_put(np.array(x))  # a copy, since NumPy arrays can be changed in place
        return _mesh.put(x, _mesh.sharding_on(mesh, x)) if mesh and eqx.is_array(x) else x

    with _mesh.within(mesh):
        steps, key, model = jax.tree.map(own, (np.int32(0), key, model))
        parameters = (parts := Parts.of(model)).parameters
        if not jax.tree.leaves(parameters):
            raise ValueError(
                f"The model, a {type(model).__name__}, has no floating-point array to train. Make "
                "it a pytree of arrays, such as an `eqx.Module`, and leave some of them unfrozen."
            )
        check_padding(method.optimiser, parameters)
        sparse = method.sparse and bool(banks_in(model))

        def make() -> Any:
            state = start_optimiser(method.optimiser, parts, sparse)
            return _mesh.split_like(state, parameters, mesh) if mesh else state

        return State(steps, key, model, sparse or None, *initialise(make))
