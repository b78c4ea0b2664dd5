"""Tools that show what a call launches, and that run a lane model as a real kernel."""

from .explanation import explain
from .tile_copy import TileCopy, gluon_layout

__all__ = ["TileCopy", "explain", "gluon_layout"]
