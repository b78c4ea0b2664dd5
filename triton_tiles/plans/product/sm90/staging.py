"""Plans the Hopper kernel's store stage: which tensors TMA moves, and how shared memory is divided.

The store stage's buffers and the pipeline's stages compete for the same memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ....epilogues.ir.splitting import block_programs, results_from_blocks
from ....kernels.gemm.staging import Staging
from ....language import StoreStage
from ....language.view import GroupStride
from ....runtime.plan import Descriptor, Int
from ...column_groups.padding import without_padding
from ...store import Store
from ...strided import COUNTING, VECTOR_BYTES, Strided
from .config import HopperConfig

_BARRIER_BYTES = 512
_MOST_BLOCK_SCRATCH = 64 * 1024  # bytes, which leave the largest tile three stages
_LOOKAHEAD_REGISTERS = 32  # of a consumer's 232, beside an accumulator of 128
_FEWEST_STAGES, _ENOUGH_STAGES, _MOST_STAGES = 3, 4, 8
_NARROWEST_CHUNK, _WIDEST_CHUNK = 32, 64  # columns, unless a group has more
_NARROWEST_TABLE = 16  # columns


class MemoryDivision(NamedTuple):
    """Which arguments and results TMA moves, and how many pipeline stages that leaves room for.

    The last two are as in `Staging`.
    """

    stages: int
    arguments: list[int]
    results: list[int]
    chunk_columns: int
    block_columns: int
    slots: int
    hands_on: bool
    reused: tuple[int | None, ...]


def _has_rows(tensor: Strided) -> bool:
    return tensor.strides[-1] == 1 and tensor.strides[-2] != 0 and not tensor.grouping


def _is_stageable(tensor: Strided, transposed: bool = False) -> bool:
    tensor = tensor.transposed() if transposed else tensor
    return tensor.suits_tma and _has_rows(tensor) and tensor.dtype.itemsize <= 4  # Triton 3.9 describes no wider type


def _one_group(tensor: Strided) -> Strided | None:
    """If every group of a row reads the same elements and TMA can move them, just those."""
    grouping = tensor.grouping
    if not grouping or grouping.between or grouping.repeat > 1 or grouping.size < _NARROWEST_CHUNK:
        return None
    group = tensor._replace(shape=(*tensor.shape[:-1], grouping.width), grouping=None)
    return group if _is_stageable(group) and grouping.period >= _NARROWEST_TABLE else None


def _table_blocks(grouping: GroupStride) -> tuple[int, int]:
    """How many blocks a table is moved in, and their columns."""
    columns = math.gcd(grouping.width, grouping.period)
    return (grouping.width // columns, columns) if columns >= _NARROWEST_TABLE else (1, grouping.period)


def _as_stored(store: Store, result: Strided) -> Strided:
    """As TMA sees a result, which is without the columns that pad its groups."""
    return (without_padding(result) or result) if store.is_padded else result


def _ends_at_a_vector(result: Strided, transposed: bool) -> bool:
    """Whether TMA can store it. A TMA store writes on to the next 16 bytes, so rows must end there."""
    length = result.shape[-2 if transposed else -1]
    return _is_stageable(result, transposed) and length * result.dtype.itemsize % VECTOR_BYTES == 0


def obstacle_to_blocks(store: Store, config: HopperConfig, tile: Sequence[int]) -> str | None:
    """Why this tile's store stage cannot run the epilogue's blocks, if it has any and cannot."""
    rows, columns = store.block
    if not store.has_blocks:
        return None
    has_whole_chunks = columns == 1 or (columns >= _NARROWEST_CHUNK and tile[1] % columns == 0)
    if config.swapped or config.inline_ptx or rows not in (1, tile[0]) or not has_whole_chunks:
        return f"this tile cannot be cut into its blocks of {rows}x{columns}"
    if config.consumers * tile[0] * _block_scratch(store, max(store.group, _NARROWEST_CHUNK)) > _MOST_BLOCK_SCRATCH:
        return "shared memory has no room to change the layout of its blocks"
    outputs = [store.program.outputs[index] for index in results_from_blocks(store.program)]
    return "it reduces again what it has computed from blocks" if any(x.reduction for x in outputs) else None


def holds_several_blocks(store: Store) -> bool:
    """Whether several values wait in registers for the rest of a block's columns, which leaves room for little else."""
    along_rows = [part for part in block_programs(store.program) if part.program.block[1] > 1]
    return len({value for part in along_rows for value in part.inputs}) > 1


def stage_tile(store: Store, tile: tuple[int, int]) -> tuple[int, int]:
    """What the `StoreStage` takes for a tile."""
    return tile[0], store.block[1] if store.block[1] > 1 else tile[1] // store.filled * store.group


def _block_scratch(store: Store, chunk: int) -> int:
    """The bytes for each row that pass through shared memory at once, on the way to another layout."""
    sizes = [0]
    for part, _, results in block_programs(store.program):
        if part.block[1] == 1:
            sizes += [chunk * dtype.itemsize for dtype in part.inputs]
        stored = [store.results[index] for index in results if store.program.outputs[index].block[1] == 1]
        sizes += [max(part.block[1], chunk) * x.dtype.itemsize for x in stored]
    return max(sizes)


def _reused(arguments: Sequence[Strided], results: Sequence[Strided], transposed: bool) -> tuple[int | None, ...]:
    """For each result, an argument of its own whose blocks lie in shared memory as the result's do, if one is left."""
    free, found = dict(enumerate(arguments)), []
    for result in results:
        alike = [index for index, x in free.items() if x.dtype.itemsize == result.dtype.itemsize]
        found.append(alike[0] if alike and (transposed or _has_rows(result)) else None)
        free = {index: x for index, x in free.items() if index != found[-1]}
    return tuple(found)


def divide_memory(
    available: int, store: Store, config: HopperConfig, tile: Sequence[int], stage_bytes: int, is_ragged: bool
) -> MemoryDivision:
    """Stage as many tensors as leaves the pipeline enough stages, each of `stage_bytes`."""
    rows, columns, _ = tile
    if config.epilogue_warps:  # which load and store without TMA, from a buffer of the sums in 16 bits
        stages = (available - _BARRIER_BYTES - 2 * config.rows * config.columns) // stage_bytes
        return MemoryDivision(stages, [], [], columns, columns, 1, False, ())
    full_size = [index for index, output in enumerate(store.program.outputs) if not output.reduction]
    later = results_from_blocks(store.program)
    stored = [_as_stored(store, result) for result in store.results]
    full_size = [index for index in full_size if not stored[index].grouping and index not in later]
    shared = [index for index, argument in enumerate(store.arguments) if _one_group(argument)]
    arguments = shared + [index for index, x in enumerate(store.arguments) if _is_stageable(x, config.swapped)]
    vectors = sum(x.dtype.itemsize for x in store.arguments if x.alignment and x.strides[-1] and not x.strides[-2])
    # Only a row-major descriptor is cut off at a group's last row, and only an untransposed one is trimmed.
    ways = [config.swapped] if is_ragged or config.swapped or config.inline_ptx else [False, True]
    results = [index for index in full_size if any(_ends_at_a_vector(stored[index], way) for way in ways)]

    def hands_on() -> bool:
        return config.consumers == 2 and bool(arguments) and not shared

    def with_buffers(block: int, slots: int) -> MemoryDivision:
        chunk = store.group if shared or store.is_padded else max(block, store.group)
        block = math.gcd(block, store.filled if store.is_padded else chunk)
        moved, written = [store.arguments[index] for index in arguments], [stored[index] for index in results]
        reused = _reused(moved if hands_on() and block == chunk else [], written, config.swapped)
        widths = [math.prod(_table_blocks(x.grouping)) if x.grouping else columns for x in moved]
        loaded = rows * sum(width * x.dtype.itemsize for width, x in zip(widths, moved, strict=True))
        per_row = slots * block * sum(x.dtype.itemsize for x, over in zip(written, reused, strict=True) if over is None)
        # The compiler takes scratch memory to change a layout, and to reduce across warps.
        converted = [store.results[index].dtype.itemsize for index in full_size if index not in results]
        reduced = [
            store.program.dtype_of(output.value).itemsize
            for output, result in zip(store.program.outputs, store.results, strict=True)
            if output.reduction and result.strides[-2] == 0
        ]
        scratch = chunk * max(rows * max(converted, default=0), config.consumer_warps * max(reduced, default=0))
        scratch = max(scratch, rows * _block_scratch(store, chunk))
        left = available - _BARRIER_BYTES - config.storers * (rows * per_row + scratch + 256 * vectors)
        stages = min((left - loaded * (1 if hands_on() else config.storers)) // stage_bytes, _MOST_STAGES)
        return MemoryDivision(stages, [*arguments], [*results], chunk, block, slots, hands_on(), reused)

    widest = min(_WIDEST_CHUNK, columns & -columns, stage_tile(store, (rows, columns))[1])
    narrowest = min(widest, _NARROWEST_CHUNK)
    widest = narrowest if holds_several_blocks(store) else widest
    fewest = _FEWEST_STAGES
    while True:
        first = narrowest if hands_on() else widest  # narrow chunks are handed on sooner
        best = with_buffers(first, 2)
        for slots in (2, 1):
            if best.stages < _ENOUGH_STAGES:
                best = max(best, with_buffers(narrowest, slots), key=lambda memory: memory.stages)
        if best.stages >= fewest or not (arguments or results):
            return best
        (arguments or results).pop()
        # A ping-pong that prefetches one argument gains more from another stage than from staging the others.
        fewest = _FEWEST_STAGES + (config.consumers == 2 and bool(arguments))


def unstaged_rows(store: Store, memory: MemoryDivision) -> list[int]:
    """The full-size arguments whose rows are contiguous, and that TMA does not move."""
    return [
        index
        for index, x in enumerate(store.arguments)
        if index not in memory.arguments and _has_rows(x) and x.slot != COUNTING and x.dtype != torch.bool
    ]


def staged(
    store: Store,
    memory: MemoryDivision,
    config: HopperConfig,
    tile: Sequence[int],
    ragged_rows: bool,
    trimmed_width: Int | None,
) -> tuple[Store, Staging]:
    """Put first the arguments and results that TMA moves, and describe them to it. Prefetched arguments come next."""
    (rows, columns, _), prefetched = tile, [] if config.epilogue_warps else unstaged_rows(store, memory)
    chunk_bytes = rows * memory.chunk_columns * sum(store.arguments[index].dtype.itemsize for index in prefetched)
    lookahead = _LOOKAHEAD_REGISTERS * 4 * 32 * config.consumer_warps // chunk_bytes if prefetched else 0
    lookahead = min(lookahead, columns // memory.chunk_columns)
    store = store.reordered(
        list(dict.fromkeys([*memory.arguments, *prefetched, *range(len(store.arguments))])),
        sorted(range(len(store.results)), key=lambda index: index not in memory.results),
    )

    def described(x: Strided, width: int, is_ragged: bool = False) -> Descriptor:
        describe = Strided.ragged_descriptor if is_ragged else Strided.descriptor
        return (
            describe(x, rows, width) if _has_rows(x) and not config.swapped else describe(x.transposed(), width, rows)
        )

    moved = store.arguments[: len(memory.arguments)]
    widths = [_table_blocks(x.grouping)[1] if x.grouping else memory.chunk_columns for x in moved]
    arguments = tuple(described(_one_group(x) or x, width) for x, width in zip(moved, widths, strict=True))
    stored = [_as_stored(store, x) for x in store.results[: len(memory.results)]]
    results = tuple(described(x, memory.block_columns, ragged_rows) for x in stored)
    last_block = memory.block_columns - (config.compiled_columns - config.columns)
    last_results = tuple(replace(x, rows_moved=last_block) for x in results if trimmed_width)
    tables = tuple(_table_blocks(x.grouping)[0] for x in moved if x.grouping)
    filled = store.filled if store.is_padded else memory.chunk_columns
    sizes = memory.chunk_columns, filled, memory.block_columns, memory.slots, tables, len(prefetched), lookahead
    crosswise = tuple(not (config.swapped or _has_rows(x)) for x in stored)
    span = stage_tile(store, (rows, columns))[1] // memory.chunk_columns
    ways = ragged_rows, config.swapped, trimmed_width, last_results, crosswise
    return store, Staging(arguments, results, *sizes, *ways, span, memory.hands_on, memory.reused)


def unstaged(stage: StoreStage, staging: Staging) -> StoreStage:
    """The store stage without the tensors that TMA moves."""
    return stage._replace(
        arguments=stage.arguments[len(staging.arguments) :], results=stage.results[len(staging.results) :]
    )
