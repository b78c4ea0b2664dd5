"""`Experts`: the gated MLPs of a mixture-of-experts layer."""

import math

import torch
from torch import Tensor, nn

from ..epilogues import swiglu
from ..epilogues.decorator import Epilogue
from ..ops.common import checks, torch_private
from ..ops.common.arguments import accumulator_type, lower_epilogue
from ..ops.grouped.experts import MOST_EXPERTS, ExpertLayer, run_experts
from .unfused_experts import unfused_experts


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
        for name, tensor in (("x", x), ("top_k_index", top_k_index), ("top_k_weights", top_k_weights)):
            checks.check_tensor(name, tensor)
            if tensor.ndim == 0 or tensor.shape[:-1] != x.shape[:-1]:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; it must have a row for each token of x, "
                    f"which has shape {tuple(x.shape)}"
                )
        rows, index, weights = (
            y.reshape(math.prod(x.shape[:-1]), y.shape[-1]) for y in (x, top_k_index, top_k_weights)
        )
        up, down, activation = self.gate_up_proj.mT, self.down_proj.mT, traced_activation(swiglu, 2, x)
        return self._run(ExpertLayer(rows, weights, up, down, None, None, index, activation, False)).view(x.shape)

    def _run(self, layer: ExpertLayer) -> Tensor:
        if not is_transformed():
            return run_experts(layer)
        layer.check(casts=True)
        return unfused_experts(layer, swiglu_of_halves)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, in_features={self.in_features}, hidden_features={self.hidden_features}"


def swiglu_of_halves(gate_up: Tensor) -> Tensor:
    return swiglu(*gate_up.chunk(2, -1))


def traced_activation(activation: Epilogue, inputs: int, x: Tensor) -> str:
    """The stored program of an elementwise activation, for a layer whose input is `x`."""
    text, _ = lower_epilogue(activation, (), (2, 2), x.device, accumulator_type(x.dtype), inputs, has_columns=False)
    assert text is not None
    return text


def is_transformed() -> bool:
    """Whether a transform of torch.func is running, which the layer's own op does not take part in."""
    return not torch.compiler.is_compiling() and torch_private.transforms_are_active()
