"""Compares a layer with its Flax NNX twin. Their fields have the same names."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import nnx
from hypothesis import strategies as st

from benchmarks.weights import by_name
from funcnets.testing import assert_close

from ..reference import normal

batches = st.sampled_from([(), (2,), (2, 3)])
floats = st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16])
dtypes = st.fixed_dictionaries({"dtype": st.none() | floats, "param_dtype": floats})


def assert_twins(ours, twin, x, run=lambda layer, x: layer(x), run_twin=None):
    """With the same random weights, outputs and all gradients agree, and so do the statistics.

    `run` returns the output, or for a layer with statistics `(output, layer)`.
    """
    graph, state, rest = nnx.split(twin, nnx.Any(nnx.Param, nnx.BatchStat), ...)
    kinds = lambda tree: {name: (x.shape, x.dtype) for name, x in by_name(tree).items()}
    assert kinds(ours) == kinds(state)
    weights = {
        name: (
            1 + normal(i, *shape) ** 2 if name.endswith("var") else normal(i, *shape) / 2
        ).astype(dtype)
        for i, (name, (shape, dtype)) in enumerate(kinds(ours).items())
    }
    statistics = lambda tree: {
        k: v for k, v in by_name(tree).items() if k.endswith(("mean", "var"))
    }
    fixed = statistics(ours)
    fill = lambda tree, w: jax.tree.unflatten(
        jax.tree.structure(tree), [(weights | w)[k] for k in by_name(tree)]
    )

    def actual(w, x):
        out = run(fill(ours, w), x)
        return (out[0], statistics(out[1])) if fixed else (out, {})

    def expected(w, x):
        layer = nnx.merge(graph, fill(state, w), rest, copy=True)
        with jax.numpy_rank_promotion("allow"):
            y = (run_twin or run)(layer, x)
        return y, statistics(nnx.state(layer, nnx.BatchStat))

    def with_gradients(f):
        if not eqx.is_inexact_array(jax.tree.leaves(x)[0]):
            y, pull, aux = jax.vjp(lambda w: f(w, x), trained, has_aux=True)
        else:
            y, pull, aux = jax.vjp(f, trained, x, has_aux=True)
        return y, aux, pull(jax.tree.map(lambda y: normal(99, *y.shape, dtype=y.dtype), y))

    trained = {name: w for name, w in weights.items() if name not in fixed}
    results = [jax.jit(lambda f=f: with_gradients(f))() for f in (actual, expected)]
    # One rounding to bfloat16 anywhere, even of an input, limits the agreement of everything.
    narrow = any(a.dtype == jnp.bfloat16 for a in jax.tree.leaves(results))
    assert_close(*results, 4e-2 if narrow else None)
