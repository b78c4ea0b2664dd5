"""The ops that only exported programs of earlier releases call. Each is now a spelling of `gemm` or of a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.common.op import Call
from ..ops.common.registration import CALL_SCHEMA, define
from ..ops.product.call import SCHEMA_TAIL, packed_operands, quantized_operands, uncast_call
from ..ops.product.op import gemm
from ..plans.product.spec import GemmSpec, Groups, Operand, Storage, Term


def _packed(call: Call) -> GemmSpec:
    return GemmSpec((packed_operands(call.operands[0], call.operands[1:], call.settings),))


def _grouped(call: Call) -> GemmSpec:
    """`a`, each `b`, the offsets, and any biases."""
    end = 1 + call.accumulators
    a, *bs = map(Operand, call.operands[:end])
    return GemmSpec((Term(a, tuple(bs)),), Groups(call.operands[end], call.operands[end + 1 :]))


def _quantized(call: Call) -> GemmSpec:
    """`a`, each weight's tensors, the scales of an `a` in fp8, and then any offsets and biases."""
    a = call.operands[0]
    end = 1 + call.accumulators * Storage(*call.settings[1:]).tensors + (a.dtype == torch.float8_e4m3fn)
    term, rest = quantized_operands(a, call.operands[1:end], call.settings), call.operands[end:]
    return GemmSpec((term,), Groups(rest[0], rest[1:]) if rest else None)


def _define(name: str, read: Callable[[Call], GemmSpec]) -> None:
    def respelled(*given: Any) -> Call:
        call = Call.parsed(*given)
        operands, settings = read(call).encode()
        return call._replace(operands=operands, settings=settings)

    schema = f"{name}({CALL_SCHEMA}, ScalarType? operand_dtype=None) -> Tensor[]"
    define(schema, lambda *given: gemm(respelled(*given)))
    define(f"{name}_out({CALL_SCHEMA}, Tensor(a!) out) -> ()", lambda *x: gemm.into(respelled(*x[:-1]), x[-1]))


def _matmul_out(out: Tensor, *given: Any) -> None:
    uncast_call(*given).into(out)


def _copy_out(x: Tensor, epilogue: str | None, args: list[Tensor], dtype: torch.dtype | None, out: Tensor) -> None:
    torch.ops.triton_tiles.copy_into(out, x, epilogue, args, dtype, [])


_define("packed_gemm", _packed)
_define("grouped_gemm", _grouped)
_define("quantized_gemm", _quantized)
define(f"matmul_out(Tensor(a!) out, Tensor a, Tensor[] b, {SCHEMA_TAIL}) -> ()", _matmul_out)
define("copy_out(Tensor x, str? epilogue, Tensor[] args, ScalarType? out_dtype, Tensor(a!) out) -> ()", _copy_out)
