"""`Experts`: the gated MLPs of a mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..epilogues import swiglu
from ..ops.common import checks
from ..ops.experts.api import run_experts, traced_activation
from ..ops.experts.layer import MOST_EXPERTS, ExpertLayer, Projection
from ..ops.fp8.recipe import recipe_of
from .quantized_layer import QuantizedModule


class Experts(nn.Module):
    """A SwiGLU MLP for each expert, with weights that lie as in transformers. The router is the caller's.

    `gate_up_proj` is (num_experts, 2 * hidden_features, in_features), with the gate's rows first, and `down_proj` is
    (num_experts, in_features, hidden_features).
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        hidden_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= num_experts <= MOST_EXPERTS:
            raise ValueError(f"num_experts is {num_experts}; it must be from 1 to {MOST_EXPERTS}")
        if min(in_features, hidden_features) < 1:
            raise ValueError(f"in_features and hidden_features must be positive, not {in_features, hidden_features}")
        self.num_experts, self.in_features, self.hidden_features = num_experts, in_features, hidden_features
        self.gate_up_proj, self.down_proj = (
            nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))
            for shape in ((2 * hidden_features, in_features), (in_features, hidden_features))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, for each matrix."""
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token of `x`, (..., in_features), the sum of its experts' results times their weights.

        The index and the weights are (..., top_k). An index outside `range(num_experts)` adds nothing.
        """
        checks.check_tensor("x", x)
        up, down = projection_of(self, "gate_up_proj"), projection_of(self, "down_proj")
        layer = ExpertLayer(x, top_k_weights, top_k_index, up, down, traced_activation(swiglu, 2, x), False)
        return run_experts(layer, _swiglu_of_halves)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, in_features={self.in_features}, hidden_features={self.hidden_features}"


def _swiglu_of_halves(gate_up: Tensor) -> Tensor:
    return swiglu(*gate_up.chunk(2, -1))


def projection_of(module: Any, name: str, is_transposed: bool = False, has_bias: bool = False) -> Projection:
    """A module has `_adapters`, by their weight's name, while an `AdapterWrapper` calls it."""
    bias, adapters = (
        getattr(module, f"{name}_bias") if has_bias else None,
        vars(module).get("_adapters", {}).get(name, ()),
    )
    if isinstance(module, QuantizedModule):
        return Projection(module._stored(name), False, bias, adapters, recipe_of(module))
    return Projection(getattr(module, name), is_transposed, bias, adapters, recipe_of(module))
