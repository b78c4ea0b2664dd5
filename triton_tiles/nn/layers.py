"""Single layers. Each differs from torch's only in `forward`, so `convert` can give its class to an existing one."""

import torch
from torch import Tensor, nn

from ..ops.copy.api import copy
from ..ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from ..ops.gemm.api import linear


def _contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else copy(x)


def _with_channels(x: Tensor, channels: int, axis: int) -> Tensor:
    """The op would take any divisor of the weight's channels, and infer a multiplier."""
    if isinstance(x, Tensor) and x.ndim >= -axis and x.shape[axis] != channels:
        raise ValueError(f"input has shape {tuple(x.shape)}, but the layer takes {channels} channels on axis {axis}")
    return x


for _leaf in ("linear", "depthwise_conv1d", "depthwise_conv2d", "_contiguous", "_with_channels"):
    torch.fx.wrap(_leaf)  # torch.fx records each as one call


def _zero_padding(layer: nn.Conv1d | nn.Conv2d) -> str | tuple[int, ...]:
    if layer.padding_mode != "zeros":
        raise ValueError(f"padding_mode is {layer.padding_mode!r}, but a depthwise convolution pads only with zeros")
    return layer.padding


class Linear(nn.Linear):
    """`torch.nn.Linear` on `tt.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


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

    def forward(self, input: Tensor) -> Tensor:
        x = _with_channels(input, self.groups, -3)
        return depthwise_conv2d(x, self.weight, self.bias, self.stride, _zero_padding(self), self.dilation)


class DepthwiseConv1d(nn.Conv1d):
    """Only `convert` makes these. As torch's, the result is contiguous whatever the input, and so can be viewed."""

    def forward(self, input: Tensor) -> Tensor:
        x = _contiguous(_with_channels(input, self.groups, -2))
        return depthwise_conv1d(x, self.weight, self.bias, self.stride, _zero_padding(self), self.dilation)
