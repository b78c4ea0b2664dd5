"""Confirms a trace by the real `forward`, on the real module and the real arguments.

Stand-ins cannot answer every question as real objects do, so the `forward` may have taken another path on them. Here
each call that it makes must be the tape's next one, on the same values. It is answered with a tensor that has no data,
and nothing runs: no kernel, no draw of random numbers, no update of a cache. So the first call is fused like every
later one, as checkpointing needs, and takes no more memory.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .arguments import is_cache
from .graph import SizeProduct, Untraceable, leaves, mapped
from .interception import answered_by
from .modes import Modes
from .reasons import explained
from .segments import TwoSegments
from .snapshots import Snapshot, containers_in
from .tape import (
    WHOLE_CALLS,
    Marker,
    ReturnedShape,
    Step,
    TapeValue,
    apply,
    call_function,
    call_layer,
    faking,
    log,
    update_cache,
)
from .torch_calls import FACTS, SIZES, as_on_a_tape, name_of_function, with_fields
from .tracing import Tracer
from .watching import CONSTANTS

_ADVICE = "Let it choose by plain attributes, and not by an object's true type or identity"


def confirm(tracer: Tracer) -> None:
    """Raises `Untraceable` if the real `forward` differs from the tape."""
    block, original, args, kwargs, _, _ = tracer.call
    follower = _Follower(tracer)
    try:
        with follower.intercepting(), _left_unchanged([*map(vars, block.modules()), tracer.arguments.values]):
            with tracer.modes.entered(), follower.storing(), follower:
                result = original.forward(block, *args, **kwargs)
            follower.finish(result)
    except Exception as error:
        follower.disagree(f"raises {type(error).__name__}")


class _Follower(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer, self._tape, self._sizes = tracer, tracer.tape, tracer.sizes.values
        self._values = dict(tracer.inputs)
        seen = (place for place, step in enumerate(self._tape.steps) if step.call.function is not operator.setitem)
        self._places = (place for place in seen if TapeValue(place) not in tracer.inputs)
        self._disagreement: Untraceable | None = None
        self._segments = TwoSegments(_are_same)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of_function(function) in FACTS | SIZES or function is torch._C._set_grad_enabled:
            return function(*args, **kwargs or {})
        return with_fields(function, self._answer(function, *args, **kwargs or {}))

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """The calls that the tape holds whole, which no mode sees. Other threads' calls go through."""
        thread = threading.get_ident()

        def replace(owner: Any, name: str, answer: Callable[..., Any]) -> None:
            method = getattr(owner, name)

            def choose(*args: Any, **kwargs: Any) -> Any:
                return (answer if threading.get_ident() == thread else method)(*args, **kwargs)

            patches.enter_context(mock.patch.object(owner, name, choose))

        def find_attention(method: Callable[..., Any], *args: Any) -> Any:
            return partial(self._answer, operator.call, method(*args))

        def answer_layer(layer: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return self._answer(call_layer, x, layer, *args, **kwargs)

        def answer_logger(*args: Any) -> None:
            self._answer(log, *args)

        with contextlib.ExitStack() as patches:
            for layer in {self._values[args[1]] for args in self._calls_of(call_layer)}:
                replace(layer, "forward", partial(answer_layer, layer))
            steps = [mapped(self._values.get, args[:2]) for args in self._calls_of(call_function)]
            for kind in {args[1] for args in steps if args[0] is apply}:
                replace(kind, "apply", partial(self._answer, call_function, apply, kind))
            for function in {args[0] for args in steps} - {apply}:
                patches.enter_context(answered_by(partial(self._answer, call_function, function), function))
            for logger, name in {mapped(self._real, args[:2]) for args in self._calls_of(log)}:
                replace(logger, name, partial(answer_logger, logger, name))
            for cache in [x for x in self._tracer.arguments.values if is_cache(type(x))]:
                replace(cache, "update", partial(self._answer, update_cache, cache))
            for registry, name in self._tracer.registries:
                replace(registry, name, partial(find_attention, getattr(registry, name)))
            yield

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Nothing sees a dictionary's item being set. So the dictionaries are compared afterwards, and restored."""
        stores = self._calls_of(operator.setitem)
        before = {target: dict(self._values[target]) for target, _, _ in stores}
        snapshot = Snapshot(self._values[target] for target in before)
        try:
            yield
            for target, was in before.items():
                stored = dict(mapped(self._real, item) for each, *item in stores if each == target)
                if not _are_same(was | stored, dict(self._values[target]), is_exact=True):
                    self.disagree("stores other values in an argument than the trace")
        finally:
            snapshot.restore()

    def finish(self, result: Any) -> None:
        call = self._next().call
        if call.function is not Marker.RETURN:
            self.disagree(f"returns where the trace calls {_described(call.function)}")
        if not _are_same(mapped(self._real, call.args[0]), result, is_exact=True):
            self.disagree("returns other values than the trace")

    def disagree(self, how: str) -> NoReturn:
        """The `forward` may catch this, and so meets it again."""
        self._disagreement = self._disagreement or Untraceable(explained(f"its real forward {how}", _ADVICE))
        raise self._disagreement

    def _calls_of(self, function: Any) -> list[tuple[Any, ...]]:
        return [step.call.args for step in self._tape.steps if step.call.function is function]

    def _next(self) -> Step:
        if self._disagreement:
            raise self._disagreement
        self._place = next(self._places)
        return self._tape.steps[self._place]

    def _answer(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._segments.answer(self._follow, self._settle, function, *args, **kwargs)

    def _follow(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = self._next()
        if function != step.call.function:
            expected = "returns" if step.call.function is Marker.RETURN else f"calls {_described(step.call.function)}"
            self.disagree(f"calls {_described(function)} where the trace {expected}")
        if not _are_same(mapped(self._real, (step.call.args, step.call.kwargs)), (args, kwargs)):
            self.disagree(f"gives {_described(function)} other values than the trace")
        if Modes.current() != (step.call.modes or self._tracer.modes):
            self.disagree(f"calls {_described(function)} in another mode than the trace")
        with torch._C.DisableTorchFunction():
            if function not in WHOLE_CALLS and not step.is_checked:
                self._check_shapes(step, args, kwargs)
            given = [x for x in leaves((step.call.args, step.call.kwargs)) if type(x) is TapeValue]
            aliases = {id(self._tape.value(x)): self._values[x] for x in given if self._tape.value(x) is not None}
            answer = mapped(lambda x: aliases[id(x)] if id(x) in aliases else self._without_data(x), step.value)
        self._values[TapeValue(self._place)] = answer
        if type(answer) in (tuple, list):
            self._values |= {TapeValue(self._place, item): x for item, x in enumerate(answer)}
        return answer

    def _settle(self, answer: Any, item: int | None = None) -> Any:
        self._values[TapeValue(self._place, item)] = answer
        return answer

    def _check_shapes(self, step: Step, args: Any, kwargs: Any) -> None:
        """The tape's shapes were found for primes, and must be right for this call's sizes too."""
        function = step.call.function
        with faking():
            args, kwargs = mapped(_fresh, (args, kwargs))
            found = [list(x.shape) for x in leaves(as_on_a_tape(function, args, function(*args, **kwargs)))]
        if found != [self._shape(x) for x in leaves(step.value)]:
            self.disagree(f"gets another shape from {_described(function)} than the trace")
        step.is_checked = True

    def _without_data(self, fake: Tensor | None) -> Tensor | None:
        """Attention's weights, which the trace took for a tensor, are None here. So it holds whichever they are."""
        if fake is None:
            return None
        return torch.empty_strided(self._shape(fake), [0] * fake.ndim, dtype=fake.dtype, device=fake.device)

    def _shape(self, fake: Tensor) -> list[int]:
        return [self._tape.symbols.monomial(size).evaluate(self._sizes) for size in fake.shape]

    def _real(self, x: Any) -> Any:
        if type(x) is ReturnedShape:
            return torch.Size(mapped(self._real, x.sizes))
        if type(x) is SizeProduct:
            return x.evaluate(self._sizes)
        return self._values[x] if type(x) is TapeValue else x


def _fresh(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x


def _described(function: Any) -> str:
    return WHOLE_CALLS.get(function) or name_of_function(function)


def _are_same(expected: Any, found: Any, is_exact: bool = False) -> bool:
    """Torch takes a `torch.Size` as a tuple. The block's caller might not."""
    kind: Any = tuple if type(found) is torch.Size and not is_exact else type(found)
    if expected is found or type(expected) is not kind:
        return expected is found
    if kind is dict:
        expected, found = [*expected.items()], [*found.items()]
    elif kind is slice:
        expected, found = [*leaves(expected)], [*leaves(found)]
    elif kind not in (tuple, list, torch.Size):
        return kind in CONSTANTS and repr(expected) == repr(found)
    return len(expected) == len(found) and all(map(partial(_are_same, is_exact=is_exact), expected, found))


@contextlib.contextmanager
def _left_unchanged(holders: Sequence[Any]) -> Iterator[None]:
    """The trace changed nothing. If the real `forward` does, take that back, since it is about to run in earnest."""
    snapshot = Snapshot(containers_in(holders))
    try:
        yield
    finally:
        has_changed = snapshot.restore()
    if has_changed:
        raise Untraceable(f"its real forward changes a module or an argument, which the trace did not. {_ADVICE}")
