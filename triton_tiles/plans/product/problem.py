"""A product as every backend sees it, and the two ways to leave its epilogue to a second kernel."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...epilogues.ir.primitives import FP8_TYPES
from ...epilogues.ir.program import Output, Program
from ..builder import PlanBuilder
from ..column_groups.kernel import launch_groups, through_workspace
from ..copy import launch_copy
from ..job import Job
from ..pointwise import launch_each, launch_pointwise
from ..store import Store
from ..strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div, dense_strides, merge_axes
from .spec import GemmSpec, Groups, M, N, Operand, Storage, Term

NO_SLOT = -2  # of a stand-in, which no kernel reads
_MOST_STREAMING_ROWS = 64


class Problem(NamedTuple):
    """A product for one kernel: `a` is (*batch, M, K), each of `bs` (*batch, K, N), and the store is (*batch, M, N).

    They have the shapes and strides that the main loop sees, and `stored` has the same operands as they were given.
    With `groups` there is one batch axis, along which a tensor that has the ragged axis has size 1.
    """

    a: Strided
    bs: tuple[Strided, ...]
    store: Store
    stored: Term
    later: tuple[Term, ...] = ()  # more products to add, through whose K the main loop goes on
    groups: Groups | None = None
    ragged_axis: int | None = None
    promotes: bool = False  # whether sums of fp8 products are moved to fp32 as they grow
    fast_accum: bool = False  # as in its `GemmSpec`
    in_place: bool = False  # whether the result may be one of the arguments
    tf32: bool = False  # whether fp32 operands are rounded to TF32
    serves_many_lengths: bool = False  # whether its sizes are the longest of a range that a recording serves
    # If it is several products end to end: each one's first column, and its own problem.
    segments: tuple[tuple[int, "Problem"], ...] = ()

    def rows(self, start: int, count: int) -> "Problem":
        store = self.store.reshaped(lambda tensor: tensor.narrowed(-2, start, count))
        later = tuple(term._replace(a=term.a.narrowed(-2, start, count)) for term in self.later)
        return self._replace(a=self.a.narrowed(-2, start, count), store=store, later=later)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.a.shape[-2], self.bs[0].shape[-1], sum(self.depths)

    @property
    def mean_mnk(self) -> list[int]:
        """The shape of one group's product, if all are alike."""
        sizes = list(self.mnk)
        if self.groups and self.ragged_axis is not None:
            sizes[self.ragged_axis] = ceil_div(sizes[self.ragged_axis], self.groups.offsets.shape[0])
        return sizes

    @property
    def depths(self) -> list[int]:
        """Each term's K."""
        return [self.a.shape[-1], *(term.a.shape[-1] for term in self.later)]

    @property
    def accumulator(self) -> torch.dtype:
        return self.store.program.inputs[0]

    @property
    def multiplies(self) -> int:
        return math.prod((*(() if self.groups else self.batch), *self.mnk, len(self.bs)))

    @property
    def quantized(self) -> Storage | None:
        """How the weights are stored, if they are quantised."""
        return self.stored.bs[0].storage

    @property
    def mixed(self) -> Storage | None:
        """The same, if the main loop dequantises them. With `a` quantised too, it multiplies their fp8 data."""
        return None if self.is_block_scaled else self.stored.bs[0].storage

    @property
    def is_block_scaled(self) -> bool:
        return bool(self.stored.a.storage)

    @property
    def streams_constant_weights(self) -> bool:
        """Whether it is a plain product of few rows, as in a step of decoding, whose weights no kernel is writing."""
        if self.segments:
            return all(each.streams_constant_weights for _, each in self.segments)
        weights = [x for b in self.stored.bs for x in b.tensors] if self.mixed else self.bs
        is_plain = not (self.later or self.groups or self.gathered_side or self.stored.a.storage)
        return all(b.is_constant for b in weights) and is_plain and self.mnk[0] <= _MOST_STREAMING_ROWS

    @property
    def gathered_side(self) -> str:
        """Either "a" or "b", or empty if neither is gathered."""
        return "a" if self.stored.a.rows else "b" if self.stored.bs[0].rows else ""

    @property
    def traits(self) -> list[str]:
        """Words for the kernel's name."""
        words = [] if self.ragged_axis is None else [f"ragged{'mnk'[self.ragged_axis]}"]
        words += [f"gather{self.gathered_side}"] if self.gathered_side else []
        words += ["chained"] if self.later else []
        words += ["concatenated"] if self.segments else []
        words += [self.mixed.name] if self.mixed else ["blockscaled"] if self.quantized else []
        return words


class Scheduling(NamedTuple):
    """A scheduler and its argument, the grid, and the parts of K that a second kernel must add."""

    make_scheduler: Any
    partition: Any
    programs: int
    splits: int = 1


def make_problem(job: Job, spec: GemmSpec, store: Store) -> Problem:
    """The whole sum as one problem, whether or not a backend can run it."""
    first = spec.terms[0]
    dtype = torch.float8_e4m3fn if first.a.storage else spec.dtype
    (a, bs), *later = (
        Term(_as_matrix(term.a, dtype), tuple(b and _as_matrix(b, dtype) for b in term.bs)) for term in spec.terms
    )
    if spec.groups:
        a, bs = _as_batch(a), tuple(map(_as_batch, bs))
    else:
        a, bs, store = _with_merged_axes(a, bs, store)
    return Problem(
        *(a, bs, store, first, tuple(later), spec.groups, spec.ragged_axis),
        promotes=promotes(spec),
        fast_accum=spec.fast_accum,
        in_place=bool(job.out and store.arguments),
        tf32=job.tf32 and dtype == torch.float32 and job.device.has_tf32,
    )


def promotes(spec: GemmSpec) -> bool:
    return bool(spec.terms[0].a.storage) or (spec.dtype in FP8_TYPES and not spec.fast_accum)


def is_interleaved(operand: Operand) -> bool:
    """A packed matrix of one group is an ordinary matrix."""
    return bool(operand.packing) and operand.data.shape[0] > 1


def with_readable_data(builder: PlanBuilder, operand: Operand) -> Operand:
    """Launch a copy of packed groups, or of rows of quantised words, that are not contiguous.

    A compiler chooses the strides of what it computes, whatever they are in eager code.
    """
    data, inner = operand.data, 2 if operand.packing else 1
    if not (operand.packing or (operand.storage and data.dtype.itemsize > 1)) or 0 in data.shape:
        return operand
    axes = zip(data.shape[-inner:], data.strides[-inner:], dense_strides(data.shape[-inner:]), strict=True)
    if all(size == 1 or stride == dense for size, stride, dense in axes):
        return operand
    copy = builder.workspace(data.shape, data.dtype)
    launch_copy(builder, data, copy, "a contiguous copy of an operand's data")
    return operand._replace(data=copy)


def _as_matrix(operand: Operand, dtype: torch.dtype) -> Strided:
    """Along an interleaved axis, its stride is from one group to the next."""
    data = operand.data
    if operand.packing:
        interleave, between = data.shape[2], data.strides[0]
        across = between if is_interleaved(operand) else 1
        strides = (interleave, across) if operand.packing.axis else (across, interleave)
        return data._replace(shape=operand.shape, strides=strides)
    shape = operand._replace(is_transposed=False).shape
    if operand.storage and dtype.itemsize > 1:  # a stand-in, laid out as a dequantised copy would be
        data = Strided(NO_SLOT, dtype, shape, padded_strides(shape, dtype, CACHE_LINE_BYTES))
    data = data._replace(shape=shape, dtype=dtype if operand.storage else data.dtype)
    return data.transposed() if operand.is_transposed else data


def _as_batch(x: Strided) -> Strided:
    return x.broadcast_to((1, *x.shape)[-3:])


def _with_merged_axes(a: Strided, bs: Sequence[Strided], store: Store) -> tuple[Strided, tuple[Strided, ...], Store]:
    """Fold into M every leading axis that the weights do not vary along, and merge the other batch axes."""
    *batch, m, _ = store.shape
    k, n = a.shape[-1], bs[0].shape[-1] if store.is_padded else store.shape[-1]
    if store.has_blocks:  # which are counted from each matrix's first row
        return a.broadcast_to((*batch, m, k)), tuple(b.broadcast_to((*batch, k, n)) for b in bs), store
    # Each tensor as (*batch, M, ...), so that its last one or two axes can be set aside.
    tensors = [
        a.broadcast_to((*batch, m, k)),
        *(b.broadcast_to((*batch, k, n)).inserted(len(batch), m) for b in bs),
        *store.tensors,
    ]
    leading = len(batch) + 1
    heads = merge_axes([tensor.select(range(leading)) for tensor in tensors])
    if not heads[0].shape or any(head.strides[-1] for head in heads[1 : 1 + len(bs)]):
        heads = [head.inserted(len(head.shape), 1) for head in heads]
    a, *rest = (
        head._replace(shape=head.shape + tensor.shape[leading:], strides=head.strides + tensor.strides[leading:])
        for head, tensor in zip(heads, tensors, strict=True)
    )
    merged = tuple(b.select([*range(len(b.shape) - 3), -2, -1]) for b in rest[: len(bs)])
    return a, merged, store.with_tensors(rest[len(bs) :])


def padded_strides(shape: Sequence[int], dtype: torch.dtype, pitch_bytes: int) -> tuple[int, ...]:
    step = pitch_bytes // dtype.itemsize
    return dense_strides((*shape[:-1], ceil_div(shape[-1], step) * step))


def padded(builder: PlanBuilder, shape: Sequence[int], dtype: torch.dtype, pitch_bytes: int = VECTOR_BYTES) -> Strided:
    """A workspace whose rows start at multiples of `pitch_bytes`."""
    strides = padded_strides(shape, dtype, pitch_bytes)
    return builder.workspace((*shape[:-1], strides[-2]), dtype)._replace(shape=tuple(shape), strides=strides)


def partial_sums(builder: PlanBuilder, problem: Problem, splits: int) -> Store:
    """The store of each part's bare sums, into a workspace for each weight."""
    dtype, count = problem.accumulator, len(problem.bs)
    partials = tuple(padded(builder, (splits, *problem.store.shape), dtype) for _ in range(count))
    return Store(Program((dtype,) * count, (), tuple(Output(index, dtype) for index in range(count))), (), partials)


@contextmanager
def split_k(builder: PlanBuilder, problem: Problem, splits: int) -> Iterator[Store]:
    """The store for the kernel launched inside. With several splits, it has one more batch axis in front.

    The kernel then stores bare sums, and a second one adds them in order and runs the epilogue once. So it is
    with `segments` too, each of which has an epilogue of its own.
    """
    if problem.segments:
        sums = padded(builder, (splits, *problem.store.shape), problem.accumulator)
        yield problem.store._replace(
            results=(sums if splits > 1 else sums.select((1, 2)).broadcast_to(sums.shape[1:]),)
        )
        stores = [each.store for _, each in problem.segments]
        parts = [sums.narrowed(-1, start, each.mnk[1]) for start, each in problem.segments]
        parts = [x.broadcast_to(x.shape) for x in parts]  # which drops the strides of axes of size 1
        launch_each(builder, stores, "each product's sum over K, then its epilogue", parts)
        return
    if splits == 1:
        yield problem.store
        return
    store = partial_sums(builder, problem, splits)
    yield store
    launch_pointwise(builder, problem.store, f"sum of {splits} parts of K, then the epilogue", store.results)


@contextmanager
def second_kernel(builder: PlanBuilder, store: Store, ragged_axis: int | None, why: str | None) -> Iterator[Store]:
    """The store for the kernel launched inside. Given a reason, it stores bare sums for a second one."""
    if not why:
        yield store
        return
    if ragged_axis in (M, N) and any(x.strides[0] for x in store.arguments):
        raise ValueError(f"an argument for each group needs the epilogue in the product's own kernel, but {why}")
    first, second = through_workspace(builder, store)
    yield first
    launch_groups(builder, second, f"the epilogue, in a second kernel: {why}")
