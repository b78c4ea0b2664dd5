"""A convolution that embeds an image's patches, as a product. cuDNN pads its few channels, and is slow on them."""

import torch
from torch import Tensor, nn

from ..ops.common.arguments import autocast_type
from ..ops.copy.api import copy
from ..ops.product.api import linear

_MOST_CHANNELS = 4


def embeds_patches(layer: nn.Module) -> bool:
    """Whether it is a dense `Conv2d` on a few channels, whose windows lie side by side."""
    if not (isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.in_channels <= _MOST_CHANNELS):
        return False
    is_plain = layer.padding in ("valid", (0, 0)) and layer.dilation == (1, 1)
    return is_plain and layer.stride == layer.kernel_size != (1, 1)


def kind_of_convolution(layer: nn.Module) -> str:
    """What the report calls one that can be converted."""
    return "patch embedding" if embeds_patches(layer) else "depthwise convolution"


def has_patches(images: Tensor, weight: Tensor) -> bool:
    """Whether these are a batch with the weight's channels, of images that hold a patch."""
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] == weight.shape[1]):
        return False
    return images.is_floating_point() and images.shape[2] >= weight.shape[2] and images.shape[3] >= weight.shape[3]


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def embed_patches(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(images, weight, bias, stride=weight.shape[2:])`, in the memory format that torch gives."""
    (batch, channels, height, width), (_, _, tall, wide) = images.shape, weight.shape
    rows, columns, channels_last = height // tall, width // wide, _is_channels_last(images)
    grid = images[..., : rows * tall, : columns * wide].view(batch, channels, rows, tall, columns, wide)
    # A patch keeps the order that it has in memory.
    patches = grid.permute(0, 2, 4, 3, 5, 1) if channels_last else grid.permute(0, 2, 4, 1, 3, 5)
    filters = weight.permute(0, 2, 3, 1) if channels_last else weight
    dtype = None if images.dtype == torch.float64 else autocast_type(images)
    result = linear(copy(patches, out_dtype=dtype).flatten(3), filters.flatten(1), bias).permute(0, 3, 1, 2)
    return result if channels_last or _is_channels_last(weight) else copy(result)
