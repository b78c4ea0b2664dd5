"""Launches of the Hopper GEMM kernel: its descriptors, and how its shared memory is divided."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ...kernels.gemm.pipeline import Panel
from ...kernels.gemm.sm90 import Depth, Schedule, hopper_gemm
from ...kernels.gemm.store_stage import Staging
from ...runtime.plan import Int
from ..builder import PlanBuilder
from ..store import Store, store_stage
from ..strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided, ceil_div
from .problem import Product, split_k

MOST_BATCH_AXES = 3  # a descriptor has at most five axes. Splitting K takes one.

_BARRIER_BYTES = 512
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_CORNER_STEP = 16  # elements, which keeps the alignment of any type


class HopperConfig(NamedTuple):
    """A tile is `rows` by `columns` of accumulator, which a gated pair of weights shares.

    K is cut into `splits` parts. With a `lead`, it is cut in two, and the first part is that many times as long.
    The rows from `tail[0]` on may be left to a second launch, with the configuration `tail[1]`.
    The operands named in `realigned`, out of "ab", are first copied to rows that start at cache lines.
    """

    rows: int
    columns: int
    teams: int = 1
    splits: int = 1
    lead: int = 0
    tail: "tuple[int, HopperConfig] | None" = None
    realigned: str = ""

    @property
    def name(self) -> str:
        """Without the numbers that depend on the sizes."""
        traits = {
            "two teams": self.teams == 2,
            "split K": self.splits > 1,
            "K split unevenly": self.lead,
            f"{' and '.join(self.realigned)} realigned": self.realigned,
            f"then {self.tail and self.tail[1].name}": self.tail,
        }
        return ", ".join([f"{self.rows}x{self.columns}", *filter(traits.get, traits)])

    @property
    def panel_widths(self) -> list[int]:
        return [width for width in (256, 128, 64, 32) if self.columns & width]

    @property
    def team_warps(self) -> int:
        return 8 if self.teams == 1 and self.rows > 64 else 4

    def step_bytes(self, product: Product) -> int:
        """How far one step goes along K."""
        if len(product.bs) > 1:  # two blocks lie side by side as one only if each is a single swizzle deep
            return 128
        if product.promotes:  # each step ends in a stall, so go as deep as the results' precision allows
            return 256 if product.store.program.is_coarse and self.columns <= 128 else 128
        return 256 if self.rows * self.columns <= 64 * 64 else 128  # a small tile's step is too short for its barriers


class _Memory(NamedTuple):
    """Which arguments and results TMA moves, and how many pipeline stages that leaves room for."""

    stages: int
    arguments: list[int]
    results: list[int]
    chunk_columns: int
    slots: int


def _is_stageable(tensor: Strided) -> bool:
    return tensor.suits_tma and tensor.strides[-1] == 1 and tensor.strides[-2] != 0


def _divide_memory(available: int, store: Store, config: HopperConfig, stage_bytes: int) -> _Memory:
    columns = config.columns // store.accumulators
    full_size = [index for index, output in enumerate(store.program.outputs) if not output.reduction]
    arguments = [index for index, argument in enumerate(store.arguments) if _is_stageable(argument)]
    vectors = sum(x.dtype.itemsize for x in store.arguments if x.strides[-1] and not x.strides[-2])
    # A TMA store writes on to the next 16 bytes, so rows must end there.
    results = [
        index
        for index in full_size
        if _is_stageable(result := store.results[index])
        and result.shape[-1] * result.dtype.itemsize % VECTOR_BYTES == 0
    ]

    def with_buffers(chunk: int, slots: int) -> _Memory:
        per_row = columns * sum(store.arguments[index].dtype.itemsize for index in arguments)
        per_row += slots * chunk * sum(store.results[index].dtype.itemsize for index in results)
        # The compiler takes scratch memory to change a layout, and to reduce across warps.
        converted = [store.results[index].dtype.itemsize for index in full_size if index not in results]
        reduced = [
            store.program.dtype_of(output.value).itemsize
            for output, result in zip(store.program.outputs, store.results, strict=True)
            if output.reduction and result.strides[-2] == 0
        ]
        scratch = chunk * max(config.rows * max(converted, default=0), config.team_warps * max(reduced, default=0))
        left = available - _BARRIER_BYTES - config.teams * (config.rows * per_row + scratch + 256 * vectors)
        return _Memory(min(left // stage_bytes, _MOST_STAGES), [*arguments], [*results], chunk, slots)

    widest = min(64, config.panel_widths[-1] // store.accumulators)
    while True:
        choices = [with_buffers(*buffers) for buffers in ((widest, 2), (min(widest, 32), 2), (min(widest, 32), 1))]
        best = max(choices, key=lambda memory: min(memory.stages, 4))
        if best.stages >= _FEWEST_STAGES or not (arguments or results):
            return best
        (arguments or results).pop()


def _panel(operands: list[Strided], start: int, width: int, depth: int) -> Panel:
    """The operands are (*batch, M or N, K), and share the `width`."""
    share, k_major = width // len(operands), all(operand.suits_tma for operand in operands)
    descriptors = [x.descriptor(share, depth) if k_major else x.transposed().descriptor(depth, share) for x in operands]
    return Panel(tuple(replace(x, rounds_to_tf32=x.dtype == torch.float32) for x in descriptors), k_major, start, width)


def _a_panel(a: Strided, rows: int, depth: int) -> tuple[Panel, Int]:
    """Also how many quarters of its rows are loaded."""
    panel = _panel([a], 0, rows, depth)
    quarters = min(ceil_div(4 * a.shape[-2], rows), 4) if panel.k_major else 4
    if quarters < 4:
        panel = panel._replace(descriptors=(replace(panel.descriptors[0], rows_moved=rows * quarters // 4),))
    return panel, Int(quarters)


def _last_corner(product: Product, config: HopperConfig) -> tuple[int, ...]:
    """Where the last tile starts along M and along N.

    TMA is slower over a row outside the matrix than over one inside. So the last tile moves back, and writes again
    what its neighbour writes, unless a reduction would count that twice or an argument may be `out`.
    """
    starts = []
    sides = (product.a, -2, config.rows), (product.bs[0].transposed(), -1, config.columns // len(product.bs))
    for operand, axis, tile in sides:
        size, step = operand.shape[-2], _CORNER_STEP if operand.suits_tma else CACHE_LINE_BYTES // 2
        moves = not product.in_place and all(result.strides[axis] for result in product.store.results)
        start = (size - 1) // tile * tile
        starts.append(min(start, max(ceil_div(size - tile, step) * step, 0)) if moves else start)
    return tuple(starts)


def launch_hopper(builder: PlanBuilder, product: Product, config: HopperConfig, why: str) -> None:
    m, n, k = product.mnk
    if config.tail:
        start, tail = config.tail
        launch_hopper(builder, product.rows(0, start), config._replace(tail=None), why)
        launch_hopper(
            builder, product.rows(start, m - start), tail, "the rows that would leave a last wave nearly empty"
        )
        return

    if len(product.bs) > 1 and len(config.panel_widths) > 1:
        raise ValueError(f"a pair of weights shares one panel, so it cannot have {config.columns} columns")
    step_bytes = config.step_bytes(product)
    tile = (config.rows, config.columns // len(product.bs), step_bytes // product.a.dtype.itemsize)
    tiles = math.prod(product.batch) * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
    depth, splits = _cut_k(ceil_div(k, tile[2]), config, tiles)
    starts = itertools.accumulate(config.panel_widths, initial=0)
    b_panels = tuple(
        _panel([b.transposed() for b in product.bs], start, width, tile[2])
        for start, width in zip(starts, config.panel_widths, strict=False)
    )
    with split_k(builder, product, splits) as store:
        memory = _divide_memory(builder.device.shared_bytes, store, config, (config.rows + config.columns) * step_bytes)
        store, staging = _staged(store, memory, config.rows)
        schedule = Schedule(tile, memory.stages, config.teams, splits > 1, product.promotes)
        options = {"num_warps": config.team_warps, **builder.overlap, **store.options}
        if config.team_warps * config.teams == 8:
            options["maxnreg"] = 168  # an even share for three warpgroups, until the producer gives most of its up
        with store_stage(builder, store, tile[:2]) as stage:
            rest = stage._replace(
                arguments=stage.arguments[len(staging.arguments) :], results=stage.results[len(staging.results) :]
            )
            corner = tuple(Int(start, _CORNER_STEP) for start in _last_corner(product, config))
            sizes = (tuple(map(Int, store.shape[:-2])), Int(m), Int(n), corner, depth)
            arguments = (*_a_panel(product.a, config.rows, tile[2]), b_panels, *sizes, rest, staging, schedule)
            programs = min(tiles * splits, builder.device.multiprocessors)
            # Small tiles wait for their fetches, and twin multiprocessors that fetch the same columns wait less.
            shares_columns = config.rows == 64 and m > 64 and splits == 1
            paired = shares_columns and programs % 2 == 0 and 2 * programs > builder.device.multiprocessors
            builder.launch(hopper_gemm, programs, arguments, why, paired, **options)


def _cut_k(steps: int, config: HopperConfig, tiles: int) -> tuple[Depth, int]:
    """The last part may run past K, where TMA reads zeros."""
    if config.lead and steps > config.lead:
        short = steps // (config.lead + 1)
        return Depth(Int(steps - short), Int(short), Int(tiles)), 2
    part = ceil_div(steps, config.splits)
    return Depth(Int(part), Int(part), Int(0)), ceil_div(steps, part)


def _staged(store: Store, memory: _Memory, rows: int) -> tuple[Store, Staging]:
    """Put first the arguments and results that TMA moves, and describe them to it."""
    store = store.reordered(
        sorted(range(len(store.arguments)), key=lambda index: index not in memory.arguments),
        sorted(range(len(store.results)), key=lambda index: index not in memory.results),
    )
    arguments = tuple(x.descriptor(rows, memory.chunk_columns) for x in store.arguments[: len(memory.arguments)])
    results = tuple(x.descriptor(rows, memory.chunk_columns) for x in store.results[: len(memory.results)])
    return store, Staging(arguments, results, memory.chunk_columns, memory.slots)
