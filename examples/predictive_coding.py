"""Predictive coding on the digits: hidden states relax, then each layer learns from its own error.

The image and its label are clamped at the two ends. Each example relaxes for as long as it needs.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from digits_data import accuracy, batches, load
from matplotlib.figure import Figure

import funcnets as fn

WIDTHS, STEPS = (64, 128, 64, 10), 1500


class Network(eqx.Module):
    layers: list[fn.nn.Linear]

    def __init__(self, key):
        pairs = zip(itertools.pairwise(WIDTHS), jax.random.split(key, 3), strict=True)
        self.layers = [fn.nn.Linear(*sizes, key=key) for sizes, key in pairs]

    def predictions(self, image):
        """The states at which no layer has an error, if the label is left free."""
        states = [image]
        for layer in self.layers:
            states.append(layer(jnp.tanh(states[-1])))
        return states[1:]

    def __call__(self, image):
        return self.predictions(image)[-1]

    def energy(self, hidden, image, label):
        states = [image, *hidden, jax.nn.one_hot(label, 10)]
        pairs = zip(self.layers, itertools.pairwise(states), strict=True)
        return sum(((above - f(jnp.tanh(below))) ** 2).sum() for f, (below, above) in pairs) / 2

    def relax(self, image, label):
        def descend(carry):
            slopes = jax.grad(self.energy)(carry[0], image, label)
            hidden = [state - 0.1 * slope for state, slope in zip(carry[0], slopes, strict=True)]
            return hidden, optax.tree.norm(slopes)

        start = self.predictions(image)[:-1], jnp.inf
        return fn.while_loop(lambda c: c[1] > 0.02, descend, start, max_steps=100, throw=False)


def loss(model, images, labels):
    relaxed = jax.vmap(jax.lax.stop_gradient(model).relax)(images, labels)
    energy = jax.vmap(model.energy)(relaxed.value[0], images, labels).mean()
    return fn.Loss(energy, metrics={"sweeps": relaxed.steps.mean()})


def plot(path, history):
    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(history["loss"])
    left.set(xlabel="training step", ylabel="energy", title="Energy once relaxed")
    right.plot(history["sweeps"])
    right.set(xlabel="training step", ylabel="sweeps", title="Mean sweeps per example")
    figure.savefig(path)


def main(plot_path="predictive_coding.png"):
    train, held_out = load()
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS))
    trainer = fn.Trainer(Network(jax.random.key(0)), optimiser, loss)
    trainer = trainer.fit(batches(train, STEPS), STEPS)
    score = accuracy(trainer.model, held_out)
    plot(plot_path, trainer.history)
    print(f"held-out accuracy: {score:.1%}; wrote {plot_path}")
    return score


if __name__ == "__main__":
    main()
