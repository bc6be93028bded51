"""Generation as one compiled loop, which stops when every example has given an end token."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

import funcnets as fn


class Progress(NamedTuple):
    count: jax.Array
    tokens: jax.Array  # (batch, limit), with -1 where there is none
    ended: jax.Array  # (batch,)
    logits: jax.Array  # (batch, vocabulary), for the next token
    caches: Any


def until_end(feed, logits, caches, ends, limit, temperature=0.0, key=None):
    """Up to `limit` tokens for each example. `feed(token, caches)` gives `(logits, caches)`."""

    def step(now, key=None):
        logits = eqx.error_if(now.logits, jnp.isnan(now.logits), "A token is out of range.")
        if temperature:
            token = jax.random.categorical(key, logits / temperature)
        else:
            token = logits.argmax(-1)
        ended = now.ended | jnp.isin(token, jnp.array(ends))
        tokens = now.tokens.at[:, now.count].set(jnp.where(ended, -1, token))
        return Progress(now.count + 1, tokens, ended, *feed(token, now.caches))

    tokens, ended = jnp.full((len(logits), limit), -1), jnp.zeros(len(logits), bool)
    start = Progress(jnp.int32(0), tokens, ended, logits, caches)
    going = lambda now: ~now.ended.all()
    return fn.while_loop(going, step, start, max_steps=limit, key=key, throw=False).value.tokens


def texts(tokenizer, tokens):
    return [tokenizer.decode([token for token in row if token >= 0]) for row in tokens.tolist()]
