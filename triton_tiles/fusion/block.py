"""The mixin that runs a block's fused function in place of its `forward`, for as long as the two compute the same."""

import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..nn.called import note_call
from ..nn.subclasses import Mixin
from ..ops.branch.branch import Branch
from ..ops.common import torch_private
from .confirmation import confirm
from .eager_attention import EagerAttention, is_eager_attention
from .fusing import fuse
from .graph import Misfit, SetsState, Untraceable
from .guards import Guards, is_plain_tensor
from .helpers import with_fused_forward, with_fused_helpers
from .restarts import Restarts
from .signature import Reads, Shapes, describe_call, size_finder
from .tape import Marker, apply, call_function, call_layer
from .tracing import BlockCall, Tracer

MOST_TRACES = 32  # for one block. Past that, something that it reads keeps changing, and tracing cannot pay.
_MOST_WHOLE_FUNCTIONS = 8

_tracing = threading.RLock()


class CallOutcome(NamedTuple):
    """What came of a block's call: a fused function, or the `reason` why there is none."""

    schedule: Callable[..., Any] | None = None
    branches: Sequence[Branch] = ()
    unfused: tuple[str, ...] = ()  # the names of the calls that the function makes outside its branches
    reason: str | None = None
    eager: tuple[EagerAttention, ...] = ()  # its attention functions that are blocks of their own

    @property
    def left_to_torch(self) -> tuple[str, ...]:
        """As `unfused`, with what those functions have left in their latest calls."""
        inner = [name for each in self.eager for name in each.unfused] if self.eager else ["attention"]
        return tuple(dict.fromkeys(x for name in self.unfused for x in (inner if name == "attention" else [name])))


_NO_ROWS = CallOutcome(reason="its first argument is not a tensor with rows. Pass the hidden states first")
_KEEPS_CHANGING = CallOutcome(reason="something that its forward reads keeps changing. Keep that in a tensor")
_UNEXPECTED = CallOutcome(reason="a function that it calls takes another path at this size than at others")


class _Trace(NamedTuple):
    """An outcome, and the calls that it is for."""

    outcome: CallOutcome
    find_sizes: Callable[[Shapes], Sequence[int] | None]
    guards: Guards
    objects: Sequence[Any]
    reads: Reads | None
    guards_of_probes: tuple[Guards, ...]
    restarts: Restarts | None  # if it has steps


_Found = tuple[_Trace, Sequence[int], list[Any], list[Any]]


class Traces:
    """One block's. `latest` is what its last call came to. A copy or a pickle of the block starts without any."""

    def __init__(self, block: nn.Module) -> None:
        traces: dict[Hashable, list[_Trace]] = {}
        # Guards hold the block's `__dict__`, which holds this. Without the callback only a collection would free them.
        self.owner = weakref.ref(block, lambda _: traces.clear())
        self._by_signature = traces
        self.latest: CallOutcome | None = None
        self.count = 0

    def __reduce__(self) -> Any:
        return type(None), ()

    def find(self, signature: Hashable, values: list[Any], shapes: Shapes) -> _Found | None:
        """The trace that holds for a call, with the call's sizes, its values and the modules' tensors."""
        traces = self._by_signature.get(signature, [])
        for trace in traces:
            if (given := (values, shapes) if trace.reads is None else trace.reads.again(values, shapes)) is None:
                continue
            if trace.guards_of_probes and any(x.tensors() is None for x in trace.guards_of_probes):
                continue
            if (sizes := trace.find_sizes(given[1])) is not None and (tensors := trace.guards.tensors()) is not None:
                if trace is not traces[0]:
                    self._by_signature[signature] = [trace, *(x for x in traces if x is not trace)]
                self.latest = trace.outcome
                return trace, sizes, given[0], tensors
        return None

    def add(self, call: BlockCall, shapes: Shapes) -> _Found | None:
        """As `find`, for a call that has no trace yet."""
        first = next(iter((*call.args, *call.kwargs.values())), None)
        if not is_plain_tensor(first) or first.ndim < 2 or not first.numel():  # type: ignore[union-attr]
            self.latest = _NO_ROWS
            return None
        with _tracing:
            if found := self.find(call.signature, call.values, shapes):  # another thread's
                return found
            if torch_private.is_in_backward() and self._has_just_changed():
                return None
            if self.count < MOST_TRACES:
                self._by_signature[call.signature] = [_traced(call), *self._by_signature.get(call.signature, ())]
                found = self.find(call.signature, call.values, shapes)
                self.count = self.count + 1 if found else MOST_TRACES  # it reads what is new each time
            if not found:
                self.latest = _KEEPS_CHANGING
            return found

    def _has_just_changed(self) -> bool:
        """Whether the last call was unfused and has filled a cache, say. Checkpointing must recompute it unfused."""
        traces = [x for each in self._by_signature.values() for x in each if x.outcome is self.latest]
        return any(x.outcome.schedule is None and x.guards.tensors() is None for x in traces)


def _traced(call: BlockCall) -> _Trace:
    """Functions that cannot be traced become steps, one by one. If that does not help, the first refusal stands."""
    whole = set[FunctionType]()
    trace, function = _most_general(call, whole)
    first = trace
    while function and len(whole) < _MOST_WHOLE_FUNCTIONS:
        whole.add(function)
        trace, function = _most_general(call, whole)
    return trace if trace.outcome.schedule else first


def _most_general(call: BlockCall, whole: set[FunctionType]) -> tuple[_Trace, FunctionType | None]:
    """The most general trace that the call's shapes allow. Or else a refusal, and a function to make a step of."""
    tracers, refused = list[Tracer](), list[_Trace]()
    try:
        for shapes, sizes in call.symbolic_shapes().items():
            tracers.append(Tracer(call, shapes, sizes, whole))
            trace, refusal = _attempt(tracers[-1])
            if refusal in (None, SetsState):
                return trace, None
            refused.append(trace)
            if refusal is not Misfit:
                break
        furthest = max(range(len(tracers)), key=lambda index: len(tracers[index].tape.steps))
        outcome = refused[furthest if refusal is Misfit else -1].outcome
        return refused[0]._replace(outcome=outcome), tracers[furthest].python_calls.way_round()
    finally:
        for tracer in tracers:
            tracer.release()


def _attempt(tracer: Tracer) -> tuple[_Trace, type[Untraceable] | None]:
    """With the kind of its refusal."""
    objects, kind = list[Any](), None
    try:
        outcome, objects = _fused(tracer)
    except Untraceable as refusal:
        outcome, kind = CallOutcome(reason=str(refusal)), type(refusal)
        traceback.clear_frames(refusal.__traceback__)
    find_sizes = size_finder(tracer.arguments.shapes, tuple(tracer.sizes.comparisons), tuple(tracer.sizes.totals))
    guards, of_probes = Guards(tracer.watcher.conditions), tuple(tracer.python_calls.guards)
    restarts = Restarts(tracer.call.block, tracer.watcher.objects_seen(), guards) if of_probes else None
    return _Trace(outcome, find_sizes, guards, objects, tracer.arguments.reads(), of_probes, restarts), kind


def _fused(tracer: Tracer) -> tuple[CallOutcome, list[Any]]:
    """With the objects that its function takes. Raises `Untraceable`."""
    tracer.run()
    function, branches, unfused, weights, attentions = fuse(tracer.tape)
    confirm(tracer)
    steps, inputs = tracer.tape.steps, tracer.inputs
    children = {module: name for name, module in tracer.call.block.named_modules()}
    names = [x if isinstance(x, str) else _name_of(inputs[x], children) for x in unfused]
    layers = [inputs[step.call.args[1]] for step in steps if step.call.function is call_layer]
    multiplied = {id(inputs[x]) for x in weights}
    layers += [x for x in children if id(x._parameters.get("weight")) in multiplied]
    note_call(*(part for layer in layers for part in layer.modules()))
    eager = {x: EagerAttention(inputs[x], attentions[x], Traces) for x in attentions if is_eager_attention(inputs[x])}
    whole = [step.call.args for step in steps if step.call.function is call_function]
    applied = {args[1]: with_fused_forward(inputs[args[1]], Traces) for args in whole if inputs[args[0]] is apply}
    inputs = inputs | eager | applied | {args[0]: with_fused_helpers(inputs[args[0]], Traces) for args in whole}
    objects = [x for key, x in inputs.items() if steps[key.place].call.function is Marker.OBJECT]
    return CallOutcome(function, branches, tuple(dict.fromkeys(names)), eager=tuple(eager.values())), objects


def _name_of(callee: Any, children: dict[nn.Module, str]) -> str:
    return callee.__qualname__ if type(callee) is FunctionType else children.get(callee, "a layer")


def _start_again(block: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    block._traces.latest = _UNEXPECTED
    return block._unfused(original, *args, **kwargs)


class Block(Mixin):
    """For any module that may hold a norm, an MLP or attention."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "_original" in vars(cls):
            cls.forward = fusing_forward(cls._original)  # type: ignore[attr-defined]
        super().__init_subclass__(**kwargs)

    def _unfused(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Under compilers and tracers, and wherever there is no schedule. The children then fuse what they can."""
        return original.forward(self, *args, **kwargs)


def fusing_forward(original: Any) -> Any:
    """A `forward` for a subclass of `original`, which must have `_unfused` as `Block` does."""

    @functools.wraps(original.forward)  # libraries read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and torch_private.is_plain_eager():
            traces = self.__dict__.get("_traces")
            if traces is None or traces.owner() is not self:  # DataParallel's replicas share their attributes
                traces = self.__dict__["_traces"] = Traces(self)
            signature, values, shapes = describe_call(args, kwargs)
            signature = original, signature  # a `forward` may call its base class's, which fuses too
            found = traces.find(signature, values, shapes)
            found = found or traces.add(BlockCall(self, original, args, kwargs, signature, values), shapes)
            if found:
                trace, sizes, values, tensors = found
                if (schedule := trace.outcome.schedule) is not None:
                    if trace.restarts is None:
                        return schedule(sizes, self, *values, *trace.objects, *tensors)
                    fused = functools.partial(schedule, sizes, self, *values, *trace.objects, *tensors)
                    again = functools.partial(_start_again, self, original, args, kwargs)
                    return trace.restarts.run(fused, again, values, tensors)
        return self._unfused(original, *args, **kwargs)

    forward._stands_for = forward, original  # type: ignore[attr-defined]
    return forward
