"""A tile of 192 rows, as three bands of 64. Tensors and partitions of warps both come in powers of two.

rows   0 | consumer 0 |      The producer loads whole tiles. Each consumer multiplies its band of A by all of B,
      64 | consumer 1 |      and stores it as if it were a tile.
     128 | consumer 2 |
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.frontend import rearranging, replaced
from .cluster_pipeline import ClusterPipeline
from .schedulers import WorkTile
from .store_stage import Storer

BAND_ROWS = gl.constexpr(64)


@rearranging
def band_of_pipeline(pipeline: ClusterPipeline, band: Any) -> ClusterPipeline:
    """The same stages, with a panel of A that has only the band's rows."""
    panel = replaced(replaced(pipeline.a.panel, "start", band * BAND_ROWS), "width", BAND_ROWS)
    return replaced(pipeline, "a", replaced(pipeline.a, "panel", panel))


@gluon.jit
def store_band(
    storer: Storer, sums: gl.tuple, fetched: gl.tuple, work: WorkTile, row: gl.tensor, done: gl.tensor
) -> None:
    """A band may lie wholly below the matrix, where a reduction has no place for its partial result."""
    if row < storer.stage.extent[-2]:
        storer.store(sums, fetched, work.batch, row, work.column, done)
    else:
        storer.skip(done)
