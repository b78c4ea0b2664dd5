"""Objects whose calls a tape holds whole, as steps between branches: attention's registry, loggers and experts."""

import logging
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.experts import is_experts, is_taken_over
from ..nn.experts import Experts
from ..nn.quantized_experts import QuantizedExperts
from ..nn.subclasses import type_name
from ..ops.common.arguments import autocast_type
from .arguments import Opaque
from .graph import mapped
from .guards import item_getter
from .segments import OperandSegment, attend_to_segments
from .stand_ins import StandIn, class_of, look_into, maker, real, refuse
from .tape import TapeCall, TapeValue, call_layer
from .tensors import TracedTensor
from .watching import Watcher

_ATTENTION_REGISTRY = "transformers.modeling_utils.AttentionInterface"
_LOGGING = {"debug", "info", "info_once", "warning", "warning_advice", "warning_once", "error"}


def stand_in_class(kind: type) -> type[StandIn] | None:
    if issubclass(kind, logging.Logger):
        return _Logger
    return _Attentions if type_name(kind) == _ATTENTION_REGISTRY else None


class _Logger(StandIn):
    def __getattribute__(self, name: str) -> Any:
        return partial(maker(self).log, real(self), name) if name in _LOGGING else look_into(self)


class _Attentions(StandIn):
    """transformers' registry of attention functions. The lookup is guarded, and so need not be made at each call."""

    def __getattribute__(self, name: str) -> Any:
        return partial(_attention, self, name) if name == "get_interface" else refuse(f"asks attention for {name}")

    def __getitem__(self, name: str) -> Any:
        return _attention(self, "__getitem__", name)


def _attention(stand_in: _Attentions, method: str, name: str, *default: Any) -> Any:
    tracer, registry = maker(stand_in), real(stand_in)
    conditions = tracer.watcher.conditions
    tracer.registries.add((type(registry), method))
    tracer.watcher.attributes.member(type(registry), method)
    for mapping in ("_local_mapping", "_global_mapping"):
        functions = real(tracer.watcher.attribute(registry, mapping))
        for key in {name, str(name).rpartition("|")[2]}:  # transformers may drop a prefix
            if conditions.has(functions, key):
                conditions.same(item_getter(key), functions)
    return partial(_attend, tracer, getattr(registry, method)(name, *map(real, default)))


def _attend(
    tracer: Any, function: Any, module: Any, query: Any, key: Any, value: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Attention stays the model's own. Its result is (batch, tokens, heads, size), and then perhaps weights."""

    def compute() -> Any:
        fake, size = tracer.fake(query), tracer.fake(value).shape[-1]
        batch, heads, tokens, _ = fake.shape
        return fake.new_empty((batch, tokens, heads, size), dtype=autocast_type(fake) or fake.dtype), None

    def call(*operands: Any) -> TapeCall:
        given, options = mapped(tracer.passed, ((module, *args), kwargs))
        return TapeCall(operator.call, (tracer.object(function), given[0], *operands, *given[1:]), options)

    if type(query) is OperandSegment:
        return attend_to_segments(tracer, call, (query, key, value))
    place = tracer.add(call(*map(tracer.passed, (query, key, value))), compute).place
    return tracer.tensor(TapeValue(place, 0)), Opaque(tracer, TapeValue(place, 1), Tensor)


def are_our_experts(module: nn.Module) -> bool:
    return isinstance(module, Experts | QuantizedExperts) or (is_experts(module) and is_taken_over(module))


def run_experts(tracer: Any, experts: Any, x: TracedTensor, /, *args: Any, **kwargs: Any) -> TracedTensor:
    fake = tracer.fake(x)
    dtype = _experts_result_type(tracer.watcher, experts, fake)
    given = tracer.passed(x), tracer.object(real(experts), dtype), *mapped(tracer.passed, args)
    call = TapeCall(call_layer, given, mapped(tracer.passed, kwargs))
    return tracer.tensor(tracer.add(call, lambda: fake.new_empty(fake.shape, dtype=dtype)))


def _experts_result_type(watcher: Watcher, experts: Any, x: Tensor) -> torch.dtype:
    """The type of what they give for `x`, whose shape it has. `experts` is a stand-in, so what is read is guarded."""
    forward = watcher.attributes.member(class_of(experts), "forward")
    if forward is Experts.forward:
        return x.dtype if x.dtype == torch.float64 else autocast_type(x) or x.dtype
    if forward is not QuantizedExperts.forward:
        if not (is_experts(real(experts)) and is_taken_over(real(experts))):
            refuse("calls experts whose forward has been changed", "Remove that")
        watcher.conditions.equal(operator.attrgetter("_experts_implementation"), real(experts.config))
    return x.dtype
