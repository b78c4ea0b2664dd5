"""CUTLASS-style tiled Triton kernels for PyTorch.

Names load on first use, so that `triton_tiles.lanes` and `triton_tiles.layouts` need neither torch nor Triton.
"""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from .integrations import import_hook, wrappers
from .stored.folders import offer_quantized_folders
from .stored.modules import offer_moved_modules

if TYPE_CHECKING:
    from . import epilogues as epilogues
    from . import lanes as lanes
    from . import language as language
    from . import layouts as layouts
    from . import nn as nn
    from .epilogues.decorator import epilogue as epilogue
    from .epilogues.ir.program import EpilogueError as EpilogueError
    from .inspection import explain as explain
    from .ops.copy.api import copy as copy
    from .ops.copy.packing import Packed as Packed
    from .ops.copy.packing import pack as pack
    from .ops.copy.packing import unpack as unpack
    from .ops.depthwise.api import depthwise_conv1d as depthwise_conv1d
    from .ops.depthwise.api import depthwise_conv2d as depthwise_conv2d
    from .ops.launch.api import launch as launch
    from .ops.loss.api import linear_cross_entropy as linear_cross_entropy
    from .ops.loss.log_probs import linear_log_probs as linear_log_probs
    from .ops.product.addmm import addmm as addmm
    from .ops.product.api import grouped_mm as grouped_mm
    from .ops.product.api import linear as linear
    from .ops.product.api import matmul as matmul
    from .ops.quantized.rounding import quantize as quantize
    from .ops.quantized.tensor import Quantized as Quantized
    from .tuning.tuner import autotune as autotune

_HOMES = {
    "EpilogueError": "epilogues.ir.program",
    "Packed": "ops.copy.packing",
    "Quantized": "ops.quantized.tensor",
    "addmm": "ops.product.addmm",
    "autotune": "tuning.tuner",
    "copy": "ops.copy",
    "depthwise_conv1d": "ops.depthwise",
    "depthwise_conv2d": "ops.depthwise",
    "epilogue": "epilogues.decorator",
    "explain": "inspection",
    "grouped_mm": "ops.product.api",
    "launch": "ops.launch.api",
    "linear": "ops.product.api",
    "linear_cross_entropy": "ops.loss",
    "linear_log_probs": "ops.loss",
    "matmul": "ops.product.api",
    "pack": "ops.copy.packing",
    "quantize": "ops.quantized.rounding",
    "unpack": "ops.copy.packing",
}
__all__ = ["epilogues", "lanes", "language", "layouts", "nn", *_HOMES]


def _experts_forward(*args: Any, **kwargs: Any) -> Any:
    from . import nn  # noqa: F401 - first, since it imports the next module, which imports a part of it
    from .integrations.experts import experts_forward

    return experts_forward(*args, **kwargs)


def _offer_experts(module: Any) -> None:
    if hasattr(module, "ExpertsInterface"):
        module.ExpertsInterface.register(import_hook.NAME, _experts_forward)


def _offer_quantizer(module: Any) -> None:
    # Whoever imports a release of transformers that has changed its registry may have no use for our quantizer.
    with contextlib.suppress(AttributeError):
        from .integrations.quantizer import register

        offer_quantized_folders(module)
        register(module)


offer_moved_modules()
import_hook.when_imported(import_hook.EXPERTS_MODULE, _offer_experts)
import_hook.when_imported(import_hook.QUANTIZERS_MODULE, _offer_quantizer)
wrappers.wrap_when_imported()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module("." + _HOMES.get(name, name), __name__)
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
