"""As a Gluon kernel, does a model copy its tiles, and with the threads and the instructions that it names?"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bench.lanes import probes
from bench.lanes.comparison import Figures, judge, with_lane_bits_swapped
from triton_tiles import lanes
from triton_tiles.inspection import TileCopy
from triton_tiles.inspection.tile_copy import run
from triton_tiles.lanes.analysis import BankConflicts, Sectors
from triton_tiles.layouts import ColumnMajor
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import describe_device
from triton_tiles.runtime.gluon import barrier
from triton_tiles.runtime.listings import memory_instructions
from triton_tiles.runtime.plan import Launch

_PITCH = 512


@gluon.jit
def _await(values: gl.tensor) -> None:
    """Wait until every warp has its values, which keeps global traffic out of the banks while they are counted.

    A barrier alone lets loads stay in flight, so each is first looked at.
    """
    look: gl.constexpr = "{ .reg .pred rare; setp.eq.b32 rare, $1, 1; @rare nanosleep.u32 1; } // $0"
    gl.inline_asm_elementwise(look, "=r,r", [values.to(gl.float32)], gl.int32, is_pure=False, pack=1)
    barrier()


@dataclass(frozen=True)
class Map:
    """A copy from a matrix that starts `offset` elements past an aligned address."""

    copy: TileCopy
    dtype: torch.dtype = torch.float32
    offset: int = 0

    def source(self, device: str, tiles: tuple[int, int] = (1, 1)) -> torch.Tensor:
        rows, columns = np.multiply(self.copy.tile, tiles).tolist()
        whole = torch.randn(rows, _PITCH, generator=torch.Generator().manual_seed(0)).to(self.dtype).to(device)
        return whole[:, self.offset : self.offset + columns]

    def counted_launch(self, x: torch.Tensor) -> Launch:
        return self.copy._launch(x, between=_await)


_vectors = lanes.PitchLinearStripminedThreadMap((64, 32), 128, 4)
_along = lanes.PitchLinearStripminedThreadMap((32, 32), 128)
_across = lanes.TransposePitchLinearThreadMapSimt(_along)
_vectors_across = lanes.BlockedLayout((32, 64), (1, 4), (32, 1), (1, 4), order=(1, 0))
_mittens_rows = lanes.MittensGroupTile((32, 32), 4)
_mittens_columns = lanes.MittensGroupTile((32, 32), 4, ColumnMajor())

# For some others Triton picks ldmatrix and stmatrix, which the bank model does not describe.
MAPS = {
    "strip-mined, 16 bytes": Map(TileCopy(_vectors)),
    "strip-mined, misaligned": Map(TileCopy(_along, padding=1), offset=1),
    "warp-raked, 2×16 lanes": Map(TileCopy(lanes.PitchLinearWarpRakedThreadMap((32, 64), 128, (2, 16)))),
    "warp-striped, 8×4 lanes": Map(TileCopy(lanes.PitchLinearWarpStripedThreadMap((64, 16), 128, (8, 4), 2))),
    "lanes across lines": Map(TileCopy(_across)),
    "lanes across lines, fp16": Map(TileCopy(_across), torch.float16),
    "transpose": Map(TileCopy(lanes.PitchLinearStripminedThreadMap((32, 32), 128, 4), _across)),
    "transpose, padded": Map(TileCopy(_along, _across, padding=1)),
    "transpose, swizzled": Map(TileCopy(_along, _across, swizzle=lanes.Swizzle(1, 1, 32))),
    "transpose, half swizzled": Map(TileCopy(_along, _across, swizzle=lanes.Swizzle(1, 2, 16))),
    "vectors across lines": Map(TileCopy(_vectors_across, _vectors)),
    "vectors across lines, swizzled": Map(TileCopy(_vectors_across, _vectors, swizzle=lanes.Swizzle(4, 1, 8))),
    "ThunderMittens rows": Map(TileCopy(_mittens_rows)),
    "ThunderMittens rows, padded": Map(TileCopy(_mittens_rows, padding=8)),
    "ThunderMittens rows, bf16": Map(TileCopy(_mittens_rows), torch.bfloat16),
    "ThunderMittens rows to columns": Map(TileCopy(_mittens_rows, _mittens_columns)),
}


def instructions(case: Map, x: torch.Tensor, arch: str) -> Figures:
    """Counters can confirm a model only if the machine code makes just the accesses that the model describes."""
    predicted: Counter[str] = Counter()
    costs: tuple[Sectors | BankConflicts, ...] = case.copy.predict(x)
    for opcode, cost in zip(("LDG", "STS", "LDS", "STG"), costs, strict=True):
        predicted[f"{opcode}.{8 * cost.access_bytes}"] = cost.requests // case.copy.writer.warps
    observed = memory_instructions(Variant.of(case.counted_launch(x)).compile(arch))
    return {"passed": predicted == observed, "predicted": dict(predicted), "observed": observed}


def _in_memory_order(model: lanes.LaneMap) -> lanes.LaneMap:
    axes = list(model.order[::-1])
    return lanes.LaneMap(model.coords[..., axes], [model.tile[axis] for axis in axes], name=repr(model))


def check_copy(name: str) -> Figures:
    case = MAPS[name]
    x = case.source("cuda", tiles=(2, 3))
    launch, counted = case.counted_launch(x), x.new_empty(x.shape)
    run(launch, [x, counted])
    (loaders, storers), _ = probes.accessing_threads(launch, [x, counted])
    parts = {
        "copied": {"passed": all(torch.equal(y.cpu(), x.cpu()) for y in (case.copy(x), counted))},
        "writer": judge(_in_memory_order(case.copy.writer), loaders),
        "reader": judge(_in_memory_order(case.copy.reader), storers),
        "instructions": instructions(case, case.source("cuda"), describe_device(x.device).arch),
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}


def check_wrong_map(name: str) -> Figures:
    """A kernel built from a wrong map copies perfectly. Only the thread ids give it away."""
    model = MAPS[name].copy.writer
    wrong = TileCopy(with_lane_bits_swapped(model))
    x = MAPS[name].source("cuda")
    (loaders, _), (_, copied) = probes.accessing_threads(wrong._launch(x), [x, x.new_empty(x.shape)])
    copies, verdict = torch.equal(copied.cpu(), x.cpu()), judge(_in_memory_order(model), loaders)
    # `judge` tries the swapped map as well, and here that is the one that ran.
    caught = verdict["mismatches"] > 0 and verdict["wrong_map"]["mismatches"] == 0
    del verdict["passed"]
    return {"passed": copies and caught, "copies_correctly": copies, "against_the_intended_map": verdict}


def check_timing(name: str) -> Figures:
    """What a user does to time a map: 256 MiB, several times the L2 cache."""
    x = torch.empty(8192, 8192 * 4 // MAPS[name].dtype.itemsize, dtype=MAPS[name].dtype, device="cuda")
    microseconds = MAPS[name].copy.time(x)
    return {"passed": microseconds > 0, "bytes_copied": x.nbytes, "microseconds": round(microseconds, 1)}
