"""The views that a branch takes of its tensors. A replayed pass pays nothing for them, and autograd gets no nodes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...epilogues.ir.primitives import computed_in
from ...epilogues.ir.program import Output, Program
from ...plans.strided import view_strides
from ..common.arguments import accumulator_type
from ..common.call_builder import in_groups
from .flow import Flow
from .pointwise_each import Part
from .sums import Sum, evaluate, reshaped

_GROUP = 16  # columns


def viewed(flow: Flow, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Part]]:
    """The tensors as a pass takes them, and the copies that must run first: of the tables that the batch shares."""
    found, copies, leading = list(tensors), [], flow.branch.leading_sizes(tensors)
    for places, order, broadcast in flow.branch.views:
        read = [place for place in places if place not in flow.unread]  # the others may be stand-ins
        x = tensors[(read or places)[0]].permute(order)
        if broadcast:
            x = reshaped(x, (*(1 if axis in broadcast else size for axis, size in enumerate(leading)), -1))
            x, shape = x.expand(*leading, -1), (math.prod(leading), x.shape[-1])
            if view_strides(x.shape, x.stride(), shape) is None:
                copies.append(_copy_in_groups(x, rows := x.new_empty(x.shape)))
                x = rows
            x = x.view(shape)
        for place in places:
            found[place] = x
    return found, copies


def _copy_in_groups(x: Tensor, out: Tensor) -> Part:
    """A plain copy's tile follows the batch size and the length. One over groups of columns serves them all."""
    program = Program((computed_in(x.dtype),), (), (Output(0, x.dtype),), (math.gcd(x.shape[-1], _GROUP),))
    return Part(program, [in_groups(x, program)], in_groups(out, program))


def gradients_before_views(flow: Flow, tensors: Sequence[Tensor], gradients: Sequence[Any]) -> list[Any]:
    """Of the `tensors`, from the `gradients` of their views."""
    found, leading = list(gradients), flow.branch.leading_sizes(tensors)
    for places, order, broadcast in flow.branch.views:
        for place in (place for place in places if found[place] is not None):
            x, gradient = tensors[place], found[place]
            if broadcast:
                total = Output(0, x.dtype, "sum", tuple(axis - len(leading) - 1 for axis in broadcast), keepdim=True)
                summing = Program((accumulator_type(x.dtype),), (), (total,))
                (gradient,) = evaluate([Sum.of(gradient.view(*leading, -1))], summing)
            inverse = [order.index(axis) for axis in range(x.ndim)]
            found[place] = gradient.view([x.shape[axis] for axis in order]).permute(inverse)
    return found
