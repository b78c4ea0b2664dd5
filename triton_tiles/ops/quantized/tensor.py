"""`Quantized`: a tensor in a block-scaled format, as checkpoints store it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...plans.product.spec import FORMATS, Storage
from ...plans.strided import ceil_div
from ..common import checks
from ..common.arguments import OPERAND_TYPES
from .storage import BLOCK_STEP, check_format, check_stored, dequantize, elements_in

_MXFP4_BLOCK_BYTES = 16


def check_block(block: Any) -> None:
    if not isinstance(block, tuple | list) or len(block) != 2 or not all(isinstance(x, int) and x > 0 for x in block):
        raise ValueError(f"block must be the rows and columns that share a scale, such as (1, 128), not {block!r}")


class Quantized:
    """A matrix, or a batch of them, whose every `block` of rows and columns shares one of the `scales`.

    The `data` of "fp8" is float8_e4m3fn, or its bits in uint8. "int4" has eight elements in an int32 or two in a uint8,
    each stored plus 8. "mxfp4" has two E2M1 elements in a uint8, and each 16 bytes may have an axis of their own. The
    first element lies in the lowest bits.

    Scales are floats, or exponents in uint8 or float8_e8m0fnu. `zero_points` are subtracted before scaling: int8 in
    the scales' shape, or packed down the rows in int32. `shape` is needed only if the last word of a row is not full.
    `dtype` is what it dequantises to on its own: by default that of 16-bit scales, or else bfloat16.
    """

    __slots__ = ("_columns", "_data", "_is_transposed", "block", "dtype", "format", "scales", "zero_points")

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        block: Sequence[int],
        *,
        shape: Sequence[int] | None = None,
        zero_points: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_format(format)
        check_block(block)
        if shape is not None and (not isinstance(shape, Sequence | Tensor) or len(shape) < 2):
            raise ValueError(f"shape must be that of a matrix, or of a batch of them, not {shape!r}")
        checks.check_tensor("data", data)
        checks.check_tensor("scales", scales, [*checks.DTYPES, torch.float8_e8m0fnu])
        if format == "mxfp4" and data.shape == (*scales.shape, _MXFP4_BLOCK_BYTES):
            data = data.flatten(-2)
        if (
            isinstance(zero_points, Tensor)
            and zero_points.dtype == torch.int32
            and min(zero_points.ndim, scales.ndim) > 1
        ):
            zero_points = _unpacked_down_rows(zero_points, scales.shape[-2])
        self._data, self.zero_points = data.detach(), zero_points
        self.scales = scales.detach().view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales.detach()
        self.format, self.block, self._is_transposed = format, tuple(block), False
        self.dtype = dtype or (scales.dtype if scales.dtype.itemsize == 2 else torch.bfloat16)
        self._columns = (
            int(shape[-1]) if shape is not None else data.shape[-1] * elements_in(format, data) if data.ndim else 0
        )
        checks.check_dtype("dtype", self.dtype, OPERAND_TYPES)
        held = check_stored(self._storage, self._tensors)
        if data.dtype.itemsize > 1 and data.shape[-1] > 1 and data.stride(-1) != 1:
            raise ValueError(f"data has strides {data.stride()}; it needs contiguous rows of words")
        if shape is not None and tuple(map(int, shape)) != held:
            raise ValueError(f"shape is {tuple(shape)}, but data holds {held}")

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def _storage(self) -> Storage:
        rows, columns = self.block
        if columns >= self._columns:  # a whole row
            columns = ceil_div(columns, BLOCK_STEP) * BLOCK_STEP
        return Storage(FORMATS[self.format], rows, columns, self._columns, int(self.zero_points is not None))

    @property
    def _tensors(self) -> list[Tensor]:
        return [self._data, self.scales] if self.zero_points is None else [self._data, self.scales, self.zero_points]

    @property
    def shape(self) -> torch.Size:
        *batch, rows, _ = self._data.shape
        return torch.Size((*batch, self._columns, rows) if self._is_transposed else (*batch, rows, self._columns))

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mT(self) -> "Quantized":
        """The transpose of each matrix. Its `data`, `scales` and `block` stay as they are stored."""
        return self._replace(_is_transposed=not self._is_transposed)

    def to(self, device: torch.device | str) -> "Quantized":
        """On another device."""
        moved = [tensor.to(torch.device(device)) for tensor in self._tensors]
        return self._replace(**dict(zip(("_data", "scales", "zero_points"), moved, strict=False)))

    def _replace(self, **changes: Any) -> "Quantized":
        other = object.__new__(type(self))  # torch.compile cannot trace `copy.copy`
        for name in self.__slots__:
            setattr(other, name, changes.get(name, getattr(self, name)))
        return other

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Each element times its scale in fp32, rounded to `dtype`."""
        result = dequantize(self._tensors, list(self._storage), dtype or self.dtype)
        return result.mT if self._is_transposed else result

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """Having this also keeps torch's own layers off their fast paths, which read the weights."""
        raise NotImplementedError(
            f"torch's {function.__name__} cannot take a Quantized: use triton_tiles' linear or grouped_mm, or its "
            "dequantize()"
        )

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={tuple(self.shape)}, format={self.format!r}, block={self.block}, device='{self.device}')"
        )


def _unpacked_down_rows(words: Tensor, rows: int) -> Tensor:
    if words.shape[-2] != ceil_div(rows, 8):
        raise ValueError(
            f"zero_points has shape {tuple(words.shape)}; in int32 it must pack the scales' {rows} rows by 8"
        )
    shifts = torch.arange(0, 32, 4, device=words.device)[:, None]
    return ((words.unsqueeze(-2) >> shifts & 15) - 8).flatten(-3, -2)[..., :rows, :].to(torch.int8)
