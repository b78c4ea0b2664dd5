"""The description of one depthwise pass, from which a kernel is chosen and its arguments are made."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from ...kernels.depthwise.registers import Images
from ...language import View
from ...runtime.plan import Int, map_leaves
from ..strided import VECTOR_BYTES, Strided, spanning_view
from .window import Window

_T = TypeVar("_T")


class DepthwiseProblem(NamedTuple):
    """One pass of a convolution. The filter slides over `source`; `target` is the result, or the output's gradient."""

    window: Window
    source: Strided
    target: Strided
    channels_last: bool

    @property
    def accumulator(self) -> torch.dtype:
        return torch.promote_types(self.source.dtype, torch.float32)

    @property
    def family(self) -> str:
        """How a convolution kernel's name begins in a profile, in cuDNN's words for the passes."""
        return "depthwise_dgrad" if self.window.transposed else "depthwise_fprop"

    @property
    def traits(self) -> tuple[str, str]:
        """The filter's size and any stride, for a kernel's name."""
        rows, columns = self.window.rows, self.window.columns
        strided = max(rows.stride, columns.stride) > 1
        return f"filter{rows.taps}x{columns.taps}", f"stride{rows.stride}x{columns.stride}" if strided else ""

    @property
    def channel_vector(self) -> int:
        """How many channels one lane can load at once."""
        return vector_along(self.source, -3) if self.channels_last and self.window.multiplier == 1 else 1

    @property
    def wide(self) -> bool:
        """Whether counts of pixels need 64 bits, allowing for the tiles that overhang."""
        return max(math.prod(self.source.shape), math.prod(self.target.shape)) >= 2**30

    def column_vector(self, tensor: Strided) -> int:
        return 1 if self.channels_last else vector_along(tensor, -1)

    def images(self, tensor: Strided) -> Images:
        view, (height, width) = self.aligned_as(tensor, spanning_view(tensor)), tensor.shape[-2:]
        # Channels-last, the column stride is a layer's channel count: worth a compile, for it makes addresses free.
        packed = self.channels_last and tensor.strides[-1] == tensor.shape[-3] and not tensor.needs_64_bits
        column_stride = tensor.strides[-1] if packed else view.strides[-1]
        view = View(view.pointer, (*view.strides[:-1], column_stride))
        return Images(view, Int(height), Int(width, self.column_vector(tensor)))

    def aligned_as(self, tensor: Strided, arguments: _T) -> _T:
        """The arguments, claiming no more alignment than the tensor's rows have. More would only cause compiles."""
        vector = VECTOR_BYTES if self.channels_last else self.column_vector(tensor)
        return map_leaves(
            lambda x: replace(x, multiple_of=math.gcd(x.multiple_of, vector)) if isinstance(x, Int) else x, arguments
        )


def vector_along(tensor: Strided, axis: int) -> int:
    """The widest aligned load along `axis` that never crosses its end."""
    if tensor.strides[axis] != 1:
        return 1
    others = [stride for other, stride in enumerate(tensor.strides) if other != axis % len(tensor.shape)]
    return math.gcd(min(tensor.alignment, VECTOR_BYTES) // tensor.dtype.itemsize, tensor.shape[axis], *others)
