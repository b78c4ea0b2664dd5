"""Recognises a depthwise convolution by its call, and a causal one by the padding before it or the slice after it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.common.arguments import OPERAND_TYPES
from ..ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from ..ops.depthwise.op import MOST_TAPS
from .graph import Misfit, Primes, leaves, mapped
from .modes import Modes
from .reasons import MAKE_A_STEP
from .sizes import TracedSize
from .stand_ins import StandIn, maker, real, refuse
from .tape import TapeCall, TapeValue, call_function, call_layer
from .tensors import TracedTensor
from .torch_calls import fake_result

CONVOLUTIONS = {torch.conv1d: depthwise_conv1d, torch.conv2d: depthwise_conv2d}
_DEFAULTS: dict[str, Any] = {"input": None, "weight": None, "bias": None}
_DEFAULTS |= {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class Convolution(NamedTuple):
    """A call of our `op`. Torch's result is longer by the `overhang`, which the `forward` must go on to cut off."""

    op: Any
    args: tuple[Any, ...]
    overhang: int = 0

    def fake_result(self) -> Tensor:
        """Of one that keeps the number of tokens."""
        x, weight, bias, stride, padding, dilation = self.args
        return F.conv1d(F.pad(x, padding), weight, bias, stride, 0, dilation, x.shape[1])


def convolution_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any], symbols: Primes) -> Convolution | None:
    """For a call on fake tensors. None unless it is a depthwise convolution that our op can compute."""
    given = _DEFAULTS | dict(zip(_DEFAULTS, args, strict=False)) | kwargs
    if function not in CONVOLUTIONS or len(given) > len(_DEFAULTS):
        return None
    x, weight, bias, stride, padding, dilation, groups = given.values()
    if not all(type(each) in (int, str) for each in leaves((stride, padding, dilation, groups))):
        return None
    if not (x.ndim == weight.ndim and x.shape[1] == weight.shape[0] == groups > 1 and weight.shape[1] == 1):
        return None
    if x.dtype not in OPERAND_TYPES or max(weight.shape[2:]) > MOST_TAPS or set(leaves(stride)) != {1}:
        return None
    if function is torch.conv1d and symbols.symbols_in(x.shape[-1:]):
        overhang = (weight.shape[-1] - 1) * next(leaves(dilation))
        if overhang and [*leaves(padding)] == [overhang]:
            return Convolution(depthwise_conv1d, (x, weight, bias, stride, (overhang, 0), dilation), overhang)
    return Convolution(CONVOLUTIONS[function], (x, weight, bias, stride, padding, dilation))


def convolve_image(tracer: Any, layer: Any, x: TracedTensor) -> TracedTensor:
    weight, geometry = layer.weight, (layer.stride, layer.padding, layer.dilation, layer.groups)

    def compute() -> Tensor:
        result = F.conv2d(tracer.fake(x), tracer.fake(weight), None, *geometry)
        return result if result.shape[2:] == tracer.fake(x).shape[2:] else refuse("changes the image's size")

    held = tracer.object(real(layer), geometry, real(weight))
    return tracer.tensor(tracer.add(TapeCall(call_layer, (tracer.passed(x), held), {}), compute))


def convolve_tokens(tracer: Any, layer: Any, x: TracedTensor) -> StandIn:
    others = layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
    if layer._is_patched() or layer.padding_mode != "zeros":
        refuse("calls a convolution that has been changed, or pads with other values than zeros")
    if type(x) is Padded:
        return _convolve_padded(tracer, TapeCall(call_layer, (real(x).result, tracer.passed(layer)), {}), x, others, {})
    args = mapped(tracer.for_torch, (x, *others))
    if not (convolution := convolution_of(torch.conv1d, args, {}, tracer.tape.symbols)):
        refuse("calls a convolution that has a stride or a multiplier")
    instead = TapeCall(convolution.op, mapped(tracer.recorded, convolution.args), {})
    call = TapeCall(call_layer, (tracer.passed(x), tracer.passed(layer)), {}, instead=instead)
    if convolution.overhang:
        return convolve_causally(tracer, call, convolution)
    compute = partial(fake_result, torch.conv1d, "conv1d", args, {}, tracer.tape)
    return tracer.tensor(tracer.add(call, compute))


def convolve_causally(tracer: Any, call: TapeCall, convolution: Convolution) -> StandIn:
    return Overhanging(tracer, (tracer.add_unchecked(call, convolution.fake_result), convolution.overhang), Tensor)


class Overhanging(StandIn):
    """Torch's result of a causal convolution, whose fake tensor is cut to the input's length already."""

    def __getattribute__(self, name: str) -> Any:
        _refuse()

    def __getitem__(self, index: Any) -> Any:
        tracer, (result, overhang) = maker(self), real(self)
        fake = tracer.tape.value(result)
        *others, last = index if type(index) is tuple else (index,)
        is_whole = [x is ... or (_is_prefix(x) and x.stop is None) for x in others]
        if not (all(is_whole) and (len(others) == 2 or any(x is ... for x in others)) and _is_prefix(last)):
            _refuse()
        is_the_length = type(last.stop) is TracedSize and last.stop.value == fake.shape[-1]
        if not (is_the_length or (type(last.stop) is int and last.stop == -overhang)):
            _refuse()
        recorded = mapped(lambda x: tracer.passed(x) if type(x) is TracedSize else x, index)
        return tracer.tensor(tracer.add_unchecked(TapeCall(Tensor.__getitem__, (result, recorded), {}), lambda: fake))


class _Padding(NamedTuple):
    """The step that pads, whose fake tensor is not padded."""

    result: TapeValue
    sides: tuple[int, int]
    modes: Modes


class Padded(TracedTensor):
    """Tokens with zeros at their ends, which only a convolution may read. Ours needs no such copy."""

    def __getattribute__(self, name: str) -> Any:
        _refuse_padding()


def pad_tokens(tracer: Any, call: TapeCall, x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """For a call of `F.pad` on a fake tensor. None unless a convolution could do the same."""
    if x.ndim != 3 or not tracer.tape.symbols.symbols_in(x.shape[-1:]) or mode != "constant" or value:
        return None
    if [*map(type, pad)] != [int, int] or min(pad) < 0 or not any(pad):
        return None
    result = tracer.add_unchecked(call, lambda: torch.empty_like(x))
    return Padded(tracer, _Padding(result, (pad[0], pad[1]), Modes.current()), Tensor)


def call_on_padded(tracer: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """Record a call of torch that reads a `Padded`, and return its result. None for any other call."""
    if Padded not in map(type, leaves((args, kwargs))):
        return None
    if function is not torch.conv1d or not args or type(args[0]) is not Padded:
        _refuse_padding()
    others, options = mapped(tracer.recorded, mapped(tracer.for_torch, (args[1:], kwargs)))
    call = TapeCall(function, (real(args[0]).result, *others), options)
    return _convolve_padded(tracer, call, args[0], args[1:], kwargs)


def _convolve_padded(tracer: Any, call: TapeCall, x: Padded, others: Any, kwargs: dict[str, Any]) -> StandIn:
    result, sides, modes = real(x)
    padding, *later = (step.call for step in tracer.tape.steps[result.place :])
    if modes != Modes.current() or any(each.function is call_function for each in later):
        _refuse_padding()
    others, kwargs = mapped(tracer.for_torch, (others, kwargs))
    found = convolution_of(torch.conv1d, (tracer.tape.value(result), *others), kwargs, tracer.tape.symbols)
    if not found or set(leaves(found.args[4])) != {0}:
        _refuse_padding()
    fake, weight, bias, stride, _, dilation = found.args
    if sum(sides) != (weight.shape[-1] - 1) * next(leaves(dilation)):
        _refuse_padding()
    settings = weight, bias, stride, sides, dilation
    instead = TapeCall(found.op, (padding.args[0], *mapped(tracer.recorded, settings)), {})
    compute = Convolution(found.op, (fake, *settings)).fake_result
    return tracer.tensor(tracer.add_unchecked(call._replace(instead=instead), compute))


def _refuse_padding() -> NoReturn:
    refuse("pads tokens, other than for a depthwise convolution that keeps their number", MAKE_A_STEP, Misfit)


def _is_prefix(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.step is None


def _refuse() -> Any:
    refuse("convolves tokens to another length", "Slice the result to the input's length at once", Misfit)
