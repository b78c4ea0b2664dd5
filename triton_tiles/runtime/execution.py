"""Carries out a plan on real tensors."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .device import Device
from .interpreter import interpret
from .launcher import GpuLaunch, launch_all
from .plan import Buffer, Plan

# Shared by all threads, because autograd runs a GPU backward pass on a thread of its own.
_observers: list[Callable[["Executable"], None]] = []

# While this is a list, an executable that is not loaded yet joins it in place of running. See precompile.py.
postponed = contextvars.ContextVar["list[Executable] | None"]("postponed", default=None)


@contextlib.contextmanager
def observing(observer: Callable[["Executable"], None]) -> Iterator[None]:
    """Call `observer` with every executable that the process runs meanwhile."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class Executable:
    """A plan, ready to run on one device. `replan` gives the same call's plan for another."""

    def __init__(self, plan: Plan, device: torch.device, replan: Callable[[Device], Plan] | None = None) -> None:
        self.plan, self.device, self.replan = plan, device, replan
        self._wanted, self._results = plan.results + plan.workspaces, len(plan.results)
        self._on_gpu = device.type == "cuda"
        self._launches: list[GpuLaunch] | None = None
        if postponed.get() is None:
            self.load()

    def load(self) -> list[GpuLaunch]:
        """Compile the kernels, or find them in Triton's cache, and put them on the device."""
        self._launches = [GpuLaunch(launch, self.device) for launch in self.plan.launches] if self._on_gpu else []
        return self._launches

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Allocate, launch, and return the results. Workspaces are new each time, so streams never share one."""
        for observer in _observers:
            observer(self)
        if (launches := self._launches) is None:
            if (waiting := postponed.get()) is not None:
                waiting.append(self)
                return [result.fill_(0.5) for result in self._allocate(self.plan.results)]  # tame, and 0 as an index
            launches = self.load()
        if self._on_gpu:
            return launch_all(launches, inputs, self._wanted, self.device.index)[: self._results]
        return self._interpret(inputs)[: self._results]

    def _allocate(self, buffers: Sequence[Buffer]) -> list[torch.Tensor]:
        return [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=self.device) for x in buffers]

    def _interpret(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        allocated = self._allocate(self._wanted)
        if self.device.type != "meta":
            for launch in self.plan.launches:
                interpret(launch, [*inputs, *allocated])
        return allocated
