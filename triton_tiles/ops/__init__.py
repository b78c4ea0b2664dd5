"""The torch custom ops, under `torch.ops.triton_tiles`. Importing this is all that loading an exported model needs."""

import sys

from . import copy, depthwise, loss  # noqa: F401 - importing them registers the ops
from .copy import packing
from .gemm import addmm, api, chunked_backward  # noqa: F401
from .grouped import api as grouped_api  # noqa: F401
from .grouped import experts  # noqa: F401

# Pickles name the module that defined a public function or class when they were written.
sys.modules.update({f"{__name__}.addmm": addmm, f"{__name__}.matmul": api, f"{__name__}.packing": packing})
