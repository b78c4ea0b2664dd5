"""Symbolic sizes, with which one plan serves a range of batch sizes and sequence lengths.

Planning is ordinary integer code. Given a `Size` in place of an int, it runs as it would for the call at hand, and
leaves behind the arithmetic that it did and the answers that it relied on. The plan then holds for any other call for
which that arithmetic gives the same answers. Whatever needs a real int gets one, which is one more such answer.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_Operation = Callable[[int, int], int]


class Monomial(NamedTuple):
    """`factor * batch**batch_power * length**length_power`."""

    factor: int
    batch_power: int = 0
    length_power: int = 0

    def at(self, batch: int, length: int) -> int:
        return self.factor * batch**self.batch_power * length**self.length_power


class Symbols:
    """The batch size and the length of one call, and all that has been computed from them.

    `most_tokens` bounds their product in the calls that the plan is for.
    """

    def __init__(self, batch: int, length: int, most_tokens: int) -> None:
        self.batch, self.length, self.most_tokens = batch, length, most_tokens
        self._nodes: dict[Monomial | tuple[_Operation, int, int], int] = {}  # numbered in the order of their making
        self._guards: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def size(self, monomial: Monomial) -> Any:
        if not (monomial.factor and (monomial.batch_power or monomial.length_power)):
            return monomial.factor
        value, longest = monomial.at(self.batch, self.length), monomial.at(1, self.most_tokens)
        return Size(self, self.node(monomial), value, longest, abs(monomial.factor), monomial)

    def node(self, definition: Any) -> int:
        return self._nodes.setdefault(definition, len(self._nodes))

    def guard(self, node: int, answer: Any) -> Any:
        """Hold the plan to calls in which the node has this value."""
        self._guards[node] = answer
        return answer

    def evaluate(self, batch: int, length: int) -> list[int] | None:
        """Each node's value in another call, or None if the plan does not hold for it."""
        values: list[int] = []
        for node, definition in enumerate(tuple(self._nodes)):
            if isinstance(definition, Monomial):
                value = definition.at(batch, length)
            else:
                operation, left, right = definition
                value = operation(values[left], values[right])
            if self._guards.get(node, value) != value:
                return None
            values.append(value)
        return values


class Size:
    """An int that depends on the symbols. It is no subclass of `int`, whose value C code would read unnoticed."""

    __slots__ = ("longest", "monomial", "multiple_of", "node", "symbols", "value")

    def __init__(
        self, symbols: Symbols, node: int, value: int, longest: int, multiple_of: int, monomial: Monomial | None = None
    ) -> None:
        self.symbols, self.node, self.value, self.longest = symbols, node, value, longest
        self.multiple_of, self.monomial = multiple_of, monomial

    def __index__(self) -> int:
        return self.symbols.guard(self.node, self.value)

    def __float__(self) -> float:
        return float(self.__index__())

    def __truediv__(self, other: Any) -> float:
        return float(self) / other

    def __rtruediv__(self, other: Any) -> float:
        return other / float(self)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self  # type: ignore[operator]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _divide(self, other), _remainder(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return _divide(other, self), _remainder(other, self)

    def bit_length(self) -> int:
        return _answer(_bit_length, self, 0)

    def __hash__(self) -> int:
        """Not the value's, so that no cache takes a symbolic job for a plain one."""
        return hash((id(self.symbols), self.node))

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return repr(self.value)


def _bit_length(size: int, _: int) -> int:
    return size.bit_length()


def _symbols_of(left: Any, right: Any) -> Symbols:
    return (left if type(left) is Size else right).symbols


def _as_size(x: Any, symbols: Symbols) -> Size:
    if type(x) is Size:
        return x
    return Size(symbols, symbols.node(constant := Monomial(int(x))), x, x, abs(x), constant)


def _computed(operation: _Operation, left: Any, right: Any, multiple_of: int = 1) -> Size:
    symbols = _symbols_of(left, right)
    left, right = _as_size(left, symbols), _as_size(right, symbols)
    node, value = symbols.node((operation, left.node, right.node)), operation(left.value, right.value)
    divides_by_zero = operation in (operator.floordiv, operator.mod) and not right.longest
    return Size(symbols, node, value, value if divides_by_zero else operation(left.longest, right.longest), multiple_of)


def _answer(question: _Operation, left: Any, right: Any) -> Any:
    answer = _computed(question, left, right)
    return answer.symbols.guard(answer.node, answer.value)


def _monomials(left: Any, right: Any) -> tuple[Monomial, Monomial] | None:
    first, second = (x.monomial if type(x) is Size else Monomial(int(x)) for x in (left, right))
    return (first, second) if first and second else None


def _multiple_of(x: Any) -> int:
    return x.multiple_of if type(x) is Size else abs(x)


def _is(x: Any, constant: int) -> bool:
    return type(x) is not Size and x == constant


def _add(left: Any, right: Any) -> Any:
    if _is(left, 0) or _is(right, 0):
        return right if _is(left, 0) else left
    if (pair := _monomials(left, right)) and pair[0][1:] == pair[1][1:]:
        return _symbols_of(left, right).size(pair[0]._replace(factor=pair[0].factor + pair[1].factor))
    return _computed(operator.add, left, right, gcd(left, right))


def _subtract(left: Any, right: Any) -> Any:
    return _add(left, -right)


def _multiply(left: Any, right: Any) -> Any:
    if _is(left, 1) or _is(right, 1):
        return right if _is(left, 1) else left
    if _is(left, 0) or _is(right, 0):
        return 0
    if pair := _monomials(left, right):
        (factor, *powers), (other_factor, *others) = pair
        return _symbols_of(left, right).size(Monomial(factor * other_factor, *map(operator.add, powers, others)))
    return _computed(operator.mul, left, right, _multiple_of(left) * _multiple_of(right))


def _exact_quotient(left: Any, right: Any) -> Monomial | None:
    if not right:  # a guard, which comes before the division in every later call too
        raise ZeroDivisionError("integer division or modulo by zero")
    if not (pair := _monomials(left, right)):
        return None
    (factor, *powers), (divisor, *others) = pair
    quotient = Monomial(factor // divisor, *map(operator.sub, powers, others))
    return quotient if factor % divisor == 0 and min(quotient[1:]) >= 0 else None


def _divide(left: Any, right: Any) -> Any:
    if _is(right, 1):
        return left
    if quotient := _exact_quotient(left, right):
        return _symbols_of(left, right).size(quotient)
    is_exact = type(right) is not Size and _multiple_of(left) % right == 0
    return _computed(operator.floordiv, left, right, _multiple_of(left) // abs(right) if is_exact else 1)


def _remainder(left: Any, right: Any) -> Any:
    if _exact_quotient(left, right) or (type(right) is not Size and _multiple_of(left) % right == 0):
        return 0
    return _computed(operator.mod, left, right, gcd(left, right))


def _arithmetic(function: Callable[[Any, Any], Any], name: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, float):
            return getattr(float(self), name)(other)
        if not isinstance(other, int | Size):
            return NotImplemented
        return function(other, self) if is_reflected else function(self, other)

    return method


def _comparison(compare: _Operation) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, float):
            return compare(float(self), other)  # type: ignore[arg-type]
        if not (isinstance(other, int) or (type(other) is Size and other.symbols is self.symbols)):
            return NotImplemented
        return compare(0, 0) if type(other) is Size and other.node == self.node else _answer(compare, self, other)

    return method


_ARITHMETIC = {"add": _add, "sub": _subtract, "mul": _multiply, "floordiv": _divide, "mod": _remainder}
for _name, _function in _ARITHMETIC.items():
    setattr(Size, f"__{_name}__", _arithmetic(_function, f"__{_name}__", is_reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(_function, f"__r{_name}__", is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))


def gcd(*sizes: Any) -> int:
    """The greatest number that is sure to divide all of them, whatever the symbols are."""
    return math.gcd(*map(_multiple_of, sizes))


def least(left: Any, right: Any) -> Any:
    """`min`, which does not hold the plan to the one that is less now."""
    if type(left) is not Size and type(right) is not Size:
        return min(left, right)
    return _computed(min, left, right, gcd(left, right))


def greatest(left: Any, right: Any) -> Any:
    """`max`, in the same way."""
    return -least(-left, -right)


def at_longest(tree: Any) -> Any:
    """With each size as it is at the most tokens. Choices made from that are the same for all calls that it bounds."""
    return _with_sizes(operator.attrgetter("longest"), tree)


def evaluated(tree: Any, values: Sequence[int]) -> Any:
    """With each size as it is in the call that has these `values`."""
    return _with_sizes(lambda size: values[size.node], tree)


def _with_sizes(value_of: Callable[[Size], int], tree: Any) -> Any:
    if type(tree) is Size:
        return value_of(tree)
    if isinstance(tree, tuple):
        branches = [x if type(x) is int else _with_sizes(value_of, x) for x in tree]
        return tree._make(branches) if hasattr(tree, "_make") else tuple(branches)
    if type(tree).__module__ == f"{__package__}.plan" and dataclasses.is_dataclass(tree):
        return type(tree)(*_with_sizes(value_of, tuple(vars(tree).values())))  # type: ignore[misc, operator]
    return tree


def growing_axis(shape: Sequence[Any]) -> int | None:
    """The last whose size is a multiple of the symbols, if any. One that is rounded up from them is not."""
    return max((axis for axis, x in enumerate(shape) if type(x) is Size and x.monomial is not None), default=None)
