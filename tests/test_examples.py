"""The examples run, and equal the Python loops that they replace."""

import equilibrium
import experts
import generic_step
import iterative_inference
import jax
import jax.numpy as jnp
import numpy as np
import per_dataset
import predictive_coding
import pytest
import recordings
import recycling
import static_data

import funcnets as fn
from funcnets.testing import assert_close, compilations, unrolled

from .reference import KEY, normal


@pytest.mark.slow
@pytest.mark.parametrize("example", [equilibrium, predictive_coding])
def test_models_that_settle(example, tmp_path):
    assert example.main(tmp_path / "plot.png") >= 0.93
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_recordings():
    old, after, new = recordings.main()
    # Noise alone leaves 8.3% unexplained. Repeating the last sample would leave 87%.
    assert max(old, new) < 0.16 and after == pytest.approx(old, 1e-5)

    # Plain Optax, with each bank as one array of all its entries.
    start, batch = recordings.network(KEY), recordings.simulate(recordings.WIDTHS, seed=0)
    row = {name: i for i, name in enumerate(sorted(recordings.WIDTHS))}
    numbered = lambda step: (np.array([row[name] for name in batch(step)[0]]), batch(step)[1])
    affine = lambda w, ids, x: x @ w[0][ids] + w[1][ids, None]
    call = lambda m: lambda ids, x: affine(m[2], ids, m[1](affine(m[0], ids, x)))
    loss = lambda m, ids, x: recordings.loss(call(m), ids, x)
    plain = jax.tree.leaves(start.read_in), start.core, jax.tree.leaves(start.read_out)
    plain = unrolled.train(
        recordings.OPTIMISER, plain, loss, map(numbered, range(recordings.STEPS))
    )
    expected = np.mean([loss(plain, *numbered(step)) for step in recordings.UNSEEN])
    assert old == pytest.approx(expected, 0.02)


@pytest.mark.parametrize("sweeps", [1, 2, 3, 4, 5, 100])
def test_iterative_inference(sweeps):
    model, x = iterative_inference.Network(KEY), normal(0, 20, 64)

    def python(model):
        states = [x, jnp.zeros((10, 64)), jnp.zeros((5, 64)), jnp.zeros((2, 64))]
        for _ in range(sweeps):
            states = model.sweep(states)
        return states[-1]

    both = lambda f: (f(model), jax.grad(lambda model: (f(model) ** 2).sum())(model))
    assert_close(both(lambda model: model(x, sweeps)), both(python))


def test_iterative_inference_trains():
    losses = iterative_inference.main()
    assert losses[-1] < losses[0] / 4


def test_recycling(capsys):
    def python(model, x):
        for i in range(3):
            x = jax.lax.stop_gradient(model.cycle(x, jax.random.fold_in(KEY, i)))
        return model.cycle(x, jax.random.fold_in(KEY, 3)).sum()

    args = recycling.Recycler(4, KEY), normal(0, 3, 4, 4)
    ours = jax.value_and_grad(lambda model, x: model(x, KEY).sum())(*args)
    assert_close(ours, jax.value_and_grad(python)(*args))
    recycling.main()
    assert "shape (3, 4, 4) and comes out with shape (3, 4, 3)" in capsys.readouterr().out


def test_static_data(capsys):
    layers = fn.Stack(lambda key: fn.nn.Linear(3, 3, key=key), 24, key=KEY)
    steps = list(zip(layers, static_data.PATTERNS, static_data.SIZES, strict=True))
    image = normal(0, 8, 8, 3)
    assert_close(static_data.run(layers, image), unrolled.fold(static_data.step, image, steps))
    static_data.main()
    assert "(32, 32, 3)" in capsys.readouterr().out


def test_per_dataset(capsys):
    y = per_dataset.main()
    assert y["mouse7"].tolist() == [8, 8] and y["rat7"].tolist() == [12, 12, 12]
    assert capsys.readouterr().out.count("compiling") == 2


def test_generic_step():
    assert max(generic_step.main().values()) < 0.01
    with compilations() as events:
        generic_step.main()
    assert not events


@pytest.mark.slow
def test_the_mixture_of_experts_learns_and_uses_all_its_experts(monkeypatch):
    monkeypatch.setattr("sys.argv", ["experts", "--steps=150"])
    metrics = experts.main()
    # The bytes' own frequencies leave about 4.9 bits. Two experts alone would give about 4.
    assert metrics["bits_per_byte"] < 3.5 and metrics["imbalance"] < 1.5
