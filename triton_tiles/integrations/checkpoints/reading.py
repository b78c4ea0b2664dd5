"""From a checkpoint's tensors and its `quantization_config` to `Quantized` weights, for each published format."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...nn.quantized_parameter import PermutedParameter
from ...ops.quantized.repacking import packed, unpacked
from ...ops.quantized.tensor import Quantized
from ...plans.strided import ceil_div
from .schemes import WHOLE, QuantSettings, Scheme

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies
_ONE_IN_EACH_NIBBLE = 0x11111111
_FORMATS = {torch.int32: "int4", torch.uint8: "mxfp4", torch.float8_e4m3fn: "fp8"}


class StoredWeight(NamedTuple):
    """A quantised weight of a checkpoint. `read` takes a device.

    A packed one has a row for each output. Plain fp8 lies as the parameter would.
    """

    keys: Sequence[str]
    read: Callable[[Any], Quantized]
    is_packed: bool


class _Parts:
    """The tensors whose keys start alike, by their endings. Each is copied to the device when it is asked for."""

    def __init__(self, tensors: Mapping[str, Tensor], stem: str, device: Any) -> None:
        self.tensors, self.stem, self.device = tensors, stem, device

    def __contains__(self, ending: str) -> bool:
        return self.stem + ending in self.tensors

    def get(self, *endings: str) -> Tensor:
        """The first that there is."""
        for ending in filter(self.__contains__, endings):
            return self.tensors[self.stem + ending].to(self.device, copy=True)
        raise ValueError(f"the checkpoint has no {self.stem + endings[0]}")


def quantized_sources(tensors: Mapping[str, Tensor], settings: QuantSettings) -> dict[str, StoredWeight]:
    """By the key that each weight would have in a 16-bit checkpoint."""
    found = {}
    for key, tensor in tensors.items():
        if key.endswith(".qweight"):
            stem, name = key.removesuffix("qweight"), key.removesuffix("qweight") + "weight"
            reader, endings = _awq if settings.method == "awq" else _gptq, ["qweight", "qzeros", "scales", "g_idx"]
        elif key.endswith("_blocks") and tensor.dtype == torch.uint8:
            stem = name = key.removesuffix("_blocks")
            reader, endings = _gpt_oss, ["_blocks", "_scales"]
        elif key.endswith("_packed") or (tensor.dtype.itemsize == 1 and tensor.ndim > 1 and _is_weight(key, tensor)):
            stem = name = key.removesuffix("_packed")
            reader, endings = _scaled, ["", "_packed", "_scale", "_scale_inv", "_shape", "_zero_point", "_g_idx"]
        elif settings.method == "awq" and key.endswith(".scales") and key.replace(".scales", ".qweight") not in tensors:
            raise ValueError(f"AWQ with scaled activations, as in {key}, is not supported")
        else:
            continue
        keys = [stem + ending for ending in endings if stem + ending in tensors]
        found[name] = StoredWeight(keys, partial(_read, reader, tensors, stem, settings), is_packed=key != name)
    return found


def _is_weight(key: str, tensor: Tensor) -> bool:
    return key.endswith(".weight") or key == "weight" or (tensor.is_floating_point() and "scale" not in key)


def _read(reader: Any, tensors: Mapping[str, Tensor], stem: str, settings: QuantSettings, device: Any) -> Quantized:
    try:
        return reader(_Parts(tensors, stem, device), settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{stem.rstrip('.')} cannot be read as {settings.method}: {error}") from error


def _scaled(parts: _Parts, settings: QuantSettings) -> Quantized:
    """compressed-tensors, and transformers' fp8. The data lies as `Quantized` takes it."""
    data, scales = parts.get("_packed", ""), parts.get("_scale_inv", "_scale")
    format = _FORMATS.get(data.dtype)
    if format is None or (format != "fp8" and "_packed" not in parts):
        raise ValueError(f"weights in {data.dtype} are not supported")
    shape = (*data.shape[:-1], data.shape[-1] * (1 if format == "fp8" else 2 * data.dtype.itemsize))
    if "_shape" in parts:
        shape = tuple(parts.tensors[parts.stem + "_shape"].tolist())
    if scales.ndim < data.ndim:  # one for a matrix, or one for each row
        scales = scales.reshape(*shape[:-2], -1, 1)
    block = _block(settings, parts.stem, format, shape, scales)
    zero_points = parts.get("_zero_point") if "_zero_point" in parts else None
    if zero_points is not None and zero_points.dtype != torch.int32:
        zero_points = zero_points.reshape(scales.shape) if zero_points.float().any() else None
    weight = Quantized(data, scales, format, block, shape=shape, zero_points=zero_points)
    return _sorted_by_group(weight, parts.get("_g_idx")) if "_g_idx" in parts else weight


def _gpt_oss(parts: _Parts, settings: QuantSettings) -> Quantized:
    return Quantized(parts.get("_blocks"), parts.get("_scales"), "mxfp4", (1, 32))


def _awq(parts: _Parts, settings: QuantSettings) -> Quantized:
    """Words run along N, in AWQ's own order."""
    codes, zeros = (
        unpacked(_words(parts, ending)).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)
        for ending in ("qweight", "qzeros")
    )
    return _asymmetric(packed(codes.t(), torch.int32), zeros, parts, settings, columns=codes.shape[0])


def _gptq(parts: _Parts, settings: QuantSettings) -> Quantized:
    """Words run along K, as ours do. The first version of the format stores each zero point less one."""
    data, words = _words(parts, "qweight").t().contiguous(), _words(parts, "qzeros")
    if settings.zero_offset == "word":
        words = words + _ONE_IN_EACH_NIBBLE
    zeros = (unpacked(words) + (settings.zero_offset == "nibble")) & 15
    groups = parts.get("g_idx") if "g_idx" in parts else None
    weight = _asymmetric(data, zeros, parts, settings, columns=8 * data.shape[1] if groups is None else len(groups))
    return weight if groups is None else _sorted_by_group(weight, groups)


def _words(parts: _Parts, ending: str) -> Tensor:
    if (words := parts.get(ending)).dtype != torch.int32 or words.ndim != 2:
        raise ValueError(f"its {ending} is {tuple(words.shape)} in {words.dtype}, and not a matrix of int32")
    return words


def _asymmetric(data: Tensor, zeros: Tensor, parts: _Parts, settings: QuantSettings, columns: int) -> Quantized:
    """`zeros` and the scales have a row for each group. Zero points that are all in the middle need no storing."""
    scales, shape = parts.get("scales").t().contiguous(), (data.shape[0], columns)
    zero_points = zeros.t()[: shape[0]].to(torch.int8).contiguous() - 8
    block = _block(settings, parts.stem, "int4", shape, scales)
    return Quantized(data, scales, "int4", block, shape=shape, zero_points=zero_points if zero_points.any() else None)


def _block(settings: QuantSettings, key: str, format: str, shape: Sequence[int], scales: Tensor) -> tuple[int, ...]:
    """Of the config's blocks, the one that gives these scales. Names decide only between two that both do."""
    fitting: list[tuple[Scheme, tuple[int, ...]]] = []
    for scheme in settings.schemes:
        block = tuple(size if side == WHOLE else side for size, side in zip(shape[-2:], scheme.block, strict=True))
        if scheme.format == format and tuple(map(ceil_div, shape[-2:], block)) == scales.shape[-2:]:
            fitting.append((scheme, block))
    if not fitting:
        raise ValueError(f"no {format} block of the config gives scales of {tuple(scales.shape)} for {tuple(shape)}")
    module = key.rpartition(".")[0]
    named = [block for scheme, block in fitting if any(re.match(target, module) for target in scheme.targets)]
    return named[0] if named else fitting[0][1]


def _sorted_by_group(weight: Quantized, groups: Tensor) -> Quantized:
    """`groups` gives each column's group. Quantising in the order of the activations' sizes scatters them."""
    columns = weight.shape[-1]
    in_order = torch.arange(columns, device=groups.device) // weight.block[1]
    if groups.shape == (columns,) and (torch.equal(groups.long(), in_order) or bool((groups == -1).all())):
        return weight
    sorted_groups, order = groups.long().sort(stable=True)
    if weight.format != "int4" or weight.ndim != 2 or not torch.equal(sorted_groups, in_order):
        raise ValueError(f"its g_idx does not put {columns} columns of int4 into groups of {weight.block[1]}")
    data = packed(unpacked(weight._data)[:, order], torch.int32)
    return PermutedParameter(weight._replace(_data=data), order.int())
