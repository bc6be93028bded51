import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import DTypeLike, PyTree

from ..tracing import trace
from ..tree import fingerprint, split
from ._definition import Call, Collections, Definition
from ._writes import first_written


class NNX(Definition):
    """Random streams are no variables here. Each call seeds them from its key."""

    def __init__(self, module: Any):
        self.name = type(module).__name__
        self.graph, boxes = _split(module)
        self.boxes = {path: jax.tree.structure(box) for path, box in boxes.items()}
        streams = {path: _value(box) for path, box in boxes.items() if _collection(box) == "rngs"}
        self.streams = {path: (jnp.shape(x), jnp.result_type(x)) for path, x in streams.items()}
        super().__init__(self.graph, self.boxes, self.streams)

    def __repr__(self) -> str:
        return self.name

    def module(self, variables: Collections, inference: bool | None, key: Any = None) -> Any:
        from flax import nnx
        from flax.traverse_util import flatten_dict

        values = {path: x for tree in variables.values() for path, x in flatten_dict(tree).items()}
        if self.streams:
            key = jax.random.key(0) if key is None else key
            key = key if _is_key(key.dtype) else jax.random.wrap_key_data(key)
        for i, (path, (shape, dtype)) in enumerate(self.streams.items()):
            seeded = lambda i=i, shape=shape: jax.random.split(jax.random.fold_in(key, i), shape)
            values[path] = seeded() if _is_key(dtype) else jnp.zeros(shape, dtype)
        flat = {
            # A tree of gradients or flags has None for some arrays.
            path: box.unflatten(jax.tree.leaves(values.get(path)) or [None] * box.num_leaves)
            for path, box in self.boxes.items()
        }
        module = nnx.merge(self.graph, nnx.from_flat_state(flat), copy=True)
        if inference is not None:
            module.eval() if inference else module.train()
        return module

    def bound(self, variables: Collections, inference: bool | None) -> Any:
        return self.module(variables, inference)

    def paths_in(self, bound: object, part: object) -> set[tuple[Any, ...]]:
        from flax import nnx

        own = {id(x) for _, x in nnx.iter_graph(part)}
        return {path for path, x in nnx.iter_graph(bound) if id(x) in own}

    def run(
        self, call: Call, variables: Collections, mutable: list[str], inference: bool | None
    ) -> Any:
        if call.key is not None or not self.streams:
            return self._run(call, variables, mutable, inference)
        # With no key it would draw the same numbers in every call, so see whether it draws any.
        with_key = lambda key: split(self._run(call, variables, mutable, inference, key))
        program, held, skeleton = trace(with_key, jax.random.key(0))
        program, taken = program.only([True] * len(program.out_types), True)
        if taken[-1]:
            raise TypeError(
                f"{self.name} draws random numbers, but got no key. Pass `key=` to it, or to the "
                "container that calls it, or switch dropout off with `eqx.nn.inference_mode`."
            )
        return skeleton.fill(program(*itertools.compress(held, taken)))

    def _run(
        self, call: Call, variables: PyTree, mutable: object, inference: Any, stand_in: Any = None
    ) -> Any:
        def run(variables: Collections) -> tuple[Any, Collections]:
            from flax import nnx

            module = self.module(variables, inference, stand_in if call.key is None else call.key)
            own = call
            if call.key is not None and "rngs" not in call.kwargs and call.takes(module, "rngs"):
                own = call.passing(rngs=nnx.Rngs(jax.random.fold_in(call.key, len(self.streams))))
            graph = fingerprint(_split(module)[0])
            out = own.on(module)
            if graph != fingerprint(_split(module)[0]):
                raise self._not_pure(call, "the attributes")
            if call.wants_sown:
                out = out, {"intermediates": nnx.to_pure_dict(nnx.state(module, nnx.Intermediate))}
            return out, collections_of(module)

        out, after = run(variables)
        fixed = lambda tree: {name: x for name, x in tree.items() if name not in mutable and x}
        rerun = lambda new: fixed(run(variables | new)[1])
        if path := first_written(fixed(variables), fixed(after), rerun):
            name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
            raise self._not_pure(call, f"`{name}`")
        return out, after

    def _not_pure(self, call: Call, what: str) -> TypeError:
        method = jax.tree_util.keystr(call.route).removeprefix(".")
        return TypeError(
            f"`{method}` changes {what} of {self.name}, but a wrapped module is pure. Call it "
            "before `wrap`, or on `wrapped.module`, and wrap that. For `eval`, use "
            "`eqx.nn.inference_mode`. Keep what each call changes in an `nnx.Variable` that is no "
            "`nnx.Param`, and leave that `mutable`."
        )


def collections_of(module: object) -> Collections:
    from flax.traverse_util import unflatten_dict

    found: Collections = {}
    for path, box in _split(module)[1].items():
        found.setdefault(_collection(box), {})[path] = _value(box)
    return {name: unflatten_dict(flat) for name, flat in found.items() if name != "rngs"}


def _split(module: object) -> tuple[Any, dict[Any, Any]]:
    """The graph and the variables by path, without what was sown."""
    from flax import nnx

    nnx.pop(module := nnx.clone(module), nnx.Intermediate)
    graph, state = nnx.split(module)
    return graph, dict(nnx.to_flat_state(state))


def _value(box: Any) -> Any:
    return box if _collection(box) == "constants" else box.get_value()


def _collection(box: object) -> str:
    from flax import nnx

    names = {
        nnx.Param: "params",
        nnx.BatchStat: "batch_stats",
        nnx.Cache: "cache",
        nnx.RngState: "rngs",
    }
    other = type(box).__name__ if isinstance(box, nnx.Variable) else "constants"
    return next((name for kind, name in names.items() if isinstance(box, kind)), other)


def _is_key(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)
