"""Fuses transformers' `eager` attention function as a block of its own.

A block calls its attention function whole, as a cache may have made the keys longer than the block can know. Here the
keys' length is a symbol like any other.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .guards import is_plain_tensor
from .signature import Shapes, describe_call
from .tracing import BlockCall

_BATCH, _QUERIES, _KEYS = range(3)  # the symbols


def is_eager_attention(function: Any) -> bool:
    return inspect.isfunction(function) and function.__name__ == "eager_attention_forward"


class EagerAttention:
    """Stands for the `function` in one block's trace. It gives None for the weights, unless that block reads them."""

    def __init__(self, function: Any, gives_weights: bool, make_traces: Callable[[nn.Module], Any]) -> None:
        self._function, self._gives_weights, self._make_traces = function, gives_weights, make_traces
        self._parameters = tuple(inspect.signature(function).parameters)
        self._traces: Any = None
        self.is_fused = False  # in its latest call

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        found = self._find(module, args, kwargs) if isinstance(module, nn.Module) and _are_heads(args[:3]) else None
        trace = found and found[0]
        self.is_fused = bool(trace and trace.outcome.schedule and not trace.guards_of_probes)
        if not self.is_fused:
            return self._function(module, *args, **kwargs)
        trace, sizes, values, tensors = found
        return trace.outcome.schedule(sizes, module, *values, *trace.objects, *tensors)

    def _find(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A block can only pass on a number that is its argument, so the scale and the like become constants."""
        numbers = {name: kwargs[name] for name in self._parameters if type(kwargs.get(name)) in (int, float)}
        others = {name: x for name, x in kwargs.items() if name not in numbers}
        original = _with_numbers(self._function, tuple(numbers.items()), self._gives_weights)
        if self._traces is None or self._traces.owner() is not module:
            self._traces = self._make_traces(module)
        signature, values, shapes = describe_call(args, others)
        call = _AttentionCall(module, original, args, others, (original, signature), values)
        return self._traces.find(call.signature, values, shapes) or self._traces.add(call, shapes)


def _are_heads(operands: tuple[Any, ...]) -> bool:
    """Not with one query, as in a step of decoding: a program for each head would walk all the keys alone."""
    if len(operands) < 3 or not all(is_plain_tensor(x) and x.ndim == 4 for x in operands):
        return False
    query, key, value = operands
    return query.shape[2] > 1 and query is not key and query is not value


@functools.lru_cache(256)
def _with_numbers(function: Any, numbers: tuple[tuple[str, float], ...], gives_weights: bool) -> type:
    """A class whose `forward` calls the function."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        output, weights = function(module, *args, **dict(numbers), **kwargs)
        return output, weights if gives_weights else None

    return type("EagerAttention", (), {"forward": forward})


class _AttentionCall(BlockCall):
    def symbolic_shapes(self) -> dict[Shapes, list[int]]:
        """The heads are fixed. So is all of a tensor of floats that is not laid out as the scores are."""
        query, key, value = self.args[:3]
        sizes = [len(query), query.shape[2], key.shape[2]]

        def symbolic(x: Tensor) -> tuple[int, ...]:
            if x is query or x is key or x is value:
                symbols = [_BATCH, None, _QUERIES if x is query else _KEYS, None]
            elif x.ndim == 4:
                symbols = [_BATCH, None, _QUERIES, _KEYS]
            elif x.is_floating_point():
                return tuple(x.shape)
            else:  # such as the positions, which attention is given and does not read
                sizes.extend(x.shape)
                return tuple(~symbol for symbol in range(len(sizes) - x.ndim, len(sizes)))
            pairs = zip(symbols, x.shape, strict=True)
            return tuple(~symbol if symbol is not None and sizes[symbol] == size else size for symbol, size in pairs)

        return {tuple(symbolic(x) for x in self.values if is_plain_tensor(x)): sizes}
