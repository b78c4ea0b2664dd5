"""The torch custom ops, under `torch.ops.triton_tiles`. Importing this is all that loading an exported model needs."""

from . import copy, depthwise, loss  # noqa: F401 - importing them registers the ops
from .experts import op  # noqa: F401
from .product import addmm, api, chunked_backward  # noqa: F401

# isort: split
from ..stored import ops  # noqa: F401 - the ops of earlier releases
