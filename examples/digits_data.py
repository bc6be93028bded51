"""The 1,797 8x8 digits that ship with scikit-learn (E. Alpaydin and C. Kaynak, UCI repository)."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """`(images, labels)` for training, and a fifth of them held out. Pixels are from 0 to 1."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    split = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    return split[::2], split[1::2]


def batches(data, steps, size=64):
    random = np.random.default_rng(0)
    for _ in range(steps):
        rows = random.choice(len(data[0]), size, replace=False)
        yield data[0][rows], data[1][rows]


def accuracy(model, data):
    images, labels = data
    return float((model(images).argmax(axis=-1) == labels).mean())
