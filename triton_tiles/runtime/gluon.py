"""Gluon under one set of names and with one behaviour, from Triton 3.6 to 3.9."""

import atexit
import sys
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma, warpgroup_mma_wait

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_memory = gl.shared_memory_descriptor
reinterpret = getattr(_memory, "reinterpret", None) or _memory._reinterpret


@builtin
def wait_for_own_wgmma(running: Any, pending: Any = 0, _semantic: Any = None) -> Any:
    """Wait for all but the last `pending` of this warpgroup's wgmmas, and return an accumulator or a tuple's tensors.

    Triton 3.9 would add a barrier, to wait for the other warpgroup's too.
    """
    results = warpgroup_mma_wait(pending, running if isinstance(running, gl.tuple) else (running,), _semantic=_semantic)
    results = results if isinstance(results, tuple) else (results,)
    results[0].handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
    return gl.tuple(results) if isinstance(running, gl.tuple) else results[0]


@atexit.register
def _let_python_clear_triton() -> None:
    """Keep Triton 3.9 from printing "nanobind: leaked" at exit.

    Its C++ code never releases Gluon's layout classes, whose globals lead to its own bindings. Python empties the
    globals only of modules that are still alive at the very end, so one of those classes is made to hold the modules.
    """
    prefixes = ("triton._C", "triton.language", "triton.experimental.gluon")
    gl.BlockedLayout._modules = [module for name, module in sys.modules.copy().items() if name.startswith(prefixes)]
