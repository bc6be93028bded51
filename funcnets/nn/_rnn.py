import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..engine import check_options
from ..loops import scan
from ..tracing import Remat
from ..tree import check_index, is_traced, outline
from ._cells import Cell

# Below this, one product for all the steps' inputs beats one per step.
_EFFICIENT_BATCH = 32


class RNN(eqx.Module):
    """`RNN(cell)` runs it over inputs of shape `(*batch, time, features)`, and gives its outputs.

    With `return_carry=True` it returns `(carry, outputs)`. With `reverse=True` it reads each
    sequence from its end, and outputs come in the order read, unless `keep_order=True`. A cell is
    any module with `cell(carry, x) -> (carry, y)` and `initialize_carry(input_shape)`. `remat`
    and `unroll` are as in `fn.scan`.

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

    def __call__(
        self,
        inputs: Float[ArrayLike, "*batch time features"],
        *,
        initial_carry: PyTree = None,
        seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    ) -> Any:
        """Steps past `seq_lengths` are padding: they give zeros, and reach nothing else."""
        carry, y = self._run(inputs, initial_carry, seq_lengths, self.reverse)
        if self.reverse and not self.keep_order:
            y = _flip(y, seq_lengths)
        return (carry, y) if self.return_carry else y

    def _run(
        self, inputs: PyTree, carry: PyTree, lengths: Any, reverse: bool
    ) -> tuple[PyTree, Array]:
        x = jnp.asarray(inputs)
        if x.ndim < 2 or (lengths is not None and jnp.shape(lengths) != x.shape[:-2]):
            raise ValueError(
                "An RNN takes inputs of shape (*batch, time, features) and `seq_lengths` of shape "
                f"(*batch,), but got {outline(x)} and {outline(lengths)}."
            )
        *batch, time, features = x.shape
        if carry is None:
            carry = self.cell.initialize_carry((*batch, features))
        options = {"reverse": reverse, "remat": self.remat, "unroll": self.unroll}
        xs, step, real = jnp.moveaxis(x, -2, 0), self.cell, None
        if lengths is not None:
            if not is_traced(lengths):
                check_index(lengths, time + 1, f"`seq_lengths` on {time} steps")
            if not isinstance(self.cell, Cell):
                run = lambda carry, xs, n: scan(self.cell, carry, xs, valid=n, **options)
                for _ in batch:
                    run = jax.vmap(run, (0, 1, 0))
                return run(carry, xs, jnp.asarray(lengths))
            # Our own cells are finite on zeros, so masks suffice, which are faster than `valid=`.
            n = jnp.asarray(lengths)[None, ..., None]
            outside = (n < 0) | (n > time)
            real = (jax.lax.broadcasted_iota(int, (time, *batch, 1), 0) < n) | outside
            xs = jnp.where(outside, jnp.nan, jnp.where(real, xs, 0))
        if isinstance(self.cell, Cell) and math.prod(batch) < _EFFICIENT_BATCH:
            project, step = self.cell._split()
            xs = project(xs)

        def masked(carry: PyTree, inputs: tuple[Array, Array | None]) -> tuple[PyTree, Array]:
            new, real = step(carry, inputs[0]), inputs[1]
            keep = lambda new, old: jnp.where(real, new, old)  # pyright: ignore
            return new if real is None else jax.tree.map(keep, new, (carry, 0))

        carry, y = scan(masked, carry, (xs, real), **options)
        return carry, jnp.moveaxis(y, 0, len(batch))


def _flip(y: Array, lengths: object) -> Array:
    """Reverses the real steps of each sequence, and leaves the padding after them."""
    if lengths is None:
        return jnp.flip(y, -2)
    n = jnp.asarray(lengths)[..., None, None]
    i = jax.lax.broadcasted_iota(int, (*y.shape[:-1], 1), y.ndim - 2)
    return jnp.take_along_axis(y, jnp.where(i < n, n - 1 - i, i), axis=-2)


def _concatenate(forward: Array, backward: Array) -> Array:
    return jnp.concatenate([forward, backward], axis=-1)


class Bidirectional(eqx.Module):
    """`Bidirectional(forward_rnn, backward_rnn)` runs one forwards and the other backwards.

    `merge_fn(forward, backward)` joins their outputs at each position, by default side by side.
    `initial_carry`, and the carry that `return_carry=True` gives, are pairs.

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
        inputs: Float[ArrayLike, "*batch time features"],
        *,
        initial_carry: tuple[PyTree, PyTree] = (None, None),
        seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    ) -> Any:
        first, forward = self.forward_rnn._run(inputs, initial_carry[0], seq_lengths, reverse=False)
        second, backward = self.backward_rnn._run(
            inputs, initial_carry[1], seq_lengths, reverse=True
        )
        y = self.merge_fn(forward, backward)
        return ((first, second), y) if self.return_carry else y
