from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from ...engine import (
    Inputs,
    check_count,
    check_key,
    check_options,
    key_at,
    read_xs,
    run_loop,
    with_keys,
)
from ...tracing import Remat
from ...tree import (
    PerLayer,
    Ranks,
    Stacked,
    assembled,
    check_index,
    check_stackable,
    checked_layers,
    converts,
    hide,
    hide_flags,
    is_slot,
    is_traced,
    merge,
    pick_marks,
    ranks,
    refuse_outside,
    reveal,
    split,
    stack_arrays,
    store_floats,
    take,
    watch_outside,
    zip_leaves,
)
from ._build import build_layers
from ._calls import (
    Threaded,
    Whole,
    apply_layer,
    call_layer,
    lift_key,
    step_layer,
    thread_layer,
    update_layer,
)
from ._edit import Editor, with_layer


@converts("_layers", hide_flags)
class Stack[Layer](Stacked):
    """`n` layers of one kind, which compile as one. It behaves like this list:

        [make(k) for k in jax.random.split(key, n)]

    With `xs=`, layer `i` is `make(k, xs[i])`. `remat` and `unroll` are as in `fn.scan`.

    >>> stack = fn.Stack(lambda key: fn.nn.Linear(4, 4, key=key), 48, key=jax.random.key(0))
    >>> len(stack), stack[-1].kernel.shape, stack(jnp.ones(4)).shape
    (48, (4, 4), (4,))
    """

    _layers: PyTree
    _length: int = eqx.field(static=True)
    _ranks: Ranks = eqx.field(static=True, repr=False)
    remat: Remat = eqx.field(static=True)
    unroll: int = eqx.field(static=True)

    def __init__(
        self,
        make: Callable[..., Layer],
        n: int,
        *,
        xs: PyTree = None,
        key: PRNGKeyArray,
        remat: Remat = False,
        unroll: int = 1,
    ):
        check_options(remat, unroll)
        self._length = check_count(n, "n")
        self._layers = build_layers(make, n, xs, key)
        self._ranks = ranks(self._layers)
        self.remat = remat
        self.unroll = unroll

    @staticmethod
    def of(layers: Iterable[Layer], *, remat: Remat = False, unroll: int = 1) -> "Stack[Layer]":
        """Stacks layers that exist already. They may differ in arrays and Python floats only.

        >>> fn.Stack.of([jnp.ones(2), jnp.zeros(2)])[1].tolist()
        [0.0, 0.0]
        """
        layers = list(layers)
        return from_stored(merge(layers), len(layers), remat, unroll)

    def __call__(
        self, x: PyTree, *args: object, key: PRNGKeyArray | None = None, **kwargs: object
    ) -> Any:
        """Runs the layers in order. Layer `i` gets `fold_in(key, i)` if it takes a `key`.

            for layer in stack:
                x = layer(x, *args, **kwargs)

        >>> fn.Stack.of([jnp.square] * 3)(2.0).item()
        256.0
        """
        key, args = lift_key(self, key, args)

        def step(x: PyTree, layer: PyTree, key: PRNGKeyArray | None = None) -> tuple[PyTree, None]:
            return apply_layer(layer, key, x, *args, **kwargs), None

        return self._scan(step, x, self, key)[0] if self._length else x

    def activations(
        self, x: PyTree, *args: object, key: PRNGKeyArray | None = None, **kwargs: object
    ) -> PyTree:
        """Calls the stack, and returns every layer's output, stacked. Statistics stay as is.

        >>> fn.Stack.of([jnp.square] * 3).activations(2.0).tolist()
        [4.0, 16.0, 256.0]
        """
        key, args = lift_key(self, key, args)

        def step(
            x: PyTree, layer: PyTree, key: PRNGKeyArray | None = None
        ) -> tuple[PyTree, PyTree]:
            x, _ = step_layer(layer, key, x, *args, **kwargs)
            return x, x

        return self._scan(step, x, self, key)[1]

    def update(
        self, x: PyTree, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Any, "Stack[Layer]"]:
        """Runs layers that return themselves, updated. Returns the output and the new stack.

            for i, layer in enumerate(stack):
                x, layers[i] = layer(x, *args, **kwargs)

        >>> norms = fn.Stack.of([fn.nn.BatchNorm(1, momentum=0.5)] * 2)
        >>> y, norms = norms.update(jnp.array([[2.0], [6.0]]))
        >>> [norm.mean.item() for norm in norms]
        [2.0, 0.0]
        """
        key, args = lift_key(self, key, args)

        def step(x: PyTree, layer: PyTree, key: PRNGKeyArray | None = None) -> tuple[PyTree, Any]:
            return update_layer(layer, key, x, *args, **kwargs)

        return collect(self, step, x, self, key) if self._length else (x, self)

    def thread(
        self, x: PyTree, state: PyTree, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        """Runs layers that each take and return their own part of a state, such as a KV cache.

        `state` is read like `xs` in `fn.scan`, and comes back in the form that it was given.

            for i, layer in enumerate(stack):
                x, state[i] = layer(x, state[i], *args, **kwargs)

        >>> swap = lambda x, held: (held, x)
        >>> y, state = fn.Stack.of([swap] * 3).thread(jnp.array(9), jnp.array([1, 2, 3]))
        >>> y.item(), state.tolist()
        (3, [9, 1, 2])
        """
        key, args = lift_key(self, key, args, first=2)

        def step(x: PyTree, pair: Any, key: PRNGKeyArray | None = None) -> tuple[PyTree, Any]:
            return thread_layer(pair.stack, key, x, pair.state, *args, **kwargs)

        if not self._length:
            return x, state
        if isinstance(state, list) and len(state) == self._length:
            raise TypeError(
                "`state` is a list as long as the stack, but `thread` slices the arrays in it, not "
                "the list. Pass `fn.Stack.of(states)` for one state per layer, or else a tuple."
            )
        x, new = self._scan(step, x, Threaded(self, state), key)
        is_module = lambda node: isinstance(node, eqx.Module)
        given, returned = (jax.tree.structure(tree, is_module) for tree in (state, new))
        if given != returned:
            return x, new

        def as_given(old: object, new: object) -> Any:
            if not (is_module(old) and isinstance(new, Stack)):
                return new
            return with_layers(old, new._layers) if isinstance(old, Stack) else new._revealed()

        return x, jax.tree.map(as_given, state, new, is_leaf=is_module)

    def map(self, f: Callable[..., Any], *, key: PRNGKeyArray | None = None) -> PyTree:
        """`[f(layer) for layer in stack]`, with modules as a Stack and arrays stacked.

        >>> fn.Stack.of([jnp.ones(2), jnp.zeros(2)]).map(jnp.sum).tolist()
        [2.0, 0.0]
        """

        def step(_: None, layer: PyTree, key: PRNGKeyArray | None = None) -> tuple[None, Any]:
            return None, call_layer(f, key, layer)

        if any(isinstance(x, PerLayer) for x in jax.tree.leaves(self._layers, is_slot)):
            # Layer by layer, so that what `f` computes from Python floats is a Python float too.
            keys = (key_at(key, i) for i in range(len(self)))
            ys = [step(None, *pair)[1] for pair in zip(self, keys, strict=True)]
            out = zip_leaves(_stack_outputs, ys, lambda y: isinstance(y, eqx.Module))
        else:
            out = self._scan(step, None, self, key)[1]
        return with_layers(self, out._layers) if isinstance(out, Stack) else out

    def partition(self) -> tuple[list[Array], Callable[[list[Array]], Layer]]:
        """Arrays to pass to your own `lax.scan`, and a function from one slice to its layer.

        >>> arrays, rebuild = fn.Stack.of([{"w": jnp.array(2)}, {"w": jnp.array(3)}]).partition()
        >>> jax.lax.scan(lambda x, one: (x * rebuild(one)["w"], None), 1, arrays)[0].item()
        6
        """
        arrays, skeleton = split(self._revealed())
        return arrays, skeleton.fill

    def __iter__(self) -> Iterator[Layer]:
        return (self[i] for i in range(self._length))

    @overload
    def __getitem__(self, index: slice) -> "Stack[Layer]": ...
    @overload
    def __getitem__(self, index: Int[ArrayLike, ""]) -> Layer: ...
    def __getitem__(self, index: Any) -> Any:
        """Indexes like a list. A traced index that is out of range gives a layer of NaNs."""
        if isinstance(index, slice):
            return self._pick(index, lambda a: a[index])
        arrays, rebuild = take_layers(self, self._position(index), self._name())
        return rebuild(arrays)

    @property
    def at(self) -> "Editor[Stack[Layer]]":
        """`stack.at[i].set(layer)` is a new stack with layer `i` replaced. `i` may be traced.

        >>> [x.item() for x in fn.Stack.of([jnp.array(1)] * 3).at[-1].set(jnp.array(7))]
        [1, 1, 7]
        """
        return Editor(self._set)

    def _set(self, index: Any, layer: Layer) -> "Stack[Layer]":
        if isinstance(index, slice):
            layers = list(self)
            layers[index] = layer  # pyright: ignore[reportCallIssue, reportArgumentType]
            return Stack.of(layers, remat=self.remat, unroll=self.unroll)
        index = self._position(index)
        check_stackable(self[0], layer, ("the stack", "the new layer"))
        if is_traced(index):
            index = refuse_outside(index, self._length, self._name())
        return with_layer(self, index, layer)

    def _pick(self, index: Any, rows: Callable[[Any], Any]) -> "Stack[Layer]":
        """The layers at a slice or a known array of indices. `rows` takes them from one array."""
        picked = np.arange(self._length)[index].tolist()

        def pick(x: object) -> Any:
            if isinstance(x, PerLayer):
                return store_floats([x.values[i] for i in picked] or x.values[:1])
            return x

        # Apart, so that no array is ever under the frozen marks of other layers.
        hollow = pick_marks(jax.tree.map(lambda _: 0, self), index)._layers
        treedef = jax.tree.structure(jax.tree.map(pick, hollow, is_leaf=is_slot))
        leaves = [rows(x) if eqx.is_array(x) else x for x in jax.tree.leaves(checked_layers(self))]
        return from_stored(treedef.unflatten(leaves), len(picked), self.remat, self.unroll)

    def _scan(
        self, step: Callable[..., object], x: PyTree, xs: PyTree, key: PRNGKeyArray | None
    ) -> tuple[Any, Any]:
        if key is not None:
            check_key(key, "A stack")
        inputs = read_xs(xs, None)
        x, ys = run_loop(with_keys(step, key), x, inputs, remat=self.remat, unroll=self.unroll)
        return x, as_stacks(ys, inputs)

    def _callees(self) -> list[PyTree]:
        return [reveal(self._layers, lambda floats: floats.values[0])]

    def _name(self) -> str:
        return f"a stack of {self._length} layers"

    def _position(self, index: ArrayLike) -> Any:
        if jnp.ndim(index) if eqx.is_array(index) else not isinstance(index, int):
            raise TypeError(f"Index a stack with one integer or a slice, not with {index!r}.")
        return check_index(index, self._length, self._name(), from_end=True)

    def _revealed(self) -> PyTree:
        return reveal(checked_layers(self), PerLayer.array)


def from_stored(layers: PyTree, n: int, remat: Remat = False, unroll: int = 1) -> Stack[PyTree]:
    check_options(remat, unroll)
    stored = {"_layers": layers, "_length": n, "_ranks": ranks(layers)}
    return assembled(Stack, **stored, remat=remat, unroll=unroll)


def with_layers(stack: Stack[PyTree], layers: PyTree) -> Stack[PyTree]:
    """A stack of the same length and options, which stores these layers."""
    return from_stored(layers, len(stack), stack.remat, stack.unroll)


def as_stacks(ys: PyTree, inputs: Inputs) -> PyTree:
    """A loop's stacked outputs, with each module among them as a Stack."""

    def as_stack(y: PyTree) -> PyTree:
        if not isinstance(y, eqx.Module):
            return y
        layers = jax.tree.map(lambda x: inputs.floats.get(id(x), x), y)
        return from_stored(hide(layers), inputs.length)

    return jax.tree.map(as_stack, ys, is_leaf=lambda y: isinstance(y, eqx.Module))


def collect(
    stack: Stack[PyTree], step: Callable[..., Any], x: PyTree, xs: PyTree, key: Any = None
) -> tuple[PyTree, Stack[PyTree]]:
    """Scans with a stack's options. The outputs, modules or not, come back as one Stack."""

    def wrapped(x: PyTree, inputs: PyTree, **key: PRNGKeyArray) -> tuple[PyTree, Whole]:
        x, y = step(x, inputs, **key)
        return x, Whole(y)

    x, ys = stack._scan(wrapped, x, xs, key)
    return x, with_layers(stack, ys._layers.value)


def take_layers(
    stack: Stack[PyTree], index: Any, what: str
) -> tuple[list[Array], Callable[..., Any]]:
    """Like `partition`, for the layers at a checked index or array of indices."""
    known = not is_traced(index) and jnp.ndim(index) == 0
    layers = checked_layers(pick_marks(stack, index) if known else stack)
    if is_traced(index) and not jax.tree.leaves(layers):
        watch_outside(index, len(stack), what)
    arrays, skeleton = split(
        reveal(layers, (lambda x: x.values[index]) if known else PerLayer.array)
    )
    return take(arrays, index, len(stack), what), skeleton.fill


def _stack_outputs(*ys: object) -> Any:
    if isinstance(ys[0], eqx.Module):
        return Stack.of(ys)
    return stack_arrays(ys) if eqx.is_array_like(ys[0]) else ys[0]
