"""The forward product of a linear cross-entropy, with the three things that its epilogue can make of the logits."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue, epilogue
from ...epilogues.ir.composition import identity, preceded_by, with_default_dtype
from ...epilogues.ir.program import Builder, Node, Output, Program
from ...epilogues.ir.staged import first_program, parse_epilogue
from ...kernels.loss import gradient
from ...kernels.loss.tokens import TokenVectors
from ...plans.strided import VECTOR_BYTES
from ..common.arguments import accumulator_type, lower_epilogue
from ..common.op import Call
from ..common.pointwise import pointwise
from ..product.op import gemm
from . import steps


class Head(NamedTuple):
    """What turns a matrix of tokens into logits, and the classes' weights. `softcap` comes with its reciprocal."""

    weight: Tensor
    bias: Tensor | None
    class_weights: Tensor | None
    softcap: Tensor | None
    reciprocal: Tensor | None

    @property
    def classes(self) -> int:
        return self.weight.shape[0]


@epilogue
def capped(logits: Tensor, softcap: Tensor | None, reciprocal: Tensor) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits * reciprocal)


@epilogue
def _exponentials(logits: Tensor, classes: Tensor, label: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """kernels/loss/gradient.py says how a logit is stored whose exponential is too large."""
    exponent = logits - shift
    exponential = torch.exp2(exponent * math.log2(math.e))  # half the instructions of `exp`
    is_positive = logits > gradient.LEAST_POSITIVE.value
    scale = torch.where(is_positive, gradient.POSITIVE_SCALE.value, gradient.NEGATIVE_SCALE.value)
    marked = logits * scale - gradient.NEVER_ZERO.value
    stored = torch.where(exponent > gradient.LARGEST_EXPONENT.value, marked, exponential)
    return stored, torch.where(classes == label, 0, exponential).sum(-1)


@epilogue
def _reductions(
    logits: Tensor, classes: Tensor, label: Tensor, weights: Tensor | None, softcap: Tensor | None, reciprocal: Tensor
) -> tuple[Tensor, ...]:
    logits = capped(logits, softcap, reciprocal)
    weighted = logits if weights is None else logits * weights
    return logits.logsumexp(-1), torch.where(classes == label, logits, 0).sum(-1), weighted.sum(-1)


def program_of(
    function: Epilogue, dtype: torch.dtype, *args: Tensor | None, group: int = 3
) -> tuple[Program, list[Tensor]]:
    """The function's program for operands and results of `dtype`, and the arguments that it takes.

    Each of `args` is a number, a value for each column, a column, or None. A function that works across its
    columns is given a `group` of them.
    """
    kinds = tuple(None if x is None else (x.ndim, x.dtype) for x in args)
    return _traced(function, dtype, kinds, group), [x for x in args if x is not None]


@functools.lru_cache(256)
def _traced(
    function: Epilogue, dtype: torch.dtype, kinds: tuple[tuple[int, torch.dtype] | None, ...], group: int
) -> Program:
    shapes, cpu = ((), (group,), (2, 1)), torch.device("cpu")
    examples = [kind and torch.empty(shapes[kind[0]], dtype=kind[1], device=cpu) for kind in kinds]
    text, _ = lower_epilogue(function, examples, (2, group), cpu, accumulator_type(dtype))
    assert text is not None
    program = with_default_dtype(first_program(parse_epilogue(text)), dtype)
    return dataclasses.replace(program, nodes=tuple(map(_flushed, program.nodes)))


def _flushed(node: Node) -> Node:
    """No term of a softmax under 2**-126 matters, and `exp2` takes four more instructions to keep those."""
    return node._replace(op="flushed_exp2") if (node.op, node.dtype) == ("exp2", torch.float32) else node


def product(
    x: Tensor, head: Head, columns: slice, program: Program, args: list[Tensor], out: Tensor | None = None
) -> list[Tensor]:
    """The program's results on the logits of some classes."""
    if head.bias is not None:
        program, args = preceded_by(program, "add", 1), [head.bias[columns], *args]
    if program.group:
        args = [_in_groups(argument, program.group) for argument in args]
    return gemm.run(Call([x, head.weight[columns].t()], args, program), out)


def _in_groups(argument: Tensor, group: int) -> Tensor:
    if argument.ndim == 1:
        return argument.view(-1, group)
    return argument[..., None] if argument.ndim else argument


def stored_columns(out: Tensor) -> list[slice]:
    """TMA stores only rows that end at a multiple of 16 bytes, so the last few classes get a launch of their own."""
    classes = out.shape[1]
    whole = classes - classes % (VECTOR_BYTES // out.dtype.itemsize) if classes > 1024 else classes
    return [slice(0, whole), slice(whole, classes)] if whole < classes else [slice(0, classes)]


def class_indices(label: Tensor, classes: int) -> Tensor:
    builder = Builder([torch.int32])
    counting = builder.finish([Output(builder.index([-1], dtype=torch.int32), torch.int32)])
    return pointwise.run(Call([label[:1].expand(classes)], [], counting))[0]


def statistics_alone(x: Tensor, head: Head, tokens: TokenVectors) -> TokenVectors:
    """One product that stores no logits, for a loss that needs no gradients now."""
    indices, smooths = class_indices(tokens.label, head.classes), tokens.smoothing_weight is not None
    given = (indices, tokens.label[:, None], head.class_weights if smooths else None, head.softcap, head.reciprocal)
    program, args = program_of(_reductions, accumulator_type(x.dtype), *given)
    if smooths:
        logsumexp, label_logit, weighted_logits = product(x, head, slice(None), program, args)
        return tokens._replace(logsumexp=logsumexp, label_logit=label_logit, weighted_logits=weighted_logits)
    logsumexp, label_logit = product(x, head, slice(None), program.giving(program.outputs[:2]), args)
    return tokens._replace(logsumexp=logsumexp, label_logit=label_logit)


class Scores:
    """Writes a chunk's scores: its logits, or where that spares a pass over them, their exponentials.

    bf16 has fp32's range, so `exp(logit - shift)` can be stored for a shift that is known before the product: the
    label's logit. Label smoothing and a soft cap need the logits themselves, and fp16 lacks the range. Wider types
    would lose precision, and their products are slow enough to hide the pass.
    """

    def __init__(self, x: Tensor, head: Head, tokens: TokenVectors) -> None:
        self._head, self.shift = head, None
        if x.dtype == torch.bfloat16 and tokens.smoothing_weight is None and head.softcap is None:
            self._indices = class_indices(tokens.label, head.classes)
            self.shift = x.new_empty(x.shape[:1], dtype=torch.float32)
            steps.label_logits((), [x, head.weight, head.bias, *TokenVectors(label=tokens.label, shift=self.shift)])

    def write(self, x: Tensor, tokens: TokenVectors, out: Tensor) -> TokenVectors:
        """Write the scores of these tokens, and with exponentials, add their sums to the tokens' vectors."""
        others, *last = [self._write_columns(x, tokens, columns, out) for columns in stored_columns(out)]
        return tokens._replace(others=others, last_others=last[0] if last else None)

    def _write_columns(self, x: Tensor, tokens: TokenVectors, columns: slice, out: Tensor) -> Tensor | None:
        head = self._head
        if self.shift is not None:
            given = (self._indices[columns], tokens.label[:, None], tokens.shift[:, None])
            program, args = program_of(_exponentials, x.dtype, *given)
        elif head.softcap is not None:
            program, args = program_of(capped, x.dtype, head.softcap, head.reciprocal)
        else:
            program, args = identity(accumulator_type(x.dtype), x.dtype), []
        sums = product(x, head, columns, program, args, out[:, columns])
        return sums[0] if sums else None
