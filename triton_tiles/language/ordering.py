"""Programmatic dependent launch: a kernel starts up while the one before it in the stream finishes."""

import triton
import triton.language as tl

from ..runtime.frontend import launch_may_overlap


@triton.jit
def await_earlier_kernels() -> None:
    """Call before the first access to global memory. First it lets the next kernel start up.

    So a product can start up behind several small kernels. Each waits for the one before, and so for all.
    """
    if launch_may_overlap():
        both: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0"
        tl.inline_asm_elementwise(both, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_earlier_kernels_if(condition: tl.tensor) -> None:
    """Wait where a scalar `condition` holds. All that it is computed from is computed before the wait.

    The next kernel may start up only afterwards, which bounds how many are resident and waiting.
    """
    if launch_may_overlap():
        both: tl.constexpr = """{
            .reg .pred holds; setp.ne.s32 holds, $1, 0;
            @holds griddepcontrol.wait; @holds griddepcontrol.launch_dependents;
        } // $0"""
        tl.inline_asm_elementwise(both, "=r,r", [condition.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_bytes(address: tl.tensor, size: tl.tensor) -> None:
    """Have the L2 cache fetch the whole vectors of 16 bytes in a range, once for the program. It needs sm_90.

    That cache is coherent, so this may come before the wait, whatever earlier kernels still write there.
    """
    text: tl.constexpr = """{
        .reg .pred is_first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 is_first, thread, 0;
        @is_first cp.async.bulk.prefetch.L2.global [$1], $2;
    } // $0"""
    start = (address + 15) & -16
    whole = (size - (start - address).to(tl.int32)) & -16
    if whole > 0:
        tl.inline_asm_elementwise(text, "=r,l,r", [start, whole], tl.int32, is_pure=False, pack=1)
