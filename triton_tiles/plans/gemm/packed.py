"""Old names, until the ops use `GemmSpec`."""

from collections.abc import Sequence

from .backends import plan_gemm
from .spec import GemmSpec, PackedLayout

NOT_PACKED = -1
plan_packed_gemm = plan_gemm


def described(stored: Sequence[int], settings: Sequence[int], operand: int) -> tuple[PackedLayout | None, tuple]:
    return GemmSpec.decode(settings).described(operand, stored)
