"""The gradient of a matrix that every step of a loop multiplies by, as one product after the loop.

Left alone, JAX computes `h[t].T @ cotangent[t]` in each step and adds it to a running sum. With a
small batch, that is three passes over the matrix for very little arithmetic.

So the derivative is taken another way. The loop holds the matrix still, and collects each step's
other operand, `h[t]`. Each product gets a *probe*: an input that adds nothing to its value, and
whose tangent is `h[t] @ tangent_of_matrix`, for all steps at once. JAX transposes that into
`h.T @ cotangent`. It holds that:

- The value is the plain loop's, so a reader of the trace may drop the rule.
- Nothing is detached, so the rule can be differentiated again.
- A product that is not found here keeps its usual gradient.

A while loop's tape uses the same probes, and transposes the product itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ..tree import is_symbolic
from ._arrays import Arrays, Sparse, replace, sections, select, size_in_bytes, stacked_type, zeros
from ._interpret import Aval, Equation, Jaxpr, bind, interpret, operation_of
from ._op import Op, is_zero, jvp_of, linearize, suits_op
from ._program import Program, program_of

FEWEST_STEPS = 4
SMALLEST_MATRIX = 128 * 128  # a smaller sum stays in the cache
MOST_BYTES = 2**28  # of operands and probes, for all steps

# `loop(step, consts, carry, xs)` gives the last carry, and then what it collects, which includes
# every output that was added to the step. A step takes `(*consts, *carry, *x, position)`.
Loop = Callable[[Program, Arrays, Arrays, Arrays], Arrays]


class _Types(NamedTuple):
    matrix: Aval
    operand: Aval
    result: Aval


class _Product(NamedTuple):
    """Of a matrix that is the same in every step, and an operand that is not."""

    eqn: Equation
    side: int  # which operand the matrix is

    def types(self) -> _Types:
        variables = self.eqn.invars[self.side], self.eqn.invars[1 - self.side], *self.eqn.outvars
        return _Types._make(v.aval for v in variables)

    def __call__(self, matrix: Array, operand: Array) -> Array:
        return bind(self.eqn, *((operand, matrix) if self.side else (matrix, operand)))[0]

    def for_all_steps(self, matrix: Array, operands: Array) -> Array:
        (summed, _), (batch, _) = self.eqn.params["dimension_numbers"]
        if self.side == 1 and 0 not in summed and not batch:
            # As more rows. With an axis for the steps, XLA would transpose all the cotangents.
            rows = self(matrix, jax.lax.collapse(operands, 0, 2))
            return rows.reshape(*operands.shape[:2], *rows.shape[1:])
        return jax.vmap(self, (None, 0))(matrix, operands)

    def gains(self) -> bool:
        """Whether a step then moves far fewer numbers than to sum the matrix's gradient."""
        matrix, operand, result = sizes = [math.prod(t.shape) for t in self.types()]
        is_real = all(jnp.issubdtype(t.dtype, jnp.floating) for t in self.types())
        if not is_real or any(map(is_symbolic, sizes)):
            return False
        return matrix >= max(SMALLEST_MATRIX, 4 * (operand + result))


class SharedWeights(NamedTuple):
    """Some of a step's products. The step takes its constants first."""

    step: Program
    n_consts: int
    products: list[_Product]

    @classmethod
    def find(cls, step: Program, n_consts: int, length: int) -> "SharedWeights":
        """Those that gain, where operands and probes are stored for `length` steps."""
        none = cls(step, n_consts, [])
        if is_symbolic(length) or length < FEWEST_STEPS or step.jaxpr.effects:
            return none
        varies = [i >= n_consts for i in range(len(step.in_types))]
        dots = [eqn for eqn in step.jaxpr.eqns if eqn.primitive.name == "dot_general"]
        operands = step.giving([v for eqn in dots for v in eqn.invars]).reached(varies)
        sides = zip(dots, operands[::2], operands[1::2], strict=True)
        shared = (_Product(eqn, int(left)) for eqn, left, right in sides if left != right)
        found = cls(step, n_consts, [product for product in shared if product.gains()])
        stored = size_in_bytes(t for kind in found.types() for t in (kind.operand, kind.result))
        return found if suits_op(step.in_types) and length * stored <= MOST_BYTES else none

    def types(self) -> list[_Types]:
        return [product.types() for product in self.products]

    def only(self, chosen: Sequence[bool]) -> "SharedWeights":
        return self._replace(products=select(self.products, chosen))

    def matrices(self, *consts: Array) -> Arrays:
        """A step may cast, reshape or join its constants before it multiplies by them."""
        part, taken = self._giving_matrices().only([True] * len(self.products), effects=False)
        return part(*select(consts, taken[: self.n_consts]))

    def reached(self, marked: Sequence[bool]) -> list[bool]:
        """Which matrices may depend on the step's marked inputs."""
        return self._giving_matrices().reached(marked)

    def _giving_matrices(self) -> Program:
        return self.step.giving([p.eqn.invars[p.side] for p in self.products])

    def for_all_steps(self, matrices: Sequence[Array], operands: Arrays) -> Arrays:
        return list(map(_Product.for_all_steps, self.products, matrices, operands))

    def probed(self, matrices: Arrays, probes: Arrays, args: Arrays) -> tuple[Arrays, Arrays]:
        """The step's outputs, and each product's other operand."""
        place = {id(product.eqn): k for k, product in enumerate(self.products)}
        operands: Arrays = []

        def run(eqn: Equation, *inputs: Array) -> Arrays:
            if (k := place.get(id(eqn))) is None:
                return bind(eqn, *inputs)
            operands.append(inputs[1 - self.products[k].side])
            return _with_tangent_of(self.products[k](matrices[k], operands[-1]), probes[k])

        return interpret(self.step.jaxpr, args, run) if place else self.step(*args), operands


def sharing_weights(
    loop: Loop, step: Program, length: int, consts: Arrays, carry: Arrays, xs: Arrays
) -> Arrays:
    """`loop(step, consts, carry, xs)`, for a loop of known length."""
    shared = SharedWeights.find(step, len(consts), length)
    # Under this flag, JAX fills in the cotangents of unused outputs, and `0 * inf` is NaN.
    if jax.config.values["jax_custom_jvp3"] or not shared.products:
        return loop(step, consts, carry, xs)
    n_carry = len(carry)

    @jax.custom_jvp
    def funcnets_shared_weights(*arrays: Array) -> Arrays:
        return loop(step, *sections(arrays, shared.n_consts, n_carry))

    def rule(primals: Any, tangents: Any) -> tuple[Arrays, list[Any]]:
        tangents = [None if is_zero(t) else t for t in tangents]
        outs, tangents = _jvp(loop, shared, length, n_carry, primals, tangents)
        zero = lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval())
        return outs, [zero(x) if t is None else t for x, t in zip(outs, tangents, strict=True)]

    funcnets_shared_weights.defjvp(rule, symbolic_zeros=True)
    return funcnets_shared_weights(*consts, *carry, *xs)


def plain_loop_in(eqn: Equation) -> Jaxpr | None:
    """The loop without its rule, if this is a call that `sharing_weights` made."""
    called = operation_of(eqn).params.get("call_jaxpr")
    name = called and called.debug_info.func_name
    return called if name == "funcnets_shared_weights" else None


def _jvp(
    loop: Loop,
    shared: SharedWeights,
    length: int,
    n_carry: int,
    primals: Arrays,
    tangents: Sparse,
) -> tuple[Arrays, Sparse]:
    consts, of_consts = primals[: shared.n_consts], tangents[: shared.n_consts]
    matrices, of_matrices = jvp_of(shared.matrices)(list(consts), of_consts)
    trained = [t is not None for t in of_matrices]
    shared, matrices = shared.only(trained), select(matrices, trained)
    step, moving = _with_probes_among_xs(shared), [t is not None for t in tangents]
    probes = [zeros(stacked_type(length, kind.result)) for kind in shared.types()]

    def probed_loop(*arrays: Array) -> tuple[Arrays, Arrays]:
        probes, values = sections(arrays, len(matrices))
        consts, carry, xs = sections(replace(primals, moving, values), shared.n_consts, n_carry)
        outs = loop(step, [*matrices, *consts], carry, [*xs, *probes])
        outs, operands = sections(outs, len(outs) - len(matrices))
        return outs, operands

    outs, linear, operands = linearize(probed_loop, *probes, *select(primals, moving))
    of_probes = shared.for_all_steps([t for t in of_matrices if t is not None], operands)
    return outs, linear(*of_probes, *select(tangents, moving))


def _with_probes_among_xs(shared: SharedWeights) -> Program:
    """`(*matrices, *consts, *carry, *x, *probes, position) -> (*outputs, *operands)`."""
    (*types, position), kinds = shared.step.in_types, shared.types()

    def step(*arrays: Array) -> Arrays:
        matrices, args, probes, last = sections(arrays, len(kinds), len(types), len(kinds))
        outs, operands = shared.probed(matrices, probes, [*args, *last])
        return [*outs, *operands]

    matrices, probes = [kind.matrix for kind in kinds], [kind.result for kind in kinds]
    return program_of(step, *matrices, *types, *probes, position)


def _with_tangent_of(y: Array, probe: Array) -> Arrays:
    """`y`, whose tangent gains the probe's. No step has to read the probe's zeros."""

    def rule(primals: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        first, *rest = (t for t in tangents if t is not None)
        return primals[:1], [sum(rest, first)]

    return Op(lambda y, _: [y], [jax.typeof(y)], None, "with_tangent_of", jvp=rule)(y, probe)
