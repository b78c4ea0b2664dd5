"""A plan while it is being made."""

from collections.abc import Sequence
from typing import Any

import torch

from ..epilogues.primitives import FP8_TYPES
from ..runtime.device import Device
from ..runtime.plan import Buffer, Launch, Plan, leaves
from .strided import Strided, dense_strides


class PlanBuilder:
    """Hands out slots after those of the `inputs`. Every result must be asked for before the first workspace."""

    def __init__(self, device: Device, inputs: int) -> None:
        self.device, self._inputs = device, inputs
        self._capability = int(device.arch.removeprefix("sm_")) if device.arch.startswith("sm_") else 0
        self._results: list[Buffer] = []
        self._workspaces: list[Buffer] = []
        self._launches: list[Launch] = []

    def result(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Strided:
        return self._allocate(self._results, shape, dtype, strides)

    def workspace(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Strided:
        return self._allocate(self._workspaces, shape, dtype, strides)

    def _allocate(
        self, buffers: list[Buffer], shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None
    ) -> Strided:
        slot = self._inputs + len(self._results) + len(self._workspaces)
        buffers.append(Buffer(tuple(shape), tuple(strides or dense_strides(shape)), dtype))
        return Strided(slot, dtype, buffers[-1].shape, buffers[-1].strides)

    @property
    def overlap(self) -> dict[str, bool]:
        """Options for a kernel that calls `await_earlier_kernels`. Any other kernel would race with them."""
        return {"launch_pdl": True} if self._capability >= 90 else {}

    def launch(
        self,
        kernel: Any,
        programs: int,
        arguments: Sequence[Any],
        why: str,
        /,
        *,
        name: str = "",
        cluster: int = 1,
        **options: Any,
    ) -> None:
        """Add a launch. See `Launch` for the arguments, and `names.kernel_name` for a `name`."""
        if 0 < self._capability < 89 and any(getattr(x, "dtype", 0) in FP8_TYPES for _, x in leaves(tuple(arguments))):
            raise TypeError(f"computing in fp8 needs sm_89 or later, and this GPU is {self.device.arch}")
        self._launches.append(Launch(kernel, programs, tuple(arguments), tuple(options.items()), why, name, cluster))

    def finish(self) -> Plan:
        return Plan(tuple(self._results), tuple(self._workspaces), tuple(self._launches))
