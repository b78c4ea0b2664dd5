"""Carries out plans on real tensors. Every launch of the package goes through a `LaunchList`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compiler import Variant
from .device import Device
from .instructions import Alias, Allocate, MakeView, Place, Release, Start, instructions_for
from .interpreter import interpret
from .launcher import NativeCode, launch_through_triton, loading
from .plan import Buffer, Launch, Plan
from .sizes import Symbols, evaluated

# Shared by all threads, because autograd runs a GPU backward pass on a thread of its own.
_observers: list[Callable[["Executable"], None]] = []

# While this is a list, a launch list that is not loaded yet joins it in place of running. See precompile.py.
postponed = contextvars.ContextVar["list[LaunchList] | None"]("postponed", default=None)


@contextlib.contextmanager
def observing(observer: Callable[["Executable"], None], rehearsals: bool = False) -> Iterator[None]:
    """Call `observer` with every executable that the process runs meanwhile.

    `rehearsals` adds those that run only to find their kernels, as before a model's first call on a GPU.
    """

    def observe(executable: Executable) -> None:
        if rehearsals or postponed.get() is None:
            observer(executable)

    _observers.append(observe)
    try:
        yield
    finally:
        _observers.remove(observe)


class Executable:
    """One op's plan for one device. `replan(device, *described)` gives the same call's plan for another."""

    def __init__(
        self, plan: Plan, device: torch.device, replan: Callable[..., Plan] | None = None, *described: Any
    ) -> None:
        self.plan, self.device, self._replan, self._described = plan, device, replan, described

    def plan_for(self, device: Device) -> Plan:
        return self._replan(device, *self._described) if self._replan else self.plan

    def evaluated(self, values: Sequence[int]) -> "Executable":
        """With ints for its symbolic sizes."""
        return Executable(evaluated(self.plan, values), self.device, self._replan, *evaluated(self._described, values))

    @functools.cached_property
    def launches(self) -> "LaunchList":
        """The list that has this step alone."""
        plan = self.plan
        contents, results = plan.results + plan.workspaces, range(plan.inputs, plan.inputs + len(plan.results))
        step = PlacedExecutable(self, tuple(map(Place, range(plan.inputs + len(contents)))))
        return LaunchList(self.device, plan.inputs, contents, [step], results)

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Allocate, launch, and return the results."""
        return self.launches.run([*inputs])


class PlacedExecutable(NamedTuple):
    """An executable, with the place of each of its plan's slots."""

    executable: Executable
    places: Sequence[Place]


class Sizes:
    """What a launch list's symbolic sizes come to in one call."""

    def __init__(self, symbols: Symbols, batch: int, length: int, values: Sequence[int] = ()) -> None:
        self._symbols, self._leading, self._values = symbols, (batch, length), values
        self.table: bytes | None = None

    @property
    def values(self) -> Sequence[int]:
        if len(self._values) < len(self._symbols):  # loading the list computes some more
            self._values = self._symbols.evaluate(*self._leading) or ()
        return self._values


NO_SIZES = Sizes(Symbols(1, 1, 1), 1, 1)


class LaunchList:
    """Executables that run one after another, with nothing in between.

    Slots number the inputs, and then the `contents`. A launch reads only addresses, so views cost nothing but for those
    that are returned. Workspaces are new each time, so streams never share one.
    """

    def __init__(
        self,
        device: torch.device,
        inputs: int,
        contents: Sequence[Buffer | Alias],
        steps: Sequence[PlacedExecutable],
        results: Sequence[int],
        constants: Sequence[Any] = (),
    ) -> None:
        """`results` are slots, or if negative, indices into `constants`."""
        self.device, self._steps, self._results = device, steps, tuple(results)
        plans = [(executable.plan, places) for executable, places in steps]
        self._instructions = instructions_for(plans, inputs, contents, set(results))
        self._slots = inputs + len(contents) + 1  # with the pool's
        self._empty_slots = [None] * (len(contents) + 1) + [*constants]
        self.variants = [Variant.of(x) for plan, _ in plans for x in plan.launches if device.type == "cuda"]
        self._native: NativeCode | None = None
        self._is_loaded = False

    def run(self, slots: list[Any], sizes: Sizes = NO_SIZES) -> list[Any]:
        """The results, for a list of inputs like those planned for. The list is emptied as they are used up."""
        for observer in _observers:
            for executable, _ in self._steps:
                observer(executable.evaluated(sizes.values) if sizes.values else executable)
        is_postponed = not self._is_loaded and not self._load()
        slots += self._empty_slots
        if native := self._native:
            if sizes.table is None:
                sizes.table = native.sizes(sizes.values)
            native.run(slots, sizes.table)
        else:
            self._run_in_python(slots, sizes.values, is_postponed)
        return [slots[slot] for slot in self._results]

    def _load(self) -> bool:
        """Compile the kernels, or find them in Triton's cache, and put them on the device. False if that must wait."""
        if (waiting := postponed.get()) is not None:
            waiting.append(self)
            return False
        with loading:
            if self.device.type == "cuda" and not torch.version.hip and not self._native:
                native = NativeCode(self._instructions, self.variants, self.device, self._slots)
                self._empty_slots = [None] * native.spare_slots + self._empty_slots
                self._native = native
        self._is_loaded = True
        return True

    def _run_in_python(self, slots: list[Any], values: Sequence[int], is_postponed: bool) -> None:
        for instruction in self._instructions:
            match evaluated(instruction, values) if values else instruction:
                case Allocate(slot, (shape, strides, dtype)):
                    slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
                    if is_postponed:
                        slots[slot].fill_(0.5)  # tame, and 0 as an index
                case MakeView(slot, (place, layout), make):
                    slots[slot] = make(*layout, slots[place.slot], place.offset)
                case Release(slot):
                    slots[slot] = None
                case Start(launch, places) if not is_postponed and self.device.type != "meta":
                    self._start(launch, [_Address(slots[slot], at) if at else slots[slot] for slot, at in places])

    def _start(self, launch: Launch, buffers: Sequence[Any]) -> None:
        if self.device.type == "cuda":
            launch_through_triton(launch, buffers, self.device)
        else:
            interpret(launch, buffers)


class _Address(NamedTuple):
    """All that a launch needs of a tensor."""

    base: Tensor
    offset: int

    def data_ptr(self) -> int:
        return self.base.data_ptr() + self.offset
