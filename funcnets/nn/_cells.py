"""Recurrent cells. Each splits into a part that needs only the input, and one that recurs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..engine import check_key
from ..tracing import Op, suits_op
from ._common import LECUN_NORMAL, DType, Initializer, add_bias, optional_dtype
from ._linear import Linear

Activation = Callable[[Array], Array]
Hidden = Float[Array, "*batch hidden"]


def _orthogonal(key: PRNGKeyArray, shape: Sequence[int], dtype: DType) -> Array:
    wide = initializers.orthogonal()(key, tuple(shape), jnp.float32)  # QR needs 32 bits
    return wide.astype(dtype)


def _kept(gates: PyTree) -> PyTree:
    """The gradient then stores these sums, and not both their terms.

    On a CPU it also keeps the slicing of the inputs out of the activations' kernel, which XLA
    would not vectorise.
    """

    def kept(x: Array) -> Array:
        op = Op(
            lambda x: [x],
            [jax.typeof(x)],
            None,
            "kept",
            jvp=lambda primals, tangents: (op(*primals), [*op(*tangents)]),
            transpose=lambda _, cotangents: [c if c is None else op(c)[0] for c in cotangents],
            run_on={"cpu": lambda x: [jax.lax.optimization_barrier(x)]},
        )
        return op(x)[0] if suits_op([x]) else x

    return jax.tree.map(kept, gates)


class Cell(eqx.Module):
    """A cell whose input projection `RNN` can apply to a whole sequence at once."""

    hidden_features: int = eqx.field(static=True)
    gate_fn: Activation = eqx.field(static=True)
    activation_fn: Activation = eqx.field(static=True)
    dtype: DType = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        gate_fn: Activation = jax.nn.sigmoid,
        activation_fn: Activation = jnp.tanh,
        kernel_init: Initializer = LECUN_NORMAL,
        recurrent_kernel_init: Initializer = _orthogonal,
        bias_init: Initializer = initializers.zeros,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        key: PRNGKeyArray,
    ):
        check_key(key, type(self).__name__)
        self.hidden_features, self.dtype = hidden_features, optional_dtype(dtype)
        self.gate_fn, self.activation_fn = gate_fn, activation_fn
        linear = functools.partial(
            Linear, bias_init=bias_init, dtype=dtype, param_dtype=param_dtype
        )
        from_input = functools.partial(linear, in_features, kernel_init=kernel_init)
        from_hidden = functools.partial(linear, hidden_features, kernel_init=recurrent_kernel_init)
        self._build(from_input, from_hidden, key)

    def _build(self, from_input: object, from_hidden: object, key: PRNGKeyArray) -> None:
        raise NotImplementedError

    def _split(
        self,
    ) -> tuple[Callable[[Array], Array], Callable[[PyTree, Array], tuple[PyTree, Array]]]:
        """`project` and `recur`, such that `cell(carry, x)` is `recur(carry, project(x))`."""
        raise NotImplementedError

    def _zeros(self, input_shape: Sequence[int]) -> Hidden:
        dtype = self.dtype or jax.tree.leaves(self)[0].dtype
        return jnp.zeros((*input_shape[:-1], self.hidden_features), dtype)


class LSTMCell(Cell):
    """`cell((c, h), x) -> ((c, h), h)`.

    Each gate has one Linear from the input (`ii`, `if_`, `ig`, `io`) and one, with the bias, from
    the hidden state (`hi`, `hf`, `hg`, `ho`).

    >>> cell = fn.nn.LSTMCell(3, 5, key=jax.random.key(0))
    >>> (c, h), y = cell(cell.initialize_carry((2, 3)), jnp.ones((2, 3)))
    >>> y.shape
    (2, 5)
    """

    ii: Linear
    if_: Linear
    ig: Linear
    io: Linear
    hi: Linear
    hf: Linear
    hg: Linear
    ho: Linear

    def _build(self, from_input: Any, from_hidden: Any, key: PRNGKeyArray) -> None:
        n, keys = self.hidden_features, jax.random.split(key, 8)
        self.ii, self.if_, self.ig, self.io = (
            from_input(n, use_bias=False, key=k) for k in keys[:4]
        )
        self.hi, self.hf, self.hg, self.ho = (from_hidden(n, key=k) for k in keys[4:])

    def initialize_carry(self, input_shape: Sequence[int]) -> tuple[Hidden, Hidden]:
        """Zeros, for one step's input of shape `(*batch, features)`."""
        return self._zeros(input_shape), self._zeros(input_shape)

    def __call__(
        self, carry: tuple[Hidden, Hidden], x: Float[ArrayLike, "*batch in"]
    ) -> tuple[tuple[Hidden, Hidden], Hidden]:
        pairs = zip(*self._linears(), strict=True)
        return self._combine(carry[0], *(a(x) + b(carry[1]) for a, b in pairs))

    def _split(self) -> tuple[Callable[[Array], Array], Callable[[Any, Array], tuple[Any, Array]]]:
        project, from_hidden = map(_side_by_side, self._linears())

        def recur(carry: tuple[Hidden, Hidden], projected: Array) -> tuple[Any, Hidden]:
            gates = _kept(projected + from_hidden(carry[1]))
            return self._combine(carry[0], *jnp.split(gates, 4, axis=-1))

        return project, recur

    def _linears(self) -> tuple[list[Linear], list[Linear]]:
        return [self.ii, self.if_, self.ig, self.io], [self.hi, self.hf, self.hg, self.ho]

    def _combine(self, c: Hidden, *gates: Hidden) -> tuple[tuple[Hidden, Hidden], Hidden]:
        write, forget, candidate, show = gates
        c = self.gate_fn(forget) * c + self.gate_fn(write) * self.activation_fn(candidate)
        h = self.gate_fn(show) * self.activation_fn(c)
        return (c, h), h


def _side_by_side(layers: list[Linear]) -> Callable[[Array], Array]:
    """The layers' outputs, concatenated: in one product, unless some are wrapped, as by LoRA."""
    if all(type(layer) is Linear for layer in layers):
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *layers)
    return lambda x: jnp.concatenate([layer(x) for layer in layers], axis=-1)


class GRUCell(Cell):
    """`cell(h, x) -> (h, h)`.

    `dense_i`, which has the bias, and `dense_h` each give the reset gate, the update gate and the
    candidate, side by side. `use_candidate_bias=True` adds a bias to the candidate of `dense_h`, as
    in Linen and PyTorch. The other options are those of `LSTMCell`.

    >>> cell = fn.nn.GRUCell(3, 5, key=jax.random.key(0))
    >>> cell(cell.initialize_carry((2, 3)), jnp.ones((2, 3)))[1].shape
    (2, 5)
    """

    dense_i: Linear
    dense_h: Linear
    candidate_bias: Float[Array, " hidden"] | None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        use_candidate_bias: bool = False,
        key: PRNGKeyArray,
        **options: Any,
    ):
        super().__init__(in_features, hidden_features, key=key, **options)
        self.candidate_bias = None
        if use_candidate_bias:
            draw = options.get("bias_init", initializers.zeros)
            dtype = self.dense_h.kernel.dtype
            self.candidate_bias = draw(jax.random.fold_in(key, 2), (hidden_features,), dtype)

    def _build(self, from_input: Any, from_hidden: Any, key: PRNGKeyArray) -> None:
        n, keys = 3 * self.hidden_features, jax.random.split(key)
        self.dense_i, self.dense_h = (
            from_input(n, key=keys[0]),
            from_hidden(n, use_bias=False, key=keys[1]),
        )

    def initialize_carry(self, input_shape: Sequence[int]) -> Hidden:
        """Zeros, for one step's input of shape `(*batch, features)`."""
        return self._zeros(input_shape)

    def __call__(self, carry: Hidden, x: Float[ArrayLike, "*batch in"]) -> tuple[Hidden, Hidden]:
        return self._recur(carry, self.dense_i(x))

    def _split(self) -> tuple[Callable[[Array], Array], Callable[[Any, Array], tuple[Any, Array]]]:
        return self.dense_i, self._recur

    def _recur(self, h: Hidden, projected: Array) -> tuple[Hidden, Hidden]:
        from_x, from_h = (jnp.split(a, 3, axis=-1) for a in (projected, self.dense_h(h)))
        if self.candidate_bias is not None:
            from_h[2] = add_bias(from_h[2], self.candidate_bias.astype(from_h[2].dtype))
        sums = from_x[0] + from_h[0], from_x[1] + from_h[1]
        reset, keep, new, old = _kept((*sums, from_x[2], from_h[2]))
        reset, keep = self.gate_fn(reset), self.gate_fn(keep)
        h = keep * h + (1 - keep) * self.activation_fn(new + reset * old)
        return h, h
