"""Fuses a plain function as a block of its own, where it is called from code that runs as it is."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .signature import describe_call
from .tracing import BlockCall

MakeTraces = Callable[[nn.Module], Any]  # `block.Traces`, which cannot be imported here, as it makes these


class Constants(NamedTuple):
    """A block can only pass on a number that is its argument. So such arguments are bound to the function."""

    args: tuple[Any, ...]  # after the others
    kwargs: tuple[tuple[str, Any], ...]


class FusedCall(NamedTuple):
    """`run()` gives its result, and makes the `unfused` calls outside our kernels."""

    run: Callable[[], Any]
    unfused: tuple[str, ...]


class FunctionBlock:
    """The traces of `function(module, ...)`."""

    def __init__(self, function: Any, make_traces: MakeTraces, kind: type[BlockCall] = BlockCall) -> None:
        self._function, self._make_traces, self._kind = function, make_traces, kind
        self._traces: Any = None

    def fused(self, module: nn.Module, args: Any, kwargs: dict[str, Any], constants: Constants) -> FusedCall | None:
        """None unless the whole call can be traced."""
        if self._traces is None or self._traces.owner() is not module:
            self._traces = self._make_traces(module)
        original = _bound(self._function, constants, repr(constants))
        signature, values, shapes = describe_call(args, kwargs)
        call = self._kind(module, original, args, kwargs, (original, signature), values)
        if not (found := self._traces.find(call.signature, values, shapes) or self._traces.add(call, shapes)):
            return None
        trace, sizes, values, tensors = found
        if trace.outcome.schedule is None or trace.guards_of_probes:
            return None
        run = functools.partial(trace.outcome.schedule, sizes, module, *values, *trace.objects, *tensors)
        return FusedCall(run, trace.outcome.unfused)


@functools.lru_cache(256)
def _bound(function: Any, constants: Constants, spelling: str) -> type:
    """A class whose `forward` calls the function. The `spelling` tells 1 from 1.0."""
    more, options = constants

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(module, *args, *more, **dict(options), **kwargs)

    return type("Bound", (), {"forward": forward})
