"""`revert`, the inverse of `convert`."""

from typing import Any, TypeVar

from torch import nn

from ..integrations import experts_choice
from ..integrations.dequantizing import dequantize_model
from ..ops.common.torch_private import remove_hooks
from . import layers
from .class_change import change_class
from .quantization import is_converted, weights_of
from .subclasses import Mixin

_Model = TypeVar("_Model", bound=nn.Module)
_TORCHS: dict[type, type] = {layers.DepthwiseConv1d: nn.Conv1d, layers.Conv2d: nn.Conv2d}
_PACKAGE = __name__.partition(".")[0]


def revert(model: _Model) -> _Model:
    """Undo `convert` in place, and return the model. Quantised weights are dequantised.

    Modules that were made as ours, such as a `tt.nn.MLP`, stay ours.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if (isinstance(module, Mixin) or is_converted(module)) and _class_before(module) is type(module):
            raise ValueError(
                f"the class of {name or 'the model'} has been changed since convert, as by fully_shard or a "
                "parametrization, so it cannot be changed back"
            )
    dequantize_model(model)
    experts_choice.choose_earlier(model)
    for module in model.modules():
        attributes = _our_attributes(module)  # while it still has our class
        while (kind := _class_before(module)) is not type(module):
            change_class(module, kind)
        for name in attributes:
            vars(module).pop(name, None)
        remove_hooks(module, lambda hook: getattr(hook, "__module__", "").startswith(f"{_PACKAGE}."))
    return model


def _our_attributes(module: nn.Module) -> list[str]:
    """On any other kind of module these names are someone else's, as `_adapters` is on PEFT's wrappers."""
    of_mixins = ["_traces", "_generation", "_head_name"] if isinstance(module, Mixin) else []
    return ["_is_converted", "_is_in_fp8", *of_mixins, *(["_adapters"] if weights_of(module) else [])]


def _class_before(module: nn.Module) -> Any:
    kind = type(module)
    if kind is layers.Linear and is_converted(module):
        return nn.Linear
    return vars(kind).get("_original", kind) if isinstance(module, Mixin) else _TORCHS.get(kind, kind)
