"""Layout copies: `copy`, `pack` and `unpack`."""

from .api import copy

__all__ = ["copy"]
