"""The register layouts that Triton gives our kernels: blocked for loads and stores, mma and wgmma for accumulators."""

from collections.abc import Iterable, Sequence
from math import prod

from .access import WARP_SIZE
from .checks import divide, integer, integers, log2, pair
from .core import call_text
from .linear import LinearLayout


class _BasisBuilder:
    """Makes bases from the bits of each axis, lowest first. A bit beyond the shape gives a zero basis: a broadcast."""

    def __init__(self, shape: Sequence[int]) -> None:
        for size in shape:
            log2("each entry of shape", size)
        self.shape, self.covered = shape, [1] * len(shape)

    def take(self, name: str, axis: int, count: int) -> list[list[int]]:
        bases = []
        for _ in range(log2(name, count)):
            step = self.covered[axis] if self.covered[axis] < self.shape[axis] else 0
            bases.append([step * (index == axis) for index in range(len(self.shape))])
            self.covered[axis] *= 2
        return bases

    def take_all(self, name: str, counts: Sequence[int], order: Iterable[int]) -> list[list[int]]:
        return [basis for axis in order for basis in self.take(name, axis, counts[axis])]

    def take_rest(self, order: Iterable[int]) -> list[list[int]]:
        repeats = [max(1, size // covered) for size, covered in zip(self.shape, self.covered, strict=True)]
        return self.take_all("repeats", repeats, order)


class BlockedLayout(LinearLayout):
    """Triton's `#blocked` on a tensor of `shape`: blocks of elements, of lanes and of warps, repeated to fill it."""

    def __init__(
        self,
        shape: Sequence[int],
        size_per_thread: Sequence[int],
        threads_per_warp: Sequence[int],
        warps_per_cta: Sequence[int],
        order: Sequence[int],
    ) -> None:
        rank = len(shape)
        shape, order = integers("shape", shape, rank), integers("order", order, rank, minimum=0)
        levels = {
            "size_per_thread": integers("size_per_thread", size_per_thread, rank),
            "threads_per_warp": integers("threads_per_warp", threads_per_warp, rank),
            "warps_per_cta": integers("warps_per_cta", warps_per_cta, rank),
        }
        if sorted(order) != list(range(rank)):
            raise ValueError(f"order must list each of the {rank} axes once, got {order}")
        if prod(threads_per_warp) != WARP_SIZE:
            raise ValueError(f"threads_per_warp must multiply to {WARP_SIZE}, got {tuple(threads_per_warp)}")
        bits = _BasisBuilder(shape)
        register, lane, warp = (bits.take_all(name, counts, order) for name, counts in levels.items())
        name = call_text(self, shape=shape, **levels, order=order)
        super().__init__(register + bits.take_rest(order), lane, warp, shape, order=order, name=name)


def _fragment(bits: _BasisBuilder, rows: int) -> tuple[list[list[int]], list[list[int]]]:
    """The register and lane bases of a tensor-core result of `rows` by 8. A lane holds a column pair in each 8 rows."""
    column_pair = bits.take("columns", 1, 2)
    lane = bits.take_all("lanes", (8, 4), order=(1, 0))
    return column_pair + bits.take("rows", 0, rows // 8), lane


class MmaAccumulator(LinearLayout):
    """The accumulator of `mma.sync` (sm_80 on), with warps side by side first and then stacked.

    The instruction is m16n8, or with `instruction_rows=8` the m8n8 that Triton 3.9 uses for fp64.
    """

    def __init__(self, shape: Sequence[int], warps_per_cta: Sequence[int] = (1, 1), instruction_rows: int = 16) -> None:
        shape, warps = pair("shape", shape), pair("warps_per_cta", warps_per_cta)
        if integer("instruction_rows", instruction_rows) not in (8, 16):
            raise ValueError(f"instruction_rows must be 8 or 16, got {instruction_rows}")
        bits = _BasisBuilder(shape)
        register, lane = _fragment(bits, instruction_rows)
        warp = bits.take_all("warps_per_cta", warps, order=(1, 0))
        unusual = {} if instruction_rows == 16 else {"instruction_rows": instruction_rows}
        name = call_text(self, shape=shape, warps_per_cta=warps, **unusual)
        super().__init__(register + bits.take_rest((1, 0)), lane, warp, shape, order=(1, 0), name=name)


class WgmmaAccumulator(LinearLayout):
    """The accumulator of Hopper's `wgmma`: four stacked warps make 64 rows of `instruction_columns` each.

    By default an instruction is as wide as a warp's share of the columns, up to 256.
    """

    def __init__(
        self, shape: Sequence[int], warps_per_cta: Sequence[int] = (4, 1), instruction_columns: int | None = None
    ) -> None:
        shape, warps = pair("shape", shape), pair("warps_per_cta", warps_per_cta)
        divide("the warps along the rows", warps[0], "the warps in a warpgroup", 4)
        if instruction_columns is None:
            instruction_columns = min(256, max(8, shape[1] // warps[1]))
        if integer("instruction_columns", instruction_columns, 8) > 256:
            raise ValueError(f"instruction_columns must be at most 256, got {instruction_columns}")
        log2("instruction_columns", instruction_columns)
        bits = _BasisBuilder(shape)
        register, lane = _fragment(bits, 16)
        register += bits.take("instruction_columns", 1, instruction_columns // 8)
        warp = bits.take_all("warps_per_cta", warps, order=(0, 1))
        name = call_text(self, shape=shape, warps_per_cta=warps, instruction_columns=instruction_columns)
        super().__init__(register + bits.take_rest((1, 0)), lane, warp, shape, order=(1, 0), name=name)
