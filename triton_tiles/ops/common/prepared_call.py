"""A public function's call, planned once and then run on other tensors of the same description."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from . import checks
from .arguments import Results, as_tensor, draw_seed
from .autograd import Derivation, FusedFunction
from .call_builder import Viewed, ViewedCall, view_as
from .op import check_not_differentiated, needs_autograd


class PreparedCall:
    """A `ViewedCall`, planned and without its tensors.

    It does what `FusedOp.__call__` does, with the same derivation and autograd function. It only leaves out the views
    that nothing keeps, since a launch reads just their addresses.
    """

    def __init__(self, viewed: ViewedCall, inputs: Sequence[Any], out: Tensor | None = None) -> None:
        """`inputs` are the function's tensors and numbers in a row, and then the seed, if it draws one."""
        op, uncast, sources = viewed[:3]
        self._count, self._first_argument, self._read = len(inputs), len(inputs) - len(viewed.args), None
        if viewed.later:
            read = (self._first_argument + x.slot.position for x in viewed.later.staged.stages[0].sources)
            self._read = [*range(self._first_argument), *read]
            inputs = [inputs[index] for index in self._read]
        self._finished = None
        if viewed.later or viewed.result_shapes:
            self._finished = viewed._replace(call=None, inputs=(), args=()).finished  # type: ignore[arg-type]

        call, self._derivation = op.cast(uncast), None
        kept = [False] * len(inputs)
        if out is not None:
            check_not_differentiated([*uncast.tensors, *viewed.args, out])
            checks.check_no_self_overlap(out := viewed.view_of_out(out))
            self._out_shape = out.shape
        elif needs_autograd(uncast.tensors):
            self._derivation = Derivation(op, call, sources, is_cached=True)
            call, kept = call._replace(program=self._derivation.forward_program), self._derivation.keeps
        self._executable = op.executable(call, out)
        self._steps = [
            (index, step)
            for index, described in enumerate(zip(inputs, sources, uncast.tensors, call.tensors, kept, strict=True))
            for step in _steps(*described)
        ]

    def run(self, inputs: Sequence[Any], out: Tensor | None = None) -> Results:
        read: Any = inputs
        if self._read:
            if len(inputs) < self._count:
                inputs = [*inputs, draw_seed(self._executable.device)]
            read = [inputs[index] for index in self._read]
        tensors = read
        if self._steps:
            tensors = [*read]
            for index, step in self._steps:
                tensors[index] = step(tensors[index])
        if out is not None:
            return self._into(out, tensors, inputs)
        if self._derivation:
            results = FusedFunction.apply(self._derivation, self._executable, tensors, *read)
        else:
            results = self._executable(tensors)
        if self._finished:
            results = self._finished(results, inputs[self._first_argument :])
        return results[0] if len(results) == 1 else tuple(results)  # as `unpack`, without the call

    def _into(self, out: Tensor, tensors: Sequence[Tensor], inputs: Sequence[Any]) -> Results:
        torch.autograd.graph.increment_version(out)
        others = self._executable([*tensors, out])
        if self._finished:
            others = self._finished([out.view(self._out_shape), *others], inputs[self._first_argument :])[1:]
        return (out, *others) if others else out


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
