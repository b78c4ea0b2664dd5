"""Autograd's and autocast's modes, which a `forward` may change for some of its calls, in a `with` statement."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

_DEVICES = ("cuda", "cpu")


class Modes(NamedTuple):
    records_gradients: bool
    autocast_types: tuple[torch.dtype | None, ...]  # for each of `_DEVICES`

    @classmethod
    def current(cls) -> "Modes":
        types = [torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in _DEVICES]
        return cls(torch.is_grad_enabled(), tuple(types))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """On leaving, the modes are as they were, whatever has changed them."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for device, dtype in zip(_DEVICES, self.autocast_types, strict=True):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield

    def applied(self, function: Callable[..., Any], outer: "Modes") -> Callable[..., Any]:
        """The function, to be called in the `outer` modes and to run in these."""
        for device, dtype, before in zip(_DEVICES, self.autocast_types, outer.autocast_types, strict=True):
            if dtype != before:
                function = partial(_call_in, partial(torch.autocast, device, dtype, dtype is not None), function)
        is_same = self.records_gradients == outer.records_gradients
        return function if is_same else partial(_call_in, torch.no_grad, function)


def _call_in(context: Callable[[], Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return function(*args, **kwargs)
