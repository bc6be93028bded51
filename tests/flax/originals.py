"""The same five models as Flax users write them, each with its own training loop."""

import functools
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import safetensors.flax
from flax.training import train_state

from .ours import MORE_STEPS, OPTIMISER, SAVED_AT, batch, cross_entropy, real_steps, vae_loss


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(8, name="fc1")(x))
        return nn.Dense(3, name="fc2_mean")(x), nn.Dense(3, name="fc2_logvar")(x)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, z):
        z = nn.relu(nn.Dense(8, name="fc1")(z))
        return nn.Dense(12, name="fc2")(z)


class VAE(nn.Module):
    def setup(self):
        self.encoder, self.decoder = Encoder(), Decoder()

    def generate(self, z):
        return nn.sigmoid(self.decoder(z))

    def loss(self, x, noise):
        mean, log_variance = self.encoder(x)
        logits = self.decoder(mean + noise * jnp.exp(log_variance / 2))
        return vae_loss(x, mean, log_variance, logits), logits


class ResNetBlock(nn.Module):
    conv: Any
    norm: Any

    @nn.compact
    def __call__(self, x):
        h = nn.relu(self.norm()(self.conv()(x)))
        return nn.relu(x + self.norm()(self.conv()(h)))


class ResNet(nn.Module):
    @nn.compact
    def loss(self, x, labels, train=True):
        conv = functools.partial(nn.Conv, 4, (3, 3), use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = nn.relu(norm(name="bn_init")(conv((2, 2), name="conv_init")(x)))
        for _ in range(3):
            x = ResNetBlock(conv, norm)(x)
        logits = nn.Dense(5)(x.mean((1, 2)))
        return cross_entropy(logits, labels), logits


class BiLSTM(nn.Module):
    @nn.compact
    def loss(self, tokens, lengths, labels):
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(6)), nn.RNN(nn.OptimizedLSTMCell(6)))
        x = both(nn.Embed(11, 4)(tokens), seq_lengths=lengths)
        logits = nn.Dense(5)(real_steps(x, lengths).sum(1))
        return cross_entropy(logits, labels), logits


class Block(nn.Module):
    decode: bool

    @nn.compact
    def __call__(self, x, _):
        mask = None if self.decode else nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(2, decode=self.decode)(nn.LayerNorm()(x), mask=mask)
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        h = nn.gelu(nn.Dense(8, kernel_init=init)(nn.LayerNorm()(x)))
        return x + nn.Dense(8)(h), None


class Transformer(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        blocks = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True},
            length=4,
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        embed = nn.Embed(11, 8)
        x, _ = blocks(self.decode)(embed(tokens), None)
        return embed.attend(nn.LayerNorm()(x))

    def loss(self, tokens):
        logits = self(tokens)
        return cross_entropy(logits[:, :-1], tokens[:, 1:]), logits


def decoded(variables, tokens):
    model = Transformer(decode=True)
    cache = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(model.init, jax.random.key(0), tokens)["cache"]
    )

    def step(cache, token):
        logits, new = model.apply({**variables, "cache": cache}, token[:, None], mutable="cache")
        return new["cache"], logits[:, 0]

    return jnp.swapaxes(jax.lax.scan(step, cache, tokens.T)[1], 0, 1)


LINEN = {"vae": VAE, "resnet": ResNet, "bilstm": BiLSTM, "transformer": Transformer}


class TrainState(train_state.TrainState):
    batch_stats: Any


def initial(name):
    init = jax.jit(functools.partial(LINEN[name]().init, method="loss"))
    return init(jax.random.key(1), *batch(name, 0))


def train_linen(name, path):
    """Saves a few steps in. Gives the variables, gradients and output there, and the losses."""
    model, variables = LINEN[name](), initial(name)
    statistics = variables.get("batch_stats", {})
    state = TrainState.create(
        apply_fn=model.apply, params=variables["params"], tx=OPTIMISER, batch_stats=statistics
    )

    @jax.jit
    def step(state, *batch):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            (value, output), new = model.apply(
                variables, *batch, method="loss", mutable="batch_stats"
            )
            return value, (output, new["batch_stats"])

        (value, (output, new)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, batch_stats=new), value, gradients, output

    losses = []
    for i in range(SAVED_AT + MORE_STEPS):
        before, (state, value, *found) = state, step(state, *batch(name, i))
        losses.append(value)
        if i == SAVED_AT:
            SAVERS[name](path, before)
            saved = {"params": before.params, "batch_stats": before.batch_stats}, *found
    return *saved, jnp.stack(losses[SAVED_AT:])


def as_msgpack(path, state):
    path.write_bytes(flax.serialization.to_bytes(state))


def as_orbax(path, state):
    with ocp.CheckpointManager(path) as manager:
        manager.save(SAVED_AT, args=ocp.args.StandardSave(state))


def as_safetensors(path, state):
    flat = flax.traverse_util.flatten_dict(flax.serialization.to_state_dict(state), sep="/")
    safetensors.flax.save_file(flat, path)


SAVERS = {
    "vae": as_msgpack,
    "resnet": as_msgpack,
    "bilstm": as_safetensors,
    "transformer": as_orbax,
}


def nnx_cnn():
    from flax import nnx

    class CNN(nnx.Module):
        def __init__(self, rngs):
            self.conv1 = nnx.Conv(1, 4, (3, 3), use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.conv2 = nnx.Conv(4, 6, (3, 3), rngs=rngs)
            self.dropout = nnx.Dropout(0.0, rngs=rngs)
            self.linear = nnx.Linear(24, 5, rngs=rngs)

        def loss(self, x, labels):
            pool = lambda x: nnx.avg_pool(nnx.relu(x), (2, 2), (2, 2))
            x = pool(self.conv2(pool(self.norm(self.conv1(x)))))
            logits = self.linear(self.dropout(x.reshape(len(x), -1)))
            return cross_entropy(logits, labels), logits

    return CNN(nnx.Rngs(1))


def train_nnx(_, path):
    from flax import nnx

    model = nnx_cnn()
    optimiser = nnx.Optimizer(model, OPTIMISER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, *batch):
        (value, output), gradients = nnx.value_and_grad(lambda m: m.loss(*batch), has_aux=True)(
            model
        )
        optimiser.update(model, gradients)
        return value, gradients, output

    losses = []
    for i in range(SAVED_AT + MORE_STEPS):
        if i == SAVED_AT:
            variables = nnx.clone(model)
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(
                    path, {"model": nnx.state(model), "optimizer": nnx.state(optimiser)}
                )
        value, *found = step(model, optimiser, *batch("cnn", i))
        losses.append(value)
        if i == SAVED_AT:
            saved = variables, *found
    return *saved, jnp.stack(losses[SAVED_AT:])
