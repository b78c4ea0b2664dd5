"""The choices that make one configuration of the Hopper kernel."""

from typing import NamedTuple

from .problem import Problem

MOST_BATCH_AXES = 3  # a descriptor has at most five axes. Splitting K takes one.


class HopperConfig(NamedTuple):
    """One way to run a product on the Hopper kernel.

    A tile is `rows` by `columns` of accumulator, which a gated pair of weights shares. Two `consumers` are a ping-pong.
    K is cut into `splits` parts. With `uneven`, it is cut in two, and the first part is that many times as long.
    The rows from `tail[0]` on may be left to a second launch, with the configuration `tail[1]`.
    The operands named in `realigned`, out of "ab", are first copied to rows that start at cache lines.
    """

    rows: int
    columns: int
    consumers: int = 1
    splits: int = 1
    uneven: int = 0
    tail: "tuple[int, HopperConfig] | None" = None
    realigned: str = ""

    @property
    def name(self) -> str:
        """A name for the tuner and for `explain`, without the numbers that depend on the sizes."""
        traits = {
            "ping-pong": self.consumers == 2,
            "split-K": self.splits > 1,
            "uneven split-K": self.uneven,
            f"{' and '.join(self.realigned)} realigned": self.realigned,
            f"then {self.tail and self.tail[1].name}": self.tail,
        }
        return ", ".join([f"{self.rows}x{self.columns}", *filter(traits.get, traits)])

    @property
    def panel_widths(self) -> list[int]:
        return [width for width in (256, 128, 64, 32) if self.columns & width]

    @property
    def consumer_warps(self) -> int:
        return 8 if self.consumers == 1 and self.rows > 64 else 4

    @property
    def schedule(self) -> str:
        """CUTLASS's name for how the consumer warpgroups share the work. A lone warpgroup has none."""
        return "pingpong" if self.consumers == 2 else "cooperative" if self.consumer_warps == 8 else ""

    def tile(self, problem: Problem) -> tuple[int, int, int]:
        """Along M, N and K, for each weight."""
        return self.rows, self.columns // len(problem.bs), self.step_bytes(problem) // problem.a.dtype.itemsize

    def step_bytes(self, problem: Problem) -> int:
        """How far one step goes along K."""
        if len(problem.bs) > 1:  # two blocks lie side by side as one only if each is a single swizzle deep
            return 128
        if problem.promotes:  # each step ends in a stall, so go as deep as the results' precision allows
            return 256 if problem.store.program.is_coarse and self.columns <= 128 else 128
        return 256 if self.rows * self.columns <= 64 * 64 else 128  # a small tile's step is too short for its barriers
