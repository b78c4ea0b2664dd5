"""What a plan needs to know about the machine it will run on."""

import functools
import re
from typing import Any, NamedTuple

import torch

# By name, since the H20 and the H800 are sm_90 too, with fp64 cut to a small fraction of an H100's.
_FAST_FP64 = re.compile(r"\bG?H[12]00")


class Device(NamedTuple):
    """A GPU, or the interpreter. `arch` is a compile target such as "sm_90" or "gfx942"."""

    arch: str
    multiprocessors: int
    shared_bytes: int
    fast_fp64: bool = False  # whether its fp64 tensor cores outrun its fp32 lanes

    @property
    def interpreted(self) -> bool:
        return self.arch == "interpreter"

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90. It is 0 for any other device."""
        return int(self.arch.removeprefix("sm_")) if self.arch.startswith("sm_") else 0

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton multiplies on tensor cores. It leaves Turing's unused, and RDNA 1 and 2 have none."""
        return not (0 < self.capability < 80 or self.arch.startswith("gfx10"))

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.arch == "gfx942"


INTERPRETER = Device("interpreter", multiprocessors=1, shared_bytes=1 << 30)

# An A100, an H100, a B200 and an MI300X: what plans are made for when there is no card to ask.
TARGETS = {
    device.arch: device
    for device in (
        Device("sm_80", 108, 166_912),
        Device("sm_90", 132, 232_448, fast_fp64=True),
        Device("sm_100", 148, 232_448),
        Device("gfx942", 304, 65_536),
    )
}


def describe_device(device: torch.device, carve_out: int = 0) -> Device:
    """The device as plans see it, less the `carve_out` multiprocessors that are left to other streams' kernels."""
    whole = _describe(device)
    if not carve_out or whole.interpreted:
        return whole
    if not 0 < carve_out < whole.multiprocessors:
        raise ValueError(f"torch's SM carve-out is {carve_out}, and {device} has {whole.multiprocessors} SMs")
    return whole._replace(multiprocessors=whole.multiprocessors - carve_out)


@functools.lru_cache(64)
def _describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return INTERPRETER
    if device.type != "cuda":
        raise ValueError(f"triton_tiles runs on CUDA, ROCm and CPU tensors, not on {device}")
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device(card.gcnArchName.partition(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    arch, fast_fp64 = f"sm_{card.major}{card.minor}", bool(_FAST_FP64.search(card.name))
    return Device(arch, card.multi_processor_count, card.shared_memory_per_block_optin, fast_fp64)
