"""The op whose accumulators are sums of products, and its backward rule. Its call holds an encoded `GemmSpec`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity, preceded_by
from ...epilogues.ir.primitives import FP8_TYPES
from ...epilogues.ir.program import Program
from ...plans.job import Job
from ...plans.product.backends import choose
from ...plans.product.plan import main_problem, plan_gemm
from ...plans.product.spec import GemmSpec, Groups, K, M, Operand, Term, product_shape
from ...runtime.plan import Plan
from ...tuning.keys import bucket
from ..common import torch_private
from ..common.arguments import accumulator_type
from ..common.op import Call, FusedOp, Needs, with_rank
from ..common.registration import register
from ..copy.packing import Packed, pack, unpack
from .checks import check_spec, sum_type

IN_FP32 = 2  # among the flags of `gemm_backward`: the operand is a cast of an fp32 tensor, whose gradient is wanted


def call_of(spec: GemmSpec, args: Sequence[Tensor], program: Program) -> Call:
    operands, settings = spec.encode()
    return Call(operands, args, program, settings)


def spec_of(call: Call | Job) -> GemmSpec:
    return GemmSpec.decode(call.operands, call.settings)


def _places(call: Call) -> GemmSpec:
    """The call's spec, with each tensor's index in its place."""
    return GemmSpec.decode(range(len(call.operands)), call.settings)


class Gemm(FusedOp):
    def check(self, call: Call) -> None:
        check_spec(spec := spec_of(call))
        count = len(spec.terms[0].bs)
        if call.program.inputs[: max(call.accumulators, 0)] != (sum_type(spec.dtype),) * count:
            raise ValueError(f"the program does not take {count} accumulator(s) and {len(call.args)} argument(s)")

    def shape(self, call: Call) -> tuple[int, ...]:
        return call.program.in_groups(spec_of(call).shape)

    def plan(self, job: Job, config: Any = None) -> Plan:
        return plan_gemm(job, config)

    def candidates(self, job: Job) -> Mapping[str, Any]:
        problem = main_problem(job)
        return {config.name: config for config in choose(job.device, problem).configs} if problem else {}

    def tuning_sizes(self, job: Job) -> Sequence[int]:
        """Tokens are bucketed: the ragged axis, or M, or K where `a` is transposed as in a weight's gradient."""
        spec = spec_of(job)
        (a, (b, *_)), tokens = spec.terms[0], spec.ragged_axis
        # At a range's most tokens the two Ks differ, if only one of them was taken to grow.
        *leading, n = spec.shape if spec.groups else product_shape((*a.shape[:-1], b.shape[-2]), b.shape)
        if tokens is None:
            tokens = K if a.data.strides[-2] == 1 and a.data.strides[-1] != 1 else M
        sizes = [math.prod(leading), n, *(term.a.shape[-1] for term in spec.terms)]
        sizes[tokens] = bucket(sizes[tokens])
        return (*sizes, *(spec.groups.offsets.shape if spec.groups else map(bucket, b.shape[:-2])))

    def batched(self, call: Call, size: int, batched: Sequence[bool]) -> Call:
        places = _places(call)
        if places.groups:
            raise NotImplementedError("vmap cannot map over grouped_mm with offs; make the mapped axis more groups")
        if any(x.packing for x in places.operands):
            raise NotImplementedError("vmap does not take a product with a packed matrix; unpack it first")
        wanted = {index for index, has_batch in enumerate(batched) if has_batch}
        for term in places.terms:  # each needs the axis from somewhere, and a pair of weights must keep one shape
            bs = [b.data for b in term.bs if b]
            wanted.update(bs if wanted.intersection(bs) else [term.a.data])
        if any(x.storage and wanted.intersection(x.tensors) for x in places.operands):
            raise NotImplementedError("vmap cannot map over a quantised operand")
        rank = 1 + max(x.ndim - has_batch for x, has_batch in zip(call.operands, batched, strict=True))
        operands = [
            with_rank(x if batched[index] else x.expand(size, *x.shape), rank) if index in wanted else x
            for index, x in enumerate(call.operands)
        ]
        return call._replace(operands=operands)

    def operand_gradients(self, call: Call, gradients: Sequence[Tensor], needs: Needs) -> list[Tensor | None]:
        """Each is a product with the other side of its term, and ragged along the same tokens."""
        spec, places = spec_of(call), _places(call)
        if any(needs) and (spec.dtype in FP8_TYPES or any(x.rows is not None for x in spec.operands)):
            raise RuntimeError("fp8 operands have no gradient, nor has a product with gathered rows; detach them")
        if call.program.group:
            gradients = [x.reshape(call.program.in_columns(x.shape)) for x in gradients]
        offsets = spec.groups.offsets if spec.groups else None
        groups = None if offsets is None else Groups(offsets)
        given = {place.data: x for place, x in zip(places.operands, spec.operands, strict=True)}
        operands = {index: _unpacked(x) for index, x in given.items()}
        found: list[Tensor | None] = [None] * len(needs)
        lefts = [term.a.data for term in places.terms if not is_column_major(operands[term.a.data].data)]
        for index, left, right in gradient_terms(call, operands, gradients, needs):
            choose_op = partial(self.for_gradient, reads_b=index in lefts)
            found[index] = contract(left, right, operands[index].data, found[index], needs[index], groups, choose_op)
        for index, operand in given.items():
            if operand.packing and (gradient := found[index]) is not None:
                found[index] = pack(gradient, operand.packed_layout).data
        for index, gradient in zip(places.groups.biases if places.groups else (), gradients, strict=False):
            if dtype := needs[index]:
                found[index] = _column_sums(gradient, offsets, dtype, spec.ragged_axis == M)
        return found

    def for_gradient(self, spec: GemmSpec, reads_b: bool) -> "Gemm":
        """The op for a product of the backward pass. If it `reads_b`, its right side is this op's, transposed."""
        return self

    def recomputed_gradients(self, derivative: Call, needs: Needs) -> list[Tensor | None]:
        has_chunks = spec_of(derivative).is_plain and not (derivative.program.group or derivative.program.reads_indices)
        if torch.is_grad_enabled() or torch_private.transforms_are_active() or not (any(needs) and has_chunks):
            return super().recomputed_gradients(derivative, needs)
        dtype = derivative.operands[0].dtype
        flags = tuple(0 if need is None else IN_FP32 if need == torch.float32 != dtype else 1 for need in needs)
        found = iter(torch.ops.triton_tiles.gemm_backward(*derivative._replace(settings=flags).serialized()))
        return [*(next(found) if need else None for need in needs), *found]


gemm = Gemm()
# For exact strides Inductor would compute an operand once more for each product, and for the backward pass.
register("gemm", gemm, [torch.Tag.flexible_layout])


def gradient_terms(
    call: Call, operands: Any, gradients: Sequence[Tensor], needs: Sequence[Any]
) -> Iterator[tuple[int, Any, Any]]:
    """An index into `operands`, which stand for the call's, and a `left @ right` to add to that one's gradient."""
    for a, bs in _places(call).terms:
        for b, gradient in zip(bs, gradients, strict=False):
            if b and needs[a.data]:
                yield a.data, gradient, operands[b.data].mT
            if b and needs[b.data]:
                yield b.data, operands[a.data].mT, gradient


def is_column_major(x: Tensor) -> bool:
    return x.stride(-2) == 1 and x.stride(-1) != 1


def contract(
    left: Any,
    right: Any,
    like: Tensor,
    addend: Tensor | None,
    dtype: torch.dtype | None,
    groups: Groups | None = None,
    choose_op: Callable[[GemmSpec], Gemm] = lambda _: gemm,
) -> Tensor:
    """`addend + left @ right` in the shape and layout of `like`: in a new tensor of `dtype`, or with None, in `like`.

    The two sides are tensors or `Operand`s. Batch axes that `like` lacks join the contraction.
    """
    left, right = Operand.of(left), Operand.of(right)
    if is_column_major(like) and not right.storage:
        addend = None if addend is None else addend.mT
        return contract(right.mT, left.mT, like.mT, addend, dtype, groups, choose_op).mT
    if groups is None and left.is_plain and right.is_plain:
        left, right = map(Operand, _with_batch_in_k(left.data, right.data, like))
    spec = GemmSpec((Term(left, (right,)),), groups)
    program = identity(accumulator_type(spec.dtype), dtype or like.dtype)
    call = call_of(spec, [], program) if addend is None else call_of(spec, [addend], preceded_by(program, "add", 1))
    if dtype:
        return choose_op(spec)(call)[0]
    choose_op(spec).run(call, like)
    return like


def _with_batch_in_k(left: Tensor, right: Tensor, like: Tensor) -> Sequence[Tensor]:
    *batch, rows, columns = product_shape(left.shape, right.shape)
    sizes = [*[1] * (len(batch) + 2 - like.ndim), *like.shape[:-2]]
    summed = [axis for axis, size in enumerate(batch) if sizes[axis] != size]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    if not summed:  # only axes of size 1 can be in the way
        return [x[(0,) * (x.ndim - like.ndim)] if x.ndim > like.ndim else x for x in (left, right)]
    depth = math.prod([left.shape[-1], *(batch[axis] for axis in summed)])
    left = left.expand(*batch, -1, -1).permute(*kept, -2, *summed, -1).reshape(*like.shape[:-2], rows, depth)
    return left, right.expand(*batch, -1, -1).permute(*kept, *summed, -2, -1).reshape(*like.shape[:-2], depth, columns)


def _unpacked(operand: Operand) -> Operand:
    """The backward products run on unpacked copies, which the faster kernels can read."""
    if not operand.packing:
        return operand
    data, shape = operand.data, operand.shape
    return Operand(data.new_empty(shape) if data.is_meta else unpack(Packed(data, operand.packed_layout, shape)))


def _column_sums(gradient: Tensor, offs: Any, dtype: torch.dtype, ragged_rows: bool) -> Tensor:
    """A bias's gradient: for each group, the sum of its rows."""
    if ragged_rows:
        ones = gradient.new_ones(gradient.shape[0], 8)[:, :1].mT  # at a pitch that TMA can read
        spec = GemmSpec((Term(Operand(ones), (Operand(gradient),)),), Groups(offs))
        return gemm(call_of(spec, [], identity(accumulator_type(gradient.dtype), dtype)))[0][:, 0]
    bounds = torch.cat([offs.new_zeros(1), offs]).cummax(0).values[:, None]
    columns = torch.arange(gradient.shape[1], device=offs.device)
    sums = gradient.sum(0, dtype=accumulator_type(gradient.dtype)).to(dtype)
    return torch.where((bounds[:-1] <= columns) & (columns < bounds[1:]), sums, 0)
