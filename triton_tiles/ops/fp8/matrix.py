"""A matrix in the forms that its products read.

fp8 tensor cores want K contiguous in both operands, and blocks of scales that lie along K. So a matrix that is summed
along its rows in one product, and along its columns in another, is cast once for each:

    product            left                 right
    forward            x, rowwise           weight, rowwise
    input's gradient   gradient, rowwise    weight, columnwise
    weight's gradient  gradient, columnwise x, columnwise
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.ir.fp8 import with_fp8_results
from ...epilogues.ir.program import Program
from ...plans.product.casting import BLOCK, fp8_storage, orientation
from ...plans.product.spec import Operand
from ...plans.strided import ceil_div
from ..common.call_builder import in_groups


class Forms(NamedTuple):
    """Which forms of a matrix are wanted. The `plain` one is in the operands' own type.

    For each fp8 form, it says how many of that form's rows share a scale: 1 or `BLOCK`, or 0 if it is not wanted.
    """

    plain: bool = False
    rowwise: int = 0
    columnwise: int = 0

    @property
    def any_fp8(self) -> bool:
        return bool(self.rowwise or self.columnwise)


class Scaled(NamedTuple):
    """e4m3 `data` whose rows run along K, and a scale for each block. The data is padded along K, to whole blocks."""

    data: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, like: Tensor, shape: Sequence[int], block_rows: int) -> "Scaled":
        """A step of the main loop reads one scale of each row, so those are contiguous."""
        *batch, rows, depth = shape
        blocks = ceil_div(depth, BLOCK)
        data = like.new_empty((*batch, rows, blocks * BLOCK), dtype=torch.float8_e4m3fn)
        return cls(data, like.new_empty((*batch, blocks, ceil_div(rows, block_rows)), dtype=torch.float32).mT)

    @property
    def block_rows(self) -> int:
        return 1 if self.scales.shape[-2] == self.data.shape[-2] else BLOCK


class Fp8Matrix(NamedTuple):
    """A matrix, or a batch of them. A form that it lacks is None, and the `columnwise` one holds its transpose."""

    shape: tuple[int, ...]
    plain: Any = None
    rowwise: Scaled | None = None
    columnwise: Scaled | None = None

    @classmethod
    def empty(cls, like: Tensor, shape: Sequence[int], forms: Forms, dtype: torch.dtype | None = None) -> "Fp8Matrix":
        """On the device of `like`. `dtype` is that of the plain form."""
        *batch, rows, columns = shape
        plain = like.new_empty(shape, dtype=dtype) if forms.plain else None
        rowwise = Scaled.empty(like, shape, forms.rowwise) if forms.rowwise else None
        columnwise = Scaled.empty(like, (*batch, columns, rows), forms.columnwise) if forms.columnwise else None
        return cls(tuple(shape), plain, rowwise, columnwise)

    @property
    def mT(self) -> "Fp8Matrix":
        *batch, rows, columns = self.shape
        plain = None if self.plain is None else self.plain.mT
        return Fp8Matrix((*batch, columns, rows), plain, self.columnwise, self.rowwise)

    def rows(self, part: slice) -> "Fp8Matrix":
        """A range that starts and stops at the edges of blocks."""
        start, stop = part.start, part.stop
        plain = None if self.plain is None else self.plain[..., part, :]
        rowwise, columnwise = self.rowwise, self.columnwise
        if rowwise:
            blocks = slice(start // rowwise.block_rows, stop // rowwise.block_rows)
            rowwise = Scaled(rowwise.data[..., part, :], rowwise.scales[..., blocks, :])
        if columnwise:
            columnwise = Scaled(columnwise.data[..., part], columnwise.scales[..., start // BLOCK : stop // BLOCK])
        return Fp8Matrix((*self.shape[:-2], stop - start, self.shape[-1]), plain, rowwise, columnwise)

    def columns(self, part: slice) -> "Fp8Matrix":
        return self.mT.rows(part).mT

    @property
    def as_left(self) -> Operand:
        assert self.rowwise is not None
        (data, scales), depth = self.rowwise, self.shape[-1]
        return Operand(data[..., :depth], fp8_storage(self.rowwise.block_rows, depth), (scales,))

    @property
    def as_right(self) -> Operand:
        return self.mT.as_left.mT

    def storing(self, program: Program, output: int) -> tuple[Program, list[Tensor]]:
        """The program with results for all its forms in place of the one numbered `output`, and their tensors."""
        wanted, tensors = [], []
        if self.rowwise:
            data, scales = self.as_left.tensors
            wanted.append(orientation(self.rowwise.block_rows, is_transposed=False))
            tensors += [in_groups(data, program), scales]
        if self.columnwise:
            data, scales = (x.mT for x in self.mT.as_left.tensors)
            wanted.append(orientation(self.columnwise.block_rows, is_transposed=True))
            scales = in_groups(scales, program) if self.columnwise.block_rows == 1 else scales
            tensors += [in_groups(data, program), scales]
        if self.plain is not None:
            outputs = program.outputs
            plain = outputs[output]._replace(dtype=self.plain.dtype)
            program, output = program.giving([*outputs[:output], plain, *outputs[output:]]), output + 1
            tensors.insert(0, in_groups(self.plain, program))
        return with_fp8_results(program, output, tuple(wanted), BLOCK), tensors


def plain_of(x: Any) -> Any:
    return x.plain if isinstance(x, Fp8Matrix) else x
