"""Runs a block's `forward` on stand-ins, and records its calls on a tape."""

import operator
import re
import traceback
from collections.abc import Collection, Hashable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..nn.layers import DepthwiseConv1d, DepthwiseConv2d
from ..ops.fp8.recipe import Recipe, recipe_of
from . import torch_calls
from .arguments import Arguments, Opaque, Readable
from .containers import WatchedList
from .convolutions import call_on_padded, convolution_of, convolve_causally, convolve_image, convolve_tokens, pad_tokens
from .graph import Misfit, Primes, Untraceable, leaves, mapped
from .guards import Getter, is_plain_tensor, kind_of
from .joined import joint_call
from .linear import is_linear, multiply
from .modes import Modes
from .reasons import explained
from .segments import segment_call
from .signature import GUESSES, Shapes, fixed_sizes, symbolic_shapes, with_values
from .sizes import Shape, TracedSize, TracedSizes
from .stand_ins import StandIn, Watched, class_of, noted, real, refusals, refuse
from .tape import Marker, ReturnedShape, Tape, TapeCall, TapeValue, log, update_cache
from .tensors import TracedTensor
from .torch_calls import SymbolicInt
from .watching import CONSTANTS, Watcher
from .whole_calls import are_our_experts, run_experts, stand_in_class
from .whole_functions import PythonCalls

MOST_STEPS = 10_000


class BlockCall(NamedTuple):
    """`original.forward(block, *args, **kwargs)`, with what `describe_call` says of it."""

    block: nn.Module
    original: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: Hashable
    values: list[Any]

    def symbolic_shapes(self) -> dict[Shapes, list[int]]:
        """The ways to trace it, from the most general, each with the symbols' values."""
        tensors, takes_images = [x for x in self.values if is_plain_tensor(x)], _takes_images(self.block)
        widths = _widths(self.block)
        return dict(symbolic_shapes(tensors, takes_images, widths, guess) for guess in GUESSES)


class Tracer(TorchFunctionMode):
    """As a mode it sees only the calls that it makes itself, and sees them as it would the real `forward`'s."""

    def __init__(self, call: BlockCall, shapes: Shapes, sizes: list[int], whole: Collection[FunctionType] = ()) -> None:
        super().__init__()
        self.arguments = Arguments(self, shapes, sizes)
        self.widths = _widths(call.block)
        fixed = fixed_sizes(shapes)
        symbols = Primes(len(sizes), fixed | self.widths)
        self.call, self.sizes, self.modes = call, TracedSizes(symbols, sizes), Modes.current()
        self.tape, self.watcher = Tape((call.signature, shapes), symbols), Watcher(call.block, self)
        self.python_calls = PythonCalls(self, whole)
        self.inputs: dict[TapeValue, Any] = {}  # their real values
        self.registries: set[tuple[type, str]] = set()  # with the method that gave an attention function
        self._linear_subclasses = [x for x in call.block.modules() if isinstance(x, nn.Linear) and not is_linear(x)]
        self._stand_ins: dict[int, TracedTensor] = {}  # by the id of the fake tensor
        self._parameters: dict[int, TracedTensor] = {}  # by the id of the real tensor
        self._places: dict[int, tuple[Getter, Any]] = {}  # of a module's tensor, by the id of its stand-in

    def run(self) -> None:
        """Fill the tape, or raise `Untraceable`."""
        token = refusals.set(refused := [])
        try:
            with self.modes.entered():
                self._run()
        except Exception as error:  # if the input is at fault, the block's own forward will say so
            refused.append(_failure(error))
        finally:
            refusals.reset(token)
        if refused:
            raise refused[0]

    def release(self) -> None:
        """Stand-ins refer back to their maker. Such cycles would hold the call's real tensors until a collection."""
        vars(self.watcher).clear()
        vars(self.arguments).clear()
        vars(self.python_calls).clear()
        vars(self).clear()

    def _run(self) -> None:
        block, original, args, kwargs, _, values = self.call
        self._block = self.add_input(Marker.ARGUMENT, block)
        given = self.arguments.add(values, self.arguments.shapes)
        args, kwargs = with_values(args, given), {name: with_values(x, given) for name, x in kwargs.items()}
        result = self.watcher.attribute(original, "forward")(self.watcher.watch(block), *args, **kwargs)
        if any(self.watcher.variables.values()) or Modes.current() != self.modes:
            refuse("sets a context variable or a mode, and leaves it so")
        kinds = {class_of(x) for x in self.arguments.stand_ins if type(x) is Readable}
        if twice := self.watcher.classes_seen() & kinds:
            refuse(f"reads a {twice.pop().__name__} that may also be its argument")
        self.tape.add(TapeCall(Marker.RETURN, (mapped(self._returned, result),), {}))

    def add_input(
        self, marker: Marker, value: Any, described: tuple[Any, ...] = (), fake: Any = lambda: None
    ) -> TapeValue:
        result = self.tape.add(TapeCall(marker, described, {}), fake)
        self.inputs[result] = value
        return result

    def parameter(self, getter: Getter, subject: Any) -> TracedTensor:
        x = self.watcher.conditions.tensor(getter, subject)
        if not is_plain_tensor(x):
            refuse(f"reads a {type(x).__name__} that is not a plain tensor")
        if id(x) not in self._parameters:
            fake = partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
            result = self.add_input(Marker.PARAMETER, x, (*kind_of(x), *self._recipes_of(x)), fake)
            self._parameters[id(x)] = self.tensor(result, type(x))
        self._places[id(self._parameters[id(x)])] = getter, subject
        return self._parameters[id(x)]

    def _recipes_of(self, weight: Tensor) -> list[Recipe]:
        """A subclass of `nn.Linear` calls the product itself, so its weight has to say that it is in fp8."""
        owners = [x for x in self._linear_subclasses if x._parameters.get("weight") is weight]
        return [recipe for x in owners[:1] if (recipe := recipe_of(self.watcher.watch(x)))]

    def own_attribute(self, x: TracedTensor, name: str) -> Any:
        """One that someone has set on a tensor."""
        if id(x) not in self._places:
            refuse(f"reads the attribute {name} of a tensor")
        return self.watcher.attribute(self.watcher.conditions.same(*self._places[id(x)]), name)

    def tensor(self, result: TapeValue, kind: type = Tensor) -> TracedTensor:
        """A call that gives back its argument keeps that stand-in, which from now on is this call's result."""
        fake = self.tape.value(result)
        if (known := self._stand_ins.get(id(fake))) is not None:
            StandIn.__init__(known, self, result, class_of(known))
        return self._stand_ins.setdefault(id(fake), TracedTensor(self, result, kind))

    def fake(self, x: Any) -> Any:
        return self.tape.value(real(x))

    def call_torch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for record in (segment_call, call_on_padded):
            if (stand_in := record(self, function, args, kwargs)) is not None:
                return stand_in
        has_tensors = TracedTensor in map(type, leaves(mapped(_plain_sequence, (args, kwargs))))
        if not (has_tensors or function.__name__ in (*torch_calls.FACTORIES, "_assert", "is_tensor", "promote_types")):
            refuse(f"calls {function.__name__}")
        args, kwargs = mapped(self.for_torch, (args, kwargs))
        try:
            with self:
                result = function(*args, **kwargs)
        except Exception as error:  # the `forward` might catch what a real tensor would not raise
            raise noted(_failure(error)) from None
        return torch_calls.with_fields(function, mapped(lambda x: self._stand_ins.get(id(x), x), result))

    def call_python(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.python_calls.call(function, *args, **kwargs)

    def for_torch(self, x: Any) -> Any:
        if type(x) is TracedTensor:
            return self.fake(x)
        if type(x) is TracedSize:
            return SymbolicInt(x.value)
        if (items := _plain_sequence(x)) is not x:
            return mapped(self.for_torch, items)
        return x if type(x) in CONSTANTS else refuse(f"passes on a {class_of(x).__name__}")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, torch_calls.name_of_function(function)
        if name in torch_calls.FACTS:
            return function(*args, **kwargs)
        if name in torch_calls.SIZES:
            size = function(*args, **kwargs)
            return self.sizes.size(size) if isinstance(size, int) else Shape(map(self.sizes.size, size))
        torch_calls.check_call(function, name, args, kwargs, self.tape.symbols)
        if name == "contiguous" and self.modes.records_gradients and not torch.is_grad_enabled():
            torch_calls.check_copies(args[0], self.tape)
        joint = joint_call(name, args, kwargs, self.sizes)
        if name in torch_calls.FACTORIES and not name.startswith("new_") and kwargs.get("device") is None:
            self.object(device := self.watcher.call(torch.get_default_device), str(device))
        compute = partial(torch_calls.fake_result, function, name, args, kwargs, self.tape)
        if name == "__getitem__" and not joint and (stops := torch_calls.sliced_axes(args[0], args[1], self.sizes)):
            compute = partial(torch_calls.fake_slice, function, args[0], args[1], stops, self.tape)
        call = TapeCall(function, *mapped(self.recorded, (tuple(args), kwargs)))
        if name == "softmax" and args and torch_calls.has_few_queries(args[0], self.sizes):
            call = call._replace(has_few_queries=True)
        if function is F.pad and (padded := pad_tokens(self, call, *args, **kwargs)) is not None:
            return padded
        if convolution := convolution_of(function, args, kwargs, self.tape.symbols):
            call = call._replace(instead=TapeCall(convolution.op, mapped(self.recorded, convolution.args), {}))
            if convolution.overhang:
                return convolve_causally(self, call, convolution)
        result = self.add(call, joint.fake_result, joint.lengths) if joint else self.add(call, compute)
        if self.tape.steps[result.place].writes:
            self.python_calls.note_write()
        if isinstance(value := self.tape.value(result), Tensor):
            self.tensor(result)
        else:
            for item in range(len(value)):
                self.tensor(TapeValue(result.place, item))
        return value

    def stand_in_for(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, DepthwiseConv2d):
            return partial(convolve_image, self, self.watcher.watch(value))
        if kind is DepthwiseConv1d:
            return partial(convolve_tokens, self, self.watcher.watch(value))
        if issubclass(kind, nn.Module) and are_our_experts(value):
            return partial(run_experts, self, self.watcher.watch(value))
        if issubclass(kind, nn.Module):
            return partial(multiply, self, self.watcher.watch(value)) if is_linear(value) else None
        stand_in = stand_in_class(kind)
        return stand_in and stand_in(self, value, kind)

    def log(self, logger: Any, method: str, /, *args: Any) -> None:
        if any(type(x) not in CONSTANTS for x in args):
            refuse("logs what is not a constant")
        self.add(TapeCall(log, (self.object(logger), method, *args), {}), list)

    def update_cache(self, cache: Readable, /, *args: Any, **kwargs: Any) -> Any:
        """The keys and values that it gives are longer than their fake tensors, so only attention may read them."""
        self.arguments.check_update(cache)
        call = TapeCall(update_cache, *mapped(self.passed, ((cache, *args), kwargs)))
        place = self.add(call, lambda: [torch.empty_like(self.fake(x)) for x in args[:2]]).place
        return Opaque(self, TapeValue(place, 0), Tensor), Opaque(self, TapeValue(place, 1), Tensor)

    def set_item(self, items: Readable, key: Any, value: Any) -> None:
        if not _is_frozen(value):  # the `forward` could go on to change it
            refuse(f"stores a {class_of(value).__name__} in an argument", "Store a tensor, or a tuple of them")
        self.add(TapeCall(operator.setitem, (real(items), *mapped(self.passed, (key, value))), {}), lambda: None)
        self.arguments.stored_in(items)[key] = value

    def add(self, call: TapeCall, compute: Any, sizes: Hashable = None) -> TapeValue:
        if len(self.tape.steps) >= MOST_STEPS:
            refuse(f"makes more than {MOST_STEPS} calls", "Split it into several modules")
        if (modes := Modes.current()) != self.modes:
            call = call._replace(modes=modes)
        try:
            return self.tape.add(call, compute, sizes)
        except Exception as error:
            raise noted(_failure(error)) from None

    def add_unchecked(self, call: TapeCall, compute: Any) -> TapeValue:
        """For a call whose fake result, or argument, has another shape than the real one."""
        result = self.add(call, compute)
        self.tape.steps[result.place].is_checked = True
        return result

    def object(self, value: Any, *described: Any) -> TapeValue:
        """`described` is what fake results take from it."""
        return self._block if value is self.call.block else self.add_input(Marker.OBJECT, value, described)

    def recorded(self, x: Any) -> Any:
        """An argument of torch's as the tape holds it."""
        if type(x) is SymbolicInt:
            return self.tape.symbols.monomial(int(x))
        if id(x) in self._stand_ins:
            return real(self._stand_ins[id(x)])
        return x if type(x) in CONSTANTS else refuse(f"passes on a {class_of(x).__name__}")

    def passed(self, x: Any) -> Any:
        """An argument of a call that is recorded whole."""
        if type(x) in (Watched, int, float):
            return self.object(real(x))
        if type(x) is Readable:
            self.arguments.note_passed(real(x))
        return real(x) if type(x) in (Opaque, Readable) else mapped(self.recorded, self.for_torch(x))

    def _returned(self, x: Any) -> Any:
        if type(x) in (Shape, torch.Size):
            return ReturnedShape(self.passed(x))
        if type(x) is WatchedList:  # the caller would get a copy
            refuse("returns a list that it did not make")
        return real(x) if type(x) in (Opaque, Readable) else mapped(self.recorded, self.for_torch(x))


def _is_frozen(x: Any) -> bool:
    return all(map(_is_frozen, x)) if type(x) is tuple else type(x) in (TracedTensor, Opaque, Readable, *CONSTANTS)


def _plain_sequence(x: Any) -> Any:
    if type(x) in (Shape, torch.Size):
        return tuple(x)
    return list(x) if type(x) is WatchedList else x


def _failure(error: Exception) -> Untraceable:
    how = f"its forward fails on stand-ins, with {type(error).__name__}: {error}".partition("\n")[0]
    frames = [*traceback.walk_tb(error.__traceback__)]
    if isinstance(error, RuntimeError) and re.search(r"\d{4}", how):
        how += " (the large sizes stand for the batch size and the length)"
    return Misfit(explained(how, frames=[*reversed(frames), *traceback.walk_stack(frames[0][0])]))


def _widths(block: nn.Module) -> set[int]:
    return {size for x in block.parameters() for size in x.shape}


def _takes_images(block: nn.Module) -> bool:
    """Whether channels are likely to come first. A wrong guess only ends the trace."""
    first = next((x for x in block.modules() if x._parameters and x is not block), block)
    return any(kind.__name__.endswith("2d") for kind in type(first).__mro__)
