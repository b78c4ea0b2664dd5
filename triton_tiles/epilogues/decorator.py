"""`@tt.epilogue`."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .captured import Wrapper
from .codegen import triton_source
from .primitives import computed_in
from .serialization import parse
from .trace_cache import TraceCache
from .tracing import Input

_serial_numbers = itertools.count()
# torch.compile can guard on a string, so that is how compiled code names an epilogue.
by_key: "weakref.WeakValueDictionary[str, Epilogue]" = weakref.WeakValueDictionary()


class Epilogue(Wrapper):
    """A torch function that ops can run in their store stage. Called directly, it is just that function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"tt.epilogue takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces = TraceCache()
        self._key = f"epilogue {next(_serial_numbers)}"
        by_key[self._key] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<epilogue {getattr(self, '__qualname__', self._function)}>"

    def __reduce__(self) -> Any:
        # The decorator took the function's name, so pickle must find the epilogue there and not the function.
        named = getattr(inspect.getmodule(self._function), getattr(self, "__qualname__", ""), None)
        return self.__qualname__ if named is self else (Epilogue, (self._function,))  # type: ignore[attr-defined]

    def source(self, *inputs: torch.Tensor | float) -> str:
        """The Triton source for a call on inputs like these. With none, each required parameter is an fp32 matrix."""
        if not inputs:
            parameters = inspect.signature(self._function).parameters.values()
            required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
            inputs = (torch.empty(2, 2),) * max(len(required), 1)
        tensors = map(torch.as_tensor, inputs)
        return triton_source(parse(self._program(1, tuple((computed_in(x.dtype), (True,) * x.ndim) for x in tensors))))

    def _state(self) -> Hashable:
        """Equal for as long as tracing would give the same programs. No other epilogue has the same state."""
        return self._traces.current(self._function).number

    def _program(self, accumulators: int, inputs: tuple[tuple[Any, ...], ...]) -> str:
        """The serialized program for `inputs`, each of which holds the fields of an `Input`."""
        return self._traces.program(self._function, accumulators, tuple(Input(*given) for given in inputs))


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Make `function(acc, *args)` usable as an op's `epilogue=`.

    It may use elementwise torch operations, and end each result with one `sum`, `mean`, `amax`, `amin` or
    `logsumexp`. It is traced on first use, and again when a Python value that it reads from outside has changed.
    """
    return function if isinstance(function, Epilogue) else Epilogue(function)
