"""The calls that a `forward` made, as it made them.

Tapes that begin alike share their steps, as the paths of a tree do. So a model's second layer only walks along the
first one's tape: it makes no fake tensor, and finds the fused function at the end.
"""

import contextlib
import enum
import functools
import logging
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from .graph import LinearCall, Primes, leaves
from .modes import Modes
from .reasons import users_line
from .stand_ins import refuse

_MOST_FORKS = 32  # after one step


@dataclass(frozen=True)
class TapeValue:
    """What the tape's step at `place` gave, or one item of that."""

    place: int
    item: int | None = None


@dataclass(frozen=True)
class ReturnedShape:
    sizes: tuple[Any, ...]


class Marker(enum.Enum):
    """In place of a function. The first three are the fused function's inputs, in their order."""

    ARGUMENT = enum.auto()  # the block, or a value of the call
    OBJECT = enum.auto()  # what differs between layers and is only passed on, such as a child or the layer's index
    PARAMETER = enum.auto()  # a module's tensor
    RETURN = enum.auto()


class TapeCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    linear: LinearCall | None = None
    instead: "TapeCall | None" = None  # of an op of ours, which the fused function calls in its place
    returns: Any = None  # what a whole function's probe has found
    modes: Modes | None = None  # where they are not those of the block's call
    has_few_queries: bool = False  # of a softmax, which then stays torch's


@dataclass(eq=False)
class Step:
    """The `value` is a fake tensor, None for anything else, or a sequence of those."""

    call: TapeCall
    value: Any
    writes: bool  # to the tensor that it gives
    is_checked: bool = False  # on a real call's sizes
    fused: Any = None  # what came of the tape that ends here
    following: dict[Hashable, "Step"] = field(default_factory=dict)


def call_layer(x: Tensor, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    return layer(x, *args, **kwargs)


def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def apply(kind: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
    """In Python, which torch's own is only in some releases."""
    return kind.apply(*args, **kwargs)


def log(logger: logging.Logger, method: str, /, *args: Any) -> None:
    getattr(logger, method)(*args)


def update_cache(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cache.update(*args, **kwargs)


# The calls that are not torch's, as messages name them.
WHOLE_CALLS = {call_layer: "a layer", update_cache: "the cache", log: "a logger", operator.call: "attention"}
WHOLE_CALLS |= {call_function: "a function"}


class Tape:
    def __init__(self, start: Hashable, symbols: Primes) -> None:
        """`start` holds all that fake tensors' results depend on, but for the calls."""
        self.symbols = symbols
        self.steps: list[Step] = []
        self.lines: dict[int, str | None] = {}  # the user's, by the places of the steps that write
        self._following = _first_steps((start, *symbols.primes))

    def add(self, call: TapeCall, compute: Callable[[], Any] = lambda: None, sizes: Hashable = None) -> TapeValue:
        """`compute` gives the step's value, if no tape has had the step before. It may depend on the `sizes` too."""
        key = call.function, sizes, repr(call[1:])  # equality would confuse 1 with 1.0, and 0.0 with -0.0
        if (step := self._following.get(key)) is None:
            with faking():
                tensors = [self.value(x) for x in leaves((call.args, call.kwargs)) if type(x) is TapeValue]
                versions = [(x, x._version) for x in tensors if x is not None]
                value = compute()
            written = [x for x, version in versions if x._version != version]
            is_returned = any(x is value for x in written)  # its views share its version
            if any(not is_returned or x.untyped_storage() is not value.untyped_storage() for x in written):
                refuse("changes a tensor in place that the call does not return")
            step = Step(call, value, bool(written))
            self._following[key] = step
            if len(self._following) > _MOST_FORKS:
                del self._following[next(iter(self._following))]
        if step.writes:
            self.lines[len(self.steps)] = users_line()
        self.steps.append(step)
        self._following = step.following
        return TapeValue(len(self.steps) - 1)

    def value(self, result: TapeValue) -> Any:
        value = self.steps[result.place].value
        return value if result.item is None else value[result.item]

    def is_given(self, fake: Tensor) -> bool:
        """Whether it is an input or a view of one, whose real strides may be any."""
        inputs = [x.value for x in self.steps if type(x.call.function) is Marker and x.value is not None]
        return any(fake.untyped_storage() is x.untyped_storage() for x in inputs)


@functools.lru_cache(64)
def _first_steps(start: Hashable) -> dict[Hashable, Step]:
    return {}


_fake_mode = functools.cache(FakeTensorMode)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Outside inference mode, whose tensors have no versions by which to tell a change in place."""
    log = logging.getLogger(FakeTensorMode.__module__)  # it would log each error before raising it
    was_disabled, log.disabled = log.disabled, True
    try:
        with torch.inference_mode(False), _fake_mode():
            yield
    finally:
        log.disabled = was_disabled
