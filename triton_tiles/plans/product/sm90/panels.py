"""The Hopper kernel's operands as panels: their descriptors, and how many bytes of them a stage takes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....kernels.gemm.block_scales import BlockScales
from ....kernels.gemm.cluster_pipeline import make_cluster_pipeline
from ....kernels.gemm.concatenation import Segment
from ....kernels.gemm.packed_loaders import make_packed_pipeline
from ....kernels.gemm.pipeline import Link, Multicast, Panel, make_pipeline
from ....kernels.gemm.scaled_loaders import make_scaled_pipeline
from ....runtime.plan import Descriptor, Int, ParameterName, map_leaves
from ...strided import Strided, ceil_div
from ..problem import Problem
from ..quantized import batched_tensors, block_scales, with_axes_of
from ..ragged import gathered
from ..spec import K
from .config import SWIZZLE_COLUMNS, TRIMMED_BLOCK, WIDTH_STEP, HopperConfig

_Terms = Sequence[Sequence[Any]]  # each term's operands, which are (*batch, M or N, K) or absent


def sides(problem: Problem, config: HopperConfig) -> tuple[_Terms, _Terms]:
    """The operands along the tile's rows, and those along its columns."""
    a = [[problem.a], *([term.a] for term in problem.later)]
    b = [[b and b.transposed() for b in bs] for bs in (problem.bs, *(term.bs for term in problem.later))]
    return (b, a) if config.swapped else (a, b)


def is_k_major(terms: _Terms) -> bool:
    return all(operand.suits_tma for operand in terms[0])


def trimmed_width(problem: Problem, config: HopperConfig) -> Int | None:
    """The columns in use, where the kernel takes them at run time."""
    return Int(config.columns, WIDTH_STEP) if config.inline_ptx and config.swapped else None


def k_ends(problem: Problem, depth: int) -> list[int]:
    """Where each term ends along K. The next one starts with a new step."""
    lefts = [problem.a, *(term.a for term in problem.later)]
    return list(itertools.accumulate(ceil_div(a.shape[-1], _depth_of(a, problem.a, depth)) * depth for a in lefts))


def _depth_of(operand: Strided, first: Strided, depth: int) -> int:
    """A step has as many bytes of every term as `depth` elements of the first."""
    return depth * first.dtype.itemsize // operand.dtype.itemsize


def pipeline_maker(problem: Problem, config: HopperConfig) -> Any:
    """The pipeline in inline PTX, where a part needs it or gains by it.

    It can load fewer tokens than a swapped tile has room for. And its warpgroups never meet, so one of them scales or
    dequantises while the other multiplies.
    """
    if problem.is_block_scaled:
        return make_scaled_pipeline
    if problem.mixed:
        return make_packed_pipeline
    return make_cluster_pipeline if config.inline_ptx or config.swapped else make_pipeline


def make_panels(problem: Problem, config: HopperConfig) -> tuple[Panel, Int | None, tuple[Panel, ...]]:
    """The panel of A, how much the pipeline loads, and the panels of B.

    For a `ClusterPipeline` that amount is a stage's bytes, and otherwise the quarters of A's rows.
    """
    a, loaded, bs = _plain_panels(problem, config)
    if problem.ragged_axis == K and not problem.is_block_scaled:  # whose groups are whole steps
        down, across = sides(problem, config)
        a, bs = _along_ragged_k(a, down[0]), tuple(_along_ragged_k(b, across[0]) for b in bs)
    # A choice among quarters would cost a producer of four warps three more barriers at each step.
    if problem.gathered_side == "a":
        return _gathering(a, problem), None, bs
    if problem.gathered_side == "b":
        return a, None, tuple(_gathering(b, problem) for b in bs)
    if problem.quantized:
        a, bs = _with_scales(problem, config, a, bs)
    return a, loaded, bs


def make_segments(problem: Problem, config: HopperConfig) -> tuple[Segment, ...]:
    """The panels of each of several products that lie end to end."""
    each = [(a, *bs) for a, _, bs in (make_panels(segment, config) for _, segment in problem.segments)]
    longest = max(each, key=lambda panels: len(panels[0].links), default=())
    segments = []
    for (start, _), panels in zip(problem.segments, each, strict=True):
        row, column = (start, 0) if config.swapped else (0, start)
        segments.append(Segment(Int(row, 16), Int(column, 16), tuple(map(_with_as_many_links, panels, longest))))
    return tuple(segments)


def _with_as_many_links(panel: Panel, other: Panel) -> Panel:
    """The new ones start so far along K that they are never reached."""
    unreached = [link._replace(k_start=Int(2**31 - 16, 16)) for link in other.links[len(panel.links) :]]
    return panel._replace(links=(*panel.links, *unreached))


def _along_ragged_k(panel: Panel, operands: Sequence[Strided]) -> Panel:
    block = panel.descriptors[0].block[-2:]
    return panel._replace(descriptors=tuple(x.transposed().ragged_descriptor(*block) for x in operands))


def _gathering(panel: Panel, problem: Problem) -> Panel:
    """A mask along the rows would double the producer's instructions, so there is one only where a tile overhangs."""
    operand = gathered(problem)
    is_whole = operand.columns.value % panel.descriptors[0].block[-1] == 0
    return panel._replace(gathered=operand._replace(columns=None) if is_whole else operand)


def _with_scales(
    problem: Problem, config: HopperConfig, a: Panel, bs: tuple[Panel, ...]
) -> tuple[Panel, tuple[Panel, ...]]:
    """The panels with their operands' scales, and with the weights' stored bytes in place of any stand-ins."""
    (activation, weights), axes = problem.stored, len(problem.batch)
    if problem.mixed:
        rows, depth = a.descriptors[0].block[-2:]
        descriptors = tuple(batched_tensors(x, axes)[0].descriptor(rows, depth * x.storage.bits // 8) for x in weights)
        each = tuple(block_scales(x, axes)._replace(is_staged=config.scale_bytes(problem) > 0) for x in weights)
        return a._replace(descriptors=descriptors, scales=each), bs

    def scales(*operands: Any) -> tuple[BlockScales, ...]:
        """The blocks' height is a constant, since the producer has no time to divide at every step."""
        return tuple(block_scales(x, axes)._replace(block=x.storage[1:3]) for x in operands)

    return a._replace(scales=scales(with_axes_of(activation, problem.a))), (bs[0]._replace(scales=scales(*weights)),)


def _plain_panels(problem: Problem, config: HopperConfig) -> tuple[Panel, Int, tuple[Panel, ...]]:
    (down, across), depth, m = sides(problem, config), config.tile(problem)[2], problem.mnk[0]
    ends, quarters, columns = k_ends(problem, depth), 4, config.columns
    counts_bytes = pipeline_maker(problem, config) is not make_pipeline
    if problem.a.suits_tma and not config.swapped:
        quarters = min(ceil_div(4 * m, config.rows), 4)
    elif problem.a.suits_tma and counts_bytes and (config.inline_ptx or len(config.panel_widths) == 1):
        columns = min(m, columns)
    if config.bands == 1:
        a = make_panel(down, ends, 0, config.rows, depth, config.rows * (quarters % 4) // 4)
    else:  # a block is a band. Where K is contiguous, one box moves all three.
        moved = config.rows * quarters // 4 * is_k_major(down)
        a = make_panel(down, ends, 0, config.rows // config.bands, depth, moved)._replace(width=config.rows)
    left_out = config.rows * (4 - quarters) // 4 + (config.compiled_columns - columns) * is_k_major(across)
    loaded = Int(config.stage_bytes(problem) - left_out * config.step_bytes(problem) if counts_bytes else quarters)
    if config.inline_ptx:
        return a, loaded, (_whole_panel(problem, config, across, ends, columns),)
    if len(across[0]) > 1 and len(config.panel_widths) > 1:
        raise ValueError(f"a pair of weights shares one panel, so it cannot have {config.columns} columns")
    spans = zip(itertools.accumulate(config.panel_widths, initial=0), config.panel_widths, strict=False)
    return a, loaded, tuple(make_panel(across, ends, *span, depth, columns % config.columns) for span in spans)


def make_panel(terms: _Terms, ends: list[int], start: int, width: int, depth: int, rows_moved: int = 0) -> Panel:
    """A panel of each term's operands, which share the `width`."""
    share, k_major = width // len(terms[0]), is_k_major(terms)

    def described(x: Strided) -> Descriptor:
        step = _depth_of(x, terms[0][0], depth)
        descriptor = x.descriptor(share, step) if k_major else x.transposed().descriptor(step, share)
        return replace(descriptor, rounds_to_tf32=x.dtype == torch.float32, rows_moved=rows_moved or None)

    first, *later = (tuple(described(x or next(filter(None, term))) for x in term) for term in terms)
    starts = (end * blocks[0].block[-1 if k_major else -2] // depth for end, blocks in zip(ends, later, strict=False))
    links = zip(starts, later, (tuple(x is None for x in term) for term in terms[1:]), strict=False)
    return Panel(first, k_major, start, width, tuple(Link(Int(k, 16), blocks, absent) for k, blocks, absent in links))


def multicast(panels: tuple[Panel, tuple[Panel, ...]]) -> tuple[Panel, tuple[Panel, ...]]:
    """Those of A and of B, for a kernel that takes a cluster."""
    return map_leaves(lambda x: Multicast(x, ParameterName()) if isinstance(x, Descriptor) else x, panels)


def _whole_panel(problem: Problem, config: HopperConfig, terms: _Terms, ends: list[int], moved: int) -> Panel:
    """One panel as wide as the tile. A block is a power of two, so it may take several."""
    is_one_box = is_k_major(terms) and len(terms[0]) == 1
    block = TRIMMED_BLOCK if is_one_box else max(config.panel_widths[-1], SWIZZLE_COLUMNS)
    panel = make_panel(terms, ends, 0, block, config.tile(problem)[2], moved * is_one_box)
    return panel._replace(width=config.compiled_columns, trimmed_width=trimmed_width(problem, config))
