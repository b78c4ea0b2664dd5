"""Turns lane models into Gluon layouts, and those into a real copy through shared memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.testing
from triton.experimental.gluon import language as gl

from .. import lanes
from ..lanes.access import check_swizzle
from ..lanes.analysis import BankConflicts, Sectors
from ..lanes.checks import divide, integer, log2
from ..lanes.core import check_model
from ..lanes.linear import LANE_BITS
from ..ops.common.checks import check_tensor
from ..plans.strided import VECTOR_BYTES
from ..runtime.compiler import Variant
from ..runtime.device import TARGETS
from ..runtime.execution import Executable
from ..runtime.listings import memory_instructions
from ..runtime.plan import Int, Launch, Plan, Pointer
from .tile_copy_kernel import tile_copy

_MOST_THREADS, _MOST_REGISTERS = 1024, 256


def gluon_layout(model: lanes.LaneMap) -> gl.DistributedLinearLayout:
    """The layout in which each register of each thread holds what it holds in `model`, in the model's own axes."""
    return _layout(check_model(model), range(len(model.tile)))


def _layout(model: lanes.LaneMap, axes: Sequence[int]) -> gl.DistributedLinearLayout:
    bases = lanes.linear_bases(model)
    if len(bases.lane) < LANE_BITS or model.threads > _MOST_THREADS:
        raise ValueError(f"a kernel has from 32 to {_MOST_THREADS} threads, but {model!r} has {model.threads}")
    missed, _, outside = model.coverage()
    if missed or outside or not model.mask.all():
        raise ValueError(f"a layout holds its whole tile and no more, but in {model!r} {_gaps(model)}")
    # Triton aborts the process on any other layout.
    moves = [tuple(basis) for level in bases[:3] for basis in level if any(basis)]
    for move in moves:
        if sum(step.bit_count() for step in move) > 1 or moves.count(move) > 1:
            raise ValueError(
                f"in a Gluon layout each bit of a thread's or register's number has a bit of one coordinate to itself, "
                f"but {model!r} has the basis {list(move)}"
            )
    register, lane, warp = ([[basis[axis] for axis in axes] for basis in level] for level in bases[:3])
    return gl.DistributedLinearLayout(register, lane, warp, [], [model.tile[axis] for axis in axes])


def _gaps(model: lanes.LaneMap) -> str:
    return " and ".join(model.defects()) or "some registers are masked"


class CopyCosts(NamedTuple):
    """What the models predict for one tile, step by step."""

    global_load: Sectors
    shared_store: BankConflicts
    shared_load: BankConflicts
    global_store: Sectors


class TileCopy:
    """A kernel that copies a matrix tile by tile, with the thread maps that you give it.

    Threads load a tile by `writer` and put it in shared memory, whose lines have `padding` or a `swizzle`. They fetch
    it by `reader`, which defaults to `writer`, and store it. Each map's contiguous axis runs along the matrix's rows,
    so `tile` is (strided, contiguous).
    """

    def __init__(
        self,
        writer: lanes.LaneMap,
        reader: lanes.LaneMap | None = None,
        *,
        padding: int = 0,
        swizzle: lanes.Swizzle | None = None,
    ) -> None:
        self.writer, self.reader = writer, writer if reader is None else reader
        self._padding, self._swizzle = integer("padding", padding, 0), check_swizzle(swizzle)
        self._layouts = [_in_memory_order(model) for model in (self.writer, self.reader)]
        self.tile, read = (tuple(layout.shape) for layout in self._layouts)
        if self.tile != read or writer.threads != self.reader.threads:
            raise ValueError(
                f"the writer has {writer.threads} threads on a tile of {self.tile} (strided, contiguous), "
                f"but the reader has {self.reader.threads} on {read}"
            )
        self._shared = self._shared_layout()

    def _shared_layout(self) -> Any:
        if self._padding and self._swizzle:
            raise ValueError("Triton's shared memory has padding or a swizzle, not both")
        if self._padding:
            log2("padding", self._padding)
            return gl.PaddedSharedLayout.with_identity_for([[self.tile[1], self._padding]], list(self.tile), [1, 0])
        swizzle = self._swizzle or lanes.Swizzle(1, 1, 1)
        divide("the contiguous extent", self.tile[1], "the swizzle's span", swizzle.vector * swizzle.max_phase)
        return gl.SwizzledSharedLayout(swizzle.vector, swizzle.per_phase, swizzle.max_phase, [1, 0])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of the CUDA matrix `x`, which must be a whole number of tiles."""
        launch = self._launch(x)
        if not x.is_cuda or torch.version.hip:
            raise ValueError(f"a Gluon kernel with warps of 32 needs a tensor on an NVIDIA GPU, but x is on {x.device}")
        copied = x.new_empty(x.shape)
        run(launch, [x, copied])
        return copied

    def time(self, x: torch.Tensor) -> float:
        """The GPU's median microseconds for a copy of `x`. Make `x` several times the size of the L2 cache."""
        self(x)
        with torch.cuda.device(x.device):
            return 1e3 * triton.testing.do_bench_cudagraph(lambda: self(x), return_mode="median")

    def predict(self, x: torch.Tensor) -> CopyCosts:
        """The models' sectors and bank conflicts for the first tile of `x`, which may be on any device."""
        self._launch(x)
        shared = [m.access(padding=self._padding, swizzle=self._swizzle) for m in (self.writer, self.reader)]
        return CopyCosts(
            lanes.sectors(self.writer.access(stride=x.stride(0), offset=int(x.storage_offset())), x.itemsize),
            lanes.bank_conflicts(shared[0], x.itemsize),
            lanes.bank_conflicts(shared[1], x.itemsize),
            lanes.sectors(self.reader.access(stride=x.shape[1]), x.itemsize),
        )

    def instructions(self, x: torch.Tensor, target: str = "sm_90") -> dict[str, int]:
        """A thread's memory instructions, such as `{"LDG.128": 4, ...}`, when compiled for `target`. Needs no GPU.

        The compiler may move shared memory in wider pieces than the model, or by LDSM and STSM, which have no model.
        """
        if target not in (targets := [name for name in TARGETS if name.startswith("sm_")]):
            raise ValueError(f"target must be one of {', '.join(targets)}, got {target!r}")
        return memory_instructions(Variant.of(self._launch(x)).compile(target))

    def _launch(self, x: torch.Tensor, between: Any = None) -> Launch:
        check_tensor("x", x)
        if x.ndim != 2 or x.stride(1) != 1 or not x.numel():
            raise ValueError(f"x must be a matrix with contiguous rows; it has shape {x.shape}, strides {x.stride()}")
        down = divide("x's rows", x.shape[0], "the tile's", self.tile[0])
        across = divide("x's columns", x.shape[1], "the tile's", self.tile[1])
        # Triton widens shared accesses with no regard to padding, and a misaligned one is a fault.
        widest = min(max(map(_run_length, self._layouts)), VECTOR_BYTES // x.itemsize)
        divide("padding", self._padding, "the elements that Triton moves at once", widest)

        def side(slot: int, model: lanes.LaneMap, pitch: int, address: int) -> tuple[Pointer, Int]:
            # Told of no more alignment than the model's vector needs, the compiler cannot widen its accesses.
            alignment = math.gcd(model.vector * x.itemsize, VECTOR_BYTES, address)
            multiple = math.gcd(pitch, VECTOR_BYTES)
            return Pointer(slot, x.dtype, alignment), Int(pitch, multiple, wide=pitch * self.tile[0] >= 2**31)

        source, source_pitch = side(0, self.writer, x.stride(0), x.data_ptr())
        target, target_pitch = side(1, self.reader, x.shape[1], 0)
        writer, reader = self._layouts
        arguments = (source, target, source_pitch, target_pitch, Int(across), self.tile, writer, self._shared, reader)
        options = (("num_warps", self.writer.warps),)
        return Launch(tile_copy, down * across, (*arguments, between), options, f"tile copy by {self.writer!r}")


def run(launch: Launch, buffers: Sequence[torch.Tensor]) -> None:
    """Launch on a tensor for every slot, those of the results too."""
    Executable(Plan((), (), (launch,), len(buffers)), buffers[0].device)(buffers)


def _run_length(layout: gl.DistributedLinearLayout) -> int:
    """How many neighbours in a line a thread holds, in whichever registers."""
    length = 1
    while [0, length] in layout.reg_bases:
        length *= 2
    return length


def _in_memory_order(model: lanes.LaneMap) -> gl.DistributedLinearLayout:
    if len(check_model(model).tile) != 2:
        raise ValueError(f"a tile copy needs a map of two axes, but {model!r} has {len(model.tile)}")
    if model.registers > _MOST_REGISTERS:
        raise ValueError(
            f"a thread may hold at most {_MOST_REGISTERS} elements, but has {model.registers} in {model!r}"
        )
    return _layout(model, model.order[::-1])
