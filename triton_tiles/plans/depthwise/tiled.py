"""Launches the kernels that keep a tile in each lane's registers."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ...kernels.depthwise.tiled import Lanes, direct_convolution, tiled_convolution
from ...kernels.depthwise.tiled_gradient import LaneGroups, tiled_weight_gradient
from ...language import View
from ...runtime.compiler import triton_dtype
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..copy import launch_copy
from ..names import kernel_name
from ..store import Store, store_stage
from ..strided import Strided, ceil_div, dense_strides, power_of_two, spanning_view
from .problem import DepthwiseProblem
from .window import Axis, make_strip, make_sweep

_POINT = Axis(taps=1, stride=1, dilation=1, before=0)
_MOST_INTERPRETED_LANES = 1 << 14


class TiledConfig(NamedTuple):
    """A lane's tile: `rows` by `columns` outputs of `vector` channels. `registers` caps each thread's."""

    rows: int
    columns: int
    vector: int = 1
    unrolled: bool = False
    warps: int = 4
    registers: int | None = None


class DirectConfig(NamedTuple):
    warps: int = 4


class TiledGradientConfig(NamedTuple):
    """A lane's share of a weight gradient: `filter_rows` rows of taps. `occupancy` counts programs for each SM."""

    rows: int
    columns: int
    filter_rows: int
    vector: int = 1
    lane_groups: int = 1  # in a program
    occupancy: int = 4
    warps: int = 4
    registers: int | None = None

    def with_occupancy(self, occupancy: int) -> "TiledGradientConfig":
        """The config with registers capped so that this many programs fit a multiprocessor: the grid is one wave."""
        return self._replace(occupancy=occupancy, registers=min(65536 // (32 * self.warps * occupancy) // 8 * 8, 255))


def _options(builder: PlanBuilder, config: TiledConfig | TiledGradientConfig) -> dict[str, Any]:
    capped = config.registers and builder.device.arch.startswith("sm_")
    cap = {"maxnreg": config.registers} if capped else {}
    return {"num_warps": config.warps, "num_stages": 1, **cap}


def _threads(builder: PlanBuilder, warps: int) -> int:
    return warps * (64 if builder.device.arch.startswith("gfx9") else 32)


def _lanes(builder: PlanBuilder, problem: DepthwiseProblem, config: TiledConfig) -> Lanes:
    *batch, channels, height, width = problem.target.shape
    sizes = (channels // config.vector, ceil_div(height, config.rows), ceil_div(width, config.columns))
    count = math.prod((*batch, *sizes))
    per_program = _threads(builder, config.warps)
    if builder.device.interpreted:
        per_program = power_of_two(count, 2, _MOST_INTERPRETED_LANES)
    groups, tile_rows, tile_columns = map(Int, sizes)
    total, inner = Int(count, wide=problem.wide), tuple(map(Int, batch[1:]))
    return Lanes(total, inner, groups, tile_rows, tile_columns, config.vector, per_program, problem.channels_last)


def _weight_view(weight: Strided, constant_strides: bool) -> View:
    view = weight.view(spanning=(-3, -2, -1))
    return View(view.pointer, (*view.strides[:-2], *weight.strides[-2:])) if constant_strides else view


def _channels_last_copy(builder: PlanBuilder, problem: DepthwiseProblem, weight: Strided) -> Strided:
    """Copy the filters to channels-last in the accumulator's type, since neighbouring lanes hold adjacent channels."""
    source, rank = weight.without_repeats(3), len(weight.shape)
    order = (*range(rank - 3), rank - 2, rank - 1, rank - 3)
    copy = builder.workspace(source.shape, problem.accumulator, dense_strides(source.shape, order))
    launch_copy(builder, source, copy, "the filters, with channels last")
    return copy.broadcast_to(weight.shape)


def launch_tiled(
    builder: PlanBuilder, problem: DepthwiseProblem, weight: Strided, store: Store, config: TiledConfig
) -> None:
    window, source, lanes = problem.window, problem.source, _lanes(builder, problem, config)
    if problem.channels_last and weight.strides[-3] != 1:
        weight = _channels_last_copy(builder, problem, weight)
    sweep = make_sweep(window.rows, window.transposed, config.rows, config.unrolled)
    vector, tiles = problem.column_vector(source), lanes.tile_columns.value
    strip = make_strip(window.columns, window.transposed, config.columns, vector, tiles, source.shape[-1])
    store_width = math.gcd(config.columns, problem.column_vector(problem.target))
    with store_stage(builder, store, (config.rows, config.columns)) as stage:
        operands = (
            problem.images(source),
            _weight_view(weight, True),
            problem.aligned_as(problem.target, stage),
            lanes,
        )
        constants = (window, sweep, strip, store_width, triton_dtype(problem.accumulator))
        why = f"each lane keeps {config.rows}x{config.columns} outputs of {config.vector} channel(s) in registers"
        programs = ceil_div(lanes.count.value, lanes.per_program)
        options = _options(builder, config) | store.options | builder.overlap
        name = kernel_name(problem.family, config[:3], *problem.traits, program=store.program)
        builder.launch(tiled_convolution, programs, operands + constants, why, name=name, **options)


def launch_direct(
    builder: PlanBuilder, problem: DepthwiseProblem, weight: Strided, store: Store, config: DirectConfig
) -> None:
    lanes = _lanes(builder, problem, TiledConfig(1, 1, warps=config.warps))
    with store_stage(builder, store, (1, 1)) as stage:
        operands = (problem.images(problem.source), _weight_view(weight, False), stage, lanes)
        arguments = (*operands, problem.window, triton_dtype(problem.accumulator))
        why = "one output per lane: the stride is too long for a register tile"
        programs = ceil_div(lanes.count.value, lanes.per_program)
        name = kernel_name(problem.family, (), "direct", *problem.traits, program=store.program)
        builder.launch(direct_convolution, programs, arguments, why, name=name, num_warps=config.warps, **store.options)


def launch_tiled_gradient(builder: PlanBuilder, problem: DepthwiseProblem, config: TiledGradientConfig) -> Strided:
    """Launch the kernel and return its partial sums: (parts, batch axes but the last, filters, rows, columns)."""
    window, source, gradient = problem.window, problem.source, problem.target
    *outer, images, channels, height, width = gradient.shape
    config = config._replace(rows=math.gcd(config.rows, height))
    tile_rows, tile_columns = height // config.rows, ceil_div(width, config.columns)
    tiles, groups = images * tile_rows * tile_columns, channels // config.vector
    size = _threads(builder, config.warps) // config.lane_groups
    row_groups = ceil_div(window.rows.taps, config.filter_rows)
    # As many parts as fill the card, less those that would not shorten the longest lane's loop.
    resident = builder.device.multiprocessors * config.occupancy * config.lane_groups
    most_parts = resident // (math.prod(outer) * groups * row_groups)
    parts = ceil_div(tiles, size * ceil_div(tiles, size * max(most_parts, 1)))
    count = parts * math.prod(outer) * groups
    partials = builder.workspace((parts, *outer, channels, window.rows.taps, window.columns.taps), problem.accumulator)

    sizes = (Int(count), Int(parts), tuple(map(Int, outer)), Int(groups), Int(tiles, wide=problem.wide))
    lane_groups = LaneGroups(*sizes, Int(tile_rows), Int(tile_columns), config.vector, size, config.lane_groups)
    arguments = (
        problem.images(source),
        problem.images(gradient),
        spanning_view(partials),
        lane_groups,
        window,
        make_sweep(replace(window.rows, taps=config.filter_rows), False, config.rows, True),
        *(
            make_strip(axis, False, config.columns, problem.column_vector(tensor), tile_columns, tensor.shape[-1])
            for axis, tensor in ((window.columns, source), (_POINT, gradient))
        ),
        config.filter_rows,
        width % config.columns != 0,
    )
    why = f"each lane sums {config.filter_rows} filter row(s) over tiles of {config.rows}x{config.columns} outputs"
    programs = ceil_div(count, config.lane_groups) * row_groups
    name = kernel_name("depthwise_wgrad", (config.rows, config.columns, config.vector), *problem.traits)
    builder.launch(tiled_weight_gradient, programs, arguments, why, name=name, **_options(builder, config))
    return partials
