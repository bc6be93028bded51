import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..containers.stack import call_layer, check_pair
from ..engine import check_key, check_options, key_at
from ..loops import scan
from ..tracing import Remat, borrow
from ..tree import Caller, callees_of, check_index, choose, outline
from ._cells import GRUCell, LSTMCell

Inputs = PyTree[Float[ArrayLike, "*batch time features"]]
_CHECK_CARRY = "Check the shape of `initial_carry`, or of what `initialize_carry` returns."


class RNN(eqx.Module):
    """`RNN(cell)` runs it over inputs of shape `(*batch, time, features)`, and gives its outputs.

    With `return_carry=True` it returns `(carry, outputs)`. With `reverse=True` it reads each
    sequence from its end, and outputs come in the order read, unless `keep_order=True`. A cell is
    any module with `cell(carry, x) -> (carry, y)` and `initialize_carry(input_shape)`, or a
    wrapped Flax cell. `x` and `y` may be pytrees. `remat` and `unroll` are as in `fn.scan`.

        for t in range(time):
            carry = where(resets[..., t], cell.initialize_carry(input_shape), carry)
            carry, y[t] = cell(carry, x[..., t, :])  # and key=fold_in(key, t), if it takes one

    >>> rnn = fn.nn.RNN(fn.nn.GRUCell(3, 5, key=jax.random.key(0)))
    >>> y = rnn(jnp.ones((2, 4, 3)), seq_lengths=jnp.array([4, 2]))
    >>> y.shape, bool((y[1, 2:] == 0).all())
    ((2, 4, 5), True)
    """

    cell: Any
    return_carry: bool = eqx.field(static=True, default=False, kw_only=True)
    reverse: bool = eqx.field(static=True, default=False, kw_only=True)
    keep_order: bool = eqx.field(static=True, default=False, kw_only=True)
    remat: Remat = eqx.field(static=True, default=False, kw_only=True)
    unroll: int = eqx.field(static=True, default=1, kw_only=True)

    def __check_init__(self) -> None:
        check_options(self.remat, self.unroll)
        is_flax = any(kind.__module__.startswith("flax.") for kind in type(self.cell).__mro__)
        if is_flax and hasattr(type(self.cell), "num_feature_axes"):
            raise TypeError("An RNN runs a Flax cell only once it is wrapped, by `fn.flax.wrap`.")

    def __call__(
        self,
        inputs: Inputs,
        *,
        initial_carry: PyTree = None,
        seq_lengths: Int[ArrayLike, "*batch"] | None = None,
        resets: Bool[ArrayLike, "*batch time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Steps past `seq_lengths` are padding: they give zeros, and reach nothing else.

        `resets` is true where a new sequence starts. No carry crosses there, in either direction.
        """
        carry, y = self._run(inputs, initial_carry, seq_lengths, resets, key, self.reverse)
        if self.reverse and not self.keep_order:
            axis = len(_leading_axes(self.cell, inputs)) - 1
            y = jax.tree.map(lambda y: _flip(y, seq_lengths, axis), y)
        return (carry, y) if self.return_carry else y

    def _run(
        self, inputs: Inputs, carry: PyTree, lengths: Any, resets: Any, key: Any, reverse: bool
    ) -> tuple[PyTree, PyTree]:
        cell, (*batch, time) = self.cell, _leading_axes(self.cell, inputs)
        _check_call((*batch, time), lengths, resets, key)
        by_time = lambda x: jnp.moveaxis(jnp.asarray(x), len(batch), 0)
        xs, real, is_wrong, valid, fresh = jax.tree.map(by_time, inputs), None, None, None, None
        # Our own cells are finite on zeros, and their input's projection can be done beforehand.
        is_ours = type(cell).__call__ in (LSTMCell.__call__, GRUCell.__call__)
        if is_ours and not eqx.is_array(xs):
            raise TypeError(f"{type(cell).__name__} takes one array. Join the inputs' features.")
        if carry is None or resets is not None:
            fresh = _fresh_carry(cell, jax.tree.map(lambda x: x.shape[1:], xs), key)
        if is_ours and carry is not None:
            _check_carry(carry, jax.eval_shape(lambda: cell.initialize_carry(xs.shape[1:])))
        if lengths is not None:
            lengths = jnp.asarray(check_index(lengths, time + 1, f"`seq_lengths` on {time} steps"))
            is_wrong = (lengths < 0) | (lengths > time)
            real = jax.lax.broadcasted_iota(int, (time, *batch), 0) < (lengths * ~is_wrong)[None]
            if is_ours:
                xs = choose(real, xs, 0)
            else:  # so that each step that runs has a real example
                valid = jnp.where(is_wrong, time, lengths).max(initial=0)
        if resets is not None:
            resets = by_time(resets) if real is None else by_time(resets) & real
            # Backwards, a sequence starts just before the place where the next one does.
            resets = jnp.roll(resets.at[:1].set(False), -1, 0) if reverse else resets
        if is_ours and not self.remat:  # which would have to store every step's projection
            project, cell = cell._split()
            xs = project(xs)

        def step(carry: PyTree, inputs: PyTree, key: Any = None) -> tuple[PyTree, PyTree]:
            x, is_real, is_reset = inputs
            if is_reset is not None:
                carry = _each(is_reset, fresh, carry)
            args = (carry, x) if is_real is None or is_ours else _as_real(is_real, (carry, x))
            fix = "Return the carry twice, if it is the output too."
            new, y = check_pair(call_layer(cell, key, *args), "An RNN's cell", "(carry, y)", fix)
            _check_batch_axes(y, tuple(batch))
            if is_real is None:
                return new, y
            return _each(
                is_real, (new, y), (carry, _spoilt(is_wrong, jax.tree.map(jnp.zeros_like, y)))
            )

        options = {"reverse": reverse, "remat": self.remat, "unroll": self.unroll}
        start = fresh if carry is None else carry
        try:
            carry, y = scan(step, start, (xs, real, resets), valid=valid, key=key, **options)
        except TypeError as error:
            if all(jnp.shape(x)[: len(batch)] != tuple(batch) for x in jax.tree.leaves(start)):
                error.add_note(f"The carry does not start with the batch's axes. {_CHECK_CARRY}")
            raise
        carry = carry if is_wrong is None else _spoilt(is_wrong, carry)
        return carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, len(batch)), y)


def _leading_axes(cell: object, inputs: Inputs) -> tuple[int, ...]:
    """`(*batch, time)`. A Flax cell says how many axes come after them."""
    shapes = map(jnp.shape, jax.tree.leaves(inputs))
    features = getattr(cell, "num_feature_axes", 1)
    leading = {shape[: len(shape) - features] if len(shape) > features else () for shape in shapes}
    if len(leading) != 1 or leading == {()}:
        raise ValueError(
            "An RNN takes inputs of shape (*batch, time, features), with one batch shape and "
            f"length, but got {outline(inputs)}. Give an array without features an axis for them: "
            "`x[..., None]`."
        )
    return leading.pop()


def _check_call(leading: tuple[int, ...], lengths: Any, resets: Any, key: Any) -> None:
    if key is not None:
        check_key(key, "An RNN")
    if lengths is not None and jnp.shape(lengths) != leading[:-1]:
        raise ValueError(
            f"`seq_lengths` must have the shape (*batch,), which is {leading[:-1]}, but is "
            f"{outline(lengths)}."
        )
    if resets is not None and (jnp.shape(resets), jnp.result_type(resets)) != (leading, bool):
        raise ValueError(
            f"`resets` must be boolean, of the shape (*batch, time), which is {leading}, but is "
            f"{outline(resets)}."
        )


def _fresh_carry(cell: Any, input_shape: PyTree, key: PRNGKeyArray | None) -> PyTree:
    fix = (
        "An RNN calls `cell.initialize_carry(input_shape)`, with one step's `(*batch, features)`, "
        "for a carry with those batch axes. Give the cell that method."
    )
    if (make := getattr(cell, "initialize_carry", None)) is None:
        raise TypeError(f"{type(cell).__name__} has no `initialize_carry`. {fix}")
    if not isinstance(make, Caller):
        try:
            return make(input_shape)
        except TypeError as error:
            error.add_note(fix)
            raise
    # Flax's cells want a key even for zeros: Linen's first, and NNX's as their `rngs`.
    key, (method,) = jax.random.key(0) if key is None else key, callees_of(make)
    is_linen = next(iter(inspect.signature(method).parameters)) == "rng"  # pyright: ignore
    return make(key, input_shape) if is_linen else make(input_shape, key=key)  # pyright: ignore


def _each(chosen: Bool[Array, "*batch"], this: PyTree, that: PyTree) -> PyTree:
    """For each example, `this` where it is chosen and `that` elsewhere."""
    _check_batch_axes(this, chosen.shape)
    return jax.tree.map(lambda a, b: choose(chosen, a, b), this, that)


def _check_batch_axes(tree: PyTree, batch: tuple[int, ...]) -> None:
    for x in (x for x in jax.tree.leaves(tree) if jnp.shape(x)[: len(batch)] != batch):
        raise ValueError(
            f"Each array of a cell's carry and output must start with the batch's axes, {batch}, "
            f"but one is {outline(x)}. {_CHECK_CARRY}"
        )


def _check_carry(carry: PyTree, expected: PyTree) -> None:
    given, wanted = (jax.tree.map(jnp.shape, x) for x in (carry, expected))
    if jax.tree.leaves(given) != jax.tree.leaves(wanted) and any(jax.tree.leaves(given)):
        raise ValueError(
            f"`initial_carry` has the shapes {given}, but this cell's carry has {wanted}. An "
            "LSTM's is `(c, h)`, and neither has PyTorch's leading axis for layers."
        )


def _spoilt(is_wrong: Any, tree: PyTree) -> PyTree:
    """NaN for the examples whose traced length is out of range."""
    spoil = lambda x: jnp.full_like(x, jnp.nan) if eqx.is_inexact_array(x) else x
    return _each(is_wrong, jax.tree.map(spoil, tree), tree)


def _as_real(is_real: Bool[Array, "*batch"], tree: PyTree) -> PyTree:
    """Padding takes a real example's values, so that any cell is finite on it."""

    def filled(x: Array) -> Array:
        rows = jnp.reshape(x, (is_real.size, *jnp.shape(x)[is_real.ndim :]))
        return borrow(is_real.ravel(), rows).reshape(jnp.shape(x))

    return jax.tree.map(filled, _each(is_real, tree, tree))


def _flip(y: Array, lengths: Any, axis: int) -> Array:
    """Reverses the real steps of each sequence, and leaves the padding after them."""
    if lengths is None:
        return jnp.flip(y, axis)
    n = jax.lax.expand_dims(jnp.asarray(lengths), range(axis, y.ndim))
    i = jax.lax.broadcasted_iota(int, y.shape[: axis + 1] + (1,) * (y.ndim - axis - 1), axis)
    return jnp.take_along_axis(y, jnp.where(i < n, n - 1 - i, i), axis)


def _concatenate(forward: PyTree, backward: PyTree) -> PyTree:
    return jax.tree.map(lambda *ys: jnp.concatenate(ys, axis=-1), forward, backward)


class Bidirectional(eqx.Module):
    """`Bidirectional(forward_rnn, backward_rnn)` runs one forwards and the other backwards.

    `merge_fn(forward, backward)` joins their outputs at each position, by default side by side.
    `initial_carry`, and the carry that `return_carry=True` gives, are pairs. The two get the keys
    `fold_in(key, 0)` and `fold_in(key, 1)`.

    >>> rnn = lambda seed: fn.nn.RNN(fn.nn.LSTMCell(3, 5, key=jax.random.key(seed)))
    >>> both = fn.nn.Bidirectional(rnn(0), rnn(1))
    >>> both(jnp.ones((2, 4, 3)), seq_lengths=jnp.array([4, 2])).shape
    (2, 4, 10)
    """

    forward_rnn: RNN
    backward_rnn: RNN
    merge_fn: Callable[..., Array] = eqx.field(static=True, default=_concatenate, kw_only=True)
    return_carry: bool = eqx.field(static=True, default=False, kw_only=True)

    def __check_init__(self) -> None:
        if not (isinstance(self.forward_rnn, RNN) and isinstance(self.backward_rnn, RNN)):
            raise TypeError("Bidirectional takes two RNNs. Wrap each cell as `fn.nn.RNN(cell)`.")

    def __call__(
        self,
        inputs: Inputs,
        *,
        initial_carry: tuple[PyTree, PyTree] = (None, None),
        seq_lengths: Int[ArrayLike, "*batch"] | None = None,
        resets: Bool[ArrayLike, "*batch time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        (first, forward), (second, backward) = (
            rnn._run(inputs, initial_carry[i], seq_lengths, resets, key_at(key, i), reverse=i == 1)
            for i, rnn in enumerate([self.forward_rnn, self.backward_rnn])
        )
        y = self.merge_fn(forward, backward)
        return ((first, second), y) if self.return_carry else y
