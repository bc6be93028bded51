import equinox as eqx
import jax

from ..training import clipped_adamw

optimiser = clipped_adamw(layer_axes=1)


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width, key):
        up_key, down_key = jax.random.split(key)
        self.norm = eqx.nn.LayerNorm(width, eps=1e-6)
        self.up = eqx.nn.Linear(width, 2 * width, key=up_key)
        self.down = eqx.nn.Linear(2 * width, width, key=down_key)

    def __call__(self, x):
        return x + self.down(jax.nn.gelu(self.up(self.norm(x))))


@eqx.filter_jit
def build(key, depth, width):
    return eqx.filter_vmap(lambda key: Block(width, key))(jax.random.split(key, depth))


def train_state(model):
    return model, optimiser.init(eqx.filter(model, eqx.is_inexact_array))


@eqx.filter_jit
def start(key, depth, width):
    return train_state(build(key, depth, width))


def model_of(weights):
    like = build(jax.random.key(0), *weights[0].shape)
    weights = [w.mT if w.ndim == 3 else w for w in weights]
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def load(weights):
    return train_state(model_of(weights))


def forward(model, x):
    arrays, static = eqx.partition(model, eqx.is_array)
    body = lambda x, layer: (jax.vmap(eqx.combine(layer, static))(x), None)
    return jax.lax.scan(body, x, arrays)[0]


def loss(model, x, y):
    return ((forward(model, x) - y) ** 2).mean()


@eqx.filter_jit(donate="all-except-first")
def _step(batch, model, opt_state):
    value, grads = eqx.filter_value_and_grad(loss)(model, *batch)
    updates, opt_state = optimiser.update(grads, opt_state, model)
    return (eqx.apply_updates(model, updates), opt_state), value


def step(state, x, y):
    return _step((x, y), *state)
