"""Stand-ins for the symbolic sizes, and what a `forward` has asked about them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .graph import Misfit, Primes, SizeProduct
from .stand_ins import ARITHMETIC, COMPARISONS, CONVERSIONS, UNARY, refuse

_ONLY_PASS_IT = "Write -1 for it, or compute it in the block's caller: a length can only be multiplied and compared"


class Comparison(NamedTuple):
    """What the `forward` asked about sizes, and the answer that the graph relies on."""

    compare: Callable[[int, int], bool]
    left: SizeProduct
    right: SizeProduct
    answer: bool

    def holds(self, sizes: Sequence[int]) -> bool:
        return self.compare(self.left.evaluate(sizes), self.right.evaluate(sizes)) == self.answer


class SizeSum(NamedTuple):
    """A symbol that is the sum of other sizes, as the length of two joined sequences is."""

    symbol: int
    parts: tuple[SizeProduct, ...]

    def solve(self, sizes: dict[int, int]) -> bool:
        """Add the one symbol that `sizes` may lack, which is the sum or a part of it. Returns whether the sum holds."""
        known = [x for x in self.parts if all(symbol in sizes for symbol in x.symbols)]
        total = sum(x.evaluate(sizes) for x in known)
        if len(known) == len(self.parts):
            return sizes.setdefault(self.symbol, total) == total
        ((rest,),) = [x.symbols for x in self.parts if x not in known]
        sizes[rest] = sizes[self.symbol] - total
        return sizes[rest] > 0


class TracedSizes:
    """The symbols' `values` in the call that is traced."""

    def __init__(self, symbols: Primes, values: list[int]) -> None:
        self.symbols, self.values = symbols, values
        self.comparisons: list[Comparison] = []
        self.totals: list[SizeSum] = []

    def real(self, size: int) -> int:
        """What a fake tensor's size is in the call that is traced."""
        return self.symbols.monomial(size).evaluate(self.values)

    def total(self, parts: Sequence[int]) -> int:
        """The fake size that stands for their sum. A symbol of that value may be there, as a table's length."""
        if known := [x.symbol for x in self.totals if x.parts == self._sorted(parts)]:
            return self.symbols.primes[known[0]]
        value = sum(map(self.real, parts))
        symbol = self.values.index(value) if value in self.values else self._new_symbol(value)
        self.totals.append(SizeSum(symbol, self._sorted(parts)))
        return self.symbols.primes[symbol]

    def difference(self, total: int, part: int) -> int | None:
        """Its fake size. None unless it is positive, the total is a symbol, and the part is one or is fixed."""
        if (rest := self.other_parts(total, part)) is not None:
            return rest[0] if len(rest) == 1 else None
        primes, value = self.symbols.primes, self.real(total) - self.real(part)
        is_fixed = not self.symbols.monomial(part).symbols
        if total not in primes or not (is_fixed or part in primes) or value <= 0:
            return None
        rest_symbol = self._new_symbol(value)
        self.totals.append(SizeSum(primes.index(total), self._sorted([part, primes[rest_symbol]])))
        return primes[rest_symbol]

    def _new_symbol(self, value: int) -> int:
        self.values.append(value)
        self.symbols.extend_to(len(self.values))
        return len(self.values) - 1

    def _sorted(self, parts: Sequence[int]) -> tuple[SizeProduct, ...]:
        return tuple(map(self.symbols.monomial, sorted(parts)))

    def other_parts(self, total: int, part: int) -> list[int] | None:
        """What is left of a `total` without one of its parts, in fake sizes. None if they are not so related."""
        for symbol, parts in self.totals:
            sizes = [x.evaluate(self.symbols.primes) for x in parts]
            if self.symbols.primes[symbol] == total and part in sizes:
                sizes.remove(part)
                return sizes
        return None

    def size(self, value: int) -> "int | TracedSize":
        """A fake tensor's size as the `forward` gets it."""
        return TracedSize(value, self) if self.symbols.monomial(value).symbols else value

    def compare(self, compare: Callable[[int, int], bool], left: "int | TracedSize", right: Any) -> bool:
        if not isinstance(right, int):
            refuse("compares a size with what is no integer")
        monomial = self.symbols.monomial
        first, second = (monomial(x.value) if type(x) is TracedSize else SizeProduct(x, ()) for x in (left, right))  # type: ignore[arg-type]
        answer = compare(first.evaluate(self.values), second.evaluate(self.values))
        self.comparisons.append(Comparison(compare, first, second, answer))
        return answer


class TracedSize:
    """A symbolic size. It can be passed on, multiplied and compared.

    It only claims to be an `int`, because slices, floats and `math` would read a real one's value without asking.
    """

    __class__ = int  # type: ignore[assignment]

    def __init__(self, value: int, sizes: TracedSizes) -> None:
        self.value, self.sizes = value, sizes

    def __mul__(self, other: Any) -> "int | TracedSize":
        if not isinstance(other, int):
            _computes()
        return self.sizes.size(self.value * (other.value if type(other) is TracedSize else other))

    __rmul__ = __mul__

    def __add__(self, other: Any) -> "TracedSize":
        return self if type(other) is int and other == 0 else _computes()

    __radd__ = __add__

    def __floordiv__(self, other: Any) -> "int | TracedSize":
        """Of a size that is a multiple in every call, as a batch of heads is."""
        factor = self.sizes.symbols.monomial(self.value).factor
        is_exact = type(other) is int and other > 0 and factor % other == 0
        return self.sizes.size(self.value // other) if is_exact else _computes()

    def __sub__(self, other: Any) -> "int | TracedSize":
        if type(other) is int and other == 0:
            return self
        if type(other) is TracedSize and other.value == self.value:
            return 0
        rest = self.sizes.difference(self.value, other.value) if type(other) is TracedSize else None
        return _computes() if rest is None else self.sizes.size(rest)

    def __rsub__(self, other: Any) -> "_Remainder":
        is_not_positive = type(other) is int and self.sizes.compare(operator.ge, self, other)
        return _Remainder(other, self) if is_not_positive else _computes()

    def __bool__(self) -> bool:
        return self != 0


class _Remainder:
    """`total - size`, which is not positive and can only be compared, as in `max(0, total - size)`."""

    __class__ = int  # type: ignore[assignment]

    def __init__(self, total: int, size: TracedSize) -> None:
        self.total, self.size = total, size


def _computes(*_: Any) -> NoReturn:
    """Another guess may take the size for a fixed one."""
    refuse("computes with a size", _ONLY_PASS_IT, Misfit)


def _comparing(compare: Callable[[int, int], bool]) -> Callable[[TracedSize, Any], bool]:
    return lambda size, other: size.sizes.compare(compare, size, other)


def _comparing_remainder(compare: Callable[[int, int], bool]) -> Callable[[_Remainder, Any], bool]:
    return lambda rest, other: compare(rest.total - other, rest.size) if type(other) is int else _computes()  # type: ignore[arg-type]


for _name in COMPARISONS:
    setattr(_Remainder, f"__{_name}__", _comparing_remainder(getattr(operator, _name)))
    setattr(TracedSize, f"__{_name}__", _comparing(getattr(operator, _name)))
for _name in {*ARITHMETIC, *[f"r{x}" for x in ARITHMETIC], *UNARY, *CONVERSIONS}:
    setattr(_Remainder, f"__{_name}__", _computes)
    if f"__{_name}__" not in vars(TracedSize):
        setattr(TracedSize, f"__{_name}__", _computes)


class Shape(tuple[Any, ...]):
    """A `torch.Size` that can hold a `TracedSize`."""

    __class__ = torch.Size  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> "Shape":
        return Shape(tuple.__add__(self, other))

    def numel(self) -> Any:
        return math.prod(self)
