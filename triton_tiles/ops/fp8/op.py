"""The product that casts its operands to fp8 first. It has the gemm op's backward rule, whose products do so too."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...plans.job import Job
from ...plans.product.casting import BLOCK, plan_fp8_product
from ...plans.product.spec import GemmSpec, N
from ...runtime.plan import Plan
from ..common.op import Call, FusedOp, Needs
from ..common.registration import register
from ..product.op import Gemm, gemm, spec_of
from .recipe import check_operand_type, is_in_blocks


class Fp8Gemm(Gemm):
    """A block of `b` spans `block_rows` of its columns."""

    def __init__(self, block_rows: int) -> None:
        self._block_rows = block_rows

    def check(self, call: Call) -> None:
        super().check(call)
        if not takes(spec_of(call)):
            raise ValueError("a product in fp8 has one term, no packed or gathered operand, and no batch of weights")
        check_operand_type(spec_of(call).dtype)

    def plan(self, job: Job, config: Any = None) -> Plan:
        return plan_fp8_product(job, self._block_rows)

    def candidates(self, job: Job) -> Mapping[str, Any]:
        return {}

    def batched(self, call: Call, size: int, batched: Sequence[bool]) -> Call:
        if any(batched[1:]):
            raise NotImplementedError("vmap cannot map over the right side of a product in fp8")
        return super().batched(call, size, batched)

    def for_gradient(self, spec: GemmSpec, reads_b: bool) -> Gemm:
        """A weight keeps its square blocks. A gradient in such blocks would lose its small rows."""
        return gemm if not takes(spec) else self if reads_b else fp8_gemm

    def recomputed_gradients(self, derivative: Call, needs: Needs) -> list[Tensor | None]:
        return FusedOp.recomputed_gradients(self, derivative, needs)


def takes(spec: GemmSpec) -> bool:
    (a, bs), *others = spec.terms
    are_matrices = spec.ragged_axis != N if spec.groups else len(bs[0].shape) == 2
    are_ready = all(b.is_plain or (b.storage and is_in_blocks(b.storage)) for b in bs)
    return a.is_plain and are_ready and are_matrices and not others


fp8_gemm, fp8_gemm_by_weight = Fp8Gemm(1), Fp8Gemm(BLOCK)
register("fp8_gemm", fp8_gemm, [torch.Tag.flexible_layout])
register("fp8_gemm_by_weight", fp8_gemm_by_weight, [torch.Tag.flexible_layout])
