"""Grouped products, and the expert layer."""

from . import api, experts  # noqa: F401 - importing them registers the ops
