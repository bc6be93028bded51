"""Runs the kit's suite on a CPU whose float32 products round as an accelerator's do.

    python tests/testing/coarse.py tf32 --dtypes float32

A GPU rounds the operands of a product to TF32, and a TPU to bfloat16, unless the product asks for
the highest precision. Both then sum in float32. This lowers products so on the CPU.
"""

import functools
import sys

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from funcnets.testing.__main__ import main
from funcnets.tracing import _rounding

MANTISSA_BITS = {"tf32": 10, "bfloat16": 7}
PLATFORM = {"tf32": "gpu", "bfloat16": "tpu"}


def rounded(x, bits):
    if jnp.iscomplexobj(x):
        return jax.lax.complex(rounded(x.real, bits), rounded(x.imag, bits))
    return jax.lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x


def lower_product(bits, context, a, b, *, dimension_numbers, precision, **_):
    (out,), is_coarse = context.avals_out, precision in (None, (jax.lax.Precision.DEFAULT,) * 2)
    prepare = lambda *xs: [(rounded(x, bits) if is_coarse else x).astype(out.dtype) for x in xs]
    kinds = [kind.update(dtype=out.dtype, weak_type=False) for kind in context.avals_in]
    a, b = mlir.lower_fun(prepare)(context.replace(avals_out=kinds), a, b)
    (a_summed, b_summed), (a_batch, b_batch) = (map(list, pair) for pair in dimension_numbers)
    numbers = stablehlo.DotDimensionNumbers.get(a_batch, b_batch, a_summed, b_summed)
    return [stablehlo.dot_general(mlir.aval_to_ir_type(context.module_context, out), a, b, numbers)]


if __name__ == "__main__":
    products, *arguments = sys.argv[1:]
    if products != "float32":
        rule = functools.partial(lower_product, MANTISSA_BITS[products])
        mlir.register_lowering(primitives.dot_general_p, rule, platform="cpu")
        _rounding._PRODUCTS["cpu"] = _rounding._PRODUCTS[PLATFORM[products]]
    sys.exit(main(arguments))
