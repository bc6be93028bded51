"""Layers with Flax's conventions: kernels are `(in, out)`, and any leading axes are batch axes."""

from ._dropout import Dropout
from ._embed import Embed
from ._linear import Linear
from ._norm import LayerNorm

__all__ = ["Dropout", "Embed", "LayerNorm", "Linear"]
