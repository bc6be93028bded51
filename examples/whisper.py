"""Whisper transcribes a WAV file. Its decoder projects the audio's keys and values only once."""

import argparse
import functools

import decoding
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import scipy.io.wavfile
import scipy.signal

import funcnets as fn

RULES = {
    "": "model",
    "positions": "embed_positions",
    "tokens": "embed_tokens",
    "norm": "layer_norm",
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value")},
    "out": "out_proj",
    "kernel": ("weight", np.transpose),
    "embedding": "weight",
    "scale": "weight",
}
gelu = functools.partial(jax.nn.gelu, approximate=False)
norm = functools.partial(fn.nn.LayerNorm, epsilon=1e-5)


def attention(heads, width, key):
    layer = fn.nn.MultiHeadAttention(heads, width, key=key)
    return eqx.tree_at(lambda layer: layer.key.bias, layer, None)


class Block(eqx.Module):
    attention_norm: fn.nn.LayerNorm
    attention: fn.nn.MultiHeadAttention
    cross_norm: fn.nn.LayerNorm | None
    cross: fn.nn.MultiHeadAttention | None
    mlp_norm: fn.nn.LayerNorm
    fc1: fn.nn.Linear
    fc2: fn.nn.Linear

    def __init__(self, config, side, key):
        width, heads = config["d_model"], config[f"{side}_attention_heads"]
        keys = jax.random.split(key, 4)
        self.attention_norm, self.attention = norm(width), attention(heads, width, keys[0])
        self.cross_norm = norm(width) if side == "decoder" else None
        self.cross = attention(heads, width, keys[1]) if side == "decoder" else None
        self.mlp_norm = norm(width)
        self.fc1 = fn.nn.Linear(width, config[f"{side}_ffn_dim"], key=keys[2])
        self.fc2 = fn.nn.Linear(config[f"{side}_ffn_dim"], width, key=keys[3])

    def __call__(self, x, caches=None):
        if self.cross is None:
            return self.mlp(x + self.attention(self.attention_norm(x)))
        y, own = self.attention(self.attention_norm(x), caches[0])
        z, audio = self.cross(self.cross_norm(x + y), caches[1])
        return self.mlp(x + y + z), (own, audio)

    def mlp(self, x):
        return x + self.fc2(gelu(self.fc1(self.mlp_norm(x))))


class Encoder(eqx.Module):
    conv1: fn.nn.Conv
    conv2: fn.nn.Conv
    positions: fn.nn.Embed
    layers: fn.Stack
    norm: fn.nn.LayerNorm

    def __init__(self, config, key):
        width, keys = config["d_model"], jax.random.split(key, 4)
        self.conv1 = fn.nn.Conv(config["num_mel_bins"], width, 3, padding=1, key=keys[0])
        self.conv2 = fn.nn.Conv(width, width, 3, 2, padding=1, key=keys[1])
        self.positions = fn.nn.Embed(config["max_source_positions"], width, key=keys[2])
        make = functools.partial(Block, config, "encoder")
        self.layers, self.norm = fn.Stack(make, config["encoder_layers"], key=keys[3]), norm(width)

    def __call__(self, spectrogram):
        x = gelu(self.conv2(gelu(self.conv1(spectrogram))))
        return self.norm(self.layers(x + self.positions.embedding[None]))


class Decoder(eqx.Module):
    tokens: fn.nn.Embed
    positions: fn.nn.Embed
    layers: fn.Stack
    norm: fn.nn.LayerNorm

    def __init__(self, config, key):
        width, keys = config["d_model"], jax.random.split(key, 3)
        self.tokens = fn.nn.Embed(config["vocab_size"], width, key=keys[0])
        self.positions = fn.nn.Embed(config["max_target_positions"], width, key=keys[1])
        make = functools.partial(Block, config, "decoder")
        self.layers, self.norm = fn.Stack(make, config["decoder_layers"], key=keys[2]), norm(width)

    def start(self, audio):
        shape = len(audio), *self.positions.embedding.shape
        caches = lambda b: (b.attention.init_cache(shape), b.cross.init_cross_cache(audio))
        return self.layers.map(caches)

    def __call__(self, tokens, caches):
        """The logits after each of `(batch, length)` further tokens, and the caches."""
        positions = caches[0][0].index + jnp.arange(tokens.shape[1])
        x, caches = self.layers.thread(
            self.tokens(tokens) + self.positions(positions[None]), caches
        )
        return self.tokens.attend(self.norm(x)), caches


def load(folder):
    config, key = pretrained.configuration(folder, "whisper"), jax.random.key(0)
    make = lambda: {"encoder": Encoder(config, key), "decoder": Decoder(config, key)}
    return fn.port(jax.eval_shape(make), folder, RULES)


@eqx.filter_jit
def transcribe(model, spectrograms, prompt, options):
    """The likeliest tokens for each. `options` are the model's `generation_config.json`."""
    decoder = model["decoder"]
    without = lambda name, logits: logits.at[:, np.array(options[name], int)].set(-jnp.inf)

    def feed(tokens, caches):
        logits, caches = decoder(tokens.reshape(len(tokens), -1), caches)
        return without("suppress_tokens", logits[:, -1]), caches

    caches = decoder.start(model["encoder"](spectrograms))
    logits, caches = feed(jnp.tile(prompt, (len(spectrograms), 1)), caches)
    logits, limit = without("begin_suppress_tokens", logits), caches[0][0].max_length - len(prompt)
    return decoding.until_end(feed, logits, caches, options["eos_token_id"], limit)


def prompt_for(options, language):
    start, untimed = options["decoder_start_token_id"], options["no_timestamps_token_id"]
    if not options["is_multilingual"]:
        return np.array([start, untimed])
    if (spoken := options["lang_to_id"].get(f"<|{language}|>")) is None:
        raise ValueError(f"The model knows no language {language!r}. Give a code such as 'en'.")
    return np.array([start, spoken, options["task_to_id"]["transcribe"], untimed])


def read_sound(path, rate):
    """One channel, from -1 to 1, at this many samples a second."""
    own_rate, samples = scipy.io.wavfile.read(path)
    if np.issubdtype(samples.dtype, np.integer):
        lowest, highest = np.iinfo(samples.dtype).min, np.iinfo(samples.dtype).max + 1
        samples = np.interp(samples, (lowest, highest), (-1, 1))
    return scipy.signal.resample_poly(
        samples.mean(1) if samples.ndim > 1 else samples, rate, own_rate
    )


def mel_filters(n, bins, rate):
    """Triangles of equal area, evenly spaced up to 1 kHz and in even ratios above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, n + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    triangle = lambda at: np.interp(np.linspace(0, rate / 2, bins), at, (0, 2 / (at[2] - at[0]), 0))
    return np.stack([triangle(edges[i : i + 3]) for i in range(n)], 1)


def spectrograms_of(path, options):
    """One for each 30 seconds. `options` are the model's `preprocessor_config.json`."""
    rate, size, hop, n = (options[x] for x in ("sampling_rate", "n_fft", "hop_length", "n_samples"))
    sound = read_sound(path, rate)
    parts = np.pad(sound, (0, -len(sound) % n)).reshape(-1, n)
    parts = parts[abs(parts).max(1) > 1e-3]  # Whisper makes up words for silence
    parts = np.pad(parts, ((0, 0), (size // 2, size // 2)), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(parts, size, -1)[:, :-1:hop]
    power = abs(np.fft.rfft(frames * scipy.signal.get_window("hann", size))) ** 2
    filters = mel_filters(options["feature_size"], power.shape[-1], rate)
    levels = np.log10(np.maximum(power @ filters, 1e-10))
    levels = np.maximum(levels, levels.max((1, 2), keepdims=True) - 8)
    return np.float32(levels / 4 + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", help="a WAV file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hub name or a folder")
    parser.add_argument("--language", default="en")
    args = parser.parse_args()
    model = load(folder := pretrained.find(args.model))
    options = pretrained.settings(folder, "generation_config")
    spectrograms = spectrograms_of(args.sound, pretrained.settings(folder, "preprocessor_config"))
    prompt = prompt_for(options, args.language)
    for spectrogram in spectrograms:
        tokens = transcribe(model, spectrogram[None], prompt, options)
        print(decoding.texts(pretrained.tokenizer_in(folder), tokens)[0].strip())


if __name__ == "__main__":
    main()
