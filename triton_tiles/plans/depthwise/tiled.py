"""Launches the kernels that keep a tile in each lane's registers."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ...kernels.depthwise.tiled import Lanes, direct_convolution, tiled_convolution
from ...kernels.depthwise.tiled_gradient import Teams, tiled_weight_gradient
from ...language import View
from ...runtime.compiler import triton_dtype
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..copy import launch_copy
from ..store import Store, store_stage
from ..strided import Strided, ceil_div, dense_strides, power_of_two
from .problem import Problem, spanning_view
from .window import Axis, make_strip, make_sweep

_POINT = Axis(taps=1, stride=1, dilation=1, before=0)
_MOST_INTERPRETED_LANES = 1 << 14


class TiledConfig(NamedTuple):
    """A lane computes `rows` by `columns` outputs of `vector` channels. `registers` caps each thread's."""

    rows: int
    columns: int
    vector: int = 1
    unrolled: bool = False
    warps: int = 4
    registers: int | None = None


class DirectConfig(NamedTuple):
    warps: int = 4


class TiledGradientConfig(NamedTuple):
    """A lane sums `filter_rows` rows of taps. A program has `teams` teams; a multiprocessor gets `load` programs."""

    rows: int
    columns: int
    filter_rows: int
    vector: int = 1
    teams: int = 1
    load: int = 4
    warps: int = 4
    registers: int | None = None

    def loaded(self, load: int) -> "TiledGradientConfig":
        """The grid is one wave, so a cap on registers must let all of a multiprocessor's programs run at once."""
        return self._replace(load=load, registers=min(65536 // (32 * self.warps * load) // 8 * 8, 255))


def _options(builder: PlanBuilder, config: TiledConfig | TiledGradientConfig) -> dict[str, Any]:
    capped = config.registers and builder.device.arch.startswith("sm_")
    cap = {"maxnreg": config.registers} if capped else {}
    return {"num_warps": config.warps, "num_stages": 1, **cap}


def _threads(builder: PlanBuilder, warps: int) -> int:
    return warps * (64 if builder.device.arch.startswith("gfx9") else 32)


def _lanes(builder: PlanBuilder, problem: Problem, config: TiledConfig) -> Lanes:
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


def _channels_last_copy(builder: PlanBuilder, problem: Problem, weight: Strided) -> Strided:
    """Lanes side by side hold channels side by side, so they want their taps that way, and already widened."""
    source, rank = weight.without_repeats(3), len(weight.shape)
    order = (*range(rank - 3), rank - 2, rank - 1, rank - 3)
    copy = builder.workspace(source.shape, problem.accumulator, dense_strides(source.shape, order))
    launch_copy(builder, source, copy, "the filters, with channels last")
    return copy.broadcast_to(weight.shape)


def launch_tiled(builder: PlanBuilder, problem: Problem, weight: Strided, store: Store, config: TiledConfig) -> None:
    window, source, lanes = problem.window, problem.source, _lanes(builder, problem, config)
    if problem.channels_last:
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
        builder.launch(tiled_convolution, programs, operands + constants, why, **options)


def launch_direct(builder: PlanBuilder, problem: Problem, weight: Strided, store: Store, config: DirectConfig) -> None:
    lanes = _lanes(builder, problem, TiledConfig(1, 1, warps=config.warps))
    with store_stage(builder, store, (1, 1)) as stage:
        operands = (problem.images(problem.source), _weight_view(weight, False), stage, lanes)
        arguments = (*operands, problem.window, triton_dtype(problem.accumulator))
        why = "one output per lane: the stride is too long for a register tile"
        programs = ceil_div(lanes.count.value, lanes.per_program)
        builder.launch(direct_convolution, programs, arguments, why, num_warps=config.warps, **store.options)


def launch_tiled_gradient(builder: PlanBuilder, problem: Problem, config: TiledGradientConfig) -> Strided:
    """Returns partial sums: (parts, batch axes but the last, filters, rows, columns)."""
    window, source, gradient = problem.window, problem.source, problem.target
    *outer, images, channels, height, width = gradient.shape
    config = config._replace(rows=math.gcd(config.rows, height))
    tile_rows, tile_columns = height // config.rows, ceil_div(width, config.columns)
    tiles, groups = images * tile_rows * tile_columns, channels // config.vector
    size = _threads(builder, config.warps) // config.teams
    row_groups = ceil_div(window.rows.taps, config.filter_rows)
    # As many parts as fill the card, less those that would not shorten the longest lane's loop.
    room = builder.device.multiprocessors * config.load * config.teams // (math.prod(outer) * groups * row_groups)
    parts = ceil_div(tiles, size * ceil_div(tiles, size * max(room, 1)))
    count = parts * math.prod(outer) * groups
    partials = builder.workspace((parts, *outer, channels, window.rows.taps, window.columns.taps), problem.accumulator)

    sizes = (Int(count), Int(parts), tuple(map(Int, outer)), Int(groups), Int(tiles, wide=problem.wide))
    teams = Teams(*sizes, Int(tile_rows), Int(tile_columns), config.vector, size, config.teams)
    arguments = (
        problem.images(source),
        problem.images(gradient),
        spanning_view(partials),
        teams,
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
    programs = ceil_div(count, config.teams) * row_groups
    builder.launch(tiled_weight_gradient, programs, arguments, why, **_options(builder, config))
    return partials
