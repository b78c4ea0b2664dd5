"""How one program of the Hopper kernel divides its shared memory, for the launch and for the cost model."""

from ....kernels.gemm.pipeline import make_pipeline
from ....kernels.gemm.warp_mma import k_slices
from ....runtime import ptx
from ....runtime.device import Device
from ...store import Store
from ..problem import Problem
from ..spec import M
from .config import HopperConfig
from .panels import pipeline_maker
from .staging import MemoryDivision, divide_memory

_RESERVED_BYTES = 1024  # that the card keeps for each program
_SWIZZLE_ALIGNMENT = 1024  # bytes


def shared_memory(device: Device, problem: Problem, store: Store, config: HopperConfig) -> MemoryDivision:
    """The `store` is as the kernel sees it: transposed, if the operands are swapped."""
    available = (device.shared_bytes + _RESERVED_BYTES) // config.occupancy - _RESERVED_BYTES
    if pipeline_maker(problem, config) is not make_pipeline and not ptx.HAS_ADDRESSES:
        available -= ptx.PAGE_BYTES.value
    if config.has_warp_mma(problem) and (slices := k_slices(config.rows, config.consumer_warps)) > 1:
        available -= slices * config.rows * config.columns * problem.accumulator.itemsize  # where their sums meet
    if config.scale_bytes(problem):  # the stages' scales leave a gap before the next swizzled buffer
        available -= _SWIZZLE_ALIGNMENT
    stage_bytes = config.stage_bytes(problem) + config.scale_bytes(problem)
    return divide_memory(available, store, config, config.band(problem), stage_bytes, problem.ragged_axis == M)
