"""Experts with quantised weights. They run as two grouped products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.grouped.experts import ExpertLayer
from ..ops.quantized.rounding import quantize
from ..ops.quantized.tensor import Quantized
from .experts import Experts
from .foreign_experts import projection_names, run_unfused
from .quantized_layer import QuantizedModule


def weight_names(module: Any) -> tuple[str, str]:
    """Of our `Experts`, or of transformers'."""
    return ("gate_up_proj", "down_proj") if isinstance(module, Experts) else projection_names(module)


class QuantizedProjections(QuantizedModule):
    """Each is stored as (experts, out_features, in_features). The `forward` of our `Experts` reads them as they are."""

    def _quantized_weights(self: Any, format: str, block: Sequence[int]) -> dict[str, tuple[Quantized, bool]]:
        found, is_transposed = {}, getattr(self, "is_transposed", False)
        for name in weight_names(self):
            weight = self._parameters[name].mT if is_transposed else self._parameters[name]
            parts = [quantize(matrix, format, block) for matrix in weight]  # one by one, for the memory
            data, scales = (torch.stack(each) for each in zip(*((x.data, x.scales) for x in parts), strict=True))
            found[name] = Quantized(data, scales, format, block, shape=weight.shape), is_transposed
        return found


class QuantizedExperts(QuantizedProjections):
    """For transformers' experts, whatever implementation the config names."""

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        names = projection_names(self)
        up, down = (self._stored(name).mT for name in names)
        up_bias, down_bias = (getattr(self, f"{name}_bias") if self.has_bias else None for name in names)
        layer = ExpertLayer(hidden_states, top_k_weights, up, down, up_bias, down_bias, top_k_index, "", False)
        return run_unfused(self, layer).to(hidden_states.dtype)
