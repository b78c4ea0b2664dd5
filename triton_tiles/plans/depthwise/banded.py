"""Launches the kernels that run large filters on tensor cores."""

import math
from typing import Any, NamedTuple

from ...kernels.depthwise.banded import SHIFTS, Planes, banded_convolution, banded_weight_gradient, shift_filters
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..names import kernel_name
from ..store import Store, store_stage
from ..strided import Strided, ceil_div, power_of_two, spanning_view
from .problem import DepthwiseProblem
from .window import Band

_VECTOR = SHIFTS.value


class BandedConfig(NamedTuple):
    """The banded convolution's tile: a program computes `rows` by `columns` outputs of one channel."""

    rows: int = 128
    columns: int = 64
    warps: int = 8
    stages: int = 3


class BandedGradientConfig(NamedTuple):
    """The banded weight gradient's tile: a program sums `filter_rows` rows of taps, `rows` image rows at a time.

    `occupancy` is the number of programs for each multiprocessor.
    """

    rows: int = 64
    columns: int = 64
    filter_rows: int = 2
    occupancy: int = 4
    warps: int = 4
    stages: int = 3


def make_band(problem: DepthwiseProblem, config: BandedConfig | BandedGradientConfig) -> Band:
    """The band for a config's tile. An image that fits in one tile needs no source columns for its padding."""
    axis, width, outputs = problem.window.columns, problem.source.shape[-1], problem.target.shape[-1]
    if max(width, outputs) <= config.columns:
        return Band(config.rows, power_of_two(outputs, 16, config.columns), 0, power_of_two(width, 16, 256), 1)
    before = axis.span - 1 - axis.before if problem.window.transposed else axis.before
    first = -before // _VECTOR * _VECTOR
    needed = config.columns + axis.span - 1 - before - first
    if isinstance(config, BandedGradientConfig):
        return Band(config.rows, config.columns, first, power_of_two(needed, 16, 256), 1)
    return Band(config.rows, config.columns, first, 32, ceil_div(needed, 32))


def shifts_shape(problem: DepthwiseProblem, band: Band) -> tuple[int, ...]:
    *outer, _, channels, _, _ = problem.target.shape
    return (math.prod(outer) * channels, problem.window.rows.taps, _VECTOR, band.length)


def _planes(problem: DepthwiseProblem, row_tiles: int, band: Band) -> Planes:
    *outer, images, channels, _, width = problem.target.shape
    return Planes(tuple(map(Int, outer)), *map(Int, (channels, images, row_tiles, ceil_div(width, band.columns))))


def launch_banded(
    builder: PlanBuilder, problem: DepthwiseProblem, weight: Strided, store: Store, config: BandedConfig
) -> None:
    *outer, images, channels, height, _ = problem.target.shape
    window, band = problem.window, make_band(problem, config)
    shifts = builder.workspace(shifts_shape(problem, band), weight.dtype)
    filters = weight.select([*range(len(outer)), -3, -2, -1])
    arguments = (spanning_view(filters), tuple(map(Int, (*outer, channels)[1:])), shifts.pointer(), window, band)
    why, name = "the filter rows, padded and shifted", kernel_name("depthwise_shift_filters", (), *problem.traits)
    builder.launch(shift_filters, shifts.shape[0], arguments, why, name=name, num_warps=4)

    planes = _planes(problem, ceil_div(images * height, band.rows), band)
    with store_stage(builder, store, (1, band.columns)) as stage:
        operands = (problem.images(problem.source), weight.view(spanning=(-3, -2, -1)), shifts.pointer())
        programs = shifts.shape[0] * planes.row_tiles.value * planes.column_tiles.value
        options = {"num_warps": config.warps, "num_stages": config.stages, **store.options}
        why = "tensor cores: each filter row is a banded matrix"
        builder.launch(
            banded_convolution,
            programs,
            (*operands, problem.aligned_as(problem.target, stage), planes, window, band),
            why,
            name=kernel_name(
                problem.family, (band.rows, band.columns), "banded", *problem.traits, program=store.program
            ),
            **options,
        )


def launch_banded_gradient(builder: PlanBuilder, problem: DepthwiseProblem, config: BandedGradientConfig) -> Strided:
    """Launch the kernel and return its partial sums: (parts, batch axes but the last, filters, rows, columns)."""
    *outer, images, channels, height, width = problem.target.shape
    window, band = problem.window, make_band(problem, config)
    column_tiles = ceil_div(width, band.columns)
    per_part = math.prod(outer) * channels * column_tiles * ceil_div(window.rows.taps, config.filter_rows)
    most_parts = ceil_div(builder.device.multiprocessors * config.occupancy, per_part)
    rows_per_part = ceil_div(images * height, most_parts * band.rows) * band.rows
    parts = ceil_div(images * height, rows_per_part)
    shape = (parts * column_tiles, *outer, channels, window.rows.taps, window.columns.taps)
    partials = builder.workspace(shape, problem.accumulator)
    operands = (problem.images(problem.source), problem.images(problem.target), spanning_view(partials))
    arguments = (*operands, _planes(problem, parts, band), Int(rows_per_part), window, band, config.filter_rows)
    why = "tensor cores: a filter row's gradient is the diagonals of a product"
    name = kernel_name("depthwise_wgrad", (band.rows, band.columns), "banded", *problem.traits)
    options: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages}
    builder.launch(banded_weight_gradient, parts * per_part, arguments, why, name=name, **options)
    return partials
