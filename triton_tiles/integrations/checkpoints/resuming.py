"""Lets `load_state_dict` take a saved folder's tensors, which is how `Trainer` resumes."""

from typing import Any

import torch
from torch import Tensor

from ...ops.quantized.repacking import coarsened
from ...ops.quantized.tensor import Quantized
from ...plans.strided import ceil_div
from .reading import quantized_sources
from .schemes import COMPRESSED_TENSORS, QuantSettings, Scheme

_ONLY_IN_FOLDERS = ("_scale_inv", "_zero_point", "_g_idx")


def take_saved_weight(state: dict[str, Any], key: str, held: Quantized) -> Quantized | None:
    """Take a weight's tensors out of `state`, if they are not as a module holds them. `held` is the module's own."""
    endings = ("", "_packed", "_scale", "_shape", *_ONLY_IN_FOLDERS)
    tensors: dict[str, Tensor] = {key + x: state[key + x] for x in endings if key + x in state}
    state.pop(f"{key}_shape", None)
    data = tensors.get(f"{key}_packed", tensors.get(key))
    scales = tensors.get(f"{key}_scale", tensors.get(f"{key}_scale_inv"))
    is_fp8 = data is not None and data.dtype == torch.float8_e4m3fn
    if data is None or scales is None:  # another shard has the rest
        if is_fp8 and f"{key}_packed" in state:
            state[f"{key}_packed"] = state[f"{key}_packed"].view(torch.uint8)
        return None
    is_reblocked = f"{key}_shape" in tensors or held.format == "mxfp4"
    is_reblocked = is_reblocked and scales.shape != held.scales.shape
    if not (is_fp8 or is_reblocked or any(key + x in tensors for x in _ONLY_IN_FOLDERS)):
        return None
    even = (1, ceil_div(held.shape[-1], scales.shape[-1]))  # for readers whose groups must divide a row
    settings = QuantSettings(COMPRESSED_TENSORS, [Scheme(held.format, held.block), Scheme(held.format, even)])
    weight = quantized_sources(tensors, settings)[key].read(data.device)
    for each in tensors:
        state.pop(each, None)
    if weight.scales.is_floating_point() and not held.scales.is_floating_point():  # `fp8` has no exponent bytes
        weight = weight._replace(scales=(weight.scales.float().view(torch.int32) >> 23).to(torch.uint8))
    return coarsened(weight, held.block) if type(weight) is Quantized else weight
