"""The way from a public function to its op: check, build and plan a call once, and from then on only launch it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...epilogues.decorator import Epilogue
from . import checks, launch_cache, torch_private
from .arguments import Argument, Results, unpack
from .call_builder import ViewedCall
from .prepared_call import PreparedCall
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
        self._op = define(schema, self._composite)

    def _composite(self, *given: Any) -> list[Tensor]:
        return self._build(*given).run()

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
        key, inputs = self._signature(tensors, options, epilogue, args, out_dtype)
        if prepared := launch_cache.find(key):
            return prepared.run(inputs)
        viewed = self._build(*self._check(*tensors, options, epilogue, args, out_dtype))
        if key is None or not _is_plain(viewed):
            return unpack(viewed.run())
        inputs = _with_seed(inputs, viewed)
        return launch_cache.keep(key, PreparedCall(viewed, inputs)).run(inputs)

    def _signature(
        self, tensors: tuple[Any, ...], options: Any, epilogue: Any, args: Any, out_dtype: Any
    ) -> tuple[Hashable, list[Any]]:
        if (
            (type(args) is tuple or type(args) is list)
            and (epilogue is None or type(epilogue) is Epilogue)
            and (out_dtype is None or type(out_dtype) is torch.dtype)
        ):
            purpose = self, self._options_key(options), epilogue and epilogue._state(), out_dtype
            return launch_cache.signature(purpose, (*tensors, *args) if args else tensors)
        return None, []


class OutEntryPoint(EntryPoint):
    """For a call with `out=`, which comes first in the `schema`. Its op returns the results after the first."""

    def _composite(self, out: Tensor, *given: Any) -> list[Tensor]:  # type: ignore[override]
        return self._build(*given).into(out)

    def run_into(
        self,
        out: Tensor,
        tensors: tuple[Any, ...],
        options: Any,
        epilogue: Epilogue | None,
        args: Sequence[Argument],
        out_dtype: torch.dtype | None,
    ) -> Results:
        checks.check_tensor("out", out)
        if is_compiling():
            return unpack([out, *self._op(out, *self._check(*tensors, options, epilogue, args, out_dtype))])
        key, inputs = self._signature((out, *tensors), options, epilogue, args, out_dtype)
        inputs = inputs[1:]
        # Which tensors share memory is not in the key.
        overlapping = [x for x in inputs if isinstance(x, Tensor) and checks.overlaps(out, x)]
        if not overlapping and (prepared := launch_cache.find(key)):
            return prepared.run(inputs, out)
        viewed = self._build(*self._check(*tensors, options, epilogue, args, out_dtype))
        if key is None or overlapping or not _is_plain(viewed, out):
            return unpack([out, *viewed.into(out)])
        inputs = _with_seed(inputs, viewed)
        return launch_cache.keep(key, PreparedCall(viewed, inputs, out)).run(inputs, out)


def _is_plain(viewed: ViewedCall, *others: Tensor) -> bool:
    return torch_private.can_skip_dispatcher([*(x.data for x in viewed.inputs), *viewed.args, *others])


def _with_seed(inputs: list[Any], viewed: ViewedCall) -> list[Any]:
    return [*inputs, viewed.args[-1]] if viewed.later and viewed.later.staged.draws else inputs
