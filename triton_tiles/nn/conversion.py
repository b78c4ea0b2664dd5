"""`convert`. A module keeps its identity and all its state, and only its class changes."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..ops.common.arguments import OPERAND_TYPES
from ..ops.depthwise.op import MOST_TAPS
from ..ops.gemm.sharding import any_distributed
from . import foreign
from .children import has_own_forward, type_name
from .layers import DepthwiseConv1d, DepthwiseConv2d, Linear

_Model = TypeVar("_Model", bound=nn.Module)
_REPLACEMENTS: dict[type, type] = {nn.Linear: Linear, nn.Conv1d: DepthwiseConv1d, nn.Conv2d: DepthwiseConv2d}


def convert(model: _Model, *, report: bool = False) -> _Model:
    """Put the model's linear layers, depthwise convolutions and known MLP blocks on our kernels, and return it.

    It works in place, and only on exact types. Parameters, ties, hooks and `state_dict` keys stay as they are.
    With `report`, it prints a line for each module that it converted, and for each like one that it skipped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    outcomes = [(name, module, _convert(module)) for name, module in model.named_modules()]
    for name, module, outcome in outcomes if report else ():
        if outcome:
            unfused = hasattr(module, "_fused_parts") and module._fused_parts() is None  # type: ignore[operator]
            note = "; unfused while its children are as they are" if unfused else ""
            print(f"{name or 'the model'} ({type(module).__name__}): {outcome}{note}")
    return model


def _convert(module: nn.Module) -> str | None:
    """What became of the module, or None if it is nothing like those that we know."""
    kind = type(module)
    if kind in _REPLACEMENTS.values() or kind.__module__ == foreign.__name__:
        return "already converted"
    if kind not in _REPLACEMENTS and type_name(kind) not in foreign.MIXINS:
        known = (base in _REPLACEMENTS or type_name(base) in foreign.MIXINS for base in kind.mro())
        return "skipped, as it is a subclass" if any(known) else None
    if obstacle := _obstacle(module):
        return f"skipped, as {obstacle}"
    module.__class__ = _REPLACEMENTS.get(kind) or foreign.subclass_of(type_name(kind))
    return "converted"


def _obstacle(module: Any) -> str | None:
    if has_own_forward(module):
        return "its forward has been replaced"
    is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d)
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in (nn.Parameter, Tensor) and (is_convolution or not any_distributed([parameter])):
            return f"its {name} is a {type(parameter).__name__}"
        if parameter.dtype not in OPERAND_TYPES or parameter.layout != torch.strided:
            return f"its {name} is {parameter.dtype} in the layout {parameter.layout}"
    if not is_convolution:
        return None
    if module.groups != module.in_channels or module.groups == 1:
        return "it is not depthwise"
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    return f"its filter is over {MOST_TAPS} wide" if max(module.kernel_size) > MOST_TAPS else None
