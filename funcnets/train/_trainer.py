import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from ..containers import banks_in, make_id
from ..loops import check_key, compile_once, initialise, is_staging, trace
from ..tree import Skeleton, fingerprint, is_traced, outline, split
from ._step import State, partition, update

Model = TypeVar("Model")


class _Setup:
    """What all the trainers of one run share: everything but the arrays."""

    def __init__(self, optimiser: Any, loss: Callable[..., Any], state: Skeleton, banks: Any):
        self.optimiser, self.loss, self.state, self.banks = optimiser, loss, state, banks
        self.names = frozenset(name for bank in banks for name in bank.names)
        self.steps: dict[Hashable, _Compiled] = {}
        self.types: dict[Hashable, int] = {}

    def number(self, types: Any) -> int:
        """A short name for the types of the state's arrays, which is quick to look up."""
        return self.types.setdefault(tuple(types), len(self.types))


class _Compiled(NamedTuple):
    call: Callable[..., list[Array]]
    metrics: Skeleton
    types: int


@jax.tree_util.register_pytree_node_class
class Trainer(Generic[Model]):
    """Trains any model with any Optax optimiser. `step` equals:

        value, gradients = eqx.filter_value_and_grad(loss)(model, *batch)
        updates, opt_state = optimiser.update(gradients, opt_state, model)
        model = optax.apply_updates(model, updates)

    `loss` returns a scalar or a `fn.Loss`. Given `key`, step `i` passes it `key=fold_in(key, i)`.

    >>> loss = lambda w, x: (w * x - 6.0) ** 2
    >>> trainer, metrics = fn.Trainer(jnp.array(1.0), optax.sgd(0.125), loss).step(2.0)
    >>> metrics["loss"].item(), trainer.model.item()
    (16.0, 3.0)
    """

    # The state stays flat between steps: flattening modules would cost more than a small step.
    __slots__ = ("_arrays", "_setup", "_types")

    def __init__(
        self,
        model: Model,
        optimiser: optax.GradientTransformation,
        loss: Callable[..., Any],
        *,
        key: PRNGKeyArray | None = None,
    ):
        if not hasattr(optimiser, "update") or not callable(loss):
            raise TypeError(
                "Expected `fn.Trainer(model, optimiser, loss)` with an optimiser such as "
                f"`optax.adam(1e-3)` and a loss function, but got {outline((optimiser, loss))!r}."
            )
        if key is not None:
            check_key(key, "`fn.Trainer`")
        # A copy, since NumPy arrays can be changed in place.
        model = jax.tree.map(lambda x: jnp.array(x) if _is_numeric_numpy(x) else x, model)
        parameters = partition(model)[0]
        if not jax.tree.leaves(parameters):
            raise ValueError(
                f"The model, a {type(model).__name__}, has no floating-point array to train. Make "
                "it a pytree of arrays, such as an `eqx.Module`."
            )
        opt_state = initialise(lambda: optimiser.init(parameters))
        state = State(model, opt_state, jax.device_put(np.int32(0)), key)
        self._arrays, skeleton = split(state)
        self._setup = _Setup(optimiser, loss, skeleton, banks_in(model))
        self._types: int | None = None

    @property
    def model(self) -> Model:
        return self._setup.state.fill(self._arrays).model

    @property
    def opt_state(self) -> optax.OptState:
        return self._setup.state.fill(self._arrays).opt_state

    def step(self, *batch: Any) -> tuple["Trainer[Model]", dict[str, Any]]:
        """Takes one step. Returns a new trainer, and the metrics from before the update.

        Arrays and Python numbers in the batch are traced, and a bank's names become ids. Any
        other value is static: each new one compiles the step again.
        """
        setup = self._setup
        if self._types is None:
            self._types = setup.number(map(jax.typeof, self._arrays))
        if all(isinstance(x, jax.Array) or _is_numeric_numpy(x) for x in batch):
            data, skeleton, static = batch, None, None
        else:
            data, skeleton = self._split_batch(batch)
            static = fingerprint(skeleton)
        signature = self._types, static, *map(jax.typeof, data)
        compiled = setup.steps.get(signature) or self._compile(signature, data, skeleton)
        out = compiled.call(*self._arrays, *data)
        n = len(self._arrays)
        return self._made_of(setup, out[:n], compiled.types), compiled.metrics.fill(out[n:])

    def _split_batch(self, batch: Any) -> tuple[list[Any], Skeleton]:
        names, banks = self._setup.names, self._setup.banks

        def is_names(x: Any) -> bool:
            many = isinstance(x, (list, tuple)) and x is not batch and len(x) > 0
            texts = isinstance(x, np.ndarray) and not _is_numeric_numpy(x)
            return texts or (many and all(isinstance(name, str) and name in names for name in x))

        def as_data(x: Any) -> Any:
            if is_names(x) or (isinstance(x, str) and x in names):
                return make_id(x, banks)
            return jnp.asarray(x) if type(x) in (int, float, complex) else x

        # Numbers inside a module are its settings, not data.
        is_leaf = lambda x: is_names(x) or isinstance(x, eqx.Module)
        return split(jax.tree.map(as_data, batch, is_leaf=is_leaf))

    def _compile(self, signature: Hashable, data: Any, skeleton: Skeleton | None) -> _Compiled:
        setup = self._setup

        def flat_step(arrays: list[Array], data: Any) -> tuple[list[Array], Skeleton]:
            batch = data if skeleton is None else skeleton.fill(data)
            state, metrics = update(setup.optimiser, setup.loss, setup.state.fill(arrays), batch)
            metrics, metrics_skeleton = split(metrics)
            return [*split(state)[0], *metrics], metrics_skeleton

        program, consts, metrics = trace(flat_step, self._arrays, data)
        call = compile_once(program, [program], "step", (consts, self._arrays, data))
        types = setup.number(program.out_types[: len(self._arrays)])
        compiled = _Compiled(functools.partial(call, *consts), metrics, types)
        if not (is_staging() or is_traced(*consts, *self._arrays, *data)):
            setup.steps[signature] = compiled
        return compiled

    @classmethod
    def _made_of(cls, setup: _Setup, arrays: list[Array], types: int | None) -> "Trainer[Any]":
        trainer = object.__new__(cls)
        trainer._arrays, trainer._setup, trainer._types = arrays, setup, types
        return trainer

    def tree_flatten(self) -> tuple[list[Array], _Setup]:
        return self._arrays, self._setup

    @classmethod
    def tree_unflatten(cls, setup: _Setup, arrays: Any) -> "Trainer[Any]":
        return cls._made_of(setup, list(arrays), None)


def _is_numeric_numpy(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "OTU"
