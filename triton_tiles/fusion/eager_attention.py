"""Fuses transformers' `eager` attention function as a block of its own.

A block calls its attention function whole, as a cache may have made the keys longer than the block can know. Here the
keys' length is a symbol like any other.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from .function_blocks import Constants, FunctionBlock, MakeTraces
from .guards import is_plain_tensor
from .signature import Shapes
from .tracing import BlockCall

_BATCH, _QUERIES, _KEYS = range(3)  # the symbols


def is_eager_attention(function: Any) -> bool:
    return inspect.isfunction(function) and function.__name__ == "eager_attention_forward"


class EagerAttention:
    """Stands for the `function` in one block's trace. It gives None for the weights, unless that block reads them."""

    def __init__(self, function: Any, gives_weights: bool, make_traces: MakeTraces) -> None:
        self._function, self._parameters = function, tuple(inspect.signature(function).parameters)
        self._block = FunctionBlock(
            function if gives_weights else _without_weights(function), make_traces, _AttentionCall
        )
        self.unfused: tuple[str, ...] = ("attention",)  # in its latest call

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fused = None
        if isinstance(module, nn.Module) and _are_heads(args[:3]):
            numbers = {name: kwargs[name] for name in self._parameters if type(kwargs.get(name)) in (int, float)}
            others = {name: x for name, x in kwargs.items() if name not in numbers}
            fused = self._block.fused(module, args, others, Constants((), tuple(numbers.items())))
        self.unfused = fused.unfused if fused else ("attention",)
        return fused.run() if fused else self._function(module, *args, **kwargs)


def _are_heads(operands: tuple[Any, ...]) -> bool:
    """Not with one query: a step of decoding would not be fused, and has no time to spare."""
    if len(operands) < 3 or not all(is_plain_tensor(x) and x.ndim == 4 for x in operands):
        return False
    query, key, value = operands
    return query.shape[2] > 1 and query is not key and query is not value


@functools.lru_cache(256)
def _without_weights(function: Any) -> Any:
    return lambda *args, **kwargs: (function(*args, **kwargs)[0], None)


class _AttentionCall(BlockCall):
    def symbolic_shapes(self) -> dict[Shapes, list[int]]:
        """Heads and their sizes are fixed, and so are the axes along which a tensor broadcasts to the scores."""
        query, key, value = self.args[:3]
        sizes = [len(query), query.shape[2], key.shape[2]]

        def symbol_for(size: int, likeliest: int | None = None) -> int:
            if likeliest is not None and sizes[likeliest] == size:
                return ~likeliest
            sizes.append(size)
            return ~(len(sizes) - 1)

        def symbolic(x: Tensor) -> tuple[int, ...]:
            if x is query or x is key or x is value:
                tokens = symbol_for(x.shape[2], _QUERIES if x is query else _KEYS)
                return symbol_for(len(x), _BATCH), x.shape[1], tokens, x.shape[3]
            if x.ndim == 1 and x.is_floating_point():  # a number for each head
                return tuple(x.shape)
            if x.ndim != 4 and (x.ndim != 3 or x.shape[-1] != sizes[_KEYS]):  # such as positions, which are not read
                return tuple(map(symbol_for, x.shape))
            axes = zip(x.shape, (_BATCH, None, _QUERIES, _KEYS)[-x.ndim :], strict=True)
            return tuple(n if axis is None or n == 1 != sizes[axis] else symbol_for(n, axis) for n, axis in axes)

        return {tuple(symbolic(x) for x in self.values if is_plain_tensor(x)): sizes}
