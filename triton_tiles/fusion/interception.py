"""Has a Python function answer otherwise for a while, by whatever name, closure or class it is reached."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any


@contextlib.contextmanager
def answered_by(answer: Callable[..., Any], function: FunctionType) -> Iterator[None]:
    """Other threads' calls go through."""
    thread, code = threading.get_ident(), function.__code__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (answer if threading.get_ident() == thread else original)(*args, **kwargs)

    function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_instead": choose}
    function.__code__ = _forwarding_code(len(code.co_freevars))
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, original.__kwdefaults__


@functools.lru_cache(64)
def _forwarding_code(cells: int) -> CodeType:
    """A function's new code must have as many free variables as its closure has cells."""

    def forward(*args: Any, _instead: Any, **kwargs: Any) -> Any:
        return _instead(*args, **kwargs)

    return forward.__code__.replace(co_freevars=tuple(f"unused_{index}" for index in range(cells)))
