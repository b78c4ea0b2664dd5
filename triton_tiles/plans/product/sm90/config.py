"""The choices that make one configuration of the Hopper kernel."""

import math
from typing import NamedTuple

import torch

from ....kernels.gemm.bands import BAND_ROWS
from ....kernels.gemm.ptx_wgmma import MOST_TRIMMED, TRIM_STEP
from ....kernels.gemm.warp_mma import LONGEST_SPAN, QUAD_RUN, SHORTEST_SPAN, k_slices
from ....runtime.device import Device
from ...strided import ceil_div
from ..problem import Problem
from ..quantized import staged_scale_bytes

MOST_BATCH_AXES = 3  # a descriptor has at most five axes. Splitting K takes one.
WIDTH_STEP: int = TRIM_STEP.value
TRIMMED_BLOCK: int = MOST_TRIMMED.value + WIDTH_STEP  # columns, of which a kernel in inline PTX can leave some out
SWIZZLE_COLUMNS = 64  # of a 16-bit type. Where they are contiguous, TMA moves no fewer.
MOST_WARP_MMA_TOKENS = 16
MOST_TOKENS_TO_STAGE_SCALES = 64  # with more, a step outlasts a load of them into registers
# A cluster lies within one GPC, and some have an odd number of TPCs. How many is known only for a whole H100 or H200.
_USABLE_BY_FOURS = {132: 120}


class HopperConfig(NamedTuple):
    """One way to run a product on the Hopper kernel.

    A tile is `rows` by `columns` of accumulator, which a gated pair of weights shares. Two `consumers` are a ping-pong.
    K is cut into `splits` parts. With `uneven`, it is cut in two, and the first part is that many times as long.
    The rows from `tail[0]` on may be left to a second launch, with the configuration `tail[1]`.
    The operands named in `realigned`, out of "ab", are first copied to rows that start at cache lines.

    With `swapped` operands the tile is transposed: its rows are the result's columns, and its columns the tokens.
    With `inline_ptx`, one wgmma spans the tile. Its width may then be any multiple of 32, or of 8 if it is swapped.
    It may also have 192 rows, which three warpgroups share.
    Its programs can also multicast, in a `cluster` of so many rows and columns of tiles.
    With `stream_k`, the programs share the steps of a last, partial wave equally.
    With `epilogue_warps`, two more warps run the epilogue, on rounded sums.
    With an `occupancy` of 2, two programs of one consumer warpgroup each share a multiprocessor.
    With `sliced_k`, the loop of `mma.sync` has two warpgroups for 32 or 64 rows, and its steps are twice as deep.
    """

    rows: int
    columns: int
    consumers: int = 1
    splits: int = 1
    uneven: int = 0
    tail: "tuple[int, HopperConfig] | None" = None
    realigned: str = ""
    swapped: bool = False
    inline_ptx: bool = False
    cluster: tuple[int, int] = (1, 1)
    stream_k: bool = False
    occupancy: int = 1
    epilogue_warps: bool = False
    sliced_k: bool = False

    @property
    def name(self) -> str:
        """A name for the tuner and for `explain`, without the numbers that depend on the sizes."""
        traits = {
            "ping-pong": self.consumers == 2,
            "swapped": self.swapped,
            "inline PTX": self.inline_ptx,
            "multicast": self.multicasts,
            "stream-K": self.stream_k,
            "epilogue warps": self.epilogue_warps,
            "sliced-K": self.sliced_k,
            f"{self.occupancy} to an SM": self.occupancy > 1,
            "split-K": self.splits > 1,
            "uneven split-K": self.uneven,
            f"{' and '.join(self.realigned)} realigned": self.realigned,
            f"then {self.tail and self.tail[1].name}": self.tail,
        }
        return ", ".join([f"{self.rows}x{self.compiled_columns}", *filter(traits.get, traits)])

    @property
    def compiled_columns(self) -> int:
        """The columns that the kernel has room for. In inline PTX, it learns at run time how many of them it trims."""
        return ceil_div(self.columns, TRIMMED_BLOCK) * TRIMMED_BLOCK if self.inline_ptx else self.columns

    @property
    def panel_widths(self) -> list[int]:
        """The powers of two that the accumulators are cut into."""
        return [width for width in (256, 128, 64, 32, 16, 8) if self.compiled_columns & width]

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def multicasts(self) -> bool:
        return self.cluster != (1, 1)

    @property
    def bands(self) -> int:
        """Of the tile's rows, each with a consumer of its own."""
        return 3 if self.rows == 3 * BAND_ROWS.value else 1

    @property
    def storers(self) -> int:
        """How many store stages a program has."""
        return self.consumers * self.bands

    @property
    def consumer_warps(self) -> int:
        return 8 if self.storers == 1 and (self.rows > 64 or self.sliced_k) and self.occupancy == 1 else 4

    @property
    def schedule(self) -> str:
        """CUTLASS's name for how the consumer warpgroups share the work. A lone warpgroup has none."""
        return "pingpong" if self.consumers == 2 else "cooperative" if self.consumer_warps * self.bands > 4 else ""

    @property
    def traits(self) -> list[str]:
        """Words for the kernel's name."""
        words = {"swapped": self.swapped, "ptx": self.inline_ptx, "streamk": self.stream_k}
        words["epiloguewarps"] = self.epilogue_warps
        return [self.schedule, *filter(words.get, words)]

    def loads_early(self, problem: Problem) -> bool:
        """Whether it loads weights before it waits for earlier kernels."""
        return problem.streams_constant_weights and not self.multicasts

    def takes_a_cluster(self, problem: Problem) -> bool:
        """Whether its kernel can multicast. It then learns the cluster's shape at run time, also if that is 1×1.

        A tile that is repeated to fill a cluster would add twice in place. Weights that are loaded early have none.
        """
        return self.inline_ptx and not (
            problem.groups or problem.segments or problem.in_place or self.loads_early(problem)
        )

    def wave(self, device: Device) -> int:
        """How many programs run at once."""
        usable = _USABLE_BY_FOURS.get(device.multiprocessors, 0) if self.cluster_size > 2 else device.multiprocessors
        return usable * self.occupancy // self.cluster_size * self.cluster_size

    def shares_columns(self, device: Device, problem: Problem, programs: int) -> bool:
        """Whether to launch clusters of two, so that the SMs of a TPC fetch the same columns.

        Only tiles of 64 rows wait for their fetches enough to gain by it.
        """
        if self.rows != 64 or self.multicasts or problem.groups or self.extent(problem)[0] <= 64:
            return False
        return 2 * programs > device.multiprocessors and programs % 2 == 0

    def tile(self, problem: Problem) -> tuple[int, int, int]:
        """The rows, columns and depth that the kernel is compiled for, for each weight."""
        down, across = (len(problem.bs), 1) if self.swapped else (1, len(problem.bs))
        return self.rows // down, self.compiled_columns // across, self.step_bytes(problem) // problem.a.dtype.itemsize

    def band(self, problem: Problem) -> tuple[int, int, int]:
        """What one store stage sees of the tile."""
        rows, columns, depth = self.tile(problem)
        return rows // self.bands, columns, depth

    def used_tile(self, problem: Problem) -> tuple[int, int]:
        """The tile's rows and columns once it is trimmed."""
        rows, columns, _ = self.tile(problem)
        return rows, columns - (self.compiled_columns - self.columns)

    def extent(self, problem: Problem) -> tuple[int, int]:
        """The result's size along the tile's rows and along its columns."""
        m, n, _ = problem.mnk
        return (n, m) if self.swapped else (m, n)

    def tiles(self, problem: Problem) -> int:
        """How many tiles the programs compute, with those repeated to fill a cluster."""
        (m, n), (rows, columns) = self.extent(problem), self.used_tile(problem)
        down, across = self.cluster
        return math.prod(problem.batch) * ceil_div(m, rows * down) * ceil_div(n, columns * across) * self.cluster_size

    def stage_bytes(self, problem: Problem) -> int:
        step = self.step_bytes(problem)
        row_bytes = step * problem.mixed.bits // 16 if problem.mixed else step
        return self.rows * row_bytes + self.stage_columns(problem) * step

    def scale_bytes(self, problem: Problem) -> int:
        """What a stage holds beside its `stage_bytes`. Block fp8 has a scale for each row, and each column or a few."""
        if problem.mixed:
            longest_run = (LONGEST_SPAN if problem.mixed.name == "int4" else QUAD_RUN).value
            if self.has_warp_mma(problem) and problem.mixed.block_columns > longest_run:
                return 0  # that loop reads a scale for each run, and a stage would have one for each block
            rows, _, depth = self.tile(problem)
            each = [staged_scale_bytes(weight, depth) for weight in problem.stored.bs]
            return rows * sum(each) if all(each) and self.columns <= MOST_TOKENS_TO_STAGE_SCALES else 0
        if not problem.quantized:
            return 0
        return 4 * (self.rows + (self.columns if problem.quantized.block_rows == 1 else 4))

    def stage_columns(self, problem: Problem) -> int:
        """The columns that a stage has room for. Where K is strided, all of them are loaded."""
        across = problem.a if self.swapped else problem.bs[0].transposed()
        is_padded = self.inline_ptx and not across.suits_tma
        return ceil_div(self.columns, SWIZZLE_COLUMNS) * SWIZZLE_COLUMNS if is_padded else self.compiled_columns

    def has_warp_mma(self, problem: Problem) -> bool:
        """Whether it multiplies 4-bit weights by `mma.sync`, for which every warp loads all the tokens."""
        storage = problem.mixed
        if not storage or self.columns > MOST_WARP_MMA_TOKENS:
            return False
        if storage.name == "int4":
            return storage.block_columns % SHORTEST_SPAN == 0
        has_exponents = all([x.dtype for x in weight.scales] == [torch.uint8] for weight in problem.stored.bs)
        is_standard = storage.name == "mxfp4" and storage.block_columns % QUAD_RUN.value == 0 and has_exponents
        return is_standard and problem.a.dtype == torch.bfloat16

    def step_bytes(self, problem: Problem) -> int:
        """How far one step goes along K, in bytes of `a`."""
        if self.has_warp_mma(problem):  # a span for each slice, and at least two
            return max(k_slices(self.rows, self.consumer_warps), 2) * LONGEST_SPAN.value * problem.a.dtype.itemsize
        if problem.mixed:  # a lane holds a step of its rows' weights in registers
            weight_bytes = 128 >> ((self.rows > 16 * self.consumer_warps) + (self.columns > 64))
            return max(weight_bytes * 16 // problem.mixed.bits, 128)
        # Blocks lie side by side as one only if each is a single swizzle deep.
        if len(problem.bs) > 1 or self.inline_ptx or problem.quantized:
            return 128
        if problem.promotes:  # each step ends in a stall, so go as deep as the results' precision allows
            return 256 if problem.store.program.is_coarse and self.columns <= 128 else 128
        return 256 if self.rows * self.columns <= 64 * 64 else 128  # a small tile's step is too short for its barriers
