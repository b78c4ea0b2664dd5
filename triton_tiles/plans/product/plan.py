"""Plans a sum of products: first whatever no kernel can do in its main loop, and then one `Problem`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...epilogues.ir.composition import adding_first, identity
from ...epilogues.ir.program import Program
from ...runtime.plan import Plan
from ..blocks import fits_one_kernel
from ..builder import PlanBuilder
from ..column_groups.padding import suits_a_padded_tile, suits_padding
from ..job import Job
from ..routing import launch_sum_rows
from ..store import Store, allocate_results, plan_empty, store_into
from ..strided import Strided
from .backends import choose, is_supported
from .problem import Problem, make_problem, padded, promotes, second_kernel, with_readable_data
from .quantized import dequantized_copy
from .sm90.quantized import SCALED_BLOCK, obstacle_to_quantized
from .spec import GemmSpec, K, M, N, Operand, Term

# With this many rows for each weight, a dequantised copy for the Hopper kernel is better than the portable kernel.
_ROWS_FOR_A_COPY = 128
# Past these the copy is as good as the Hopper kernel's own dequantising, too: for one weight, and for a pair.
_MOST_ROWS_IN_REGISTERS = {1: 4096, 2: 1024}
_MOST_ROWS_TO_COPY = 8  # gathered ones, for each expert


def plan_gemm(job: Job, config: Any = None) -> Plan:
    """The plan for a job that holds an encoded `GemmSpec`. A `config` overrides the rules where it can run."""
    builder = PlanBuilder(job.device, job.slots)
    spec, store = _allocate_results(builder, job)
    if 0 in store.shape:
        plan_empty(builder, store)
    else:
        launch_product(builder, job, spec, store, config)
    return builder.finish()


def launch_product(builder: PlanBuilder, job: Job, spec: GemmSpec, store: Store, config: Any = None) -> None:
    """Add a product whose result is not empty."""
    with _reduced_to_one_problem(builder, job, spec, store) as problem:
        backend, configs, why = choose(job.device, problem, config)
        backend.launch(builder, problem, configs[0], why)


def main_problem(job: Job) -> Problem | None:
    """The problem that a job's `config` is for. None if there is nothing to multiply."""
    builder = PlanBuilder(job.device, job.slots)
    spec, store = _allocate_results(builder, job)
    if 0 in store.shape:
        return None
    with _reduced_to_one_problem(builder, job, spec, store) as problem:
        return problem if problem.multiplies else None


def product_store(spec: GemmSpec, results: Sequence[Strided], program: Program, arguments: Sequence[Strided]) -> Store:
    """A ragged M or N gains an axis of size 1 in front, along which an argument may have a matrix for each group."""
    return store_into(results, program, (1, *spec.shape)[-3:] if spec.groups else spec.shape, arguments)


def widest_group(weights: int, promotes: bool) -> int:
    """The most columns in a group that a tile holds. Promotion needs registers for a second accumulator."""
    return (128 if promotes else 256) // weights


def _allocate_results(builder: PlanBuilder, job: Job) -> tuple[GemmSpec, Store]:
    spec = GemmSpec.decode(job.operands, job.settings)
    results = allocate_results(builder, job.program, spec.shape, job.out)
    return spec, product_store(spec, results, job.program, job.arguments)


@contextmanager
def _reduced_to_one_problem(builder: PlanBuilder, job: Job, spec: GemmSpec, store: Store) -> Iterator[Problem]:
    """Launch what must come before and after the kernel that is launched inside."""
    spec = _with_readable_operands(builder, spec)
    first, *later = spec.terms
    # Terms that are summed apart are rounded to the operands' type, unless that has 8 bits.
    partial_type = store.program.inputs[0] if first.a.storage or spec.dtype.itemsize == 1 else spec.dtype
    if first.a.storage and not is_supported(job.device, make_problem(job, spec._replace(terms=(first,)), store)):
        spec = _with_dense_first_term(builder, spec)
    with second_kernel(builder, store, spec.ragged_axis, _why_not_in_a_tile(job, spec, store)) as store:
        if later and spec.terms[0].a.is_plain and not spec.groups and spec.shape[-2] >= _ROWS_FOR_A_COPY:
            spec = _with_dense_weights(builder, spec)  # so that the terms can be chained
        if later and not runs_as_a_chain(job, spec, store):
            spec, store = with_one_term(builder, job, spec, store, partial_type)
        problem = make_problem(job, spec, store)
        if _takes_a_copy(job, problem):
            problem = make_problem(job, _with_dense_weights(builder, spec), store)
        elif problem.gathered_side and (problem.mixed or _streams_experts(job, problem)):
            problem = make_problem(job, _with_rows_copied(builder, spec), store)
        yield problem


def _with_readable_operands(builder: PlanBuilder, spec: GemmSpec) -> GemmSpec:
    terms = []
    for a, bs in spec.terms:
        terms.append(Term(with_readable_data(builder, a), tuple(b and with_readable_data(builder, b) for b in bs)))
    return spec._replace(terms=tuple(terms))


def _why_not_in_a_tile(job: Job, spec: GemmSpec, store: Store) -> str | None:
    """Why the product's own store stage cannot run the epilogue, if it cannot."""
    if _takes_a_padded_tile(job, spec, store):
        return None
    axis = spec.ragged_axis
    widest = 1 if axis == N else widest_group(store.accumulators, promotes(spec))
    if axis != N and spec.terms[0].a.storage:  # a slice, of which each weight of a pair has its own
        widest = SCALED_BLOCK
    if store.is_padded or store.group > widest:
        return f"its groups have {store.filled} columns, and a tile takes powers of two up to {widest}"
    if not fits_one_kernel(store):
        return f"no tile holds both its groups of {store.filled} columns and its blocks"
    if spec.groups and axis in (M, N) and spec.groups.multiple_of % store.block[axis]:
        return "its blocks may straddle two groups"
    outputs = zip(store.program.outputs, store.results, strict=True)
    if axis in (M, N) and any(output.reduction and not result.strides[axis - 2] for output, result in outputs):
        return "it reduces along the ragged axis"
    return None


def _takes_a_padded_tile(job: Job, spec: GemmSpec, store: Store) -> bool:
    suits = suits_a_padded_tile(job.device, spec, store.filled) and suits_padding(store)
    return suits and is_supported(job.device, make_problem(job, spec, store))


def runs_as_a_chain(job: Job, spec: GemmSpec, store: Store) -> bool:
    """Whether one main loop can run through each term's K in turn: `[a1 a2] @ [b1; b2]`, uncopied."""
    terms = spec.terms[1:] if spec.terms[0].a.storage else spec.terms  # 16-bit terms may follow one in block fp8
    are_alike = all(x.is_plain and x.data.dtype == spec.dtype for term in terms for x in term.operands)
    are_matrices = all(len(x.shape) == 2 for x in spec.operands)
    return are_alike and are_matrices and is_supported(job.device, make_problem(job, spec, store))


def with_one_term(
    builder: PlanBuilder, job: Job, spec: GemmSpec, store: Store, dtype: torch.dtype
) -> tuple[GemmSpec, Store]:
    """Launch the sum of the other terms for each accumulator, in `dtype`, and have the store add those."""
    if len(spec.terms) == 1:
        return spec, store
    accumulator, counts, addends = store.program.inputs[0], [], list[Strided]()
    groups = spec.groups and spec.groups._replace(biases=())
    for index in range(store.accumulators):
        terms = tuple(Term(a, (bs[index],)) for a, bs in spec.terms[1:] if bs[index])
        counts.append(int(bool(terms)))
        if terms:
            total = builder.workspace(spec.shape, dtype)
            into_total = product_store(spec, [total], identity(accumulator, dtype), ())
            launch_product(builder, job._replace(out=None), spec._replace(terms=terms, groups=groups), into_total)
            addends += into_total.results
    store = store._replace(program=adding_first(store.program, tuple(counts)), arguments=(*addends, *store.arguments))
    return spec._replace(terms=spec.terms[:1]), store


def _takes_a_copy(job: Job, problem: Problem) -> bool:
    """Whether quantised weights are better dequantised first."""
    forms = {(b.storage, b.is_transposed) for b in problem.stored.bs}
    if len(forms) > 1 or not problem.mixed:  # a pair shares one loader
        return len(forms) > 1
    if problem.a.dtype == torch.float64:  # Triton 3.6 cannot compile an fp64 MMA whose operand was loaded as bytes
        return True
    rows, _, k = problem.mean_mnk
    if job.device.arch != "sm_90" or problem.a.dtype.itemsize != 2 or not k:
        return False
    is_one_launch = not (obstacle_to_quantized(problem) or problem.store.has_groups)
    return rows > _MOST_ROWS_IN_REGISTERS[len(problem.bs)] if is_one_launch else rows >= _ROWS_FOR_A_COPY


def _with_dense_first_term(builder: PlanBuilder, spec: GemmSpec) -> GemmSpec:
    """Its `a` is dequantised to bfloat16, whose range holds any scale, unless another term is of a wider type.

    The weights are left to the product's loader, which cannot start within a ragged K.
    """
    (a, bs), *later = spec.terms
    dtype = spec.dtype if spec.dtype.itemsize > 2 else torch.bfloat16
    if spec.ragged_axis == K:
        bs = tuple(dequantized_copy(builder, b, dtype) for b in bs)
    return spec._replace(terms=(Term(dequantized_copy(builder, a, dtype), bs), *later))


def _with_dense_weights(builder: PlanBuilder, spec: GemmSpec) -> GemmSpec:
    terms = []
    for term in spec.terms:
        dtype = spec._replace(terms=(term,)).dtype
        terms.append(term._replace(bs=tuple(b and dequantized_copy(builder, b, dtype) for b in term.bs)))
    return spec._replace(terms=tuple(terms))


def _streams_experts(job: Job, problem: Problem) -> bool:
    """Whether it is a step of decoding, where the gathering producer would be slower than the weights arrive."""
    is_decoding = problem.gathered_side == "a" and all(b.is_constant for b in problem.bs)
    return is_decoding and job.device.arch == "sm_90" and problem.mean_mnk[0] <= _MOST_ROWS_TO_COPY


def _with_rows_copied(builder: PlanBuilder, spec: GemmSpec) -> GemmSpec:
    """For TMA, which cannot gather. The Hopper kernel dequantises only where TMA loads the other operand."""
    ((a, bs),) = spec.terms
    copy = padded(builder, a.shape, spec.dtype)
    launch_sum_rows(builder, a.data, a.rows.inserted(1, 1), copy, "the gathered rows, in a copy")
    return spec._replace(terms=(Term(Operand(copy), bs),))
