"""The way from a public function to its op: check, build and plan a call once, and from then on only launch it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...epilogues.decorator import Epilogue
from . import launch_cache, torch_private
from .arguments import Argument, Results, as_tensor, unpack
from .autograd import Derivation, FusedFunction
from .call_builder import Viewed, ViewedCall, in_shapes, view_as
from .op import needs_autograd
from .registration import define


class EntryPoint:
    """A public function's two steps, and the composite op between them, which is what an exported model stores.

    `check(*tensors, options, epilogue, args, out_dtype)` refuses bad input and returns the arguments of the `schema`.
    torch.compile traces it. `build` takes those and returns the call, whose inputs must be in the order of `tensors`
    and then `args`. `options_key` turns the function's other arguments into a part of the launch cache's key.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., tuple[Any, ...]],
        build: Callable[..., ViewedCall],
        options_key: Callable[[Any], Hashable] = repr,  # a list has no hash, and 1.0 has that of 1
    ) -> None:
        self._check, self._build, self._options_key = check, build, options_key
        self._op = define(schema, lambda *given: build(*given).run())

    def run(
        self,
        tensors: tuple[Any, ...],
        options: Any,
        epilogue: Epilogue | None,
        args: Sequence[Argument],
        out_dtype: torch.dtype | None,
    ) -> Results:
        if is_compiling():
            return unpack(self._op(*self._check(*tensors, options, epilogue, args, out_dtype)))
        key = None
        if (
            (type(args) is tuple or type(args) is list)
            and (epilogue is None or type(epilogue) is Epilogue)
            and (out_dtype is None or type(out_dtype) is torch.dtype)
        ):
            purpose = self, self._options_key(options), epilogue and epilogue._state(), out_dtype
            key, inputs = launch_cache.signature(purpose, (*tensors, *args) if args else tensors)
            if prepared := launch_cache.find(key):
                return prepared.run(inputs)

        viewed = self._build(*self._check(*tensors, options, epilogue, args, out_dtype))
        if key is None or not torch_private.can_skip_dispatcher(x.data for x in viewed.inputs):
            return unpack(viewed.run())
        return launch_cache.keep(key, PreparedCall(viewed, inputs)).run(inputs)


class PreparedCall:
    """A `ViewedCall`, planned and without its tensors.

    It does what `FusedOp.__call__` does, with the same derivation and autograd function. It only leaves out the views
    that nothing keeps, since a launch reads just their addresses.
    """

    def __init__(self, viewed: ViewedCall, inputs: Sequence[Any]) -> None:
        op, uncast, sources, self._result_shapes = viewed
        call, self._derivation = op.cast(uncast), None
        kept = [False] * len(inputs)
        if needs_autograd(uncast.tensors):
            self._derivation = Derivation(op, call, sources, is_cached=True)
            call, kept = call._replace(program=self._derivation.forward_program), self._derivation.keeps
        self._executable = op.executable(call)
        self._steps = [
            (index, step)
            for index, described in enumerate(zip(inputs, sources, uncast.tensors, call.tensors, kept, strict=True))
            for step in _steps(*described)
        ]

    def run(self, inputs: Sequence[Any]) -> Results:
        tensors: Any = inputs
        if self._steps:
            tensors = [*inputs]
            for index, step in self._steps:
                tensors[index] = step(tensors[index])
        if self._derivation:
            results = FusedFunction.apply(self._derivation, self._executable, tensors, *inputs)
        else:
            results = self._executable(tensors)
        if self._result_shapes:
            results = in_shapes(results, self._result_shapes)
        return results[0] if len(results) == 1 else tuple(results)  # as `unpack`, without the call


def _steps(given: Any, source: Viewed, view: Tensor, cast: Tensor, is_kept: bool) -> list[Callable[[Any], Tensor]]:
    """What must be done to an input like `given`, which was made into `source`, then `view`, and then `cast`.

    A kept tensor is saved in the op's form, since a checkpoint may recompute it through the dispatcher.
    """
    steps: list[Callable[[Any], Tensor]] = []
    if isinstance(given, Tensor):
        assert given is source.data, "the call's inputs are not in the order of the function's"
    elif is_kept:
        steps.append(partial(as_tensor, "args"))
    # A cast chooses its own strides, which can depend on the view unless the tensor is dense.
    reorders = cast.stride() != view.stride()
    moves = view.data_ptr() != source.data.data_ptr() or reorders or (cast is not view and not given.is_contiguous())
    if view is not source.data and (is_kept or moves):
        steps.append(partial(view_as, shape=source.shape, transposed=source.transposed))
    if reorders:
        steps.append(partial(_cast_strided, tuple(cast.shape), cast.stride(), cast.dtype))
    elif cast is not view:
        steps.append(methodcaller("to", dtype=cast.dtype))
    return steps


def _cast_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.new_empty_strided(shape, strides, dtype=dtype).copy_(x)
