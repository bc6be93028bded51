"""Writes reference.json from the Transformers implementations. Needs `torch` and `transformers`."""

import json
import pathlib

import numpy as np
import scipy.io.wavfile
import scipy.signal

TOKENS = [464, 1266, 835, 284, 2193, 257, 3303, 318]  # "The best way to learn a language is"
GPT2_COLUMNS, RESNET_COLUMNS = slice(0, None, 5000), slice(0, None, 25)
LLAMA_COLUMNS = WHISPER_COLUMNS = slice(0, None, 5000)
QUESTIONS = [
    "What is the capital of France?",
    "Hi",
    "Write one short sentence about the sea, please.",
]
# Made by: espeak-ng -v en-us -s 130 -w speech.wav "Thank you very much, and good morning."
SPEECH = pathlib.Path(__file__).with_name("speech.wav")


def images():
    """Two smooth patterns of shape (224, 224, 3)."""
    batch, row, column, channel = np.indices((2, 224, 224, 3))
    return np.sin(row / (7 + batch) + channel) * np.cos(column / 11 + batch * channel)


def chats(torch, transformers, rounded):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    template = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = [template(x, add_generation_prompt=True, return_tensors="pt") for x in chats]
    answer = lambda x: model.generate(**x, max_new_tokens=40, do_sample=False)[0].tolist()
    return {
        "llama_prompts": [x["input_ids"][0].tolist() for x in prompts],
        "llama_logits": rounded(model(**prompts[0]).logits[0, ::4, LLAMA_COLUMNS]),
        "llama_greedy": [answer(x)[x["input_ids"].shape[1] :] for x in prompts],
    }


def speech(torch, transformers, rounded):
    name, (rate, samples) = "openai/whisper-tiny", scipy.io.wavfile.read(SPEECH)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    sound = scipy.signal.resample_poly(samples / 2**15, 16_000, rate)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe")[0].tolist()
    given = torch.tensor([[50258, 50259, 50359, 50363, *tokens]])
    logits = model(features, decoder_input_ids=given).logits
    return {"whisper_logits": rounded(logits[0, :, WHISPER_COLUMNS]), "whisper_greedy": tokens}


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
        **chats(torch, transformers, rounded),
        **speech(torch, transformers, rounded),
    }
    lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in reference.items())
    pathlib.Path(__file__).with_name("reference.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
