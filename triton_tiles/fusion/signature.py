"""What a trace may assume about a call's arguments. One trace serves all calls that differ only in leading sizes."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from enum import EnumType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.common.torch_private import PLAIN_TYPES, any_autocast_is_enabled
from .graph import SizeProduct
from .guards import first_places
from .sizes import Comparison, SizeSum

# Of a call's tensors. In symbolic ones, `~i` is the symbolic size i, and a `SizeProduct` is a multiple of one.
Shapes = tuple[tuple[Any, ...], ...]

_CONSTANTS = frozenset({type(None), bool, str, torch.dtype, torch.device})


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any], Shapes]:
    """The call's signature, which is all but its shapes; its values that are not constants; and those shapes."""
    values: list[Any] = []
    shapes: list[tuple[int, ...]] = []
    given = described((*args, *kwargs.values()), values, shapes)
    ties = len(set(map(id, values))) < len(values) and tuple(first_places(values))
    autocast = any_autocast_is_enabled() and (_autocast_type("cuda"), _autocast_type("cpu"))
    return (given, ties, autocast, torch.is_grad_enabled(), torch.get_default_dtype(), *kwargs), values, tuple(shapes)


def described(given: tuple[Any, ...], values: list[Any], shapes: list[tuple[int, ...]]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for x in given:
        if (kind := type(x)) in _CONSTANTS:
            parts.append(x)
        elif kind in PLAIN_TYPES and x.layout is torch.strided and not x.is_nested:
            parts += kind, x.dtype, x.device
            values.append(x)
            shapes.append(x.shape)
        elif kind is tuple:
            parts.append(described(x, values, shapes))
        elif type(kind) is EnumType:
            parts += kind, x
        else:
            parts += object, kind
            values.append(x)
    return tuple(parts)


class Read(NamedTuple):
    """What a `forward` reads out of the call's value at `place`, and how that was `described`."""

    place: int
    getter: Callable[[Any], Any]
    described: tuple[Any, ...]


class Reads(NamedTuple):
    """The `ties` are the `first_places` of all values."""

    reads: Sequence[Read]
    ties: list[int]

    def again(self, values: list[Any], shapes: Shapes) -> tuple[list[Any], Shapes] | None:
        """A call's values and shapes with those that are read out of them, or None if these are of another kind."""
        values, more = [*values], [*shapes]
        for place, getter, expected in self.reads:
            try:
                if described((getter(values[place]),), values, more) != expected:
                    return None
            except (LookupError, AttributeError):
                return None
        return (values, tuple(more)) if first_places(values) == self.ties else None


def _autocast_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def with_values(argument: Any, values: Iterator[Any]) -> Any:
    """The argument with others in place of the values that `describe_call` finds in it."""
    if type(argument) is tuple:
        return tuple(with_values(x, values) for x in argument)
    return argument if type(argument) in _CONSTANTS or type(type(argument)) is EnumType else next(values)


class Guess(NamedTuple):
    """Which axes are fixed. Only a trace shows whether a last axis is a mask's length or a rotary table's width."""

    fixes_tables: bool = False
    fixes_ones: bool = False  # which may broadcast, or be the length of one token
    fixes_few: bool = False  # the short axes of other tensors than the first, as of a patch's two coordinates
    fixes_streams: bool = False  # of a first tensor that is (batch, tokens, a few residual streams, features)
    fixes_heads: bool = False  # of keys and values from earlier calls
    fixes_stacks: bool = False  # of a first tensor that is (a few residual streams, batch, tokens, features)
    fixes_coordinates: bool = False  # of positions that are (a few coordinates, batch, tokens)
    has_biases: bool = False  # that are (heads, 1, keys), as ALiBi's
    has_biases_by_sample: bool = False  # that are (batch * heads, 1, keys)
    has_masks: bool = False  # of floats with two or three axes, such as (queries, keys) or (batch, keys)


GUESSES = (
    Guess(),
    Guess(fixes_tables=True),
    Guess(fixes_tables=True, fixes_ones=True),
    Guess(fixes_tables=True, fixes_coordinates=True),
    Guess(fixes_tables=True, fixes_few=True),
    Guess(fixes_streams=True),
    Guess(fixes_tables=True, fixes_streams=True),
    Guess(fixes_tables=True, fixes_heads=True),
    Guess(fixes_tables=True, fixes_stacks=True),
    Guess(has_biases=True),
    Guess(has_biases_by_sample=True),
    Guess(fixes_tables=True, has_masks=True),
)
_FEW = 9


def symbolic_shapes(
    tensors: Sequence[Tensor], takes_images: bool, widths: Collection[int], guess: Guess
) -> tuple[Shapes, list[int]]:
    """The shapes, and the symbols' values. The first tensor is the block's input, whose features are fixed."""
    first = tensors[0].shape
    features = 1 if takes_images and len(first) == 4 else len(first) - 1
    has_streams = guess.fixes_streams and len(first) == 4 and not takes_images and first[2] <= _FEW
    axes = [0, 1] if has_streams else [axis for axis in range(len(first)) if axis != features]
    if guess.fixes_stacks and len(first) == 4 and not takes_images and first[0] <= _FEW:
        axes = [1, 2]
    sizes = [first[axis] for axis in axes]
    leading = tuple(~axes.index(axis) if axis in axes else size for axis, size in enumerate(first))
    tokens = sizes[-1] if has_streams else first[-2]

    def symbolic(x: Tensor) -> tuple[Any, ...]:
        is_table = guess.fixes_tables and _may_be_a_table(x, tokens, first[features])
        has_features = is_table or (x.is_floating_point() and x.ndim in (2, 3))
        most_fixed = _FEW if guess.fixes_few else 0
        if x.shape == first:
            return leading
        if guess.fixes_coordinates and len(first) == 3 and x.shape[1:] in (first[:-1], (1, tokens)) and len(x) <= _FEW:
            return len(x), ~0 if x.shape[1] == sizes[0] else 1, ~1
        if (guess.has_biases or guess.has_biases_by_sample) and has_features and x.ndim == 3 and x.shape[1] == 1:
            is_by_sample = guess.has_biases_by_sample and len(x) % sizes[0] == 0
            keys = _symbol_of(x.shape[2], sizes)
            return SizeProduct(len(x) // sizes[0], (0,)) if is_by_sample else len(x), 1, keys
        if guess.has_masks and x.ndim in (2, 3) and any(y.shape[-2:-1] == x.shape[-1:] for y in tensors):
            return _shape_of_a_mask(x, sizes, tokens)
        heads = axis_of_heads(x, widths) if guess.fixes_heads else None
        return symbolic_shape(x, sizes, has_features or heads is not None, guess.fixes_ones, most_fixed, heads)

    return tuple(map(symbolic, tensors)), sizes


def _may_be_a_table(x: Tensor, tokens: int, features: int) -> bool:
    """Not a mask, whose last size changes from call to call."""
    if x.ndim < 2 or not (x.is_floating_point() or x.is_complex()) or not x.numel():
        return False
    is_like_a_mask = x.shape[-1] == tokens and x.shape[-2] in (1, tokens) and tokens not in x.shape[1:-2]
    return features % x.shape[-1] == 0 and not is_like_a_mask


def _shape_of_a_mask(x: Tensor, sizes: list[int], tokens: int) -> tuple[int, ...]:
    """Before the keys may come the queries and the batch. Any other axis is fixed, as that of the heads."""
    *leading, keys = x.shape
    if leading[-1] == tokens:
        leading[-1] = _symbol_of(tokens, sizes)
    if leading[0] == sizes[0]:
        leading[0] = ~0
    return *leading, _symbol_of(keys, sizes)


def axis_of_heads(x: Tensor, widths: Collection[int]) -> int | None:
    """Of what may be keys or values, whose heads together are as wide as a weight, or else as a part of one."""
    if x.ndim != 4 or not x.is_floating_point() or not x.numel():
        return None
    spans = {axis: x.shape[axis] * x.shape[-1] for axis in (1, 2)}
    exact = [axis for axis, span in spans.items() if span in widths]
    parts = [axis for axis, span in spans.items() if any(width % span == 0 for width in widths)]
    return next(iter(exact or parts), None)


def symbolic_shape(
    x: Tensor, sizes: list[int], has_features: bool, fixes_ones: bool, most_fixed: int = 0, heads: int | None = None
) -> tuple[int, ...]:
    """An axis shares the symbol of an equal size, or gets a new one. Features, `heads` and broadcast axes stay."""
    shape = list(x.shape)
    for axis in range(x.ndim - has_features):
        if axis == heads or (fixes_ones and shape[axis] == 1):
            continue
        if axis < len(sizes) and shape[axis] == sizes[axis]:
            shape[axis] = ~axis
        elif shape[axis] > max(most_fixed, 1):
            shape[axis] = _symbol_of(shape[axis], sizes)
    return tuple(shape)


def _symbol_of(size: int, sizes: list[int]) -> int:
    """The last one of that value, or a new one."""
    if size not in sizes:
        sizes.append(size)
    return sizes[::-1].index(size) - len(sizes)


def fixed_sizes(shapes: Shapes) -> set[int]:
    """Those of symbolic shapes, with the factors of any multiples."""
    sizes = {x.factor if type(x) is SizeProduct else x for shape in shapes for x in shape}
    return {size for size in sizes if size > 0}


def fake_size(size: Any, primes: Sequence[int]) -> int:
    """What an axis of a symbolic shape has in a fake tensor."""
    if type(size) is SizeProduct:
        return size.evaluate(primes)
    return size if size >= 0 else primes[~size]


@functools.lru_cache(256)
def size_finder(
    symbolic: Shapes, comparisons: tuple[Comparison, ...], totals: tuple[SizeSum, ...]
) -> Callable[[Shapes], Sequence[int] | None]:
    """From a call's shapes to the symbols' values, or None if they do not fit. Layers share one, and its cache."""

    @functools.lru_cache(256)
    def find(shapes: Shapes) -> Sequence[int] | None:
        if [*map(len, shapes)] != [*map(len, symbolic)]:
            return None
        found: dict[int, int] = {}
        for pattern, shape in zip(symbolic, shapes, strict=True):
            for wanted, size in zip(pattern, shape, strict=True):
                if type(wanted) is SizeProduct:  # of the first tensor's sizes
                    if size != wanted.evaluate(found):
                        return None
                elif size != (wanted if wanted >= 0 else found.setdefault(~wanted, size)):
                    return None
        if not all(total.solve(found) for total in totals):
            return None
        sizes = tuple(found[symbol] for symbol in range(len(found)))
        return sizes if all(sizes) and all(x.holds(sizes) for x in comparisons) else None

    return find
