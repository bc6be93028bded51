"""A token from SmolLM2-135M and Whisper in float32, beside Transformers on PyTorch.

Each side has its own process. A figure is the time for 65 greedy tokens less the time for 1, over
64. So the time for the prompt, or for the sound, is left out.
"""

import functools
import itertools

import equinox as eqx
import numpy as np

import funcnets as fn

from .measure import Row, Timing, example, in_fresh_process, seconds

LLAMA, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
FEW, MANY = 1, 65


def our_llama(prompts):
    llama = example("llama")
    model = llama.load(example("pretrained").find(LLAMA))
    lengths = np.full(len(prompts), prompts.shape[1])
    return lambda n: np.asarray(llama.generate(model, prompts, lengths, -1, n))


def pytorch_llama(prompts):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    model.generation_config.eos_token_id, prompts = None, torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": False}
    return lambda n: model.generate(prompts, max_new_tokens=n, **options)[:, -n:].numpy()


def spectrograms(batch):
    return np.random.default_rng(0).standard_normal((batch, 80, 3000), np.float32)


def our_whisper(prompts):
    model = example("whisper").load(example("pretrained").find(WHISPER))
    audio = eqx.filter_jit(model["encoder"])(spectrograms(len(prompts)).swapaxes(1, 2))

    @eqx.filter_jit
    def decode(decoder, audio, n):
        def step(carry, _):
            logits, caches = decoder(*carry)
            return (tokens := logits.argmax(-1), caches), tokens[:, 0]

        return fn.scan(step, (prompts[:, :1], decoder.start(audio)), np.arange(n))[1].T

    return lambda n: np.asarray(decode(model["decoder"], audio, n))


def pytorch_whisper(prompts):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    audio = model.model.encoder(torch.tensor(spectrograms(len(prompts))))

    def decode(n):
        tokens, cache = [torch.tensor(prompts[:, :1])], None
        for _ in range(n):
            out = model(encoder_outputs=audio, decoder_input_ids=tokens[-1], cache=cache)
            tokens, cache = [*tokens, out.logits.argmax(-1)], out.cache
        return torch.cat(tokens[1:], 1).numpy()

    return decode


MODELS = {
    "SmolLM2-135M": {"funcnets": our_llama, "PyTorch": pytorch_llama},
    "Whisper tiny": {"funcnets": our_whisper, "PyTorch": pytorch_whisper},
}


def sample(model, name, batch):
    generate = MODELS[model][name](np.random.default_rng(0).integers(100, 5000, (batch, 32)))
    _, tokens = generate(FEW), generate(MANY)
    few, many = (seconds(lambda n=n: generate(n)) for n in (FEW, MANY))
    return (many - few) / (MANY - FEW), tokens.tolist()


def rows(repeats):
    for model, batch in itertools.product(MODELS, (1, 8)):
        run = functools.partial(in_fresh_process, sample, model)
        each = lambda name, run=run, n=batch: run(name, n, torch=name == "PyTorch")
        runs = [{name: each(name) for name in MODELS[model]} for _ in range(repeats)]
        assert runs[0]["funcnets"][1] == runs[0]["PyTorch"][1]
        timings = {name: Timing.of([run[name][0] for run in runs]) for name in runs[0]}
        yield Row(f"{model}, one token, batch {batch}", timings)
