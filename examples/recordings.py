"""One recurrent core for 300 simulated recordings, each with its own number of channels.

Every recording is a noisy linear view of the same two rhythms. The model predicts the next sample.
A new recording then gets its own read-in and read-out, with all the rest frozen.
"""

import equinox as eqx
import jax
import numpy as np
import optax

import funcnets as fn

HIDDEN, LENGTH, WIDEST, NOISE = 16, 16, 40, 0.3
WIDTHS = {f"mouse{i}": WIDEST - i % 30 for i in range(300)}
STEPS, UNSEEN = 1500, range(10_000, 10_010)
OPTIMISER = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-2, STEPS // 10, STEPS))


class Model(eqx.Module):
    read_in: fn.Bank
    core: fn.nn.RNN
    read_out: fn.Bank

    def __call__(self, ids, x):
        """Trial `i` is from the recording `ids[i]`."""
        return self.read_out(ids, self.core(self.read_in(ids, x)))


def heads(widths, key):
    keys = jax.random.split(key)
    read_in = fn.Bank(lambda key, n: fn.nn.Linear(n, HIDDEN, key=key), widths, key=keys[0])
    return read_in, fn.Bank(lambda key, n: fn.nn.Linear(HIDDEN, n, key=key), widths, key=keys[1])


def loss(model, ids, x):
    """The share of the variance left unexplained. Padding is zero on both sides."""
    return ((model(ids, x[:, :-1]) - x[:, 1:]) ** 2).sum() / (x[:, 1:] ** 2).sum()


def simulate(widths, seed, mixed=32):
    """A function from a step's number to 32 trials of `mixed` recordings, padded to one width."""
    names, channels = np.array(list(widths)), np.array(list(widths.values()))
    real = np.arange(WIDEST) < channels[:, None, None]
    loadings = np.random.default_rng(seed).standard_normal((len(names), 4, WIDEST)) / 2**0.5

    def batch(step):
        random = np.random.default_rng([seed, step])
        chosen = np.resize(random.integers(len(names), size=mixed), 32)
        phases = random.uniform(0, 2 * np.pi, (32, 1, 2)) + np.outer(range(LENGTH), [0.5, 1.2])
        x = np.concatenate([np.sin(phases), np.cos(phases)], axis=-1) @ loadings[chosen]
        x += NOISE * random.standard_normal(x.shape)
        return names[chosen], (x * real[chosen]).astype(np.float32)

    return batch


def network(key):
    keys = jax.random.split(key)
    read_in, read_out = heads(WIDTHS, keys[0])
    core = fn.nn.RNN(fn.nn.GRUCell(HIDDEN, HIDDEN, key=keys[1]))
    return Model(read_in.padded(), core, read_out.padded())  # one compilation for all widths


def main():
    model = network(jax.random.key(0))
    print(fn.summary(model))
    batch = simulate(WIDTHS, seed=0)
    trainer = fn.Trainer(model, OPTIMISER, loss).fit(batch, STEPS)
    old = trainer.evaluate(map(batch, UNSEEN))["loss"]

    model, (read_in, read_out) = fn.freeze(trainer.model), heads({"rat": 23}, jax.random.key(1))
    grown = Model(model.read_in.add(read_in), model.core, model.read_out.add(read_out))
    rat = simulate({"rat": 23}, seed=1)
    trainer = fn.Trainer(grown, optax.adam(1e-2), loss).fit(rat, 200)
    new = trainer.evaluate(map(rat, UNSEEN))["loss"]
    after = trainer.evaluate(map(batch, UNSEEN))["loss"]
    print(f"unexplained variance: {old:.1%} of the 300, then {after:.1%}; {new:.1%} of the new one")
    return old, after, new


if __name__ == "__main__":
    main()
