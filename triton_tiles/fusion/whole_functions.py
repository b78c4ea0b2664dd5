"""A Python function that cannot be traced, such as a scan over tokens, as one step between branches.

The real function runs at each call. A probe says what it returns, and since that is of other sizes, each call checks
it. If the result is another after all, the block starts again, unfused, so nothing before the step may have an effect.
"""

import functools
import operator
from collections.abc import Collection, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import Opaque, Readable
from .expected_results import Like
from .graph import Primes, leaves, mapped
from .guards import Guards
from .modes import Modes
from .probing import Probed, probe
from .sizes import TracedSize
from .stand_ins import StandIn, Watched, class_of, real, refuse
from .tape import TapeCall, TapeValue, apply, call_function, update_cache
from .tensors import TracedTensor
from .watching import CONSTANTS

_LEAST_PROBED_SIZE = 11
_ONLY_TENSORS = "Let its forward only compute new tensors with torch, or move it to the block's caller"


class _PythonCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[TracedTensor]:
        return [x for x in leaves(self[1:]) if type(x) is TracedTensor]


class PythonCalls:
    """One trace's. It records those of the `whole` functions as steps, and follows all others."""

    def __init__(self, tracer: Any, whole: Collection[FunctionType]) -> None:
        self._tracer, self._whole = tracer, whole
        self._open: list[_PythonCall] = []  # from the outermost. A refusal leaves them here.
        self._round_writes: list[_PythonCall] = []  # likewise. Whether a graph can hold a write shows only later.
        self.guards: list[Guards] = []  # the probes'

    def call(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        call, depth = _PythonCall(function, args, kwargs), len(self._open)
        if function in self._whole and not self._has_had_an_effect() and (probed := self._probed(call)):
            self.guards.append(probed.guards)
            return self._record(call, probed.result)
        self._open.append(call)
        if function is apply:
            refuse(f"calls {real(args[0]).__name__}, an autograd.Function", _ONLY_TENSORS)
        result = self._tracer.watcher.rebuilt(function)(*args, **kwargs)
        del self._open[depth:]
        return result

    def note_write(self) -> None:
        if not self._has_had_an_effect():
            self._round_writes += [x for x in self._open if not any(x is known for known in self._round_writes)]

    def way_round(self) -> FunctionType | None:
        """After a refusal, the innermost function round it that can be a step. After a whole trace, round a write."""
        if self._open and self._has_had_an_effect():
            return None
        calls = [x for x in reversed(self._open or self._round_writes) if x.function not in self._whole]
        return next((x.function for x in calls if self._probed(x)), None)

    def _probed(self, call: _PythonCall) -> Probed | None:
        """Its result is in the tape's sizes, with the class `Tensor` for a tensor that has no rows."""
        tracer, fakes = self._tracer, [*map(self._tracer.fake, call.tensors)]
        if not (fakes and all(map(_can_pass, (*call.args, *call.kwargs.values())))):
            return None
        if _is_inside_a_blocks_forward(call):
            return None
        large = tracer.tape.symbols
        fixed = {large.monomial(size).factor for x in fakes for size in x.shape} | tracer.widths
        small = Primes(len(large.primes), fixed, _LEAST_PROBED_SIZE)

        def argument(x: Any) -> Any:
            if type(x) is TracedTensor:
                fake = tracer.fake(x)
                return Like(_resized(fake.shape, large, small), fake.dtype, fake.device)
            if type(x) is TracedSize:
                return _resized([x.value], large, small)[0]
            return StandIn(None, None, class_of(x)) if type(x) in (Readable, Opaque) else x

        rows = next(filter(None, (_symbols_of(x.shape, large) for x in fakes)), [])

        def result(x: Like | None) -> Any:
            if x is None or _symbols_of(x.shape, small) not in (rows, sorted(set(rows))):
                return x and Tensor
            return x._replace(shape=_resized(x.shape, small, large))

        probed = _probe_once(tracer.call.block, call.function, *mapped(argument, call[1:]))
        returns = mapped(result, probed.result)
        return probed._replace(result=returns) if any(leaves(returns)) else None

    def _has_had_an_effect(self) -> bool:
        tracer = self._tracer
        calls = [x.call for x in tracer.tape.steps]
        attentions = [tracer.inputs[x.args[0]] for x in calls if x.function is operator.call]
        if not all(map(_is_of_transformers, attentions)):  # the user's own may record what it sees
            return True
        has_written = any(x.function in (update_cache, operator.setitem) for x in calls)
        return has_written or any(type(tracer.inputs[x]) not in (int, float) for x in tracer.arguments.changed)

    def _record(self, call: _PythonCall, returns: Any) -> Any:
        tracer, fakes = self._tracer, [*map(self._tracer.fake, call.tensors)]

        def fake(x: Any) -> Tensor | None:
            if type(x) is not Like:
                return None
            if x.view_of is not None:
                return fakes[x.view_of].view_as(fakes[x.view_of])
            return torch.empty(x.shape, dtype=x.dtype, device=x.device)

        args, kwargs = mapped(tracer.passed, call[1:])
        step = TapeCall(call_function, (tracer.object(call.function), *args), kwargs, returns=returns)
        place = tracer.add(step, lambda: mapped(fake, returns)).place

        def stand_in(result: TapeValue, x: Any) -> Any:
            return tracer.tensor(result) if type(x) is Like else x and Opaque(tracer, result, Tensor)

        if type(returns) not in (tuple, list):
            return stand_in(TapeValue(place), returns)
        return type(returns)(stand_in(TapeValue(place, item), x) for item, x in enumerate(returns))


def _is_inside_a_blocks_forward(call: _PythonCall) -> bool:
    """A step calls a block as anyone does, so that it fuses what it can by itself."""
    outermost = getattr(class_of(call.args[0]), "forward", None) if call.args else None
    return call.function.__name__ == "forward" and hasattr(outermost, "_stands_for") and call.function is not outermost


def _is_of_transformers(function: Any) -> bool:
    """By its globals, since `functools.wraps` would lend a wrapper the `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == "transformers"


def _can_pass(x: Any) -> bool:
    """Not a list or a dictionary, since the step would get a copy."""
    if type(x) is tuple:
        return all(map(_can_pass, x))
    return type(x) in (TracedTensor, TracedSize, Watched, Readable, Opaque, *CONSTANTS)


def _resized(shape: Any, old: Primes, new: Primes) -> tuple[int, ...]:
    return tuple(old.monomial(size).evaluate(new.primes) for size in shape)


def _symbols_of(shape: Any, symbols: Primes) -> list[int]:
    return sorted(symbol for size in shape for symbol in symbols.monomial(size).symbols)


def _probe_once(block: Any, function: FunctionType, args: Any, kwargs: Any) -> Probed:
    """Layers share the probe of a call that has only tensors and constants."""
    if Watched in map(type, leaves((args, kwargs))):
        return probe(block, function, args, kwargs)
    described = mapped(lambda x: class_of(x) if type(x) is StandIn else x, (args, kwargs))
    known = _latest_probe((function, repr(described), Modes.current()))
    if not known or known[0].guards.tensors() is None:
        known[:] = [probe(torch.nn.Module(), function, args, kwargs)]
    return known[0]


@functools.lru_cache(64)
def _latest_probe(call: Hashable) -> list[Probed]:
    return []
