"""The stand-in for an argument that is a Python number, whose value is known only when the kernel runs."""

import operator
from collections.abc import Callable, Iterable
from functools import partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor

from .refusal import Refusal

# Python's operators, by their names in `operator`.
_BITWISE = ("and", "or", "xor")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", *_BITWISE)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY = ("neg", "pos", "abs", "invert")
ROUNDINGS = ("round", "ceil", "floor", "trunc")


class NeedsDouble(BaseException):
    """A float came as fp32, which serves most epilogues, but this one computes with it in double precision."""


class NumberStandIn:
    """It has Python's arithmetic and passes `isinstance` as a bool, an int or a float. torch sees a 0-d tensor."""

    def __init__(self, tensor: Tensor, accumulator_type: torch.dtype) -> None:
        self._tensor, self._accumulator_type = tensor, accumulator_type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self._tensor.is_floating_point() else bool if self._tensor.dtype == torch.bool else int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch's functions accept any object that has this method. `Spelling` replaces it before it is called."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        """A tensor's methods work too, as in `scale.sqrt()`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.beside([]), name)

    def beside(self, operands: Iterable[Any]) -> Tensor:
        """The 0-d tensor that promotes with these operands as the number would."""
        if not self._tensor.is_floating_point():
            return self._tensor
        types = {x.dtype if isinstance(x, Tensor) else x for x in operands if isinstance(x, Tensor | torch.dtype)}
        if torch.float64 in (types or {self._accumulator_type}):
            return self._exact(torch.float64)
        return self._tensor.to(torch.float32)

    def _exact(self, dtype: torch.dtype) -> Tensor:
        if self._tensor.dtype == torch.float32:
            raise NeedsDouble
        return self._tensor.to(dtype)

    def _combine(self, name: str, other: Any, reflected: bool) -> Any:
        function, order = getattr(operator, f"__{name}__"), -1 if reflected else 1
        if isinstance(other, Tensor):
            if name == "truediv" and not reflected:  # as `Tensor.__rtruediv__` has it
                return operator.mul(other.reciprocal(), self)
            return function(*(self.beside([other]), other)[::order])
        if not isinstance(other, int | float):
            return NotImplemented
        operands: tuple[Any, ...] = self, other
        left, right = operands[::order]
        may_be_fraction = name == "truediv" or (name == "pow" and (type(right) is NumberStandIn or right < 0))
        if may_be_fraction or isinstance(left, float) or isinstance(right, float):
            dtype = torch.float64
        else:
            dtype = (
                torch.bool if name in _BITWISE and isinstance(left, bool) and isinstance(right, bool) else torch.int64
            )
        left = left._exact(dtype) if type(left) is NumberStandIn else torch.scalar_tensor(left, dtype=dtype)
        right = right._exact(dtype) if type(right) is NumberStandIn else int(right) if dtype == torch.int64 else right
        return NumberStandIn(function(left, right), self._accumulator_type)

    def _apply(self, function: Callable[[Tensor], Tensor]) -> "NumberStandIn":
        operand = self._tensor.long() if self._tensor.dtype == torch.bool else self._tensor
        return NumberStandIn(function(operand), self._accumulator_type)

    def _whole(self, function: Callable[[Tensor], Tensor], digits: int | None = None) -> "NumberStandIn":
        if digits is not None:
            raise Refusal("cannot use `round` with digits on a number in `args`; round it outside")
        dtype = torch.float64 if self._tensor.is_floating_point() else torch.int64
        return NumberStandIn(function(self._exact(dtype)).long(), self._accumulator_type)

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__} argument>"


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(self: NumberStandIn) -> NoReturn:
        raise Refusal(f"cannot use `{name}`: it branches on a value or reads one; use torch.where or torch's functions")

    return refuse


for _name in (*ARITHMETIC, *COMPARISONS):
    setattr(NumberStandIn, f"__{_name}__", partialmethod(NumberStandIn._combine, _name, reflected=False))
for _name in ARITHMETIC:
    setattr(NumberStandIn, f"__r{_name}__", partialmethod(NumberStandIn._combine, _name, reflected=True))
for _name in UNARY:
    setattr(NumberStandIn, f"__{_name}__", partialmethod(NumberStandIn._apply, getattr(operator, _name)))
for _name in ROUNDINGS:
    setattr(NumberStandIn, f"__{_name}__", partialmethod(NumberStandIn._whole, getattr(torch, _name)))
for _name in ("__bool__", "__float__", "__int__", "__index__", "__hash__", "__str__"):
    setattr(NumberStandIn, _name, _refusing(_name))
