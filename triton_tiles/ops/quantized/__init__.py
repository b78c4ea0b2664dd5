"""Quantised tensors, and products with them."""
