"""The gradients of a function of a linear layer's logits in three products, one chunk of tokens at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...epilogues.decorator import epilogue
from ...epilogues.ir.composition import identity, preceded_by
from ...kernels.loss.tokens import TokenVectors
from ...plans.loss import LOSS_CHUNKS, chunk_rows
from ...plans.strided import CACHE_LINE_BYTES, ceil_div
from ...runtime.device import INTERPRETER, describe_device
from ...runtime.sizes import at_longest, least
from ..common.op import Call
from ..common.pointwise import pointwise
from ..product.op import gemm
from . import steps
from .scores import Head, Scores, program_of


@epilogue
def _scaled_relative(values: Tensor, scale: Tensor, largest: Tensor) -> Tensor:
    return values * (scale / torch.where(largest == 0, 1, largest))


@epilogue
def _scaled_column_sums(values: Tensor, scale: Tensor) -> Tensor:
    return (values * scale).sum(0)


def statistics_and_gradients(
    x: Tensor, head: Head, tokens: TokenVectors, gradients: Sequence[Tensor | None]
) -> TokenVectors:
    """The loss's route through the chunks. It finds each token's statistics on the way."""
    scores = Scores(x, head, tokens)
    written = ["logsumexp", "nll", "row_scale", *["weighted_logits"] * (tokens.smoothing_weight is not None)]
    dtype = tokens.label_weight.dtype
    tokens = tokens._replace(shift=scores.shift, **{name: x.new_empty(x.shape[:1], dtype=dtype) for name in written})

    def write(rows: slice, padded: Tensor) -> Tensor:
        part = TokenVectors(*(None if y is None else y[rows] for y in tokens))
        part = scores.write(x[rows], part, padded[:, : head.classes])
        steps.cross_entropy_gradient((head.classes,), [padded, head.class_weights, head.softcap, *part])
        return part.row_scale

    gradients_in_chunks(x, head, write, gradients, LOSS_CHUNKS)
    return tokens


def gradients_in_chunks(
    x: Tensor,
    head: Head,
    write: Callable[[slice, Tensor], Tensor],
    gradients: Sequence[Tensor | None],
    usual_chunks: int,
) -> None:
    """Fill those of the gradients of `x`, the linear weight and the bias that are not None.

    `write(rows, padded)` fills a chunk, whose rows are padded past the classes, and returns a scale for each row. The
    chunk times that scale is the gradient of those tokens' logits.
    """
    x_gradient, weight_gradient, bias_gradient = gradients
    (count, features), line = x.shape, CACHE_LINE_BYTES // x.dtype.itemsize
    pitch = ceil_div(head.classes, line) * line  # so that TMA reads the chunk as it lies, and at full speed
    machine = INTERPRETER if x.device.type == "meta" else describe_device(x.device)
    step = chunk_rows(machine, at_longest(count), pitch * x.dtype.itemsize, features, usual_chunks)

    buffer = x.new_empty((least(count, step), pitch), dtype=x.dtype)
    bias_sums, start = [], 0
    while start < count:
        length = least(count - start, step)  # never a constant, so that all chunks share their kernels
        rows, padded = slice(start, start + length), buffer[:length]
        row_scale = write(rows, padded)
        chunk, scale = padded[:, : head.classes], row_scale[:, None]
        if x_gradient is not None:
            _multiply_into(x_gradient[rows], chunk, head.weight, scale)
        if weight_gradient is not None:
            (largest,) = steps.largest_magnitude((), [row_scale])  # applied after the product: fp16 keeps x
            program, args = program_of(_scaled_relative, x.dtype, scale, largest)
            (scaled_x,) = pointwise.run(Call([x[rows]], args, program))
            _multiply_into(weight_gradient, chunk.t(), scaled_x, largest, adds=start > 0)
        if bias_gradient is not None:
            program, args = program_of(_scaled_column_sums, scale.dtype, scale)
            bias_sums += pointwise.run(Call([chunk], args, program))
        start += step
    if bias_gradient is not None:
        _add_into(bias_gradient, bias_sums)


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, scale: Tensor, adds: bool = False) -> None:
    """`out = a @ b * scale`, and if it `adds`, plus what `out` holds."""
    program = identity(scale.dtype, out.dtype)
    program = preceded_by(preceded_by(program, "add", 1) if adds else program, "mul", 1)
    gemm.run(Call([a, b], [scale, out] if adds else [scale], program), out)


def _add_into(out: Tensor, addends: Sequence[Tensor]) -> None:
    """In pairs, so that the number of chunks decides no kernel."""
    total, dtype = addends[0], addends[0].dtype
    for addend in addends[1:]:
        (total,) = pointwise.run(Call([total], [addend], preceded_by(identity(dtype, dtype), "add", 1)))
    pointwise.run(Call([total], [], identity(dtype, out.dtype)), out)
