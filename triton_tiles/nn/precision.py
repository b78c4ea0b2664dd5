"""Which layers `convert(precision="fp8")` puts in fp8, and why the others stay in 16 bits."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..integrations.quantizable import sensitive_layers
from ..ops.fp8.matrix import BLOCK
from ..ops.fp8.recipe import check_card, check_precision, is_in_blocks
from ..plans.product.spec import Storage
from ..runtime.device import describe_device
from .experts import Experts
from .outcomes import IN_A_BLOCK, Outcome
from .quantization import weights_of
from .quantized_experts import weight_names
from .quantized_layer import PermutedLayer, QuantizedModule

# Of a layer's inputs, and of the outputs of all that read them. Below this the casts cost what the products save.
LEAST_WIDTH = 1024
LEAST_EXPERT_WIDTH = 512


def check_model(model: nn.Module, precision: Any) -> None:
    """Before anything is changed."""
    check_precision(precision)
    for device in {x.device for x in model.parameters()} if precision else ():
        check_card(device)
        if device.type == "cuda" and (arch := describe_device(device).arch) != "sm_90":
            warnings.warn(f"precision='fp8' gains time only on sm_90, and slows this {arch} card down", stacklevel=3)


def put_in_fp8(model: nn.Module, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Mark the converted layers that gain. Returns the others, each with its reason."""
    layers = [x for x in outcomes if x.kind.endswith(("linear layer", "expert layer"))]
    reasons = {x.module: "it is not converted" for x in layers if x.reason not in (None, IN_A_BLOCK)}
    reasons = sensitive_layers(model) | reasons
    outputs = _outputs_by_input(x for x in layers if x.module not in reasons)
    left = []
    for layer in layers:
        if reason := reasons.get(layer.module) or _obstacle(layer, outputs):
            left.append(layer._replace(reason=reason))
        else:
            vars(layer.module)["_is_in_fp8"] = True
    if not any(map(is_in_fp8, model.modules())):
        found = "; ".join(dict.fromkeys(x.reason or "" for x in left)) or "there is no linear layer"
        warnings.warn(f"precision='fp8': every layer stays in 16 bits: {found}", stacklevel=3)
    return [x for x in left if not is_in_fp8(x.module)]


def is_in_fp8(module: nn.Module) -> bool:
    return "_is_in_fp8" in vars(module)


def _obstacle(layer: Outcome, outputs: Counter[tuple[str, int]]) -> str | None:
    module, shapes = layer.module, _shapes(layer.module)
    if isinstance(module, QuantizedModule):
        are_blocks = all(is_in_blocks(Storage(*held.storage)) for held in module._held.values())
        has_floats = all(module._parameters[x.names[1]].is_floating_point() for x in module._held.values())  # type: ignore[union-attr]
        if isinstance(module, PermutedLayer) or not (are_blocks and has_floats):
            return f"its weight is quantised, but not as fp8 in blocks of {BLOCK} by {BLOCK}"
    if any(x.dtype == torch.float64 for x in module.parameters(recurse=False)):
        return "it is in float64"
    if len(shapes) > 1:
        is_wide = min(size for shape in shapes for size in shape) >= LEAST_EXPERT_WIDTH
    else:
        is_wide = min(shapes[0][1], outputs[_input_of(layer)]) >= LEAST_WIDTH
    if not is_wide:
        return "it is too small to gain"
    if any(size % BLOCK for shape in shapes for size in shape):
        return f"its widths are not multiples of {BLOCK}"
    return None


def _shapes(module: Any) -> list[tuple[int, int]]:
    """The outputs and the inputs of each of its weights."""
    weights = weights_of(module)  # a subclass of one of our layers or of torch's has none
    names, is_transposed = (weights.names, weights.is_transposed) if weights else (("weight",), False)
    if not weights and isinstance(module, Experts):
        names = weight_names(module)
    shapes = [getattr(module, name).shape[-2:] for name in names]
    return [(columns, rows) if is_transposed else (rows, columns) for rows, columns in shapes]


def _input_of(layer: Outcome) -> tuple[str, int]:
    """Layers of one parent with equally wide inputs are taken to share them, as the queries, keys and values do."""
    return layer.name.removesuffix(".base_layer").rpartition(".")[0], _shapes(layer.module)[0][1]


def _outputs_by_input(layers: Iterable[Outcome]) -> Counter[tuple[str, int]]:
    outputs = Counter[tuple[str, int]]()
    for layer in layers:
        outputs[_input_of(layer)] += _shapes(layer.module)[0][0]
    return outputs
