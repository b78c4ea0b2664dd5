"""Whether a block may skip calling a child module and read its parameters: only if nobody could tell."""

from typing import Any

from torch import Tensor, nn

from ..ops.common.torch_private import has_hooks
from .fusion import Layer
from .layers import Conv1D, Linear
from .quantized_layer import QuantizedLayer


def has_own_forward(module: nn.Module) -> bool:
    """Accelerate's offloading, for one, sets `forward` on the instance."""
    return "forward" in module.__dict__


def is_watched(module: nn.Module) -> bool:
    return has_hooks(module) or has_own_forward(module)


def is_plain_layer(module: Any) -> bool:
    """A wrapper such as LoRA, a parametrization and FSDP each give the child another type."""
    is_ours = type(module) is Linear or type(module).__bases__[0] in (Conv1D, QuantizedLayer)
    return is_ours and not is_watched(module) and not module._is_patched()


def as_layer(module: Any) -> Layer | None:
    if isinstance(module, QuantizedLayer) or not is_plain_layer(module):
        return None
    if not isinstance(weight := module.weight, Tensor):  # a proxy under torch.fx
        return None
    return Layer(weight if type(module) is Linear else weight.t(), module.bias)


def as_gated_layers(block: Any) -> tuple[tuple[Layer, Layer], Layer] | None:
    gate, up, down = as_layer(block.gate_proj), as_layer(block.up_proj), as_layer(block.down_proj)
    if gate is None or up is None or down is None or (gate.bias is None) != (up.bias is None):
        return None
    return (gate, up), down


def does_nothing(module: nn.Module) -> bool:
    idle = type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.training and module.p))
    return idle and not is_watched(module)
