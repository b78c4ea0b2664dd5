"""The geometry of a depthwise convolution, and from it the tables that tell a lane what to load and multiply.

Kernels take these as compile-time constants. They are dataclasses because a plan flattens tuples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..strided import ceil_div


@dataclass(frozen=True)
class Axis:
    """One axis of the filter. Output `o` multiplies tap `k` by input `o * stride + k * dilation - before`."""

    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    """The filter's geometry. A `transposed` window has the output's gradient as its source, and gives the input's."""

    rows: Axis
    columns: Axis
    multiplier: int
    transposed: bool = False

    @property
    def summed_channels(self) -> int:
        return self.multiplier if self.transposed else 1

    @property
    def periods(self) -> tuple[int, int]:
        """After how many results, down and across, the pattern of taps repeats."""
        return (self.rows.stride, self.columns.stride) if self.transposed else (1, 1)

    @property
    def terms(self) -> tuple[int, ...]:
        """The most products in one result, along each axis."""
        return tuple(
            min(axis.taps, ceil_div(axis.span, axis.stride)) if self.transposed else axis.taps
            for axis in (self.rows, self.columns)
        )


@dataclass(frozen=True)
class PixelLoad:
    """One load of `width` neighbouring pixels."""

    offset: int
    width: int
    may_overhang: bool


@dataclass(frozen=True)
class Strip:
    """A row of a tile. Tiles start `step` source columns apart, and offsets count from there.

    `pixel_of[tap][output]` indexes the pixels that `reads` load, or is -1 where the two never meet.
    """

    outputs: int
    step: int
    reads: tuple[PixelLoad, ...]
    pixel_of: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Sweep:
    """The source rows under a tile: `count` of them, `pitch` apart, from `first`. Tiles start `step` rows apart.

    Source row `i` lies `reach[output] + i * reach_step` into the dilated filter of the tile's row `output`.
    """

    outputs: int
    step: int
    first: int
    count: int
    pitch: int
    reach: tuple[int, ...]
    reach_step: int
    unrolled: bool


def _offset(axis: Axis, transposed: bool, output: int, tap: int) -> int | None:
    """The source position that an output multiplies by a tap, or None if the two never meet.

    A transposed tile holds whole periods of the stride, so this is known while compiling.
    """
    if not transposed:
        return output * axis.stride + tap * axis.dilation - axis.before
    offset, phase = divmod(output + axis.before - tap * axis.dilation, axis.stride)
    return None if phase else offset


def _offsets(axis: Axis, transposed: bool, outputs: int) -> list[list[int | None]]:
    return [[_offset(axis, transposed, output, tap) for output in range(outputs)] for tap in range(axis.taps)]


def _distinct(table: Sequence[Sequence[int | None]]) -> list[int]:
    return sorted({offset for row in table for offset in row if offset is not None})


def source_step(axis: Axis, transposed: bool, outputs: int) -> int:
    return outputs // axis.stride if transposed else outputs * axis.stride


def make_strip(axis: Axis, transposed: bool, outputs: int, vector: int, tiles: int, width: int) -> Strip:
    """The strip for `tiles` tiles across a source of `width`, whose rows allow aligned loads of `vector` pixels."""
    table, step = _offsets(axis, transposed, outputs), source_step(axis, transposed, outputs)
    needed, vector = _distinct(table), math.gcd(vector, step)
    # All or nothing, so that widths share their compiled kernels.
    certain = step if tiles * step <= width else 0
    reads = []
    for group in sorted({offset // vector for offset in needed}):
        inside = [offset for offset in needed if offset // vector == group]
        size = 1 << (inside[0] ^ inside[-1]).bit_length()  # the narrowest aligned load that covers them
        start = inside[0] // size * size
        reads.append(PixelLoad(start, size, start >= certain or not certain))
    loaded = [read.offset + index for read in reads for index in range(read.width)]
    pixel_of = tuple(tuple(-1 if offset is None else loaded.index(offset) for offset in row) for row in table)
    return Strip(outputs, step, tuple(reads), pixel_of)


def make_sweep(axis: Axis, transposed: bool, outputs: int, unrolled: bool) -> Sweep:
    needed = _distinct(_offsets(axis, transposed, outputs))
    first, pitch = needed[0], math.gcd(*(offset - needed[0] for offset in needed)) or 1
    count = (needed[-1] - first) // pitch + 1
    if transposed:
        reach, reach_step = [output + axis.before - first * axis.stride for output in range(outputs)], -axis.stride
    else:
        reach, reach_step = [first + axis.before - output * axis.stride for output in range(outputs)], 1
    step, unrolled = source_step(axis, transposed, outputs), unrolled and count == len(needed)
    return Sweep(outputs, step, first, count, pitch, tuple(reach), reach_step * pitch, unrolled)


@dataclass(frozen=True)
class Band:
    """A tile of `rows` by `columns` outputs, from `steps` times `depth` source columns that start at offset `first`."""

    rows: int
    columns: int
    first: int
    depth: int
    steps: int

    @property
    def length(self) -> int:
        """The length of a padded filter row from which every column of the band can be cut."""
        return self.steps * self.depth + self.columns
