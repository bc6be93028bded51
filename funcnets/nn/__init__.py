"""Layers with Flax's conventions: kernels are `(in, out)`, and channels come last."""

from ..tree import Statistics
from ._attention import MultiHeadAttention
from ._cells import GRUCell, LSTMCell
from ._conv import Conv, ConvTranspose
from ._dropout import Dropout
from ._embed import Embed
from ._linear import Linear
from ._lora import LoRA, add_lora, merge_lora
from ._norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from ._pool import avg_pool, max_pool
from ._rnn import RNN, Bidirectional
from ._sequential import Sequential
from .attend import CrossCache, KVCache

__all__ = [
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Conv",
    "ConvTranspose",
    "CrossCache",
    "Dropout",
    "Embed",
    "GRUCell",
    "GroupNorm",
    "KVCache",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LoRA",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "Statistics",
    "add_lora",
    "avg_pool",
    "max_pool",
    "merge_lora",
]
