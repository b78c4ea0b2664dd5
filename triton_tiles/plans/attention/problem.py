"""What both passes of attention know of a call, and the kernels' arguments that they share."""

from typing import Any, NamedTuple

import torch

from ...epilogues.codegen.source import Precision, jit_function
from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Program
from ...kernels.attention.parts import Dropout, Heads, Operands
from ...language import StoreStage, View
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..job import Job
from ..names import kernel_name
from ..pointwise import launch_pointwise
from ..store import Store
from ..strided import VECTOR_BYTES, Strided, ceil_div, power_of_two, spanning_view
from .tiles import LARGEST_HEAD, Tiling, choose_tiling

HEADS_INNER = (0, 2, 1, 3)  # the order in memory of (batch, heads, tokens, size), as linear layers read and write it
_ROW_ALIGNMENT = 16  # elements, which fill a vector of any type
_COPY_TILING = (8, 256), 4


class Attention(NamedTuple):
    """The logits are `program(scores, *arguments)`. With a type for them, `logsumexp` and `weights` are results too."""

    program: Program
    dropout: float = 0.0
    has_heads_inner: bool = False  # in the output's memory
    logsumexp: torch.dtype | None = None
    weights: torch.dtype | None = None


class Tensors(NamedTuple):
    """A call's operands. All but the first three may be None. Those after the `seed` are the backward pass's."""

    query: Any
    key: Any
    value: Any
    sinks: Any = None
    seed: Any = None
    output: Any = None
    statistics: Any = None
    ranges: Any = None
    output_gradient: Any = None
    logsumexp_gradient: Any = None
    weights_gradient: Any = None


class AttentionProblem:
    """A job's settings are its `Attention`, the names of its operands, and then the pass's own."""

    def __init__(self, job: Job) -> None:
        self.attention, names = job.settings[:2]
        self.tensors = Tensors(**dict(zip(names, job.operands, strict=True)))
        self.builder, self._job = PlanBuilder(job.device, job.slots), job
        query, _, value = self.tensors[:3]
        self.shape = (*query.shape[:3], value.shape[2])  # of the scores
        self.dtype = query.dtype
        count, sizes = query.shape[1], (query.shape[3], value.shape[3])
        tiles = power_of_two(sizes[0], 16, LARGEST_HEAD), power_of_two(sizes[1], 16, LARGEST_HEAD)
        precision = _precision(job)
        self.heads = Heads(Int(count), count // value.shape[1], *sizes, *tiles, precision)

    @property
    def operands(self) -> Operands:
        return Operands(*map(spanning_view, self.tensors[:3]))

    @property
    def sinks(self) -> View | None:
        sinks = self.tensors.sinks
        return sinks and any_length_view(sinks.broadcast_to((*self.shape[:3], 1)).select(range(3)))

    @property
    def dropout(self) -> Dropout | None:
        return self.tensors.seed and Dropout(self.tensors.seed.pointer(), self.attention.dropout)

    def function(self, program: Program) -> Any:
        return jit_function(program, Precision(is_coarse=self.dtype == torch.bfloat16, has_fp16=False))

    def scoring(self) -> StoreStage:
        """It may launch copies, so all results must have been allocated."""
        *_, m, n = self.shape
        self.builder.check_epilogue(self.attention.program)
        arguments = tuple(self._with_aligned_rows(x.broadcast_to(self.shape)) for x in self._job.arguments)
        extent = None, None, Int(m), Int(padded(n), _ROW_ALIGNMENT)
        return StoreStage(extent, self.function(self.attention.program), arguments, ())

    def _with_aligned_rows(self, x: Strided) -> View:
        """Every head reads a mask again. So a copy that they can load in vectors pays, and serves every length."""
        if not x.strides[-1]:
            return any_length_view(x)
        is_aligned = x.alignment == VECTOR_BYTES and all(step % _ROW_ALIGNMENT == 0 for step in x.strides[:-1])
        if not (is_aligned and x.strides[-1] == 1 and x.shape[-1] % _ROW_ALIGNMENT == 0):
            source = x.without_repeats(1)
            x = self.builder.workspace((*source.shape[:-1], padded(source.shape[-1])), x.dtype)
            x = x._replace(shape=source.shape).broadcast_to(source.shape)
            store = Store(identity(x.dtype), (source,), (x,))
            launch_pointwise(self.builder, store, "the rows of a mask or a bias, aligned", tiling=_COPY_TILING)
        return x.broadcast_to(self.shape).view()

    def tiling(self, kernel: Any) -> Tiling:
        arguments = [x.broadcast_to(self.shape) for x in (*self._job.arguments, self.tensors.weights_gradient) if x]
        argument_bytes = sum(x.dtype.itemsize for x in arguments if all(x.strides[-2:]))
        return choose_tiling(kernel.__name__, self._job.device, self.heads, self.dtype.itemsize, argument_bytes)

    def launch(self, kernel: Any, arguments: tuple[Any, ...], why: str, walks_queries: bool = False) -> None:
        batch, heads, m, n = self.shape
        tiling = self.tiling(kernel)
        tile = (tiling.step, tiling.own) if walks_queries else (tiling.own, tiling.step)
        programs = batch * heads * ceil_div(n if walks_queries else m, tiling.own)
        name = kernel_name(kernel.__name__, tile, program=self.attention.program)
        arguments = (*arguments, self.heads, Int(m), Int(n), tile)
        self.builder.launch(kernel, programs, arguments, why, name=name, **tiling.options, **self.builder.overlap)


def _precision(job: Job) -> str:
    """Six products of bf16 parts are as accurate as one in fp32, and three times as fast as Triton's own."""
    if job.tf32 and job.device.has_tf32:
        return "tf32"
    return "bf16x6" if job.operands[0].dtype == torch.float32 and job.device.capability >= 80 else "ieee"


def padded(length: int) -> int:
    return ceil_div(length, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def any_length_view(x: Strided) -> View:
    """For strides that may be multiples of a length. Each factor that the compiler learnt would cost a compile."""
    pointer, strides = x.view()
    return View(pointer, tuple(Int(step.value, wide=step.wide) if type(step) is Int else step for step in strides))


def each_of(stacked: Strided) -> list[View]:
    """The tensors along the first axis."""
    rest = range(1, len(stacked.shape))
    return [spanning_view(stacked.narrowed(0, index, 1).select(rest)) for index in range(stacked.shape[0])]
