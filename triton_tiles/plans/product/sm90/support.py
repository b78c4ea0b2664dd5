"""What the Hopper kernel can run, and copies of the operands that TMA cannot read as they lie."""

import torch

from ....kernels.gemm.cluster import CLUSTER_SHAPES
from ....runtime.device import Device
from ...builder import PlanBuilder
from ...copy import launch_copy
from ...strided import CACHE_LINE_BYTES, VECTOR_BYTES, Strided
from ..problem import Problem, is_interleaved, padded
from ..ragged import gathered
from ..spec import K, M, N, Term
from .config import MOST_BATCH_AXES, SWIZZLE_COLUMNS, TRIMMED_BLOCK, WIDTH_STEP, HopperConfig
from .epilogue_warps import obstacle_to_epilogue_warps
from .panels import is_k_major, sides
from .quantized import obstacle_to_quantized

# Copying an operand to an aligned pitch pays when there is this much work, and each copied element is reused.
_LEAST_MULTIPLIES, _LEAST_REUSE = 2**27, 64
_WIDEST_BAND = 192  # ptxas wants each wgmma to fit in the 128 registers that the program starts with


def obstacle_to_hopper(device: Device, problem: Problem) -> str | None:
    (m, n, k), dtype = problem.mnk, problem.a.dtype
    if any(map(is_interleaved, problem.stored.operands)):
        return "an operand is interleaved"
    if device.arch != "sm_90":
        return f"the target is {device.arch}"
    if (problem.quantized or problem.is_block_scaled) and (why := obstacle_to_quantized(problem)):
        return why
    if problem.groups and dtype.itemsize != 2 and not problem.quantized:
        return f"the Hopper kernel takes groups in 16-bit types, and these are {dtype}"
    if dtype == torch.float64 or (dtype == torch.float32 and not problem.tf32):
        return f"wgmma does not multiply {dtype} at full precision"
    is_too_long = any(size >= 2**31 - 1024 for size in (m, n, k))
    if k < (2 if problem.groups else 1) or is_too_long or len(problem.batch) > MOST_BATCH_AXES:
        return "the shape is outside TMA's range"
    if problem.gathered_side and gathered(problem).columns.multiple_of * dtype.itemsize < VECTOR_BYTES:
        return "the gathered rows are not whole vectors of 16 bytes"
    if problem.later and not _can_chain(problem):
        return "it chains only terms in 16-bit types that TMA reads alike, or those after block fp8, without groups"
    for side, reuse in (("a", n), ("b", m)):
        if _is_readable(problem, side):
            continue
        if dtype == torch.float32 and all(x.transposed().suits_tma for x in _operands(problem, side)):
            return "wgmma reads TF32 only along K"
        if side == problem.gathered_side or problem.multiplies < _LEAST_MULTIPLIES or reuse < _LEAST_REUSE:
            return "TMA cannot read an operand as it lies, and copying it would cost more than it saves"
    return None


def obstacle_to_config(problem: Problem, config: HopperConfig) -> str | None:
    """Why a configuration cannot run a problem, if it cannot."""
    if config.epilogue_warps:
        return obstacle_to_epilogue_warps(problem, config)
    across = sides(problem, config)[1]
    step = WIDTH_STEP if config.swapped else TRIMMED_BLOCK
    fills_a_box = is_k_major(across) or config.compiled_columns >= SWIZZLE_COLUMNS
    is_trimmable = fills_a_box if len(across[0]) == 1 else config.columns in (2 * SWIZZLE_COLUMNS, 4 * SWIZZLE_COLUMNS)
    rules = {
        "a swapped pair of weights needs 16 rows of each for every warp": config.swapped
        and not config.has_warp_mma(problem)
        and config.tile(problem)[0] < 16 * config.consumer_warps,
        "inline PTX multiplies only 16-bit types": config.inline_ptx and problem.a.dtype.itemsize != 2,
        f"these operands do not make a wgmma of {config.columns} columns": config.inline_ptx
        and (config.columns % step or config.columns > 256 or not is_trimmable),
        "a quantised product takes one panel, no inline PTX, and is swapped if it dequantises": problem.quantized
        and (len(config.panel_widths) > 1 or config.inline_ptx or config.swapped != bool(problem.mixed)),
        "block fp8 takes one consumer, and at most 128 rows": problem.is_block_scaled
        and (config.consumers > 1 or config.rows > 128),
        "192 rows need inline PTX and one consumer, and take no stream-K, groups or swapped pair": config.bands > 1
        and not _suits_bands(problem, config),
        "three warpgroups have registers for 192 columns": config.bands > 1 and config.columns > _WIDEST_BAND,
        "padded groups take a plain tile of whole groups": problem.store.is_padded
        and (config != HopperConfig(config.rows, config.columns) or config.columns % problem.store.filled),
        "multicast needs inline PTX, and takes no groups, segments or sum in place": config.multicasts
        and not config.takes_a_cluster(problem),
        f"a cluster's shape is one of {CLUSTER_SHAPES}": config.cluster not in CLUSTER_SHAPES,
        "sliced-K is for one program of 32 or 64 rows that multiplies by mma.sync": config.sliced_k
        and not (
            config.has_warp_mma(problem) and config.rows in (32, 64) and config.occupancy == config.consumers == 1
        ),
        "stream-K takes one consumer, and no other split of K": config.stream_k
        and (config.consumers > 1 or config.splits > 1 or config.uneven),
    }
    return next(filter(rules.get, rules), None)


def _suits_bands(problem: Problem, config: HopperConfig) -> bool:
    if not config.inline_ptx or config.consumers > 1 or config.occupancy > 1 or config.stream_k:
        return False
    return not (problem.groups or problem.segments or (config.swapped and len(problem.bs) > 1))


def _can_chain(problem: Problem) -> bool:
    lefts = [problem.a, *(term.a for term in problem.later)]
    rights = [*problem.bs, *(b for term in problem.later for b in term.bs if b)]
    if problem.groups or problem.batch or 0 in problem.depths:
        return False
    if any(a.dtype.itemsize != 2 for a in lefts[problem.is_block_scaled :]):
        return False
    if problem.is_block_scaled:  # the later terms are narrow, and so cheap to copy
        return True
    k_major = rights[0].transposed().suits_tma
    return all(a.suits_tma for a in lefts) and all((b.transposed() if k_major else b).suits_tma for b in rights)


def _operands(problem: Problem, side: str) -> list[Strided]:
    """As (*batch, M or N, K)."""
    return [problem.a] if side == "a" else [b.transposed() for b in problem.bs]


def _is_readable(problem: Problem, side: str) -> bool:
    """Whether TMA can read a side's operands alike. wgmma wants K contiguous, except in 16-bit types.

    A group may start anywhere, and TMA's blocks only at 16 bytes along a contiguous axis, which is so never ragged.
    Only the groups of block fp8 start at whole steps of K.
    """
    operands = _operands(problem, side)
    if (problem.ragged_axis != K or problem.is_block_scaled) and all(x.suits_tma for x in operands):
        return True
    may_transpose = problem.a.dtype.itemsize == 2 and problem.ragged_axis != (M if side == "a" else N)
    return may_transpose and all(x.transposed().suits_tma for x in operands)


def _copied(builder: PlanBuilder, operand: Strided, transpose: bool) -> Strided:
    """A copy that suits TMA, or whose transpose does."""
    source = operand.transposed() if transpose else operand
    source = source.without_repeats(2)
    target = padded(builder, source.shape, source.dtype, CACHE_LINE_BYTES)
    launch_copy(builder, source, target, "copy to a pitch that suits TMA")
    return (target.transposed() if transpose else target).broadcast_to(operand.shape)


def realigned(builder: PlanBuilder, problem: Problem, also: str = "") -> Problem:
    """The problem on copies of the operands that TMA cannot read, and of those named in `also`."""

    def readable(side: str) -> list[Strided]:
        operands = _operands(problem, side)
        if _is_readable(problem, side) and side not in also:
            return operands
        row_stride, column_stride = operands[0].strides[-2:]
        keeps_order = operands[0].dtype.itemsize == 2 and 0 < row_stride < column_stride
        return [_copied(builder, x, problem.ragged_axis == K if problem.groups else keeps_order) for x in operands]

    def k_major(x: Strided) -> Strided:
        return x if x.suits_tma else _copied(builder, x, False)

    if problem.is_block_scaled:
        later = [
            Term(k_major(a), tuple(b and k_major(b.transposed()).transposed() for b in bs)) for a, bs in problem.later
        ]
        return problem._replace(later=tuple(later))
    bs = tuple(b.transposed() for b in readable("b"))
    return problem._replace(a=readable("a")[0], bs=bs)
