"""What a traced `forward` gets in place of objects. A stand-in refuses whatever it has not been taught to answer."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from ..epilogues.tracing import python_numbers
from ..epilogues.tracing.python_numbers import COMPARISONS, UNARY
from .graph import SetsState, Untraceable
from .reasons import MOVE_IT, explained

refusals: ContextVar[list[Untraceable]] = ContextVar("refusals")  # of this trace, as its `forward` may catch them

ARITHMETIC = (*python_numbers.ARITHMETIC, "matmul")
CONVERSIONS = ("bool", "int", "float", "index", *python_numbers.ROUNDINGS, "hash", "str", "repr", "format")
CONTAINER_METHODS = ("len", "iter", "reversed", "contains", "getitem", "setitem", "delitem")


def refuse(reason: str, advice: str = MOVE_IT, kind: type[Untraceable] = Untraceable) -> NoReturn:
    raise noted(kind(explained(f"its forward {reason}", advice)))


def noted(refusal: Untraceable) -> Untraceable:
    refusals.get([]).append(refusal)
    return refusal


class StandIn:
    """Shows none of its own attributes. `real` and `maker` give what it was made with."""

    def __init__(self, maker: Any, value: Any, kind: type) -> None:
        object.__setattr__(self, "parts", (maker, value, kind))

    def __getattribute__(self, name: str) -> Any:
        look_into(self)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"sets the attribute {name}", "Return the value, or set it in the block's caller", SetsState)


def maker(stand_in: StandIn) -> Any:
    return object.__getattribute__(stand_in, "parts")[0]


def real(x: Any) -> Any:
    return object.__getattribute__(x, "parts")[1] if issubclass(type(x), StandIn) else x


def class_of(x: Any) -> type:
    """The class that it claims to have."""
    return object.__getattribute__(x, "parts")[2] if issubclass(type(x), StandIn) else x.__class__


def look_into(x: Any, *_: Any, **__: Any) -> NoReturn:
    refuse(f"looks into a {class_of(x).__name__}", "Pass the block what it needs of that, as tensors or constants")


for _name in (*ARITHMETIC, *[f"r{x}" for x in ARITHMETIC], *COMPARISONS, *UNARY, *CONVERSIONS, *CONTAINER_METHODS):
    setattr(StandIn, f"__{_name}__", look_into)
for _name in ("call", "delattr", "enter", "exit", "next"):
    setattr(StandIn, f"__{_name}__", look_into)


class Watched(StandIn):
    """An object from outside the call. What its class does in Python is traced too, and each read becomes a guard."""

    def __getattribute__(self, name: str) -> Any:
        return maker(self).attribute(real(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return maker(self).call(real(self), *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return maker(self).special(real(self), "__iter__")

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice and class_of(self).__name__ == "ModuleList":  # its own would make a module
            return [*self][index]
        return maker(self).special(real(self), "__getitem__", index)

    def __contains__(self, item: Any) -> bool:
        if class_of(self) in (set, frozenset):
            return maker(self).conditions.contains(real(self), real(item) if type(item) is Watched else item)
        return maker(self).special(real(self), "__contains__", item)

    def __len__(self) -> int:
        return maker(self).special(real(self), "__len__")

    def __bool__(self) -> bool:
        if hasattr(class_of(self), "__bool__"):
            return maker(self).special(real(self), "__bool__")
        return not hasattr(class_of(self), "__len__") or len(self) > 0

    def __eq__(self, other: object) -> bool:
        if class_of(self).__eq__ is not object.__eq__ or type(other) is not Watched:
            return self is other or refuse(f"compares a {class_of(self).__name__}")
        return self is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = object.__hash__
