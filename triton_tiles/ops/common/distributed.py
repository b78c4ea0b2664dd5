"""Recognises DTensors."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def dtensor_module() -> Any:
    """`torch.distributed.tensor`, or None. It takes a second to import, and until then there are no DTensors."""
    return sys.modules.get("torch.distributed.tensor")


def any_distributed(tensors: Sequence[Tensor]) -> bool:
    kind = getattr(dtensor_module(), "DTensor", None)
    return kind is not None and any(isinstance(x, kind) for x in tensors)


def check_not_distributed(name: str, tensor: Tensor, taker: str) -> None:
    if any_distributed([tensor]):
        raise TypeError(f"{name} is a DTensor, which {taker} does not take; pass {name}.to_local()")
