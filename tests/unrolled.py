"""What a Trainer must equal: plain Optax, on lists of layers and on separate entries."""

import jax
import jax.numpy as jnp
import optax


def train_lists(optimiser, model, loss, batches, trained=None):
    """`trained` is like the model, with False for each array that the optimiser must not see."""
    trained = jax.tree.map(lambda _: True, model) if trained is None else trained
    seen = lambda tree: jax.tree.map(lambda x, on: x if on else None, tree, trained)
    whole = lambda part: jax.tree.map(lambda old, new: old if new is None else new, model, part)
    optimiser = optax.with_extra_args_support(optimiser)

    @jax.jit
    def step(parameters, state, batch):
        value_fn = lambda parameters: loss(whole(parameters), *batch)
        value, grad = jax.value_and_grad(value_fn)(parameters)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        updates, state = optimiser.update(grad, state, parameters, **extra)
        return optax.apply_updates(parameters, updates), state

    parameters = seen(model)
    state = optimiser.init(parameters)
    for batch in batches:
        parameters, state = step(parameters, state, batch)
    return whole(parameters)


def train_parts(optimiser, parts, loss, batches, used, clip=None):
    """Each of the parts has its own state, and is stepped if it is among `used(*batch)`.

    `clip` bounds the norm of all gradients together, before `optimiser` sees them.
    """
    parts = dict(parts)
    states = {name: optimiser.init(part) for name, part in parts.items()}
    update = jax.jit(optimiser.update)
    for batch in batches:
        gradients = jax.grad(loss)(parts, *batch)
        if clip is not None:
            norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradients)))
            gradients = jax.tree.map(lambda g, n=norm: g * clip / jnp.maximum(n, clip), gradients)
        for name in set(used(*batch)):
            updates, states[name] = update(gradients[name], states[name], parts[name])
            parts[name] = optax.apply_updates(parts[name], updates)
    return parts
