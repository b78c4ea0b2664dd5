"""Asks the GPU which thread touches each element. The probes change no address and no layout."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from bench.lanes.instrumentation import SIGNATURE_BYTES, signing
from triton_tiles.inspection.tile_copy import run
from triton_tiles.language import StoreStage
from triton_tiles.runtime.device import describe_device
from triton_tiles.runtime.plan import Launch

THREAD_LIMIT = 1024
_ALIGNMENT = 256


def _starts(buffers: Sequence[torch.Tensor]) -> list[int]:
    """Where the buffers' storages lie when put end to end, and then where they end."""
    sizes = (-(-buffer.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT for buffer in buffers)
    return list(itertools.accumulate(sizes, initial=0))


def with_access_probe(launch: Launch, buffers: Sequence[torch.Tensor], arch: str) -> Launch:
    return signing(launch, arch, shadow=_starts(buffers)[-1])


def accessing_threads(launch: Launch, buffers: Sequence[torch.Tensor]) -> tuple[list[np.ndarray], list[torch.Tensor]]:
    """The thread that loaded or stored each element of each buffer, or -1; and the buffers as the launch left them.

    The launch runs on copies of the buffers.
    """
    device, (*starts, size) = buffers[0].device, _starts(buffers)
    memory, shadow = torch.full((2, size), -1, dtype=torch.int8, device=device)

    def placed(area: torch.Tensor, buffer: torch.Tensor, start: int, dtype: torch.dtype) -> torch.Tensor:
        step, first = buffer.itemsize // dtype.itemsize, start + int(buffer.storage_offset()) * buffer.itemsize
        return area[first:].view(dtype).as_strided(buffer.shape, [stride * step for stride in buffer.stride()])

    if any(buffer.itemsize < SIGNATURE_BYTES for buffer in buffers):
        raise ValueError("an element of one byte has no room for a thread id")
    copies = [placed(memory, x, start, x.dtype).copy_(x) for x, start in zip(buffers, starts, strict=True)]
    run(with_access_probe(launch, buffers, describe_device(device).arch), copies)
    threads = [placed(shadow, x, start, torch.int16) for x, start in zip(buffers, starts, strict=True)]
    return [grid.cpu().numpy() for grid in threads], copies


@triton.jit
def _sign_accumulator(accumulator: tl.tensor) -> tl.tuple:
    # Impure, so that the compiler may neither move it to another layout nor compute it once for many elements.
    assembly: tl.constexpr = "{ .reg .b32 t; mov.u32 t, %tid.x; cvt.rn.f32.u32 t, t; fma.rn.f32 $0, $1, 1024.0, t; }"
    return (
        tl.inline_asm_elementwise(assembly, "=r,r", [accumulator.to(tl.float32)], tl.float32, is_pure=False, pack=1),
    )


def with_accumulator_probe(launch: Launch) -> Launch:
    """The launch with an epilogue that gives `THREAD_LIMIT * accumulator + thread`. It must store one fp32 result."""
    arguments = (x._replace(epilogue=_sign_accumulator) if isinstance(x, StoreStage) else x for x in launch.arguments)
    return dataclasses.replace(launch, arguments=tuple(arguments))
