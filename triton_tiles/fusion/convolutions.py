"""Recognises a depthwise convolution by its call, and a causal one by the slice that follows it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.common.arguments import OPERAND_TYPES
from ..ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from ..ops.depthwise.op import MOST_TAPS
from .graph import Misfit, Symbols, leaves, mapped
from .sizes import Size
from .stand_ins import StandIn, maker, real, refuse
from .tape import Call, call_layer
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
        """Of a causal one."""
        x, weight, bias, stride, _, dilation = self.args
        return F.conv1d(x, weight, bias, stride, self.overhang, dilation, x.shape[1])[..., : x.shape[-1]]


def convolution_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any], symbols: Symbols) -> Convolution | None:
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
    return tracer.tensor(tracer.add(Call(call_layer, (tracer.passed(x), held), {}), compute))


def convolve_tokens(tracer: Any, layer: Any, x: TracedTensor) -> StandIn:
    given = x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
    args = mapped(tracer.for_torch, given)
    convolution = convolution_of(torch.conv1d, args, {}, tracer.tape.symbols)
    if not convolution or layer._is_patched() or layer.padding_mode != "zeros":
        refuse("calls a convolution that has a stride or a multiplier, or has been changed")
    instead = Call(convolution.op, mapped(tracer.recorded, convolution.args), {})
    call = Call(call_layer, (tracer.passed(x), tracer.passed(layer)), {}, instead=instead)
    if convolution.overhang:
        return convolve_causally(tracer, call, convolution)
    compute = partial(fake_result, torch.conv1d, "conv1d", args, {}, tracer.tape)
    return tracer.tensor(tracer.add(call, compute))


def convolve_causally(tracer: Any, call: Call, convolution: Convolution) -> StandIn:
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
        is_the_length = type(last.stop) is Size and last.stop.value == fake.shape[-1]
        if not (is_the_length or (type(last.stop) is int and last.stop == -overhang)):
            _refuse()
        recorded = mapped(lambda x: tracer.passed(x) if type(x) is Size else x, index)
        return tracer.tensor(tracer.add_unchecked(Call(Tensor.__getitem__, (result, recorded), {}), lambda: fake))


def _is_prefix(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.step is None


def _refuse() -> Any:
    refuse("convolves tokens to another length", "Slice the result to the input's length at once", Misfit)
