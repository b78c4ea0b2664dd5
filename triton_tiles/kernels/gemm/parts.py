"""The replaceable parts of a GEMM kernel, which its plan chooses."""

from typing import Any, NamedTuple


class Parts(NamedTuple):
    """Jit functions, passed to the kernel at compile time. Triton's cache follows their source.

    `make_scheduler` is from `schedulers`, and the two that make the operands' iterators are from `loaders`. `mma` is
    from `mma` for the portable kernel, and from `wgmma` for the Hopper kernel, which alone has a pipeline.
    That kernel asks for its first work tile before earlier kernels have ended, so a scheduler that reads memory must
    call `await_earlier_kernels` itself.
    """

    make_scheduler: Any
    make_a_tiles: Any
    make_b_tiles: Any
    mma: Any
    make_pipeline: Any = None
