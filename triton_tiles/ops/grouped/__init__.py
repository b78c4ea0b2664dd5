"""Grouped products, and the expert layer."""
