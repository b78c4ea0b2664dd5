"""Plans several products of one input as one wide product, and one more kernel that runs all their epilogues.

With few rows, each would fill the card only with K split, and so take two launches of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Program
from ...runtime.plan import Plan
from ..builder import PlanBuilder
from ..job import Job
from ..store import Store, allocate_results, store_into
from ..strided import VECTOR_BYTES, Strided, ceil_div, dense_strides
from .backends import choose
from .plan import launch_product, runs_as_a_chain, with_one_term
from .problem import NO_SLOT, Problem, make_problem
from .sm90.config import HopperConfig
from .spec import GemmSpec


class ProductSettings(NamedTuple):
    """One product's share of a job: how many `operands` its encoded `spec` has, and its epilogue."""

    operands: int
    spec: tuple[int, ...]
    program: Program


def plan_concatenated(job: Job) -> Plan:
    """The job has each product's operands, arguments and `ProductSettings` in turn. All are matrices, with one `a`."""
    builder = PlanBuilder(job.device, job.slots)
    products = list(_products(builder, job))
    are_padded = any(store.is_padded for _, store in products)  # and so wider than their weights
    if are_padded or not _are_alike([spec for spec, _ in products]):
        for spec, store in products:
            launch_product(builder, job, spec, store)
        return builder.finish()
    if not all(len(spec.terms) == 1 or runs_as_a_chain(job, spec, store) for spec, store in products):
        products = [with_one_term(builder, job, spec, store, spec.dtype) for spec, store in products]
    segments = [make_problem(job, spec, store) for spec, store in products]
    backend, configs, why = choose(job.device, _end_to_end(segments, 1))
    config = next(filter(_keeps_to_one_segment, configs))
    problem = _end_to_end(segments, _tile_columns(config, segments[0]))
    backend.launch(builder, problem, config, f"{len(segments)} products, end to end: {why}")
    return builder.finish()


def _products(builder: PlanBuilder, job: Job) -> Iterator[tuple[GemmSpec, Store]]:
    operands, arguments = iter(job.operands), iter(job.arguments)
    for count, settings, program in job.settings:
        spec = GemmSpec.decode(islice(operands, count), settings)
        own = tuple(islice(arguments, len(program.inputs) - 1))
        yield spec, store_into(allocate_results(builder, program, spec.shape), program, spec.shape, own)


def _are_alike(specs: Sequence[GemmSpec]) -> bool:
    """Whether one compiled loader reads every weight where it lies."""
    a, weights = specs[0].terms[0].a, [spec.terms[0].bs[0] for spec in specs]
    forms = {(b.storage, b.is_transposed, *((x.dtype, x.strides, x.alignment) for x in b.tensors)) for b in weights}
    if len(forms) > 1 or not a.is_plain or any(b.shape[-1] % VECTOR_BYTES for b in weights):
        return False
    return a.data.suits_tma and (weights[0].data.suits_tma or weights[0].data.transposed().suits_tma)


def _end_to_end(segments: Sequence[Problem], tile_columns: int) -> Problem:
    """The one wide problem. It goes as far along K as any segment, and its own operands and store are stand-ins."""
    widths = [ceil_div(each.mnk[1], tile_columns) * tile_columns for each in segments]
    *starts, width = accumulate(widths, initial=0)
    deepest = max(segments, key=lambda each: each.mnk[2])
    (b,), shape = deepest.bs, (deepest.mnk[0], width)
    sums = Strided(NO_SLOT, deepest.accumulator, shape, dense_strides(shape))
    return deepest._replace(
        bs=(b._replace(shape=(b.shape[0], width)),),
        store=Store(identity(deepest.accumulator, sums.dtype), (), (sums,)),
        segments=tuple(zip(starts, segments, strict=True)),
    )


def _keeps_to_one_segment(config: Any) -> bool:
    """Whether a program loads only for its own tiles, from the operands as they lie, and any width will do."""
    if not isinstance(config, HopperConfig):
        return True
    return not (config.multicasts or config.tail or config.realigned or config.uneven)


def _tile_columns(config: Any, problem: Problem) -> int:
    if isinstance(config, HopperConfig):
        return config.used_tile(problem)[0 if config.swapped else 1]
    return config.tile[1]
