"""Takes over the layers that transformers has loaded in fp8, compressed-tensors or MXFP4, with their values."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.class_change import change_class
from ...nn.quantization import dequantize_module, hold
from ...nn.quantized_layer import QuantizedModule
from ...nn.subclasses import is_pretrained, type_name
from ...ops.common.distributed import any_distributed
from ...ops.quantized.tensor import Quantized
from ..adapters import match_wrappers
from ..dequantizing import forget_quantizer
from ..import_hook import NAME
from ..quantizable import needing_parameters
from .reading import quantized_sources
from .records import record
from .schemes import COMPRESSED_TENSORS, QuantSettings, settings_of

_FP8 = ("transformers.integrations.finegrained_fp8.FP8Linear", "transformers.integrations.finegrained_fp8.FP8Experts")
_ROWWISE_FP8 = "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear"
_MXFP4 = "transformers.integrations.mxfp4.Mxfp4GptOssExperts"


def loaded_method(model: nn.Module) -> str | None:
    """The `quant_method` of another's quantizer that the model was loaded with."""
    for owner in filter(is_pretrained, model.modules()):
        config = dict(getattr(owner.config, "quantization_config", None) or {})
        if (method := config.get("quant_method", NAME)) != NAME and NAME not in config:
            return getattr(method, "value", method)
    return None


def foreign_modules(model: nn.Module) -> dict[str, Any]:
    """Those whose weights are quantised in one of these three ways, and not yet ours."""
    # compressed-tensors decompresses at the first call. A caller who asks for that at loading has no quantizer left.
    statuses = ("compressed", "decompressed") if loaded_method(model) else ("compressed",)
    return {name: module for name, module in model.named_modules() if _is_foreign(module, statuses)}


def _is_foreign(module: Any, statuses: Collection[str]) -> bool:
    if type_name(type(module)) in _FP8:
        return any(x.dtype.itemsize == 1 and x.ndim > 1 for x in module.parameters())
    if _status(module) in statuses:
        return module.quantization_scheme.weights is not None
    return type_name(type(module)) in (_ROWWISE_FP8, _MXFP4)


def _status(module: nn.Module) -> str | None:
    """That of compressed-tensors."""
    return getattr(vars(module).get("quantization_status"), "value", None)


def take_over(model: nn.Module, excluded: Collection[nn.Module]) -> None:
    """An unsupported variant is refused before anything changes."""
    foreign = foreign_modules(model)
    taken = {name: x for name, x in foreign.items() if x not in excluded and _can_be_taken(x)}
    if not taken:
        return
    settings = {name: _settings(name, module) for name, module in taken.items()}
    if "decompressed" in map(_status, taken.values()) and len({*getattr(model, "hf_device_map", {}).values()}) < 2:
        from compressed_tensors.offload import remove_dispatch

        remove_dispatch(model, onload_tensors=True)  # decompressing has wrapped every module's `forward`
    twins = {} if all(isinstance(x, nn.Linear) for x in taken.values()) else _unquantized_twins(model, taken)
    dtypes = (x.dtype for name, x in model.named_parameters() if x.dtype.itemsize > 1 and "scale" not in name)
    dtype = next((x for x in dtypes if x.is_floating_point), torch.bfloat16)
    for name, module in taken.items():
        tensors = dict(_tensors(module))
        device = next(iter(tensors.values())).device
        weights = {key: x.read(device) for key, x in quantized_sources(tensors, settings[name]).items()}
        _make_ours(module, twins.get(module), {key: x._replace(dtype=dtype) for key, x in weights.items()}, dtype)
    for module, twin in twins.items():
        if not isinstance(module, QuantizedModule):  # round MXFP4 experts, which it called in a way of its own
            change_class(module, type(twin), keeps_own_forward=False)
    for module in needing_parameters(model) & set(taken.values()):
        dequantize_module(module)
    match_wrappers(model)
    if len(taken) == len(foreign):
        configs: list[Any] = [owner.config for owner in filter(is_pretrained, model.modules())]
        loaded = [(config, config.to_dict().get("quantization_config")) for config in configs]
        forget_quantizer(model)
        for config, stored in loaded:
            if stored:
                record(config, stored)
        for module in model.modules():
            if hook := vars(module).pop("ct_decompress_hook", None):
                module._forward_pre_hooks.pop(hook.id, None)


def _can_be_taken(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    is_whole = not any_distributed(parameters) and not any(x.is_meta for x in parameters)
    return is_whole and (type(module) is nn.Linear or type_name(type(module)) in (*_FP8, _ROWWISE_FP8, _MXFP4))


def _settings(name: str, module: Any) -> QuantSettings:
    config: dict[str, Any] = {"quant_method": "fp8", "weight_block_size": getattr(module, "block_size", None)}
    if "quantization_scheme" in vars(module):
        config = {"quant_method": COMPRESSED_TENSORS, "config_groups": {name: module.quantization_scheme.model_dump()}}
    elif any(x.dtype == torch.int8 for x in module.parameters()):
        config["expert_dtype"] = "fp4"
    try:
        return settings_of({"quant_method": "mxfp4"} if type_name(type(module)) == _MXFP4 else config)
    except ValueError as error:
        raise ValueError(f"{name} cannot be converted, unless it is in `exclude`: {error}") from None


def _tensors(module: Any) -> Iterator[tuple[str, Tensor]]:
    """As a checkpoint would hold them."""
    if type_name(type(module)) == _MXFP4:
        for name in ("gate_up_proj", "down_proj"):
            swizzled = getattr(module, name), getattr(module, f"{name}_precision_config").weight_scale
            blocks, scales = (x.storage.layout.unswizzle_data(x.storage.data).mT.contiguous() for x in swizzled)
            yield from ((f"{name}_blocks", blocks), (f"{name}_scales", scales))
        return
    if _status(module) == "decompressed":
        from compressed_tensors.compressors import compress_module

        compress_module(module)
    for name, tensor in module.state_dict().items():
        yield name, tensor.t() if name == "weight_scale" and type_name(type(module)) == _ROWWISE_FP8 else tensor


def _unquantized_twins(model: nn.Module, taken: dict[str, Any]) -> dict[nn.Module, nn.Module]:
    """transformers has put other classes in place of the experts'. A model without memory shows what they were."""
    twins = {}
    for owner in reversed(list(filter(is_pretrained, model.modules()))):  # the innermost first
        inside = {name: x for name, x in owner.named_modules() if not isinstance(x, nn.Linear) and x in taken.values()}
        if inside := {name.replace(".base_layer", ""): x for name, x in inside.items() if x not in twins}:
            with torch.device("meta"):
                twin = getattr(owner, "_original", type(owner))(owner.config)
            for name, module in inside.items():
                twins[module], parent = twin.get_submodule(name), name.rpartition(".")[0]
                if type_name(type(module)) == _MXFP4:
                    twins[owner.get_submodule(parent)] = twin.get_submodule(parent)
    if strays := [name for name, x in taken.items() if not isinstance(x, nn.Linear) and x not in twins]:
        raise ValueError(f"the quantised experts {strays[0]} can be converted only as a part of their model")
    return twins


def _make_ours(module: Any, twin: nn.Module | None, weights: dict[str, Quantized], dtype: torch.dtype) -> None:
    biases = {name: x for name, x in module._parameters.items() if name.endswith("bias")}
    for bias in (x for x in biases.values() if x is not None and x.dtype != dtype):
        bias.data = bias.data.to(dtype)
    module._parameters, module._buffers = dict.fromkeys(weights if twin is None else twin._parameters) | biases, {}
    for name in [*weights, *(f"{x}_precision_config" for x in weights), "quantization_scheme", "quantization_status"]:
        vars(module).pop(name, None)
    if twin is not None:
        vars(module).update({name: x for name, x in vars(twin).items() if name not in vars(nn.Module())})
        module._modules.update(twin._modules)
    change_class(module, nn.Linear if twin is None else type(twin), keeps_own_forward=False)
    hold(module, weights)
