"""The loss of a language model, fused with its last linear layer."""

from .api import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
