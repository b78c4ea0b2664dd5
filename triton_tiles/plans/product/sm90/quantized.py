"""Which quantised products the Hopper kernel can run."""

from ..problem import Problem
from ..quantized import batched_tensors, with_axes_of
from ..spec import FORMATS, K, Storage

SCALED_BLOCK = 128  # a step of fp8 along K, and the columns that one wgmma of it multiplies


def activation_storage(columns: int) -> Storage:
    """Of the one kind of quantised activation that a product takes as it is."""
    return Storage(FORMATS["fp8"], 1, SCALED_BLOCK, columns, 0)


def obstacle_to_quantized(problem: Problem) -> str | None:
    (a, weights), storage = problem.stored, problem.quantized
    if not storage or (a.storage and any(x.storage != storage for x in weights)):
        return "a quantised input needs weights that are quantised alike"
    if not all(x.is_transposed for x in weights):
        return f"K runs down the rows of the {storage.name} weight"
    if not problem.a.suits_tma or not all(batched_tensors(x, 0)[0].suits_tma for x in weights):
        return f"TMA cannot read the rows of the {storage.name} weight, or of its input"
    if problem.mixed:
        return None if problem.a.dtype.itemsize == 2 else f"it dequantises only to 16 bits, not to {problem.a.dtype}"
    if any(x.name != "fp8" or x.has_zero_points or x.block_columns % SCALED_BLOCK for x in (a.storage, storage)):
        return f"it scales only fp8 on both sides, whose blocks are multiples of {SCALED_BLOCK} along K"
    if storage.block_rows > 1 and storage.block_rows % SCALED_BLOCK:
        return f"the weight's blocks have neither one row nor a multiple of {SCALED_BLOCK}"
    if problem.groups and problem.ragged_axis == K and problem.groups.multiple_of % SCALED_BLOCK:
        return "a group may start within a step of K"
    if a.is_transposed or not with_axes_of(a, problem.a):
        return "the input's scales do not lie along its rows"
    return None
