"""The PyTorch peers. As a script, it takes a step for each line that it reads, and prints the loss.

They run eagerly, with PyTorch's own kernels for attention and recurrent layers, and fused AdamW.
"""

import json
import sys

import numpy as np
import torch


def llama(config, arrays):
    import transformers

    tokens = arrays.pop("tokens").long()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, use_cache=False))
    model.load_state_dict({name: arrays[name] for name in model.state_dict()})

    def loss():
        logits = model(tokens[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return model, loss


def recurrent(settings, arrays):
    x, is_lstm = arrays["x"], "rnn.cell.hi.bias" in arrays

    def layer(i):
        own = lambda name: arrays[f"rnn.cell.{name}"][i]
        gates = lambda name: torch.cat([own(name.format(gate)) for gate in "ifgo"], -1)
        rnn = (torch.nn.LSTM if is_lstm else torch.nn.GRU)(x.shape[-1], x.shape[-1])
        if is_lstm:
            weights = gates("i{}.kernel").T, gates("h{}.kernel").T, gates("h{}.bias")
        else:
            weights = own("dense_i.kernel").T, own("dense_h.kernel").T, own("dense_i.bias")
        values = *weights, 0 * weights[-1]
        rnn.load_state_dict(dict(zip(rnn.state_dict(), values, strict=True)))
        rnn.bias_hh_l0.requires_grad_(False)  # Flax's cells have one bias
        return rnn

    model = torch.nn.ModuleList(map(layer, range(settings["depth"])))

    def loss():
        h = x.transpose(0, 1).contiguous()
        for rnn in model:
            h = h + rnn(h)[0]
        return ((h.transpose(0, 1) - x.flip(0)) ** 2).mean()

    return model, loss


def main(name, settings, path):
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    arrays = {name: torch.tensor(x) for name, x in np.load(path).items()}
    model, loss = {"llama": llama, "recurrent": recurrent}[name](json.loads(settings), arrays)
    trained = [x for x in model.parameters() if x.requires_grad]
    groups = [
        {"params": [x for x in trained if x.ndim > 1], "weight_decay": 1e-4},
        {"params": [x for x in trained if x.ndim <= 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, 1e-3, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimiser, 0.1, total_iters=100)
    print("ready", flush=True)
    for _ in sys.stdin:
        optimiser.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        warm_up.step()
        print(value.item(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
