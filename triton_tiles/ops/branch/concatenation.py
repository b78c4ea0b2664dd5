"""Runs a step's small products in one launch, and their epilogues in another: the queries, keys and values."""

from collections.abc import Sequence

from torch import Tensor

from ...epilogues.ir.composition import adding_first
from ...epilogues.ir.program import Program
from ...plans.product.concatenation import ProductSettings, plan_concatenated
from ...runtime.sizes import at_longest
from ..common.call_builder import in_groups
from ..common.op import Call, UntunedOp
from .branch import Product, Step, width_of
from .flow import Flow
from .sums import Sum, as_matrix, spec_of

_MOST_ELEMENTS = 5 * 2**19  # of all results. Larger ones fill the card apart, with no trip through memory for the sums.

_concatenated = UntunedOp("concatenated_gemm", plan_concatenated)


def products_to_concatenate(flow: Flow, step: Step, rows: int) -> list[Product]:
    """Several of the step's products, or none. Each has one accumulator, and saves nothing for the backward pass."""
    plain = [x for x in step if len(x.columns) == 1 and not (x in flow.derivatives and flow.derivatives[x].saved)]
    is_small = 0 < at_longest(rows) * width_of(tuple(plain)) <= _MOST_ELEMENTS
    return plain if len(plain) > 1 and is_small else []


def evaluate_concatenated(
    sums: Sequence[Sum], programs: Sequence[Program], args: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """Each `program(sum, *args)` as a matrix, below autograd. The sums share their last term's left operand."""
    operands, arguments, settings = list[Tensor](), list[Tensor](), list[ProductSettings]()
    for total, program, own in zip(sums, programs, args, strict=True):
        tensors, spec = spec_of([total]).encode()
        operands += tensors
        arguments += [*(in_groups(x, program) for x in total.addends), *own]
        settings.append(ProductSettings(len(tensors), spec, adding_first(program, (len(total.addends),))))
    return [*map(as_matrix, _concatenated.run(Call(operands, arguments, programs[0], tuple(settings))))]
