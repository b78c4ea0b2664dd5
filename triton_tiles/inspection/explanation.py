"""`tt.explain`, which reports the kernels that a call launches."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from rich.console import RenderableType
from torch.utils._python_dispatch import TorchDispatchMode

from ..ops.copy.packing import Packed
from ..ops.quantized.tensor import Quantized
from ..runtime.device import TARGETS, describe_device
from ..runtime.execution import Executable, observing
from ..runtime.plan import Plan
from . import rendering
from .launch_report import LaunchReport, report_launch

_DEFAULT_TARGET = "sm_90"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Explanation":
    """Run `fn(*args, **kwargs)` and describe each kernel that it launched. Every argument goes to `fn`.

    Calls on CPU tensors are described as they would run on an H100; `.on(target)` names another GPU. With meta tensors
    as arguments, or a module on the meta device as `fn`, nothing is computed, so any size is quick.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, not {type(fn).__name__}")
    on_meta = _holds_meta((args, kwargs, getattr(fn, "__self__", fn)))
    executables: list[Executable] = []
    with observing(executables.append), _PlanningOnMeta() if on_meta else contextlib.nullcontext():
        result = fn(*args, **kwargs)
    return Explanation(result, executables)


class _PlanningOnMeta(TorchDispatchMode):
    """Sends our ops to their real kernels, in place of the fake ones that meta tensors get. Nothing is launched."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "triton_tiles":
            return func(*args, **(kwargs or {}))
        with self:  # an op may call others
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))


def _holds_meta(value: Any) -> bool:
    if isinstance(value, torch.Tensor | Packed | Quantized):
        return (value.data if isinstance(value, Packed) else value).device.type == "meta"
    if isinstance(value, torch.nn.Module):
        value = list(value.parameters())
    elif isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, tuple | list) and any(map(_holds_meta, value))


class Explanation:
    """The function's `result` and its `launches`. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self, result: Any, executables: Sequence[Executable], target: str | None = None) -> None:
        self.result, self._executables, self._target = result, executables, target

    def on(self, target: str) -> "Explanation":
        """The same calls, planned and compiled for "sm_80", "sm_90", "sm_100" or "gfx942". Needs no such GPU."""
        if target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
        return Explanation(self.result, self._executables, target)

    @cached_property
    def launches(self) -> list[LaunchReport]:
        """One report for each launch, in order. The first use compiles."""
        plans = {executable: self._planned(executable) for executable in dict.fromkeys(self._executables)}
        reports = {each: [report_launch(x, arch) for x in plan.launches] for each, (plan, arch) in plans.items()}
        return [report for executable in self._executables for report in reports[executable]]

    def _planned(self, executable: Executable) -> tuple[Plan, str]:
        if self._ran(executable):
            return executable.plan, describe_device(executable.device).arch
        target = TARGETS[self._target or _DEFAULT_TARGET]
        return executable.plan_for(target), target.arch

    def _workspace_bytes(self) -> int:
        return sum(buffer.nbytes for each in self._executables for buffer in self._planned(each)[0].workspaces)

    def _ran(self, executable: Executable) -> bool:
        return executable.device.type == "cuda" and self._target is None

    def _summary(self) -> str:
        if not (count := len(self.launches)):
            hint = " Ops on meta tensors are planned only if one is among the arguments of explain."
            return "No triton_tiles kernel was launched." + hint * (not self._executables and _holds_meta(self.result))
        how = "run on" if all(map(self._ran, self._executables)) else "planned and compiled for"
        targets = ", ".join(dict.fromkeys(report.target for report in self.launches))
        return f"{count} launch{'es' * (count > 1)}, as {how} {targets}"

    def _sections(self) -> list[rendering.Section]:
        """One section for each distinct launch."""
        counts = Counter(map(id, self.launches))
        return [
            rendering.section(number, report, repeats)
            for number, report in enumerate(self.launches, 1)
            if (repeats := counts.pop(id(report), 0))
        ]

    def __rich__(self) -> RenderableType:
        return rendering.for_terminal(self._summary(), self._sections())

    def __repr__(self) -> str:
        return rendering.as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return rendering.as_html(self._summary(), self._sections())
