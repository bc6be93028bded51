"""Training steps of whole models, beside Flax Linen, Flax NNX and PyTorch."""
