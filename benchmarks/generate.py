"""A token from SmolLM2-135M in float32, beside Transformers on PyTorch, each in its own process.

A figure is the time for 65 greedy tokens less the time for 1, over 64. So the prompt's is left out.
"""

import numpy as np

from .measure import Row, Timing, example, in_fresh_process, seconds

MODEL, FEW, MANY = "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 65


def ours(prompts):
    llama = example("llama")
    model = llama.load(example("pretrained").find(MODEL))
    lengths = np.full(len(prompts), prompts.shape[1])
    return lambda n: np.asarray(llama.generate(model, prompts, lengths, -1, n))


def in_pytorch(prompts):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id, prompts = None, torch.tensor(prompts)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": False}
    return lambda n: model.generate(prompts, max_new_tokens=n, **options)[:, -n:].numpy()


def sample(name, batch):
    prompts = np.random.default_rng(0).integers(100, 5000, (batch, 32))
    generate = (ours if name == "funcnets" else in_pytorch)(prompts)
    _, tokens = generate(FEW), generate(MANY)
    few, many = (seconds(lambda n=n: generate(n)) for n in (FEW, MANY))
    return (many - few) / (MANY - FEW), tokens.tolist()


def rows(repeats):
    for batch in 1, 8:
        run = lambda name, n=batch: in_fresh_process(sample, name, n, torch=name == "PyTorch")
        runs = [{name: run(name) for name in ("funcnets", "PyTorch")} for _ in range(repeats)]
        assert runs[0]["funcnets"][1] == runs[0]["PyTorch"][1]
        timings = {name: Timing.of([run[name][0] for run in runs]) for name in runs[0]}
        yield Row(f"SmolLM2-135M, one token, batch {batch}", timings)
