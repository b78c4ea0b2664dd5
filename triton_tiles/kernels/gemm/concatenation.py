"""Several products in one launch, whose results lie end to end along N: `x @ [Wq Wk Wv]`, with no copy of the weights.

    columns   0                         4096      5120      6144
              | Wq .................... | Wk .... | Wv .... |

Each segment starts at a tile's edge. The scheduler and the store stage see one wide product. Loaders and the MMA see
the operands of the segment that a tile lies in, and coordinates within that segment.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.frontend import length, rearranging, replaced, select
from .pipeline import Pipeline
from .schedulers import WorkTile


class Segment(NamedTuple):
    """The tiles from `row` and `column` on have these `operands`, until a later segment starts."""

    row: Any
    column: Any
    operands: tuple[Any, ...]


@rearranging
def _moved(work: WorkTile, row: tl.tensor, column: tl.tensor) -> WorkTile:
    return replaced(replaced(work, "row", row), "column", column)


@triton.jit
def segment_of(work: WorkTile, segments: tl.tuple) -> tl.tensor:
    """The number of the tile's segment."""
    number = 0
    for index in tl.static_range(1, length(segments)):
        number += ((work.row >= segments[index].row) & (work.column >= segments[index].column)).to(tl.int32)
    return number


@triton.jit
def within_segment(work: WorkTile, segments: tl.tuple) -> WorkTile:
    """The tile as its operands see it. A single product has no `segments`."""
    if length(segments) == 0:
        return work
    else:
        row, column = select(segment_of(work, segments), [(each.row, each.column) for each in segments])
        return _moved(work, work.row - row, work.column - column)


@rearranging
def _reading(pipeline: Pipeline, panels: tl.tuple) -> Pipeline:
    a, *bs = (replaced(old, "panel", new) for old, new in zip((pipeline.a, *pipeline.bs), panels, strict=True))
    return replaced(replaced(pipeline, "a", a), "bs", tl.tuple(bs))


@triton.jit
def pipeline_for(work: WorkTile, segments: tl.tuple, pipeline: Pipeline) -> Pipeline:
    """The same stages, with the panels of the tile's segment."""
    if length(segments) == 0:
        return pipeline
    else:
        return _reading(pipeline, select(segment_of(work, segments), [each.operands for each in segments]))
