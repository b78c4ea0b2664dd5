"""Finds what a CUDA graph could not repeat, before any capture is begun."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .obstacles import Obstacle

_aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default}


class HostCheck(TorchDispatchMode):
    """Refuses calls that bring values to the host or take them from it, and those that draw random numbers.

    It notes the addresses of the storages that are `written`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = func.overloadpacket.__name__, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Obstacle(f"the step draws random numbers, in {name}")
        if _reads_values(func, args) and any(x.device == self._device for x in tensors):
            raise Obstacle(f"the step waits for a value from the device, in {name}")
        self.written.update(x.untyped_storage().data_ptr() for x in _written_by(func, args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        is_copy = func in (_aten._to_copy.default, _aten.copy_.default)
        devices = {x.device for x in tensors + results if x.ndim or is_copy}  # kernels take a scalar by value
        if len(devices) > 1 or (func is _aten.lift_fresh.default and result.is_cuda):
            raise Obstacle(f"the step copies between the host and the device, in {name}")
        return result


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, Tensor)]


def _reads_values(func: Any, args: Any) -> bool:
    if func in _INDEXING:
        if len(args) == 3 and len(args[1]) == 1 and args[2].ndim == 0 and args[2].is_cpu:
            return False  # `x[mask] = number` is a masked fill
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return not _READS_VALUES.isdisjoint(func.tags)
