"""The gemm op for operands of which some are the `data` of packed matrices. `settings` say which, and how."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layouts import ChannelInterleaved
from ...plans.gemm.packed import NOT_PACKED, described, plan_packed_gemm
from ...plans.job import Job
from ...runtime.plan import Plan
from ..common.op import Call, FusedOp, Needs
from ..common.registration import register
from ..copy.packing import Packed, pack, unpack
from .op import gemm, product_shape


def stored(operand: Tensor | Packed) -> Tensor:
    return operand.data if isinstance(operand, Packed) else operand


def packing_settings(a: Tensor | Packed, bs: Sequence[Tensor | Packed]) -> list[int]:
    """Nothing, if no operand is packed."""
    if not any(isinstance(operand, Packed) for operand in (a, *bs)):
        return []
    if _settings("b", bs[0]) != _settings("b", bs[-1]):
        raise ValueError("the two matrices in b must have one shape and one layout")
    return _settings("a", a) + _settings("b", bs[0])


def _settings(name: str, operand: Tensor | Packed) -> list[int]:
    if not isinstance(operand, Packed):
        if isinstance(operand, Tensor) and operand.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(operand.shape)}; beside a packed matrix it needs two axes")
        return [NOT_PACKED, 0]
    if isinstance(operand.layout, ChannelInterleaved):
        raise ValueError(f"{name} is packed as {operand.layout}, which is not a matrix layout")
    return [operand.layout.strided_axis, torch.sym_int(operand.shape[operand.layout.strided_axis])]


class PackedGemm(FusedOp):
    def check(self, call: Call) -> None:
        if len(call.settings) != 4 or not {NOT_PACKED, 0, 1}.issuperset(call.settings[::2]):
            raise ValueError(f"{call.settings} does not say how two operands are packed")
        if NOT_PACKED == call.settings[0] == call.settings[2]:
            raise ValueError("no operand is packed")
        gemm.check(call._replace(settings=()))
        for index, data in enumerate(call.operands):
            layout, shape = described(data.shape, call.settings, index)
            if layout:
                Packed(data, layout, shape)  # checks the shape

    def shape(self, call: Call) -> tuple[int, ...]:
        a, b = (described(call.operands[index].shape, call.settings, index)[1] for index in (0, 1))
        return product_shape(a, b)

    def plan(self, job: Job, config: Any = None) -> Plan:
        return plan_packed_gemm(job)

    def batched(self, call: Call, size: int, batched: Sequence[bool]) -> Call:
        raise NotImplementedError("vmap does not take a product with a packed matrix; unpack it first")

    def operand_gradients(self, call: Call, gradients: Sequence[Tensor], needs: Needs) -> list[Tensor | None]:
        """The backward products run on unpacked copies, which the faster kernels can read."""
        forms = [described(data.shape, call.settings, index) for index, data in enumerate(call.operands)]
        operands = [
            data if layout is None else data.new_empty(shape) if data.is_meta else unpack(Packed(data, layout, shape))
            for data, (layout, shape) in zip(call.operands, forms, strict=True)
        ]
        found = gemm.operand_gradients(call._replace(operands=operands, settings=()), gradients, needs)
        return [
            gradient if layout is None or gradient is None else pack(gradient, layout).data
            for gradient, (layout, _) in zip(found, forms, strict=True)
        ]


packed_gemm = PackedGemm()
register("packed_gemm", packed_gemm)
