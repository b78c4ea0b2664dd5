"""Which of a model's layers may be quantised. Where there is a doubt, a layer is left: that costs only memory."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ..nn.method_sources import source_of_methods
from ..nn.quantization import weights_of
from ..nn.quantized_layer import QuantizedModule
from ..nn.subclasses import is_pretrained
from ..ops.common.arguments import OPERAND_TYPES

_TRAINED_BY_PEFT = ("lora_", "modules_to_save", "original_module")
# After `.weight`, unless all that is read is a fact that a quantised weight has too.
_USE_OF_WEIGHT = r"\.weight\b(?!\.(dtype|device|shape|size|ndim|is_cuda|requires_grad)\b)"


def quantizable(model: nn.Module, excluded: Collection[nn.Module]) -> dict[str, Any]:
    """By name, the modules whose weights `quantize` takes. It warns of experts that it cannot take."""
    left = {*excluded, *needing_parameters(model), *_heads(model), *_routers(model), *_wider_than_the_rest(model)}
    found = {}
    for name, module in model.named_modules():
        is_trained = any(part.startswith(_TRAINED_BY_PEFT) for part in name.split("."))
        if module not in left and not is_trained and _has_plain_weights(module):
            found[name] = module
    unknown = {type(x).__name__ for x in model.modules() if _is_unknown_experts(x) and x not in excluded}
    if unknown:
        warnings.warn(f"quantize: the weights of {', '.join(sorted(unknown))} have no quantised form", stacklevel=3)
    return found


def sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Those whose products must not be coarser than their weights, each with the reason."""
    adapters = [x for name, x in model.named_modules() if any(part.startswith("lora_") for part in name.split("."))]
    kept = [x for owner in filter(is_pretrained, model.modules()) for x in _kept_in_fp32(owner)]
    tables = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    sizes = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    heads = list(_heads(model))
    for name, module in model.named_modules():
        # A model that does not name its head has it outside its list of blocks.
        is_in_a_list = any(part.isdigit() for part in name.split(".")[:-1])
        scores_tokens = getattr(module, "out_features", None) in sizes and not is_in_a_list
        if isinstance(module, nn.Linear) and (scores_tokens or id(module._parameters.get("weight")) in tables):
            heads.append(module)
    return {
        **dict.fromkeys([*kept, *_wider_than_the_rest(model)], "the model keeps it in fp32"),
        **dict.fromkeys(_routers(model), "it is a router"),
        **dict.fromkeys(heads, "it is a head"),
        **dict.fromkeys(adapters, "it is an adapter"),
    }


def needing_parameters(model: nn.Module) -> set[nn.Module]:
    """Modules that may go wrong if quantised: tied ones, those kept in fp32, and those whose weights others use."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    found = {module for module in model.modules() if any(uses[id(x)] > 1 for x in module.parameters(recurse=False))}
    for owner in filter(is_pretrained, model.modules()):
        found.update(_kept_in_fp32(owner))
        pairs = getattr(owner, "all_tied_weights_keys", {}).items()  # while it loads, they are not tied yet
        tied = {key.rpartition(".")[0] for pair in pairs for key in pair}
        found.update(module for name, module in owner.named_modules() if name in tied)
    return found | {module for name, module in model.named_modules() if weights_of(module) and _is_read(model, name)}


def _has_plain_weights(module: nn.Module) -> bool:
    if (weights := weights_of(module)) is None:
        return False
    parameters = [module._parameters.get(name) for name in weights.names]
    return all(type(x) is nn.Parameter and x.dtype in OPERAND_TYPES and x.layout == torch.strided for x in parameters)


def _kept_in_fp32(model: Any) -> Iterator[nn.Module]:
    for pattern in [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]:
        whole_parts = re.compile(rf"(^|\.){pattern.replace('*', '.*')}(\.|$)")
        yield from (module for name, module in model.named_modules() if whole_parts.search(f"{name}.weight"))


def _wider_than_the_rest(model: nn.Module) -> list[nn.Module]:
    """In a model that is mostly in 16 bits, someone had a reason to keep these out of them."""
    counts = Counter[bool]()
    for parameter in model.parameters():
        counts[parameter.dtype.itemsize > 2] += parameter.numel() * parameter.is_floating_point()
    if counts[True] > counts[False]:
        return []
    return [x for x in model.modules() if any(y.ndim > 1 and y.dtype.itemsize > 2 for y in x.parameters(False))]


def _is_read(model: nn.Module, name: str) -> bool:
    """Whether the source of a module above it uses its weight. torch's own layers ask first if they can."""
    path = name.replace(".base_layer", "").split(".")
    for depth in range(len(path)):
        kind: type = type(model.get_submodule(".".join(path[:depth])))
        if kind.__module__.partition(".")[0] == "torch":
            continue
        owner = "self" if depth == len(path) - 1 else re.escape(path[-2])
        if re.search(rf"\b{owner}\.{re.escape(path[-1])}{_USE_OF_WEIGHT}", source_of_methods(kind)):
            return True
    return False


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """Output embeddings and, in transformers, every layer on top of a base model."""
    for module in model.modules():
        if is_pretrained(module):
            yield from set(module.modules()) - set(module.base_model.modules())  # type: ignore[union-attr]
        if hasattr(module, "get_output_embeddings"):
            yield module.get_output_embeddings()  # type: ignore[operator]


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """Layers that are named so, or that have an output for each expert. Rounding would send tokens elsewhere."""
    counts = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name.rpartition(".")[2]:
            counts.add(len(module))
        elif not isinstance(module, nn.Conv1d):
            counts.update(x.shape[0] for x in module.parameters(recurse=False) if _is_batch_of_matrices(x))
    for name, module in model.named_modules():
        name = name.replace(".base_layer", "")
        scores_experts = getattr(module, "out_features", None) in counts and not name.endswith("_proj")
        if isinstance(module, nn.Linear) and (scores_experts or re.search("router|expert_gate$", name)):
            yield module


def _is_batch_of_matrices(parameter: nn.Parameter) -> bool:
    return parameter.ndim == 3 and min(parameter.shape) > 1


def _is_unknown_experts(module: nn.Module) -> bool:
    is_named_so = re.search("expert|moe", type(module).__name__.lower())
    is_known = isinstance(module, QuantizedModule) or weights_of(module)
    return bool(is_named_so and not is_known) and any(map(_is_batch_of_matrices, module.parameters(recurse=False)))
