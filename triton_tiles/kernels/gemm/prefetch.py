"""Brings into the L2 cache the full-size arguments of an epilogue that shared memory has no room for.

The producer asks for a few rows at each of a tile's last steps. Lines asked for earlier would be evicted by a long main
loop's operands, and all SMs asking at once would wait for memory's bandwidth.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...language import View
from ...language.view import pointers_at
from ...runtime.frontend import aggregate, length
from .schedulers import WorkTile

_PARTS = gl.constexpr(16)
FETCH_BITS = gl.constexpr(512)  # what the L2 cache reads from memory at a time


@gluon.jit
def prefetch(pointers: gl.tensor) -> None:
    text: gl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(text, "=r,l", [pointers.to(gl.int64)], gl.int32, False, 1)


@gluon.constexpr_function
def _fetches(length: int, step: int) -> int:
    """How many steps cover a length, as a power of two."""
    return 1 << max(length // step - 1, 0).bit_length()


@aggregate
class Prefetcher:
    """With no `views`, it does nothing."""

    views: gl.tuple
    extent: gl.tuple
    tile: gl.constexpr

    @gluon.jit
    def start(self, work: WorkTile) -> None:
        """Fetch the parts that a short main loop has no steps for."""
        if length(self.views) > 0:
            for part in range(work.k_tiles, _PARTS):
                self.step(work, part)

    @gluon.jit
    def step(self, work: WorkTile, remaining: gl.tensor) -> None:
        """Fetch the part for the step of the main loop after which `remaining` are left."""
        if length(self.views) > 0:  # noqa: SIM102 - the first test is at compile time
            if remaining < _PARTS:
                for index in gl.static_range(length(self.views)):
                    self.fetch(self.views[index], work, _PARTS - 1 - remaining)

    @gluon.jit
    def fetch(self, view: View, work: WorkTile, part: gl.tensor) -> None:
        step: gl.constexpr = FETCH_BITS // view.pointer.dtype.element_ty.primitive_bitwidth
        count: gl.constexpr = _fetches(self.tile[1], step)
        height: gl.constexpr = self.tile[0] // _PARTS
        index = gl.arange(0, _fetches(self.tile[0], _PARTS) * count, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        rows = gl.minimum(work.row + part * height + index // count, self.extent[0] - 1)
        columns = gl.minimum(work.column + gl.minimum(index % count * step, self.tile[1] - 1), self.extent[1] - 1)
        prefetch(pointers_at(view, work.batch + (work.tile_row, work.tile_column, rows, columns)))
