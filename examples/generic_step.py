"""One training step for any model, with no `static_argnums` and no `apply_fn`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import funcnets as fn


class Bigram(eqx.Module):
    embed: fn.nn.Embed
    head: fn.nn.Linear

    def __call__(self, token):
        return self.head(self.embed(token))


def loss(model, inputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(inputs), labels).mean()


def train(model, inputs, labels):
    trainer = fn.Trainer(model, optax.adam(0.05), loss)
    for _ in range(100):
        trainer, metrics = trainer.step(inputs, labels)
    return float(metrics["loss"])


def main():
    keys, tokens = jax.random.split(jax.random.key(0), 3), jnp.arange(5)
    bigram = Bigram(fn.nn.Embed(5, 8, key=keys[0]), fn.nn.Linear(8, 5, key=keys[1]))
    mlp = eqx.nn.MLP(5, 5, 16, 2, key=keys[2])
    following = (tokens + 1) % 5
    losses = {"bigram": train(bigram, tokens, following), "mlp": train(mlp, jnp.eye(5), following)}
    print("final losses:", losses)
    return losses


if __name__ == "__main__":
    main()
