"""What the tracer takes as one linear layer: ours, transformers' `Conv1D` or a quantised one, perhaps under LoRA."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.layers import Conv1D, Linear
from ..nn.quantized_layer import QuantizedLayer
from ..nn.subclasses import as_shipped, type_name
from ..ops.common.arguments import OPERAND_TYPES
from ..ops.fp8.recipe import recipe_of
from .graph import LinearCall
from .stand_ins import class_of, real, refuse
from .tape import TapeCall, call_layer
from .tensors import TracedTensor
from .watching import Watcher

_LORA = "peft.tuners.lora.layer.Linear"


class Lora(NamedTuple):
    down: Any
    up: Any
    scale: float
    dropout: float


class LinearParts(NamedTuple):
    """Modules are stand-ins."""

    base: Any
    lora: Lora | None = None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, Linear | Conv1D | QuantizedLayer) or type_name(type(module)) == _LORA


def parts_of(watcher: Watcher, module: Any) -> LinearParts | None:
    """None unless calling the module comes to just these parts. It is a stand-in, so all that is read is guarded."""
    if type_name(class_of(module)) != _LORA:
        return LinearParts(module) if _is_plain_layer(watcher, module) else None
    is_as_shipped = watcher.attributes.member(class_of(module), "forward") is as_shipped(class_of(module))
    if not (is_as_shipped and _is_plain_layer(watcher, base := module._modules["base_layer"])):
        return None
    if module.disable_adapters or module.merged:
        return None if module.disable_adapters and module.merged else LinearParts(base)  # the call would unmerge it
    downs, ups, dropouts = (module._modules[name]._modules for name in ("lora_A", "lora_B", "lora_dropout"))
    names = [name for name in module.active_adapters if downs.get(name) is not None]
    if len(names) != 1 or names[0] in module.lora_variant:
        return None if names else LinearParts(base)
    down, up, dropout, scale = downs[names[0]], ups[names[0]], dropouts[names[0]], module.scaling[names[0]]
    if not (_is_matrix(watcher, down) and _is_matrix(watcher, up) and type(scale) in (int, float)):
        return None
    if class_of(dropout) not in (nn.Identity, nn.Dropout) or not watcher.only_calls_forward(real(dropout)):
        return None
    rate = dropout.p if class_of(dropout) is nn.Dropout and dropout.training else 0.0
    return LinearParts(base, Lora(down, up, scale, rate))


def _is_plain_layer(watcher: Watcher, module: Any) -> bool:
    """A wrapper such as LoRA, a parametrization and FSDP each give the child another type."""
    kind = class_of(module)
    if kind is not Linear and kind.__bases__[0] not in (Conv1D, QuantizedLayer):
        return False
    watcher.attributes.member(kind, "forward")
    is_as_shipped = as_shipped(Linear if kind is Linear else kind.__bases__[0]) is kind.forward  # type: ignore[attr-defined]
    return is_as_shipped and watcher.only_calls_forward(real(module)) and not module._is_patched()


def _is_matrix(watcher: Watcher, module: Any) -> bool:
    """An adapter that is added after `convert` is torch's own layer."""
    if class_of(module) not in (Linear, nn.Linear) or watcher.watch(Linear._is_patched)(module):
        return False
    return watcher.only_calls_forward(real(module)) and module._parameters["bias"] is None


def multiply(tracer: Any, module: Any, x: TracedTensor) -> TracedTensor:
    if (parts := parts_of(tracer.watcher, module)) is None:
        refuse("calls a linear layer that has a hook, a patch, or an adapter that is not plain LoRA", "Remove that")
    base, lora = parts
    is_quantized, is_transposed = isinstance(real(base), QuantizedLayer), isinstance(real(base), Conv1D)
    stored = real(base)._held["weight"].names if is_quantized else ("weight",)
    names = dict(zip(("weight", "scales", "zero_points"), stored, strict=False))
    tensors = {name: getattr(base, attribute) for name, attribute in (names | {"bias": "bias"}).items()}
    if lora:
        tensors |= {"down": lora.down._parameters["weight"], "up": lora.up._parameters["weight"]}
    results = {name: real(y) for name, y in tensors.items() if y is not None}
    held = real(base._held["weight"]) if is_quantized else None
    storage = real(base)._stored("weight")._storage if is_quantized else None

    def compute() -> Tensor:
        fakes, rows = {name: tracer.tape.value(y) for name, y in results.items()}, tracer.fake(x)
        weight = fakes["weight"].t() if is_transposed else fakes["weight"]
        weight = weight.new_empty(held.shape, dtype=rows.dtype) if held else weight
        floats = [weight, *(y for name, y in fakes.items() if name not in names)]
        if any(y.dtype not in OPERAND_TYPES or y.device != rows.device for y in floats):
            refuse("calls a linear layer whose parameters do not suit its input")
        return F.linear(rows, weight, fakes.get("bias"))

    linear = LinearCall(results, is_transposed, storage, *(lora[2:] if lora else ()))
    linear = linear._replace(recipe=recipe_of(base))
    return tracer.tensor(
        tracer.add(TapeCall(call_layer, (tracer.passed(x), tracer.passed(module)), {}, linear), compute)
    )
