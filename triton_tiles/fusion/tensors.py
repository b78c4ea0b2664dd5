"""Stand-ins for the tensors that a traced call is given and computes. `real` gives their `TapeValue` on the tape."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from .stand_ins import ARITHMETIC, COMPARISONS, UNARY, StandIn, class_of, maker


class TracedTensor(StandIn):
    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return class_of(self)
        if not hasattr(Tensor, name) or name == "__dict__":
            return maker(self).own_attribute(self, name)
        if callable(getattr(Tensor, name)):
            return partial(maker(self).watcher.attribute(Tensor, name), self)
        return maker(self).call_torch(getattr, self, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    __hash__ = object.__hash__


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self, name)(*args)


_BINARY = [side + name for name in ARITHMETIC for side in ("", "r", "i")]
for _name in (*_BINARY, *COMPARISONS, *UNARY, "bool", "int", "float", "len", "getitem", "setitem"):
    if hasattr(Tensor, f"__{_name}__"):
        setattr(TracedTensor, f"__{_name}__", _operator(f"__{_name}__"))
