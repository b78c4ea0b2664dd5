"""A linear layer whose weight is quantised. Its buffers have the names that compressed-tensors gives them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.gemm.api import linear
from ..ops.quantized.tensor import Quantized
from .subclasses import Mixin


class QuantizedLayer(Mixin):
    """For `nn.Linear` and transformers' `Conv1D`. Either way the weight is stored as (out_features, in_features).

    fp8 is held as bytes, which a cast of the model leaves alone.
    """

    weight_packed: Tensor
    weight_scale: Tensor
    _of_model_type: Tensor  # empty, and there only to follow the model's casts
    _quantization: tuple[str, tuple[int, ...], int]  # the format, the block and in_features

    def _is_patched(self) -> bool:
        return False  # no other forward could read this weight

    def _stored(self) -> Quantized:
        format, block, columns = self._quantization
        return Quantized(self.weight_packed, self.weight_scale, format, block, shape=(len(self.weight_packed), columns))

    @property
    def weight(self) -> Quantized:
        """In the shape that the layer's weight had."""
        weight: Any = self._stored() if isinstance(self, nn.Linear) else self._stored().mT
        weight.dtype = self._of_model_type.dtype  # PEFT gives its adapters this type
        weight._is_hf_initialized = True  # or transformers would draw values for it as it loads the model
        return weight

    def _hold(self: Any, weight: Quantized) -> None:
        self.register_buffer("_of_model_type", self._parameters.pop("weight").new_empty(0), persistent=False)
        self.register_buffer("weight_packed", weight.data.view(torch.uint8) if weight.format == "fp8" else weight.data)
        self.register_buffer("weight_scale", weight.scales.contiguous())
        self._quantization = weight.format, weight.block, weight.shape[1]

    def forward(self: Any, input: Tensor) -> Tensor:
        return linear(input, self._stored(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self._quantization[0]!r}"  # type: ignore[misc]
