"""Checks that tensors hold what a `Storage` says, and the op that dequantises them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...plans.product.quantized import plan_dequantize
from ...plans.product.spec import FORMATS, Operand, Storage
from ...plans.strided import ceil_div
from ..common import checks
from ..common.arguments import OPERAND_TYPES
from ..common.op import Call, UntunedOp
from ..common.registration import define

BLOCK_STEP = 16  # columns, the least that a tile is deep or wide
_LONGEST_BLOCK = 2**30
_DATA_TYPES = {"fp8": [torch.float8_e4m3fn, torch.uint8], "int4": [torch.int32, torch.uint8], "mxfp4": [torch.uint8]}
_SCALE_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8]


def check_format(format: Any) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(map(repr, FORMATS))}")


def elements_in(format: str, data: Tensor) -> int:
    """How many columns each of the data's elements holds."""
    return 1 if format == "fp8" else 2 * data.dtype.itemsize


def check_stored(storage: Storage, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns the quantised tensor's shape."""
    format = {number: name for name, number in FORMATS.items()}.get(storage.format)
    if format is None or len(tensors) != storage.tensors or storage.has_zero_points not in (0, 1):
        raise ValueError(f"{len(tensors)} tensors are not a quantised tensor of {storage}")
    data, scales, *zero_points = tensors
    checks.check_tensor(f"{format} data", data, _DATA_TYPES[format])
    if data.ndim < 2:
        raise ValueError(f"data has shape {tuple(data.shape)}; it needs two axes or more")
    shape, block = (*data.shape[:-1], storage.columns), (storage.block_rows, storage.block_columns)
    if storage.columns < 0 or data.shape[-1] != ceil_div(storage.columns, elements_in(format, data)):
        raise ValueError(
            f"{format} data of shape {tuple(data.shape)} in {data.dtype} does not hold a tensor of {shape}"
        )
    if min(block) < 1 or block[1] % BLOCK_STEP:
        raise ValueError(f"block is {block}; its columns must be a multiple of {BLOCK_STEP}, or a whole row")
    if max(block) > _LONGEST_BLOCK:
        raise ValueError(f"block is {block}; the limit for a side is {_LONGEST_BLOCK}")
    blocks = (*shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1]))
    for name, tensor, types in [
        ("scales", scales, _SCALE_TYPES),
        *(("zero_points", x, [torch.int8]) for x in zero_points),
    ]:
        checks.check_tensor(name, tensor, types)
        checks.check_device(name, tensor, data.device)
        if tuple(tensor.shape) != blocks:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {shape} in blocks of {block} needs {blocks}")
    return shape


_DEQUANTIZE = UntunedOp("dequantize", plan_dequantize)


def launch_dequantize(tensors: Sequence[Tensor], storage: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Unchecked, and below the dispatcher."""
    return _DEQUANTIZE.run(Call(tensors, [], identity(dtype), tuple(storage)))[0]


def quantized_rows(weight: Operand, start: int, stop: int, dtype: torch.dtype) -> Operand:
    """A range of the stored rows. One that starts inside a block has no scales of its own, and is dequantised."""
    assert weight.storage is not None
    rows, height = (..., slice(start, stop), slice(None)), weight.storage.block_rows
    if start % height:
        return Operand(launch_dequantize(weight.tensors, weight.storage, dtype)[rows])
    scales = [x[..., start // height : ceil_div(stop, height), :] for x in weight.scales]
    return weight._replace(data=weight.data[rows], scales=scales)


def _checked_shape(tensors: Sequence[Tensor], storage: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    checks.check_dtype("dtype", dtype, OPERAND_TYPES)
    return check_stored(Storage(*storage), tensors)


def _dequantize(tensors: Sequence[Tensor], storage: Sequence[int], dtype: torch.dtype) -> Tensor:
    _checked_shape(tensors, storage, dtype)
    return launch_dequantize(tensors, storage, dtype)


dequantize = define(
    "dequantize(Tensor[] tensors, int[] storage, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda tensors, storage, dtype: tensors[0].new_empty(_checked_shape(tensors, storage, dtype), dtype=dtype),
)
