"""Records the ATen operations that run on stand-in tensors as the nodes of a program.

Stand-ins are tiny CPU tensors of ones. Each operation really runs on them, so torch itself decides types, broadcasts
and errors. A stand-in is known by its storage, which views and autograd's saved tensors share.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ir.primitives import DTYPES, REDUCTIONS, computed_in
from ..ir.program import Builder, Output
from .elementwise import record_elementwise
from .operations import CONSTANTS, COPIES, ELEMENTWISE, OPERATIONS, VIEWS
from .refusal import Refusal

_NAMESPACES = ("aten", "prims")
# The first mark, and the step to the next. A constant of the user's that equals a mark would be taken for it, so the
# digits are arbitrary. The floats pass as probabilities, and the integers are small enough to be tried as sizes.
_FLOAT_MARKS, _INTEGER_MARKS = (0.3719284650173921, 2**-40), (1_284_638, 1)


def _not_elementwise(name: str) -> Refusal:
    return Refusal(f"`{name}` is not elementwise, nor a slice or a reduction that the store stage has; do it outside")


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _squeezed(tensor: Tensor) -> tuple[int, ...]:
    """The shape without leading ones, which broadcasting ignores."""
    first = next((axis for axis, size in enumerate(tensor.shape) if size != 1), tensor.ndim)
    return tuple(tensor.shape[first:])


class ProgramRecorder(TorchDispatchMode):
    def __init__(self, inputs: Iterable[torch.dtype], rank: int) -> None:
        super().__init__()
        self.builder, self._rank = Builder(inputs), rank
        self._meanings: dict[int, int | Output] = {}
        self._stand_ins: list[Tensor] = []  # kept alive, so that no address is used twice
        self.read_only: set[int] = set()
        # torch turns a 0-d tensor into a number where it wants one (a slope, say). It gets a mark to be known by.
        self._marks: dict[float, Tensor] = {}
        self.unclaimed_marks: set[float] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # tracing has a thread of its own, and importing Dynamo would add seconds to a first call

    def bind(self, tensor: Tensor, meaning: int | Output) -> Tensor:
        self._meanings[storage_key(tensor)] = meaning
        self._stand_ins.append(tensor)
        return tensor

    def protect(self, tensor: Tensor) -> Tensor:
        self.read_only.add(storage_key(tensor))
        return tensor

    def meaning_of(self, tensor: Tensor) -> int | Output:
        if storage_key(tensor) not in self._meanings:
            raise Refusal("it uses a captured tensor; pass that tensor in `args`")
        return self._meanings[storage_key(tensor)]

    def value_of(self, tensor: Tensor) -> int:
        meaning = self.meaning_of(tensor)
        if isinstance(meaning, Output):
            raise Refusal("it uses a reduced value, which no single tile has; return it and finish outside")
        return meaning

    def stand_in(self, like: Tensor, meaning: int | Output) -> Tensor:
        if like.dtype not in DTYPES:
            raise Refusal(f"epilogues do not compute in {like.dtype}")
        return self.bind(torch.ones(like.shape, dtype=like.dtype), meaning)

    def elementwise(self, like: Tensor, args: Sequence[Any], compute: Callable[[Sequence[Any]], int]) -> Tensor:
        """The stand-in for the value that `compute` makes of `args`, element by element."""
        return self.stand_in(like, compute(args))

    def assign(self, target: Tensor, result: Tensor) -> Tensor:
        """From now on `target` holds `result`, which has its shape."""
        return self.bind(target, self.builder.cast(self.value_of(result), target.dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        # Inside a decomposition, torch no longer takes its own composite operations apart first.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        args = tuple(map(self._claim, args))
        kwargs = {key: self._claim(value) for key, value in (kwargs or {}).items()}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if name == "lift_fresh":
            return self._literal(args[0])
        for tensor in tensors:
            self.meaning_of(tensor) if name in COPIES | {"alias"} else self.value_of(tensor)
        if "out" in kwargs or kwargs.get("device") not in (None, torch.device("cpu")):
            raise Refusal("an epilogue cannot choose a device or an `out`")
        return self._operation(name, func, args, kwargs)

    def _literal(self, x: Tensor) -> Tensor:
        """What `torch.tensor` made of Python's numbers."""
        if x.numel() != 1:
            raise Refusal("it uses a captured tensor; pass that tensor in `args`")
        return self.bind(x, self.builder.const(x.item(), x.dtype))

    def _operation(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name.endswith("_") and not name.endswith("__") and torch.Tag.nondeterministic_seeded not in func.tags:
            return self._in_place(name.removesuffix("_"), args, kwargs)
        if name == "_local_scalar_dense":
            return self._mark(args[0])
        if name in ELEMENTWISE and func.namespace in _NAMESPACES:
            return record_elementwise(self, name, func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Refusal("it is random, and not dropout; draw the numbers outside and pass them in `args`")
        if name in OPERATIONS and func.namespace in _NAMESPACES:
            return self._record(name, func, args, kwargs)
        if torch.Tag.pointwise in func.tags or func.namespace != "aten":
            raise Refusal(f"the store stage has no `{name}`")
        raise _not_elementwise(name)

    def _record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A reduction, a copy, a view or a constant."""
        builder = self.builder
        if name in REDUCTIONS or (name in ("max", "min") and len(args) == 1):
            result = func(*args, **kwargs)
            return self.stand_in(result, self._reduction(name, args, kwargs, result))
        if name in COPIES:
            result, meaning = func(*args, **kwargs), self.meaning_of(args[0])
            if isinstance(meaning, Output):
                if meaning.dtype != args[0].dtype or computed_in(args[0].dtype) != args[0].dtype:
                    self.value_of(args[0])
                return self.stand_in(result, meaning._replace(dtype=result.dtype))
            return self.stand_in(result, builder.cast(meaning, result.dtype))
        if name in VIEWS:
            result = func(*args, **kwargs)
            if name == "expand" or (_squeezed(result) == _squeezed(args[0]) and result.dtype == args[0].dtype):
                return result
        elif name in CONSTANTS:
            result = func(*map(self.unmarked, args), **kwargs)
            if name.endswith("_like") or result.numel() == 1:
                value = args[-1] if CONSTANTS[name] is None else CONSTANTS[name]
                return self.stand_in(result, self._filling(value, result.dtype))
        raise _not_elementwise(name)

    def _filling(self, value: Any, dtype: torch.dtype) -> int:
        """A constant, or a number that is known only at run time."""
        builder = self.builder
        return builder.cast(self.value_of(value), dtype) if isinstance(value, Tensor) else builder.const(value, dtype)

    def _terms(self, x: Tensor, dtype: torch.dtype | None, result: Tensor) -> int:
        """`x` in the type that its reduction to `result` is carried out in."""
        value = self.builder.cast(self.value_of(x), dtype or x.dtype)
        return self.builder.cast(value, computed_in(result.dtype) if result.is_floating_point() else torch.int64)

    def _reduction(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Output:
        x, *rest = args
        if x.shape != (2,) * self._rank:
            raise Refusal("it reduces a value that is smaller than the op's result; do that outside")
        if name == "mean" and x.requires_grad:  # its gradient would divide by the stand-in's size
            raise Refusal("its gradient depends on the shape; use sum")
        axes = {axis % x.ndim - x.ndim for axis in (rest[0] if rest and rest[0] else range(x.ndim))} if x.ndim else ()
        value = self._terms(x, kwargs.get("dtype"), result)
        reduction = {"max": "amax", "min": "amin"}.get(name, name)
        return Output(value, result.dtype, reduction, tuple(sorted(axes)), result.ndim == x.ndim)

    def _in_place(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        target = args[0]
        if storage_key(target) in self.read_only:
            raise Refusal("it changes an argument or a detached value in place")
        if name == "detach":
            return target  # `Spelling` records it
        if not hasattr(torch.ops.aten, name):
            raise Refusal(f"`{name}_` is not elementwise")
        with self:
            result = getattr(torch.ops.aten, name)(*args, **kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise Refusal("its result does not fit the value that it changes in place")
        return self.assign(target, result)

    def _mark(self, tensor: Tensor) -> float:
        first, step = _FLOAT_MARKS if tensor.is_floating_point() else _INTEGER_MARKS
        mark = first + step * len(self._marks)
        # A copy, as the tensor may be an operand too.
        self._marks[mark] = self.elementwise(tensor, [tensor], lambda operands: self.value_of(operands[0]))
        self.unclaimed_marks.add(mark)
        return mark

    def _claim(self, argument: Any) -> Any:
        if type(argument) in (int, float) and argument in self._marks:
            self.unclaimed_marks.discard(argument)
            return self._marks[argument]
        return argument

    def unmarked(self, argument: Any) -> Any:
        """A number in place of a tensor that torch turned into one, so that the operation can run."""
        if any(argument is tensor for tensor in self._marks.values()):
            return 1.0 if argument.is_floating_point() else True if argument.dtype == torch.bool else 1
        return argument
