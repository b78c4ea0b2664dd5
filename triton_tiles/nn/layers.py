"""Single layers. Each differs from torch's only in `forward`, so `convert` can give its class to an existing one.

Where someone has replaced what torch's `forward` consists of, torch's `forward` runs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.branch.linear import gains_from_fp8, linear_as_branch
from ..ops.common.arguments import autocast
from ..ops.copy.api import copy
from ..ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from ..ops.fp8.recipe import recipe_of
from ..ops.product.api import linear
from ..ops.quantized.tensor import Quantized
from .called import note_call
from .patches import embed_patches, embeds_patches, has_patches
from .subclasses import Mixin, as_shipped, is_patched

_LINEAR = as_shipped(nn.Linear)
_CONV1D = as_shipped(nn.Conv1d), as_shipped(nn.Conv1d, "_conv_forward")
_CONV2D = as_shipped(nn.Conv2d), as_shipped(nn.Conv2d, "_conv_forward")


def _contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else copy(x)


def layer_input(x: Tensor) -> Tensor:
    """A compiler is shown autocast's cast. It fuses the cast back into the next kernel, which then reads 16 bits."""
    return autocast(x) if torch.compiler.is_compiling() else x


def _with_channels(x: Tensor, channels: int, axis: int) -> Tensor:
    """The op would take any divisor of the weight's channels, and infer a multiplier."""
    if isinstance(x, Tensor) and x.ndim >= -axis and x.shape[axis] != channels:
        raise ValueError(f"input has shape {tuple(x.shape)}, but the layer takes {channels} channels on axis {axis}")
    return x


def linear_in_fp8(layer: Any, x: Tensor, weight: Any) -> Tensor:
    """`weight` is (N, K): a tensor, or a `Quantized`."""
    if isinstance(x, Tensor) and gains_from_fp8(x):
        tensors, storage = (weight._tensors, weight._storage) if isinstance(weight, Quantized) else ([weight], None)
        result = linear_as_branch(x, tensors, storage, layer.bias, recipe_of(layer))
        return linear(layer_input(x), weight, layer.bias, precision="fp8") if result is None else result
    return linear(x, weight, layer.bias, precision="fp8" if isinstance(x, torch.fx.Proxy) else None)


for _leaf in ("linear", "depthwise_conv1d", "depthwise_conv2d", "_contiguous", "_with_channels"):
    torch.fx.wrap(_leaf)  # torch.fx records each as one call


def _zero_padding(layer: nn.Conv1d | nn.Conv2d) -> str | tuple[int, ...]:
    if layer.padding_mode != "zeros":
        raise ValueError(f"padding_mode is {layer.padding_mode!r}, but a depthwise convolution pads only with zeros")
    return layer.padding


class Linear(nn.Linear):
    """`torch.nn.Linear` on `tt.linear`."""

    _is_in_fp8 = False  # set by `convert`

    def _is_patched(self) -> bool:
        return nn.Linear.forward is not _LINEAR or F.linear is not torch._C._nn.linear

    def forward(self, input: Tensor) -> Tensor:
        note_call(self)
        if self._is_patched():
            return super().forward(input)
        if self._is_in_fp8:
            return linear_in_fp8(self, input, self.weight)
        return linear(layer_input(input), self.weight, self.bias)


class Conv1D(Mixin):
    """For transformers' `Conv1D`, a linear layer whose weight is stored transposed."""

    _is_patched = is_patched
    _is_in_fp8 = False

    def forward(self: Any, x: Tensor) -> Tensor:
        note_call(self)
        if is_patched(self):
            return super().forward(x)  # type: ignore[misc]
        if self._is_in_fp8:
            return linear_in_fp8(self, x, self.weight.t())
        return linear(layer_input(x), self.weight.t(), self.bias)


class DepthwiseConv2d(nn.Conv2d):
    """`torch.nn.Conv2d(channels, multiplier * channels, ..., groups=channels)` on `tt.depthwise_conv2d`."""

    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        multiplier: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation)
        super().__init__(channels, multiplier * channels, *geometry, channels, bias, device=device, dtype=dtype)

    def _is_patched(self) -> bool:
        return nn.Conv2d.forward is not _CONV2D[0] or nn.Conv2d._conv_forward is not _CONV2D[1]

    def forward(self, input: Tensor) -> Tensor:
        note_call(self)
        if self._is_patched() or self.groups != self.in_channels:
            return super().forward(input)
        x = _with_channels(input, self.groups, -3)
        return depthwise_conv2d(x, self.weight, self.bias, self.stride, _zero_padding(self), self.dilation)


class Conv2d(DepthwiseConv2d):
    """What `convert` makes of a depthwise convolution or a patch embedding.

    It has torch's constructor, since PEFT builds dense adapters from a layer's type.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super(DepthwiseConv2d, self).__init__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        if not embeds_patches(self):
            return super().forward(input)
        note_call(self)
        if self._is_patched() or not has_patches(input, self.weight) or self.weight.shape[2:] != self.stride:
            return super(DepthwiseConv2d, self).forward(input)
        return embed_patches(input, self.weight, self.bias)


class DepthwiseConv1d(nn.Conv1d):
    """Only `convert` makes these. As torch's, the result is contiguous whatever the input, and so can be viewed."""

    def _is_patched(self) -> bool:
        return nn.Conv1d.forward is not _CONV1D[0] or nn.Conv1d._conv_forward is not _CONV1D[1]

    def forward(self, input: Tensor) -> Tensor:
        note_call(self)
        if self._is_patched() or self.groups != self.in_channels:
            return super().forward(input)
        x = _contiguous(_with_channels(input, self.groups, -2))
        return depthwise_conv1d(x, self.weight, self.bias, self.stride, _zero_padding(self), self.dilation)
