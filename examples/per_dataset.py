"""Per-dataset components: `y = Wout[id] @ W @ Win[id] @ x`, compiled once per channel count."""

import equinox as eqx
import jax
import jax.numpy as jnp

import funcnets as fn


class Model(eqx.Module):
    read_in: fn.Bank
    core: jax.Array
    read_out: fn.Bank

    def __init__(self, channels, key):
        self.read_in = fn.Bank(lambda key, n: jnp.ones((2, n)), channels, key=key)
        self.core = jnp.ones((2, 2))
        self.read_out = fn.Bank(lambda key, n: jnp.ones((n, 2)), channels, key=key)

    def __call__(self, id, x):
        return self.read_out[id] @ self.core @ self.read_in[id] @ x


@jax.jit
def predict(model, id, x):
    print(f"compiling for {len(x)} channels")
    return model(id, x)


def main():
    channels = {f"mouse{i}": 2 for i in range(300)} | {f"rat{i}": 3 for i in range(100)}
    model = Model(channels, jax.random.key(0))
    y = {name: predict(model, model.read_in.id(name), jnp.ones(n)) for name, n in channels.items()}
    print("mouse7:", y["mouse7"], "rat7:", y["rat7"])
    return y


if __name__ == "__main__":
    main()
