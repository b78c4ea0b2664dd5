"""Carries out a plan on real tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .device import Device
from .interpreter import interpret
from .launcher import GpuLaunch, launch_all
from .plan import Plan

# Shared by all threads, because autograd runs a GPU backward pass on a thread of its own.
_observers: list[Callable[["Executable"], None]] = []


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
        self._launches = [GpuLaunch(launch, device) for launch in plan.launches] if self._on_gpu else []

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Allocate, launch, and return the results. Workspaces are new each time, so streams never share one."""
        for observer in _observers:
            observer(self)
        if self._on_gpu:
            return launch_all(self._launches, inputs, self._wanted, self.device.index)[: self._results]
        return self._interpret(inputs)[: self._results]

    def _interpret(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        allocated = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for shape, strides, dtype in self._wanted
        ]
        if self.device.type != "meta":
            for launch in self.plan.launches:
                interpret(launch, [*inputs, *allocated])
        return allocated
