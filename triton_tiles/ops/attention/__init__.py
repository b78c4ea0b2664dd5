"""Attention that a model writes out, for fused blocks. It is not public, and has no custom op."""
