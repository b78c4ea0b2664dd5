"""Attention over each segment of a packed sequence in turn, as a vision tower attends to each image:

    segments = [torch.split(x, lengths.tolist(), dim=2) for x in (query, key, value)]
    result = torch.cat([attention(module, q, k, v, ...)[0] for q, k, v in zip(*segments)], dim=1)

The trace sees one segment, which stands for them all, and its step runs on each. The confirmation sees two, so a
`forward` that counts the segments, or treats them differently, is refused.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.common.arguments import autocast_type
from .graph import leaves
from .stand_ins import StandIn, maker, real, refuse
from .tape import TapeCall, TapeValue
from .tensors import TracedTensor

_SPLITS = (torch.split, Tensor.split)
_TOKENS_OF_OPERANDS, _TOKENS_OF_RESULT = 2, 1  # the axes


class _Whole(NamedTuple):
    """The step that gives the segments, and a fake tensor of them all."""

    result: TapeValue
    fake: Tensor


class _Lengths(StandIn):
    """A tensor's `tolist()`, which only `split` may read."""


class _Segments(StandIn):
    def __iter__(self) -> Iterator[StandIn]:
        return iter([OperandSegment(maker(self), real(self), Tensor)])


class OperandSegment(StandIn):
    """Of one of attention's operands."""


class _Attended(StandIn):
    """Attention's result for a segment."""


def segment_call(tracer: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """Record a call of torch that makes or joins segments, and return its result. None for any other call."""
    kinds = set(map(type, leaves((args, kwargs))))
    if function is Tensor.tolist and (x := tracer.fake(args[0])).ndim == 1 and not x.is_floating_point():
        return _Lengths(tracer, tracer.add_unchecked(TapeCall(function, (real(args[0]),), {}), lambda: None), list)
    if function in _SPLITS and _Lengths in kinds:
        return _split(tracer, function, *args, **kwargs)
    if function is torch.cat and _Attended in kinds:
        segments, axis = args[0], [*args[1:], *kwargs.values()]
        if len(segments) != 1 or axis != [_TOKENS_OF_RESULT]:
            refuse("joins attention's results in another way than along their tokens")
        whole = real(segments[0])
        call = TapeCall(function, (whole.result, *args[1:]), kwargs)
        return tracer.tensor(tracer.add_unchecked(call, lambda: torch.empty_like(whole.fake)))
    return None


def _split(tracer: Any, function: Any, x: TracedTensor, lengths: _Lengths, dim: int = 0) -> StandIn:
    if tracer.fake(x).ndim != 4 or dim % 4 != _TOKENS_OF_OPERANDS:
        refuse("splits a tensor by another's values", "Keep it whole, as with a mask")
    result = tracer.add_unchecked(TapeCall(function, (real(x), real(lengths)), {"dim": dim}), lambda: None)
    return _Segments(tracer, _Whole(result, tracer.fake(x)), tuple)


def attend_to_segments(
    tracer: Any, call: Callable[..., TapeCall], operands: tuple[Any, ...]
) -> tuple[StandIn, StandIn]:
    """`call` takes the steps that give the segments of the query, the key and the value. No weights may be read."""
    if any(type(x) is not OperandSegment for x in operands):
        refuse("cuts only some of attention's operands into segments")
    query, key, value = map(real, operands)
    place = tracer.add(call(query.result, key.result, value.result), lambda: (None, None)).place
    (batch, heads, tokens, _), dtype = query.fake.shape, autocast_type(query.fake) or query.fake.dtype
    fake = query.fake.new_empty((batch, tokens, heads, value.fake.shape[-1]), dtype=dtype)
    return _Attended(tracer, _Whole(TapeValue(place, 0), fake), Tensor), StandIn(None, None, Tensor)


class TwoSegments:
    """Answers the real `forward`, which goes through the loop twice where the tape has one step."""

    def __init__(self, are_same: Callable[..., bool]) -> None:
        self._are_same = are_same
        self._places: dict[int, tuple[Any, int]] = {}  # for each segment's id, all the segments, and its index
        self._awaited: tuple[Any, list[Tensor]] | None = None  # the second call of attention, and the results

    def answer(self, follow: Any, settle: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`follow` checks a call against the tape's next step, and answers it. `settle` replaces that step's answer."""
        if self._awaited and self._are_same(self._awaited[0], (function, self._wholes(args, 1), kwargs)):
            (_, results), self._awaited = self._awaited, None
            return results[1], None
        if self._awaited:
            raise RuntimeError("the second segment is not treated as the first")
        if any(id(x) in self._places for x in args):
            whole_args = self._wholes(args, 0)
            follow(function, *whole_args, **kwargs)
            self._awaited = (function, whole_args, kwargs), settle([*_two_tensors()], 0)
            return self._awaited[1][0], None
        found = follow(function, *args, **kwargs)
        if function is Tensor.tolist:
            return settle([1, 1])
        if function in _SPLITS and found is None:
            found = settle(_two_tensors())
            self._places |= {id(x): (found, index) for index, x in enumerate(found)}
        return found

    def _wholes(self, args: tuple[Any, ...], index: int) -> tuple[Any, ...]:
        """With all the segments in place of the one at this index."""
        places = [self._places.get(id(x), (x, index)) for x in args]
        return tuple(whole if own == index else x for x, (whole, own) in zip(args, places, strict=True))


def _two_tensors() -> tuple[Tensor, Tensor]:
    with torch._C.DisableTorchFunction():
        return torch.empty(0), torch.empty(0)
