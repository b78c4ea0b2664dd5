"""Compiles all of a model's kernels at once. Met one by one, the dozens in a network would take minutes."""

import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import describe_device
from triton_tiles.runtime.launcher import GpuLaunch

MOST_PROCESSES = 6  # several cases compile side by side

_inherited: list[Variant] = []  # kernels cannot be pickled, but a forked process has them already


@contextmanager
def compiling_together() -> Iterator[None]:
    """Our GPU kernels do not run inside, so results hold garbage. On leaving, all that were asked for are ready."""
    postponed: list[tuple[Any, ...]] = []
    try:
        with mock.patch.multiple(
            GpuLaunch, __init__=lambda *arguments: postponed.append(arguments), __call__=lambda *arguments: None
        ):
            yield
        distinct = {Variant.of(launch): (each, launch, device) for each, launch, device in postponed}
        if distinct:
            compile_in_processes(list(distinct), describe_device(postponed[0][2]).arch)
        with ThreadPoolExecutor() as threads:  # Triton runs a C compiler for each kernel's launcher
            list(threads.map(lambda arguments: GpuLaunch.__init__(*arguments), distinct.values()))
    finally:
        for arguments in postponed:
            GpuLaunch.__init__(*arguments)


def compile_in_processes(variants: Sequence[Variant], arch: str) -> None:
    """Fill Triton's cache on disk. Threads would spend most of their time waiting for Python's lock."""
    _inherited[:] = variants
    count = min(len(variants), os.cpu_count() or 1, MOST_PROCESSES)
    # A child must not collect its parent's garbage, which may hold CUDA objects.
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=gc.disable) as processes:
        # Last first, since another process that runs only the forward pass is compiling the first ones.
        list(processes.map(_compile, reversed(range(len(variants))), [arch] * len(variants)))


def _compile(index: int, arch: str) -> None:
    _inherited[index].compile(arch)
