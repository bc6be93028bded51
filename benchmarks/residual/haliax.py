import equinox as eqx
import haliax as hax
import jax

from .equinox import optimiser, train_state

# Haliax's products call this, which JAX no longer has. All shapes here are known.
jax.core.is_constant_dim = lambda size: isinstance(size, int)


class Block(eqx.Module):
    norm: hax.nn.LayerNorm
    up: hax.nn.Linear
    down: hax.nn.Linear

    @staticmethod
    def init(width, *, key):
        up_key, down_key = jax.random.split(key)
        narrow, wide = hax.Axis("narrow", width), hax.Axis("wide", 2 * width)
        return Block(
            hax.nn.LayerNorm.init(narrow, eps=1e-6),
            hax.nn.Linear.init(narrow, wide, key=up_key, out_first=False),
            hax.nn.Linear.init(wide, narrow, key=down_key, out_first=False),
        )

    def __call__(self, x):
        return x + self.down(hax.nn.gelu(self.up(self.norm(x))))


@eqx.filter_jit
def build(key, depth, width):
    stacked = hax.nn.Stacked.init(hax.Axis("layer", depth), Block)
    return stacked(width, key=jax.random.split(key, depth))


@eqx.filter_jit
def start(key, depth, width):
    return train_state(build(key, depth, width))


def model_of(weights):
    like = build(jax.random.key(0), *weights[0].shape)
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def forward(model, x):
    return model.fold(hax.named(x, ("batch", "narrow"))).array


def load(weights):
    return train_state(model_of(weights))


@eqx.filter_jit(donate="all-except-first")
def _step(batch, model, opt_state):
    loss = lambda model: ((forward(model, batch[0]) - batch[1]) ** 2).mean()
    value, grads = eqx.filter_value_and_grad(loss)(model)
    updates, opt_state = optimiser.update(grads, opt_state, model)
    return (eqx.apply_updates(model, updates), opt_state), value


def step(state, x, y):
    return _step((x, y), *state)
