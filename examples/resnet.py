"""ResNet-50 as one list of layers, whose stages `fn.roll` finds."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import funcnets as fn


def conv_norm(n_in, n_out, size, stride, key):
    conv = fn.nn.Conv(n_in, n_out, (size, size), stride, padding=size // 2, use_bias=False, key=key)
    return conv, fn.nn.BatchNorm(n_out, momentum=0.9)


class Bottleneck(eqx.Module):
    branch: fn.nn.Sequential
    shortcut: fn.nn.Sequential | None

    def __init__(self, n_in, n_out, stride, key):
        keys, n = jax.random.split(key, 4), n_out // 4
        self.branch = fn.nn.Sequential(
            *conv_norm(n_in, n, 1, 1, keys[0]),
            jax.nn.relu,
            *conv_norm(n, n, 3, stride, keys[1]),
            jax.nn.relu,
            *conv_norm(n, n_out, 1, 1, keys[2]),
        )
        projects = (n_in, stride) != (n_out, 1)
        self.shortcut = (
            fn.nn.Sequential(*conv_norm(n_in, n_out, 1, stride, keys[3])) if projects else None
        )

    def __call__(self, x):
        y, branch = self.branch(x)
        x, shortcut = (x, None) if self.shortcut is None else self.shortcut(x)
        parts = lambda block: (block.branch, block.shortcut)
        return jax.nn.relu(x + y), eqx.tree_at(
            parts, self, (branch, shortcut), is_leaf=lambda x: x is None
        )


def pool(x):
    return fn.nn.max_pool(x, (3, 3), strides=2, padding=1)


def average(x):
    return x.mean((-3, -2))


def layers(config, key):
    keys, width = iter(jax.random.split(key, 2 + sum(config["depths"]))), config["embedding_size"]
    out = [*conv_norm(3, width, 7, 2, next(keys)), jax.nn.relu, pool]
    for stage, (depth, n_out) in enumerate(
        zip(config["depths"], config["hidden_sizes"], strict=True)
    ):
        for i in range(depth):
            out.append(Bottleneck(width, n_out, 2 if stage > 0 and i == 0 else 1, next(keys)))
            width = n_out
    return [*out, average, fn.nn.Linear(width, len(config["id2label"]), key=next(keys))]


def rules(depths):
    """Our list is flat, and theirs has stages. PyTorch's kernels are (out, in, height, width)."""
    places = [f"stages.{stage}.layers.{i}" for stage, n in enumerate(depths) for i in range(n)]
    unit = lambda i: "normalization" if i % 3 else "convolution"
    head = str(5 + len(places))
    return {
        "layers": "",
        **{f"layers.{i}": f"resnet.embedder.embedder.{unit(i)}" for i in range(2)},
        **{f"layers.{4 + i}": f"resnet.encoder.{place}" for i, place in enumerate(places)},
        "branch": "",
        "branch.layers.*": lambda i: f"layer.{i // 3}.{unit(i)}",
        "shortcut.layers.*": unit,
        "kernel": ("weight", lambda x: x.transpose(2, 3, 1, 0)),
        "scale": "weight",
        **{name: f"running_{name}" for name in ("mean", "var")},
        f"layers.{head}": "classifier.1",
        f"layers.{head}.kernel": ("weight", np.transpose),
    }


def load(folder):
    """The model, in inference mode, and its labels. `model.update(images)[0]` gives logits."""
    config = pretrained.configuration(folder, "resnet")
    if (
        config["layer_type"] != "bottleneck"
        or config.get("downsample_in_bottleneck")
        or config["downsample_in_first_stage"]
    ):
        raise ValueError(f"{folder} is not laid out like ResNet-50, -101 or -152.")
    like = {"layers": eqx.filter_eval_shape(layers, config, jax.random.key(0))}
    model = fn.port(like, folder, rules(config["depths"]), ignore="*.num_batches_tracked")["layers"]
    return eqx.nn.inference_mode(fn.roll(model)), config["id2label"]


def prepare(image):
    """The central 224 x 224 pixels, once the short side is 256, in ImageNet's units."""
    image = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (256, 256))
    pixels = np.asarray(image, np.float32)[16:-16, 16:-16] / 255
    return jnp.asarray((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="default: a photo that ships with scikit-learn")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a Hub name or a folder")
    args = parser.parse_args()
    image = (
        Image.open(args.image) if args.image else Image.fromarray(load_sample_image("china.jpg"))
    )
    model, labels = load(pretrained.find(args.model))
    print(model)
    chances = jax.nn.softmax(jax.jit(lambda model, x: model.update(x)[0])(model, prepare(image)))
    for i in chances.argsort(descending=True)[:3].tolist():
        print(f"{chances[i]:6.1%}  {labels[str(i)]}")


if __name__ == "__main__":
    main()
