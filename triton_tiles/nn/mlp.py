"""The two MLP blocks."""

from functools import partial

import torch
from torch import Tensor, nn

from ..epilogues import gelu, swiglu
from ..epilogues.decorator import Epilogue
from .children import as_gated_layers, as_layer
from .fusion import fused_mlp, fusion_of
from .layers import Linear


def _check_activation(activation: Epilogue, names: tuple[str, ...]) -> None:
    """Later it is traced inside other epilogues, whose errors would name those."""
    if not isinstance(activation, Epilogue):
        raise TypeError(
            f"activation must be one of tt.epilogues or a function decorated with @tt.epilogue, not {activation!r}"
        )
    inputs = [torch.ones(2, 3, device="cpu") for _ in names]
    try:
        result = activation(*inputs)
    except TypeError as error:
        raise TypeError(f"activation {activation} must take ({', '.join(names)}): {error}") from error
    if not isinstance(result, Tensor) or result.shape != inputs[0].shape:
        raise ValueError(f"activation {activation} must return one tensor of its input's shape")


class _Block(nn.Module):
    def __init__(self, activation: Epilogue, *inputs: str) -> None:
        super().__init__()
        _check_activation(activation, inputs)
        self._fusion = fusion_of(activation)

    def extra_repr(self) -> str:
        return f"activation={self._fusion.activation}"


class MLP(_Block):
    """`fc2(activation(fc1(x)))`, with the activation and its derivative inside the products."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Epilogue = gelu,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, "acc")
        layer = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.fc1 = layer(in_features, hidden_features)
        self.fc2 = layer(hidden_features, in_features if out_features is None else out_features)

    def forward(self, x: Tensor) -> Tensor:
        first, second = as_layer(self.fc1), as_layer(self.fc2)
        if first is None or second is None:
            return self.fc2(self._fusion.activation(self.fc1(x)))
        return fused_mlp(x, (first,), self._fusion, second)


class GatedMLP(_Block):
    """`down_proj(activation(gate_proj(x), up_proj(x)))`, with the activation and its derivative inside the products."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Epilogue = swiglu,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, "gate", "up")
        layer = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.gate_proj = layer(in_features, hidden_features)
        self.up_proj = layer(in_features, hidden_features)
        self.down_proj = layer(hidden_features, in_features if out_features is None else out_features)

    def forward(self, x: Tensor) -> Tensor:
        if (layers := as_gated_layers(self)) is None:
            return self.down_proj(self._fusion.activation(self.gate_proj(x), self.up_proj(x)))
        return fused_mlp(x, layers[0], self._fusion, layers[1])
