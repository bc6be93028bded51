"""A deep equilibrium classifier on the digits: one layer, applied until its output stops moving."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from digits_data import accuracy, batches, load
from matplotlib.figure import Figure

import funcnets as fn

WIDTH, STEPS = 64, 1000


class Equilibrium(eqx.Module):
    inject: fn.nn.Linear
    recur: jax.Array
    head: fn.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.inject = fn.nn.Linear(64, WIDTH, key=keys[0])
        self.recur = jax.random.normal(keys[1], (WIDTH, WIDTH)) / WIDTH**0.5
        self.head = fn.nn.Linear(WIDTH, 10, key=keys[2])

    def layer(self, images):
        # With a norm below 1 the layer is a contraction, so its fixed point exists and is unique.
        w, x = 0.95 * self.recur / jnp.linalg.norm(self.recur, 2), self.inject(images)
        return lambda z: jnp.tanh(z @ w + x)

    def __call__(self, images):
        return self.head(fn.fixed_point(self.layer(images), jnp.zeros((len(images), WIDTH))).value)


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


def plot(path, losses, model, images):
    layer = model.layer(images)
    step = lambda z, _: (layer(z), jnp.abs(layer(z) - z).max())
    _, changes = fn.scan(step, jnp.zeros((len(images), WIDTH)), length=40)
    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(losses)
    left.set(xlabel="training step", ylabel="loss", title="Training")
    right.semilogy(changes)
    right.set(xlabel="iteration", ylabel="largest change", title="Settling on held-out digits")
    figure.savefig(path)


def main(plot_path="equilibrium.png"):
    train, held_out = load()
    optimiser = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))
    trainer = fn.Trainer(Equilibrium(jax.random.key(0)), optimiser, loss)
    trainer = trainer.fit(batches(train, STEPS), STEPS)
    score = accuracy(trainer.model, held_out)
    plot(plot_path, trainer.history["loss"], trainer.model, held_out[0])
    print(f"held-out accuracy: {score:.1%}; wrote {plot_path}")
    return score


if __name__ == "__main__":
    main()
