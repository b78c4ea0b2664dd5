"""The kinds of work in a launch of the Hopper kernel. The same tuples hold the counts, and the cost model's prices.

A step goes 128 bytes along K. An area is in tiles of 128×256, and rows are in thousands of 128 bytes each.
"""

from typing import NamedTuple


class Multiplying(NamedTuple):
    """In one step."""

    area: float = 0
    promoted_area: float = 0
    lone_promoted_area: float = 0  # with no other warpgroup to multiply meanwhile
    scaled_area: float = 0  # of block fp8
    lone_scaled_area: float = 0


class Dequantizing(NamedTuple):
    """In one step: the rows of weights, and the area whose multiplying does not overlap that."""

    int4: float = 0
    mxfp4: float = 0
    fp8: float = 0
    int4_for_warp_mma: float = 0
    mxfp4_for_warp_mma: float = 0
    unstaged_scales: float = 0
    lone_rows: float = 0  # with no other warpgroup to multiply meanwhile
    lone_rows_for_warp_mma: float = 0
    area: float = 0


class Fetching(NamedTuple):
    """In one step, by the rows' alignment in bytes."""

    at_128: float = 0
    at_64: float = 0
    at_32: float = 0
    at_16: float = 0
    paired: float = 0  # which both multiprocessors of a TPC fetch
    multicast: float = 0
    multicast_at_32: float = 0
    multicast_at_16: float = 0
    multicast_to_4: float = 0


class Requesting(NamedTuple):
    """The rows that the average multiprocessor asks the L2 cache for in one step. A cluster asks for each once."""

    at_128: float = 0
    at_64: float = 0
    at_32: float = 0
    at_16: float = 0
    missed: float = 0  # which it must get from memory
    streamed: float = 0  # by stream-K's programs, of which no two ask for the same rows at once


class SharedMemory(NamedTuple):
    """The rows that pass through it in one step."""

    written: float = 0
    read: float = 0


class Waiting(NamedTuple):
    """For one step, however small: its share of a stage's barriers, and of a load's latency."""

    barriers: float = 0
    latency: float = 0
    held_latency: float = 0  # where weights are dequantised, which holds each stage for a step longer
    misses: float = 0  # the rows that its TPC gets from memory


class Storing(NamedTuple):
    """For one tile. All but the first are multiples of its area."""

    tiles: float = 0
    bytes: float = 0
    transposed_bytes: float = 0
    narrow_bytes: float = 0  # those of the `bytes` that leave in runs of under 64 columns
    partial_sums: float = 0
    staged_bytes: float = 0
    staged_transposed_bytes: float = 0
    unstaged_bytes: float = 0
    unstaged_transposed_bytes: float = 0
    operations: float = 0
    transposed_operations: float = 0
    reductions_along_rows: float = 0
    reductions_down_columns: float = 0

    @property
    def moved_bytes(self) -> float:
        """Those that TMA moves."""
        return self.bytes + self.transposed_bytes + self.staged_bytes + self.staged_transposed_bytes


class Traffic(NamedTuple):
    """Megabytes, to and from memory."""

    read: float = 0
    read_again: float = 0  # stream-K's programs are at different places along K, and so share little in the L2 cache
    written: float = 0
    written_at_16: float = 0  # over the length of a stored run, in cache lines, since both its ends are part sectors


class Overheads(NamedTuple):
    """What overlaps nothing."""

    launches: float = 0
    late_starts: float = 0  # the share of programs that cannot start up beside a launch like their own
    late_reductions: float = 0
    clusters: float = 0
    tables: float = 0  # of work tiles
    ragged_turns: float = 0  # of a ping-pong, whose consumers wait for each other where tiles differ in depth
    stalls: float = 0  # of dequantising, while stream-K hands on partial sums
    fixups: float = 0
    fixup_area: float = 0
    reductions: float = 0  # of split K
    parts: float = 0
    partial_megabytes: float = 0
    copies: float = 0
    copied_megabytes: float = 0


class Workload(NamedTuple):
    """`tiles` and `steps` are those of the busiest multiprocessor, and `mean_steps` those of the average one."""

    tiles: float
    steps: float
    mean_steps: float
    last_wave: tuple[float, float]  # its share of the busiest multiprocessor's work, and of all the work
    is_crowded: float  # whether the two multiprocessors of a TPC both fetch, through the port that they share
    is_grouped: float  # so that fewer programs fetch the same tiles at the same time
    is_ping_pong: float
    multiplying: Multiplying
    dequantizing: Dequantizing
    fetching: Fetching
    requesting: Requesting
    shared_memory: SharedMemory
    waiting: Waiting
    storing: Storing
    traffic: Traffic
    overheads: Overheads
