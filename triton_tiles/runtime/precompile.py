"""Compiles many kernels at once. Met one by one, the dozens in a model would take minutes."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any
from unittest import mock

import torch
from rich.console import Console
from rich.progress import track
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from .compiler import Variant, language_lock
from .device import describe_device
from .execution import LaunchList, postponed

MOST_PROCESSES = 16
_LONGEST_COMPILE_SECONDS = 120

_inherited: list[Variant] = []  # kernels cannot be pickled, but a forked process has them already


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """Collect the new kernels that this thread needs inside, and compile them side by side on leaving.

    A call that needs one launches nothing, and its results are meaningless. Backward passes run on this thread.
    """
    waiting: list[LaunchList] = []
    token = postponed.set(waiting)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        postponed.reset(token)
    compile_kernels_of(waiting)


def compile_kernels_of(lists: Sequence[LaunchList]) -> None:
    """Now, or inside `compiling_together` with the others."""
    if (waiting := postponed.get()) is not None:
        waiting += lists
        return
    for device in {each.device for each in lists if each.device.type == "cuda"}:
        variants = [variant for each in dict.fromkeys(lists) if each.device == device for variant in each.variants]
        compile_in_processes(variants, describe_device(device).arch)


def compile_in_processes(variants: Sequence[Variant], arch: str) -> None:
    """Fill Triton's cache on disk. Threads would spend most of their time waiting for Python's lock.

    A kernel that fails here is left out of the cache, so its error is raised where it is needed.
    """
    with language_lock:
        missing = [variant for variant in dict.fromkeys(variants) if not _is_cached(variant, arch)]
        count = min(len(missing), len(os.sched_getaffinity(0)), MOST_PROCESSES)
        if count < 2 or multiprocessing.current_process().daemon:  # which may have no children
            return
        _inherited[:] = sorted(missing, key=lambda variant: not variant.kernel.is_gluon())  # the slowest first
        # A child must not collect its parent's garbage, which may hold CUDA objects.
        with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=gc.disable) as processes:
            compiles = [processes.submit(_compile_inherited, index, arch) for index in range(len(missing))]
            console, title = Console(stderr=True), f"triton_tiles: compiling {len(missing)} kernels"
            is_watched = console.is_terminal or console.is_jupyter
            for _ in track(as_completed(compiles), title, len(missing), console=console, disable=not is_watched):
                pass


def _compile_inherited(index: int, arch: str) -> None:
    # A fork can inherit a lock that another thread held. The alarm then ends the child, and the parent carries on.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_COMPILE_SECONDS)
    try:
        _inherited[index].compile(arch)
    finally:
        signal.alarm(0)


class _CacheMissError(Exception):
    pass


def _is_cached(variant: Variant, arch: str) -> bool:
    """Whether Triton's cache has the kernel. It cannot be asked, so a compile is begun and stopped before any work."""
    asker = threading.get_ident()

    def stopping(make_ir: Any) -> Any:
        def make_ir_elsewhere(*arguments: Any) -> Any:
            if threading.get_ident() == asker:
                raise _CacheMissError
            return make_ir(*arguments)

        return make_ir_elsewhere

    source_type = GluonASTSource if variant.kernel.is_gluon() else ASTSource
    with mock.patch.object(source_type, "make_ir", stopping(source_type.make_ir)), contextlib.suppress(_CacheMissError):
        variant.compile(arch)
        return True
    return False
