"""Writes reference.json from the Transformers implementations. Needs `torch` and `transformers`."""

import json
import pathlib

import numpy as np

TOKENS = [464, 1266, 835, 284, 2193, 257, 3303, 318]  # "The best way to learn a language is"
GPT2_COLUMNS, RESNET_COLUMNS = slice(0, None, 5000), slice(0, None, 25)


def images():
    """Two smooth patterns of shape (224, 224, 3)."""
    batch, row, column, channel = np.indices((2, 224, 224, 3))
    return np.sin(row / (7 + batch) + channel) * np.cos(column / 11 + batch * channel)


def main():
    import torch
    import transformers

    torch.set_grad_enabled(False)
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    prompt = torch.tensor([TOKENS])
    pixels = torch.tensor(images(), dtype=torch.float32).permute(0, 3, 1, 2)
    rounded = lambda logits: logits.double().numpy().round(5).tolist()
    reference = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "gpt2_logits": rounded(gpt2(prompt).logits[0, :, GPT2_COLUMNS]),
        "gpt2_greedy": gpt2.generate(prompt, max_new_tokens=16, do_sample=False)[0, 8:].tolist(),
        "resnet_logits": rounded(resnet(pixels).logits[:, RESNET_COLUMNS]),
    }
    lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in reference.items())
    pathlib.Path(__file__).with_name("reference.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
