"""The portable kernel's configurations, and the rules that choose among them."""

import math
from typing import NamedTuple

import torch

from ....runtime.device import Device
from ...strided import ceil_div, power_of_two
from ..problem import Problem
from ..ragged import has_heavy_epilogue


class PortableConfig(NamedTuple):
    """One way to run a product on the portable kernel. `tile` is (M, N, K), and K is cut into `splits` parts."""

    tile: tuple[int, int, int]
    warps: int = 4
    stages: int = 3
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.tile))}, {self.warps} warps" + ", split-K" * (self.splits > 1)


def obstacle_to_portable(device: Device, problem: Problem) -> str | None:
    if problem.store.is_padded:
        return "its groups of columns must be a power of two"
    return "it takes one term, whose `a` is not quantised" if problem.later or problem.is_block_scaled else None


def portable_configs(device: Device, problem: Problem) -> list[PortableConfig]:
    """A grouped product has those of a batched one whose groups are all of the mean size."""
    if not problem.groups:
        chosen = _default(device, problem)
        return [_holding_groups(config, problem) for config in (chosen, *_neighbours(chosen, problem))]
    (m, n, k), number = problem.mean_mnk, problem.groups.offsets.shape[0]
    a, bs = problem.a._replace(shape=(number, m, k)), tuple(b._replace(shape=(number, k, n)) for b in problem.bs)
    configs = [x._replace(splits=1) for x in portable_configs(device, problem._replace(a=a, bs=bs, groups=None))]
    if has_heavy_epilogue(problem) and configs[0].tile[0] == 128:  # which would spill
        configs.insert(0, configs[0]._replace(tile=(64, *configs[0].tile[1:])))
    return configs


def sums_in_fp64(device: Device, problem: Problem) -> bool:
    """Whether the accumulator is fp64. For fp32 operands that is exact, and on some cards faster too."""
    dtype = problem.a.dtype
    may_widen = dtype == torch.float32 and not (problem.tf32 or problem.quantized)
    return dtype == torch.float64 or (may_widen and device.fast_fp64)


def _default(device: Device, problem: Problem) -> PortableConfig:
    m, n, k = problem.mnk
    # A bit-sensitive program must sum K in the same order however its backward pass is cut into chunks.
    fixed_order = problem.store.program.is_bit_sensitive
    if device.interpreted:  # NumPy wants few, large tiles
        rows, columns, depth = (64 if fixed_order else power_of_two(size // 2, 16, 256) for size in (m, n, k))
        return PortableConfig((rows, columns, depth))

    itemsize, weights = problem.a.dtype.itemsize, len(problem.bs)
    on_tensor_cores = device.has_tensor_cores and (itemsize <= 2 or problem.tf32)
    depth = min(128 // itemsize, 64) if on_tensor_cores else 16
    vectorised = all(tensor.suits_tma or tensor.transposed().suits_tma for tensor in (problem.a, *problem.bs))
    if not vectorised or device.shared_bytes < 128 * 1024:  # each scalar load holds an address in registers
        depth = max(depth // 2, 16)

    def tiles(rows: int, columns: int) -> int:
        return math.prod(problem.batch) * ceil_div(m, rows) * ceil_div(n, columns)

    if sums_in_fp64(device, problem) and min(m, n) > 64 and tiles(128, 64 // weights) >= device.multiprocessors:
        return PortableConfig((128, 64 // weights, depth))
    is_large = min(m, n) > 64 and tiles(128, 128 // weights) >= device.multiprocessors
    if is_large and itemsize < 8 and device.has_tensor_cores:  # without them, such a tile spills
        return PortableConfig((128, 128 // weights, depth), warps=8, stages=2 if device.arch.startswith("gfx") else 3)
    rows, columns = 16 if m <= 16 else 64, 16 if n <= 16 else 64 // weights
    # Where the tiles leave most multiprocessors idle, K is divided, in parts long enough to pay for the second pass.
    splits = 1 if fixed_order else min(2 * device.multiprocessors // tiles(rows, columns), k // 1024)
    return PortableConfig((rows, columns, depth), splits=splits if splits >= 4 else 1)


def _neighbours(chosen: PortableConfig, problem: Problem) -> list[PortableConfig]:
    """Other configurations that are worth timing."""
    depth, weights = chosen.tile[2], len(problem.bs)
    tiles = [((128, 128), 8), ((128, 64), 4), ((64, 128), 4), ((64, 64), 4), ((128, 256), 8), ((32, 32), 2)]
    fitting = [(tile, warps) for tile, warps in tiles if problem.a.dtype.itemsize <= 2 or math.prod(tile) <= 128 * 128]
    others = [PortableConfig((rows, columns // weights, depth), warps) for (rows, columns), warps in fitting]
    return [chosen._replace(splits=1), *others]


def _as_one_block(config: PortableConfig, problem: Problem) -> PortableConfig | None:
    """With a tile that is one of the epilogue's blocks, if that is a tile which the kernel can multiply."""
    (rows, columns, depth), block = config.tile, problem.store.block
    rows = block[0] if block[0] > 1 else rows
    columns = block[1] if block[1] > 1 else max(columns, problem.store.group)
    registers = rows * columns * len(problem.bs) * max(problem.a.dtype.itemsize // 2, 1)
    if min(rows, columns) < 16 or registers > 128 * 128:
        return None
    return config._replace(tile=(rows, columns, min(depth, 32)), warps=8 if registers > 64 * 128 else 4)


def _holding_groups(config: PortableConfig, problem: Problem) -> PortableConfig:
    """With a tile as wide as a group of columns, and as much lower, which keeps its registers and memory."""
    rows, columns, depth = config.tile
    if problem.store.has_blocks and (one_block := _as_one_block(config, problem)):
        return one_block
    if (factor := problem.store.group // columns) <= 1:
        return config
    depth = max(depth // factor, 32 // problem.a.dtype.itemsize, 16)
    return config._replace(tile=(max(rows // factor, 16), columns * factor, depth))
