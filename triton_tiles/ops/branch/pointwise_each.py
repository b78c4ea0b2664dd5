"""Several elementwise programs in one launch, each on tensors of its own. For small ones, the launch is the cost."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Output, Program
from ...plans.builder import PlanBuilder
from ...plans.job import Job
from ...plans.pointwise import launch_each
from ...plans.store import store_into
from ...runtime.plan import Plan
from ..common.arguments import accumulator_type
from ..common.op import Call, UntunedOp
from ..common.pointwise import pointwise
from .derivatives import constant


class Part(NamedTuple):
    """`out = program(*inputs)`. For a program over groups of columns, the tensors are in groups.

    A program that has a second result reduces that to `total`, which keeps its axes.
    """

    program: Program
    inputs: Sequence[Tensor]
    out: Tensor
    total: Tensor | None = None

    @classmethod
    def copy(cls, source: Tensor, out: Tensor) -> "Part":
        return cls(identity(accumulator_type(source.dtype), out.dtype), [source], out)

    @classmethod
    def zeros(cls, out: Tensor) -> "Part":
        return cls(constant(0, out.dtype), [out], out)

    @property
    def results(self) -> list[Tensor]:
        return [self.out] if self.total is None else [self.out, self.total]

    def summing_rows(self, total: Tensor) -> "Part":
        """The same, and the sum of each of its columns in the vector `total`."""
        (output,), rank = self.program.outputs, self.out.ndim
        rows = tuple(range(-rank, self.program.row_axis + 1))
        program = self.program.giving([output, Output(output.value, total.dtype, "sum", rows, keepdim=True)])
        return self._replace(program=program, total=total.view(*[1] * len(rows), *self.out.shape[len(rows) :]))


def _plan(job: Job) -> Plan:
    """The settings are the programs, and the tensors are each one's results and then its inputs."""
    builder, tensors, stores = PlanBuilder(job.device, job.slots), iter(job.operands + job.arguments), []
    for program in job.settings:
        results, inputs = ([*islice(tensors, len(values))] for values in (program.outputs, program.inputs))
        stores.append(store_into(results, program, program.in_columns(results[0].shape), inputs))
    launch_each(builder, stores, f"{len(stores)} elementwise programs, side by side")
    return builder.finish()


_pointwise_each = UntunedOp("pointwise_each", _plan)


def run_each(parts: Sequence[Part]) -> None:
    """Below autograd. No part may read what another writes."""
    parts = [part for part in parts if all(part.out.shape)]
    if len(parts) == 1 and parts[0].total is None:
        program, (first, *others), out, _ = parts[0]
        pointwise.run(Call([first], others, program), out)
    elif parts:
        first, *others = [x for part in parts for x in (*part.results, *part.inputs)]
        programs = tuple(part.program for part in parts)
        _pointwise_each.run(Call([first], others, programs[0], programs))
