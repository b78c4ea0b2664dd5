"""The eager fast path: a call like one seen before skips the checks, the epilogue's look-up and the planning.

A signature holds everything that those steps looked at, so it can only find what they would give again.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...epilogues.decorator import Epilogue
from ...runtime.execution import Executable
from ...tuning import tuner
from . import tape, torch_private
from .arguments import Results, as_tensor, autocast_type, unpack
from .autograd import Derivation, reshaped
from .op import Lowered, in_shapes, needs_autograd, records_gradients

_T = TypeVar("_T")
_MOST_KNOWN = 4096
_NUMBERS = (float, int, bool)


class Shortcut:
    """A call without its tensors. Each of those is a view of one of the user's inputs, which autocast may have cast.

    An executable reads only addresses, so it needs no views. Gradients pass through neither the views nor the casts:
    each goes straight to its input, in that input's type.
    """

    def __init__(self, lowered: Lowered, inputs: Sequence[Any], transposes: bool) -> None:
        """With `transposes`, every operand but the first is its input transposed."""
        op, call, self._result_shapes = lowered
        self._transposed = range(1, len(call.operands) if transposes else 1)
        self._shapes = [as_tensor("args", x).shape for x in inputs]
        # What to do to which input, worked out here because in a model each line of Python runs from cold caches.
        self._steps: list[tuple[int, Callable[[Any], Any]]] = [
            (index, methodcaller("to", dtype=x.dtype))
            for index, x in enumerate(call.operands)
            if x.dtype != inputs[index].dtype
        ]
        self._derivation = None
        if needs_autograd(call.tensors):
            needs = [x.dtype if getattr(x, "requires_grad", False) else None for x in inputs]
            self._derivation = Derivation.of(op, call, needs)
            self._steps += self._steps_to_save(self._derivation, inputs)
            call = call._replace(program=self._derivation.recipe.program)
        self._executable: Executable = op.executable(call)
        # A reduction's backward pass has arithmetic of torch's in it, some of it in place.
        self._replays = not any(output.reduction for output in call.program.outputs)
        self._tapes: dict[Hashable, tape.Tape | None] = {}

    def _steps_to_save(
        self, derivation: Derivation, inputs: Sequence[Any]
    ) -> Iterator[tuple[int, Callable[[Any], Any]]]:
        """Saved in the op's form, as without a shortcut: a checkpoint may take the other path when it recomputes."""
        for index, (shape, *_) in enumerate(derivation.inputs):
            if not isinstance(inputs[index], Tensor):
                yield index, partial(as_tensor, "args")
            if derivation.kept[index] and (index in self._transposed or shape != self._shapes[index]):
                yield index, partial(self._viewed, index, shape=shape)

    def take(self, inputs: Sequence[Any]) -> Results:
        tensors = [*inputs]
        for index, step in self._steps:
            tensors[index] = step(tensors[index])
        results = ShortcutFunction.apply(self, tensors, *inputs) if self._derivation else self._executable(tensors)
        return unpack(in_shapes(results, self._result_shapes) if self._result_shapes else results)

    def forward(self, ctx: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert self._derivation
        return self._derivation.save(ctx, tensors, self._executable(tensors))

    def backward(self, saved: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> tape.Tensors:
        if not self._replays or torch.is_grad_enabled() or torch.compiler.is_compiling() or tuner.open_blocks:
            return self._gradients(saved, incoming)
        key, given = signature(None, saved + incoming)
        if known_tape := self._tapes.get(key):
            return known_tape.replay(given)
        if key is None or not all(map(torch_private.has_plain_keys, given)):
            return self._gradients(saved, incoming)
        gradients, self._tapes[key] = tape.record(lambda: self._gradients(saved, incoming), given)
        return gradients

    def _gradients(self, saved: tape.Tensors, incoming: tape.Tensors) -> tape.Tensors:
        assert self._derivation
        gradients = self._derivation.gradients(saved, incoming)
        return [self._viewed(index, gradients[index], shape) for index, shape in enumerate(self._shapes)]

    def _viewed(self, index: int, x: Tensor | None, shape: torch.Size) -> Tensor | None:
        """From the user's form to the op's, or back."""
        return reshaped(x.t() if x is not None and index in self._transposed else x, shape)


class ShortcutFunction(torch_private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, shortcut: Shortcut, tensors: Sequence[Tensor], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.shortcut = shortcut
        return shortcut.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.shortcut.backward(ctx.saved_tensors, gradients)


_known: dict[Hashable, Any] = {}
tuner.on_new_choice.append(_known.clear)


def signature(
    options: Hashable, values: tuple[Any, ...], epilogue: Any = None, out_dtype: Any = None
) -> tuple[Hashable, Any]:
    """The key of a call on `values`, and its tensors and numbers in a row. None where the call is not a plain one."""
    plain_options = (epilogue is None or type(epilogue) is Epilogue) and (
        out_dtype is None or type(out_dtype) is torch.dtype
    )
    if not (plain_options and torch_private.is_plain_eager()):
        return None, None
    key: list[Any] = [options, epilogue, out_dtype, records_gradients(), torch_private.tf32_is_allowed()]
    inputs: list[Any] = []
    try:
        _describe(values, key, inputs)
        if torch_private.any_autocast_is_enabled():
            key.append(autocast_type(inputs[0]))
    except (RuntimeError, TypeError, AttributeError, IndexError):  # the checks will say what is wrong, if anything is
        return None, None
    return tuple(key), inputs


def _describe(values: tuple[Any, ...], key: list[Any], inputs: list[Any], inner: bool = False) -> None:
    """Raises unless all are tensors with memory, numbers, None, or tuples of those."""
    for x in values:
        if x is None:
            key.append(None)
        elif type(x) in torch_private.PLAIN_TYPES and (address := x.data_ptr()) and not torch_private.is_zero_tensor(x):
            key += x.dtype, x.shape, x.stride(), address & 15, x.device, x.requires_grad, x.is_neg()
            inputs.append(x)
        elif type(x) in _NUMBERS and (type(x) is float or -(2**63) <= x < 2**63):
            key.append(type(x))
            inputs.append(x)
        elif type(x) is tuple and not inner:
            key.append(len(x))
            _describe(x, key, inputs, inner=True)
        else:
            raise TypeError


def find(key: Hashable) -> Any:
    return None if tuner.open_blocks else _known.get(key)


def keep(key: Hashable, found: _T) -> _T:
    """A shortcut, or for a call through the dispatcher, its executable."""
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    if key is not None:
        _known[key] = found
    return found


def run(lowered: Lowered, key: Hashable, inputs: Sequence[Any], transposes: bool = False) -> Results:
    """`lowered` is what the `inputs` came to, in their order. A plain call leaves a shortcut for the next."""
    if key is None or not torch_private.can_skip_dispatcher(x for x in inputs if isinstance(x, Tensor)):
        return unpack(lowered.run())
    return keep(key, Shortcut(lowered, inputs, transposes)).take(inputs)
