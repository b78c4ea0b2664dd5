"""The composite ops `matmul` and `linear`, which an exported model stores. Each is one call of the gemm op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...epilogues import composition
from ...epilogues.program import Program
from ...epilogues.serialization import parse
from ...plans.gemm.backends import FAST_ACCUMULATION
from ..common import checks
from ..common.arguments import accumulator_type, autocast
from ..common.op import Call, Lowered
from ..common.registration import define
from .op import EIGHT_BIT_TYPES, gemm, product_shape, sum_type
from .packed import packed_gemm
from .sharding import any_distributed, sharded_gemm


def epilogue_input_type(operand: torch.dtype, scaled: bool) -> torch.dtype:
    """Unscaled int8 sums stay exact integers."""
    return accumulator_type(operand) if scaled else sum_type(operand)


def _check_not_truncated(program: Program) -> None:
    for position, output in enumerate(program.outputs):
        if output.dtype is None and program.dtype_of(output.value).is_floating_point:
            raise TypeError(
                f"the epilogue's result {position} is floating, and the default for unscaled int8 operands, int32, "
                "would truncate it; pass out_dtype"
            )


class Product(NamedTuple):
    """The arguments of both ops. In order: multiply, scale, add the bias, run the epilogue."""

    a: Tensor
    b: Sequence[Tensor]
    bias: Sequence[Tensor]
    epilogue: str | None
    args: Sequence[Tensor]
    out_dtype: torch.dtype | None
    scale_a: Tensor | None = None
    scale_b: Sequence[Tensor] = ()
    fast_accum: bool = False
    packing: Sequence[int] = ()

    @property
    def has_vector(self) -> bool:
        return self.a.ndim == 1 or self.b[0].ndim == 1

    def call(self) -> Call:
        """A vector becomes a matrix of one row or column, and the arguments and the program make room for that axis."""
        a, bs, args = self.a, self.b, list(self.args)
        seen = epilogue_input_type(a.dtype, scaled=self.scale_a is not None or bool(self.scale_b))
        default = a.dtype if a.dtype not in EIGHT_BIT_TYPES else torch.bfloat16 if seen.is_floating_point else seen
        program = composition.identity(seen) if self.epilogue is None else parse(self.epilogue)
        if self.out_dtype is None and not default.is_floating_point:
            _check_not_truncated(program)
        program = composition.with_default_dtype(program, self.out_dtype or default)
        for op, tensors in (("add", self.bias), ("mul", self.scale_b), ("mul", [self.scale_a])):
            if tensors and tensors[0] is not None:
                program = composition.preceded_by(program, op, len(bs), shared=len(tensors) < len(bs))
                args[:0] = tensors  # type: ignore[assignment]
        if seen != sum_type(a.dtype):
            program = composition.taking_accumulators(program, sum_type(a.dtype), len(bs))
        if bs[0].ndim == 1:
            bs, args = [b.unsqueeze(-1) for b in bs], [x.unsqueeze(-1) if x.ndim else x for x in args]
            program = composition.with_axis_inserted(program, -1)
        if a.ndim == 1:
            a, args = a.unsqueeze(0), [x.unsqueeze(-2) if x.ndim else x for x in args]
            program = composition.with_axis_inserted(program, -2)
        return Call([a, *bs], args, program, tuple(self.packing) or (FAST_ACCUMULATION if self.fast_accum else ()))

    def lowered(self, transposes: bool = False) -> Lowered:
        """A weight is cast before it is transposed, as a shortcut will do it: the order can change the strides."""
        bs = [autocast(b).t() if transposes else autocast(b) for b in self.b]
        call = self._replace(a=autocast(self.a), b=bs).call()
        op = packed_gemm if self.packing else sharded_gemm if any_distributed(call.tensors) else gemm
        if not self.has_vector:
            return Lowered(op, call)
        shape = product_shape(self.a.shape, bs[0].shape)
        shapes = [shape] if self.epilogue is None else [output.shape(shape) for output in parse(self.epilogue).outputs]
        return Lowered(op, call, shapes)

    def compute_into(self, out: Tensor) -> None:
        if self.has_vector:
            checks.check_out(out, product_shape(self.a.shape, self.b[0].shape), out.dtype, self.a.device)
            out = out.unsqueeze(-1) if self.b[0].ndim == 1 else out
            out = out.unsqueeze(-2) if self.a.ndim == 1 else out
        (packed_gemm if self.packing else gemm).into(self.call(), out)


_REST = (
    "Tensor[] bias, str? epilogue, Tensor[] args, ScalarType? out_dtype, "
    "Tensor? scale_a, Tensor[] scale_b, bool fast_accum, int[] packing"
)
matmul_op = define(f"matmul(Tensor a, Tensor[] b, {_REST}) -> Tensor[]", lambda *given: Product(*given).lowered().run())
matmul_out_op = define(
    f"matmul_out(Tensor(a!) out, Tensor a, Tensor[] b, {_REST}) -> ()",
    lambda out, *given: Product(*given).compute_into(out),
)
linear_op = define(
    f"linear(Tensor x, Tensor[] weight, {_REST}) -> Tensor[]",
    lambda *given: Product(*given).lowered(transposes=True).run(),
)
