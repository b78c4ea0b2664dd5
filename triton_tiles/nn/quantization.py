"""Quantises a model's linear layers one by one, and tells transformers how to load them again."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._transformers import NAME
from ..ops.quantized.rounding import quantize
from ..ops.quantized.storage import BLOCK_STEP, check_format
from ..ops.quantized.tensor import check_block
from . import layers
from .children import has_own_forward
from .quantized_layer import QuantizedLayer
from .report import Outcome, is_bypassed
from .subclasses import subclass_of

_BLOCKS = {"fp8": (128, 128), "int4": (1, 128), "mxfp4": (1, 32)}


def checked_choice(model: nn.Module, choice: Any) -> tuple[str, tuple[int, ...]]:
    """The format and the block that `convert`'s argument asks for."""
    format, block = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, None)
    check_format(format)
    check_block(block := _BLOCKS[format] if block is None else block)
    if block[1] % BLOCK_STEP:
        raise ValueError(f"block is {block}; its columns must be a multiple of {BLOCK_STEP}")
    earlier = {x._quantization[:2] for x in model.modules() if isinstance(x, QuantizedLayer)} - {(format, tuple(block))}
    if earlier or _stored_config(model).get("quant_method", NAME) != NAME:
        raise ValueError(f"the model is already quantised, as {earlier or _stored_config(model)['quant_method']}")
    return format, tuple(block)


def quantize_layers(model: nn.Module, outcomes: Sequence[Outcome], format: str, block: Sequence[int]) -> list[Outcome]:
    """Quantise the converted linear layers that can be. In the outcomes returned, they are a kind of their own."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    heads = {id(x.get_output_embeddings()) for x in model.modules() if hasattr(x, "get_output_embeddings")}  # type: ignore[operator]
    for name, module, _, reason, _ in outcomes:
        is_adapter = any(part.startswith("lora_") for part in name.split("."))
        if reason or is_adapter or id(module) in heads or not isinstance(module, layers.Linear | layers.Conv1D):
            continue
        weight = module._parameters.get("weight")
        is_own = type(weight) is nn.Parameter and uses[id(weight)] == 1 and not weight.is_meta
        if is_own and not has_own_forward(module) and not is_bypassed(model, name):
            _quantize_layer(module, format, block)
    if owner := _pretrained_model(model):
        names = [name.replace(".base_layer", "") for name, x in owner.named_modules() if isinstance(x, QuantizedLayer)]
        if names:
            owner.config.quantization_config = {
                "quant_method": NAME,
                "format": format,
                "block": [*block],
                "modules": names,
            }
    return [x._replace(kind=f"{format} layer") if isinstance(x.module, QuantizedLayer) else x for x in outcomes]


def prepare_for_loading(model: Any, format: str, block: Sequence[int], names: Sequence[str]) -> None:
    """Give a model with meta weights the buffers of a saved one, which may have had another head."""
    prefix = f"{model.base_model_prefix}."
    wanted = {name.removeprefix(prefix) for name in names}
    for name, module in model.named_modules():
        if name.removeprefix(prefix) in wanted:
            _quantize_layer(module, format, block)


def _quantize_layer(module: Any, format: str, block: Sequence[int]) -> None:
    is_linear = isinstance(module, nn.Linear)
    weight: Tensor = module.weight if is_linear else module.weight.t()
    quantized = quantize(weight, format, block)
    module.__class__ = subclass_of(
        QuantizedLayer, nn.Linear if is_linear else getattr(module, "_original", type(module))
    )
    module._hold(quantized)


def _pretrained_model(model: nn.Module) -> Any:
    return next((x for x in model.modules() if hasattr(type(x), "can_record_outputs")), None)


def _stored_config(model: nn.Module) -> dict[str, Any]:
    config = getattr(owner.config, "quantization_config", None) if (owner := _pretrained_model(model)) else None
    return dict(config or {})
