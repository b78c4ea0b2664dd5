"""Plans the three passes of a depthwise convolution.

Images are (..., N, C, H, W) and weights (..., filters, 1, KH, KW), with the same leading axes, which vmap adds.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...runtime.plan import Plan
from ..builder import PlanBuilder
from ..finish_reduction import finish_partials
from ..job import Job
from ..store import make_store, plan_empty
from ..strided import Strided, dense_strides
from .banded import BandedConfig, BandedGradientConfig, launch_banded, launch_banded_gradient
from .problem import DepthwiseProblem
from .rules import ConvolutionConfig, GradientConfig, choose_convolution, choose_gradient
from .tiled import DirectConfig, launch_direct, launch_tiled, launch_tiled_gradient
from .window import Axis, Window


class Settings(NamedTuple):
    """The settings that the three passes share. They hold no image size, so torch.compile may keep it dynamic."""

    filter_height: int
    filter_width: int
    row_stride: int
    column_stride: int
    row_dilation: int
    column_dilation: int
    top: int
    bottom: int
    left: int
    right: int
    multiplier: int
    channels_last: int

    @property
    def window(self) -> Window:
        rows = Axis(self.filter_height, self.row_stride, self.row_dilation, self.top)
        return Window(
            rows, Axis(self.filter_width, self.column_stride, self.column_dilation, self.left), self.multiplier
        )

    def _slack(self, shape: Sequence[int]) -> tuple[int, int]:
        """How far the filter can move down and across the padded image."""
        window = self.window
        return (
            shape[-2] + self.top + self.bottom - window.rows.span,
            shape[-1] + self.left + self.right - window.columns.span,
        )

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        down, across = self._slack(shape)
        return (*shape[:-3], shape[-3] * self.multiplier, down // self.row_stride + 1, across // self.column_stride + 1)

    def trimmed(self, shape: Sequence[int]) -> "Settings":
        """Drop what the last stride leaves over, so that `input_shape` is exact. A padding may turn negative."""
        down, across = self._slack(shape)
        return self._replace(
            bottom=self.bottom - int(down % self.row_stride), right=self.right - int(across % self.column_stride)
        )

    def input_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        down, across = self._slack((0, 0))
        height, width = (shape[-2] - 1) * self.row_stride - down, (shape[-1] - 1) * self.column_stride - across
        return (*shape[:-3], shape[-3] // self.multiplier, height, width)

    def weight_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-4], shape[-3] * self.multiplier, 1, self.filter_height, self.filter_width)

    def order(self, rank: int) -> tuple[int, ...] | None:
        return (*range(rank - 3), rank - 2, rank - 1, rank - 3) if self.channels_last else None


def plan_convolution(job: Job, transposed: bool, config: ConvolutionConfig | None = None) -> Plan:
    """Plan the forward pass, or if `transposed`, the input's gradient. A `config` overrides the rules."""
    builder, problem = PlanBuilder(job.device, job.slots), convolution(job, transposed)
    shape = problem.target.shape
    store = make_store(builder, job.program, shape, job.arguments, job.out, Settings(*job.settings).order(len(shape)))
    if 0 in shape:
        plan_empty(builder, store)
        return builder.finish()
    weight = job.operands[1].broadcast_to(job.operands[1].shape)
    weight = weight.select([*range(len(shape) - 4), -4, -2, -1]).inserted(-3, shape[-4])
    config = config or choose_convolution(job.device, problem)
    if isinstance(config, BandedConfig):
        launch_banded(builder, problem, weight, store, config)
    elif isinstance(config, DirectConfig):
        launch_direct(builder, problem, weight, store, config)
    else:
        launch_tiled(builder, problem, weight, store, config)
    return builder.finish()


def plan_weight_gradient(job: Job, config: GradientConfig | None = None) -> Plan:
    """Plan the weight's gradient from the input and the output's gradient. The program only casts."""
    if job.out:
        raise ValueError("a depthwise weight gradient cannot be written into out")
    builder, problem, (output,) = PlanBuilder(job.device, job.slots), correlation(job), job.program.outputs
    assert output.dtype is not None
    result = builder.result(Settings(*job.settings).weight_shape(problem.source.shape), output.dtype)
    if not (size := math.prod(result.shape)):
        return builder.finish()
    if 0 in problem.target.shape:
        partials = builder.workspace((0, size), problem.accumulator)
    elif isinstance(config := config or choose_gradient(job.device, problem), BandedGradientConfig):
        partials = launch_banded_gradient(builder, problem, config)
    else:
        partials = launch_tiled_gradient(builder, problem, config)
    matrix = partials._replace(shape=(partials.shape[0], size), strides=(size, 1))
    finish_partials(builder, "sum", [(matrix, result)], 0)
    return builder.finish()


def convolution(job: Job, transposed: bool) -> DepthwiseProblem:
    settings, source = Settings(*job.settings), job.operands[0]
    shape = settings.input_shape(source.shape) if transposed else settings.output_shape(source.shape)
    # A stand-in for the results: tiles must not depend on the epilogue, which a backward pass replaces.
    target = Strided(0, source.dtype, shape, dense_strides(shape, settings.order(len(shape))))
    return _problem(replace(settings.window, transposed=transposed), source, target, settings)


def correlation(job: Job) -> DepthwiseProblem:
    settings = Settings(*job.settings)
    return _problem(settings.window, job.operands[0], job.operands[1], settings)


def _problem(window: Window, source: Strided, target: Strided, settings: Settings) -> DepthwiseProblem:
    """The problem in the source's memory format, which for a gradient may differ from the results'."""
    source, target = source.broadcast_to(source.shape), target.broadcast_to(target.shape)
    channels_last = source.strides[-1] != 1 and (source.strides[-3] == 1 or bool(settings.channels_last))
    return DepthwiseProblem(window, source, target, channels_last)
