"""The casts to fp8 that are launches of their own: of weights, and of matrices that no kernel of the branch wrote."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...plans.product.casting import fp8_storage, plan_gather_into
from ...plans.product.spec import Operand
from ..common.op import Call, UntunedOp
from ..common.pointwise import pointwise
from ..fp8.matrix import BLOCK, Forms, Fp8Matrix, Scaled, plain_of
from .branch import Layer, Step, fp8_layers, fp8_width, spans_of
from .pointwise_each import Part, run_each
from .sums import Sum, cast, evaluate_into, sum_rows

_gather_into = UntunedOp("gather_into", plan_gather_into)


def in_forms(x: Any, forms: Forms, dtype: torch.dtype) -> Fp8Matrix:
    """`x` is a tensor, gathered rows, or a matrix that has its fp8 forms. `dtype` is the operands' type."""
    if isinstance(x, Fp8Matrix) and (x.rowwise or not forms.rowwise) and (x.columnwise or not forms.columnwise):
        return x
    x = plain_of(x)
    if isinstance(x, Operand):
        if not forms.any_fp8:
            return Fp8Matrix(x.shape, plain=sum_rows(x.data, x.rows[:, None], dtype) if forms.plain else None)
        matrix = Fp8Matrix.empty(x.data, x.shape, forms, dtype)
        program, results = matrix.storing(identity(torch.float32, dtype), 0)
        _gather_into.run(Call(x.tensors, results, program))
        return matrix
    matrix = Fp8Matrix.empty(x, x.shape, forms._replace(plain=False))
    if forms.any_fp8:
        cast_into(x, matrix)
    return matrix._replace(plain=cast(x, dtype) if forms.plain else None)


def cast_into(x: Tensor, matrix: Fp8Matrix) -> None:
    evaluate_into([Sum.of(x)], identity(torch.float32, x.dtype), (), {0: matrix})


def empty_weights(step: Step, tensors: Sequence[Tensor]) -> Fp8Matrix:
    """The step's fp8 weights, one above the other. The input's gradient is then one product."""
    first = _as_rows(fp8_layers(step)[0], tensors)
    shape = (*first.shape[:-2], fp8_width(step), first.shape[-1])
    return Fp8Matrix.empty(first, shape, Forms(columnwise=BLOCK))


def cast_weight(layer: Layer, tensors: Sequence[Tensor], columnwise: Scaled | None) -> Operand:
    """As (N, K). The same launch fills any `columnwise` form."""
    weight = _as_rows(layer, tensors)
    matrix = Fp8Matrix.empty(weight, weight.shape, Forms(rowwise=BLOCK))
    cast_into(weight, matrix._replace(columnwise=columnwise))
    return matrix.as_left


def with_row_scales(weight: Operand) -> Operand:
    """The same matrix with its scales repeated for each row, so that it can be cut inside a block."""
    (data, scales), (blocks, steps) = weight.tensors, weight.scales[0].shape
    repeated = scales.new_empty((steps, blocks, BLOCK), dtype=torch.float32)
    run_each([Part.copy(scales.mT[..., None].expand(repeated.shape), repeated)])
    return Operand(data, fp8_storage(1, data.shape[-1]), (repeated.view(steps, -1).mT,))


def transposed_weights(step: Step, tensors: Sequence[Tensor]) -> Fp8Matrix:
    """For a backward pass that was left none. A weight that is stored in fp8 is only moved, and not rounded again."""
    weights, spans = empty_weights(step, tensors), spans_of(step)
    for layer in fp8_layers(step):
        weight, part = _as_rows(layer, tensors), weights.rows(spans[layer])
        if not layer.scales:
            cast_into(weight, part)
            continue
        data, scales = part.mT.as_left.tensors
        move = Call([weight.view(torch.uint8).mT], [], identity(torch.uint8, torch.uint8))
        pointwise.run(move, data.view(torch.uint8))
        run_each([Part.copy(tensors[layer.scales[0]].mT, scales)])
    return weights


def _as_rows(layer: Layer, tensors: Sequence[Tensor]) -> Tensor:
    """The weight with a row for each output."""
    return tensors[layer.weight].mT if layer.is_transposed else tensors[layer.weight]
