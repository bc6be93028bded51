"""What each fast path buys: the same work with it, and with it switched off."""

import contextlib
import functools
import math
from unittest import mock

import jax

import funcnets as fn
from funcnets.engine import _engine, _execute
from funcnets.nn import _cells, _conv, _convolve, _linear
from funcnets.nn.attend import _decoding, _kernels
from funcnets.tracing import _shared_weights

from . import decode
from .measure import Row, Timing, in_fresh_process, largest_program, normal, warm
from .models import blocks, language
from .models.peers import our_step
from .residual import stepper


def block_step(name):
    model, depth, shape, dtype = (blocks.WORK | blocks.RECURRENT)[name]
    x = normal(0, *shape).astype(dtype)
    return stepper(our_step, blocks.in_funcnets(*model, depth, dtype), [x])


def decoding():
    functions, weights = decode.contenders(1)
    tokens = normal(0, 256, 1, 1, decode.WIDTH)
    return functools.partial(jax.jit(functions["funcnets"]), weights, tokens)


def many_words():
    with mock.patch.dict(language.CONFIG, vocab_size=32_000):
        return language.step_of("funcnets", 8, 256)


def refinement(max_steps):
    """The gradient of one MLP of 512 x 2,048 that is applied 32 times, at batch 4."""
    weights, x = (normal(0, 512, 2048) / 23, normal(1, 2048, 512) / 512), normal(2, 4, 512)

    def loss(weights, n):
        step = lambda h: h + jax.nn.gelu(h @ weights[0]) @ weights[1]
        return fn.repeat(step, x, n if max_steps else 32, max_steps=max_steps).std()

    return functools.partial(jax.jit(jax.grad(loss)), weights, 32)


LLAMA, DECODING = "Llama, 2 x 1,024 tokens", "decoding 256 tokens"
WORDS = "Llama with 32,000 words, 8 x 256 tokens"
REPEAT, WHILE = "one MLP, 32 times", "one MLP, a traced number of times"
BUILDERS = {
    LLAMA: lambda: language.step_of("funcnets", 2, 1024),
    WORDS: many_words,
    DECODING: decoding,
    REPEAT: lambda: refinement(None),
    WHILE: lambda: refinement(100),
}
unsplit = lambda cell: (lambda x: x, cell)
never = lambda *_: False
unpatched = lambda steps, _: ([step.program for step in steps], {})
last_way = lambda _, ways, arrays, settings: ways[-1](*arrays)
# name: (the work, and the module, name and value that switch it off)
MECHANISMS = {
    "attention in tiles": (LLAMA, _kernels, "suits_tiles", never),
    "recomputing cheap arithmetic": (LLAMA, _execute, "by_default", never),
    "a shared matrix's gradient after the loop": (
        "2 LSTM layers of 650",
        _shared_weights,
        "FEWEST_STEPS",
        math.inf,
    ),
    "a shared matrix's gradient after the loop, in `repeat`": (
        REPEAT,
        _shared_weights,
        "FEWEST_STEPS",
        math.inf,
    ),
    "the same in a while loop": (WHILE, _shared_weights, "FEWEST_STEPS", math.inf),
    "projecting the inputs first": ("3 LSTM layers of 256", _cells.LSTMCell, "_split", unsplit),
    "storing the gates' sums": ("3 GRU layers of 256", _cells, "_kept", lambda x: x),
    "`Linear` on flattened inputs": (
        WORDS,
        _linear,
        "is_on_one_device",
        never,
    ),
    "convolutions in plain form": ("convolutions, large", _conv, "convolve", _convolve._plain),
    "writing only a cache's new positions": (DECODING, _engine, "find_patches", unpatched),
    "reading only a cache's filled part": (DECODING, _decoding, "by_shortcut", last_way),
}


def compiled(name, is_on):
    work, *switch = MECHANISMS[name]
    with contextlib.nullcontext() if is_on else mock.patch.object(*switch):
        call = BUILDERS.get(work, functools.partial(block_step, work))()
        jax.block_until_ready([call(), call()])
    return call


def peak(name, is_on):
    _alive = compiled(name, is_on)
    return largest_program()["peak"]


def rows(repeats):
    sides = {"funcnets": True, "switched off": False}
    for name, (work, *_) in MECHANISMS.items():
        calls = {side: compiled(name, is_on) for side, is_on in sides.items()}
        yield Row(f"{name}: {work}", warm(calls, repeats))
        if work in (LLAMA, WORDS):
            peaks = {k: Timing(in_fresh_process(peak, name, on), 0) for k, on in sides.items()}
            yield Row(f"{name}: peak memory", peaks, "B")
