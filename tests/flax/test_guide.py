"""The guide quotes errors that Flax really raises, for the causes that it gives."""

import pathlib

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from ..reference import KEY

GUIDE = (pathlib.Path(__file__).parents[2] / "docs" / "flax-idioms.md").read_text()
X = jnp.ones((2, 4))


class Calls(nn.Module):
    body: object

    @nn.compact
    def __call__(self):
        return self.body(self)


def init(body):
    return lambda: Calls(body).init(KEY)


def loops(_):
    dense = nn.Dense(4)
    return jax.lax.fori_loop(0, 2, lambda _, x: dense(x), X)


def counts(module, carry, _):
    module.variable("counts", "n", lambda: 0.0).value = carry.sum()
    return carry, None


class Assigns(nn.Module):
    def __call__(self):
        return nn.Dense(4)(X)


norm = nn.BatchNorm(use_running_average=False)
MISTAKES = {
    "UnexpectedTracerError": lambda: Calls(loops).apply(Calls(loops).init(KEY)),
    "ScopeCollectionNotFound": lambda: nn.Dense(4).apply({}, X),
    "ScopeParamNotFoundError": lambda: nn.Dense(4).apply({"params": {"bias": X[0]}}, X),
    'needs PRNG for "dropout"': lambda: nn.Dropout(0.5, deterministic=False).apply({}, X),
    "ModifyScopeVariableError": lambda: norm.apply(norm.init(KEY, X), X),
    "ScopeParamShapeError": init(lambda _: (dense := nn.Dense(3))(dense(X))),
    "NameInUseError": init(lambda _: [nn.Dense(4, name="a")(X) for _ in range(2)]),
    "AssignSubModuleError": lambda: Assigns().init(KEY),
    "CallCompactUnboundModuleError": lambda: nn.Dense(4)(X),
    "broadcasted variable has a data dependency on the scan body": init(
        lambda module: nn.scan(counts, variable_broadcast="counts", length=2)(module, X, None)
    ),
}


@pytest.mark.parametrize("quoted", MISTAKES)
def test_linen(quoted):
    with pytest.raises(Exception) as caught:
        MISTAKES[quoted]()
    assert quoted in GUIDE and quoted in f"{caught.typename} {caught.value}"


def test_the_error_of_earlier_versions():
    assert str(flax.errors.JaxTransformError()).partition(".")[0] in GUIDE


def test_nnx(nnx):
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(Exception, match=r"Cannot mutate .* from a different trace level") as caught:
        jax.jit(lambda x: norm(x))(X)
    assert caught.typename in GUIDE
