"""Calls that join sequences along their tokens, or take them apart again, as attention over text and an image does.

The joined length has a symbol of its own, whose prime is no sum. So these calls' fake results are not torch's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .sizes import TracedSizes
from .torch_calls import SymbolicInt, are_scores


class JointCall(NamedTuple):
    """`lengths` are those of its results, along the axis that it joins or cuts."""

    fake_result: Callable[[], Any]
    lengths: tuple[int, ...]


def joint_call(name: str, args: Any, kwargs: dict[str, Any], sizes: TracedSizes) -> JointCall | None:
    """None for any other call."""
    given = [*args, *kwargs.values()]
    if kwargs.keys() - {"dim"} or len(given) < 2:
        return None
    if name in ("cat", "concat") and len(given) == 2 and type(given[1]) is int:
        return _joining(given[0], given[1], sizes)
    if name in ("split", "split_with_sizes") and len(given) == 3 and type(given[1]) in (tuple, list):
        return _splitting(given[0], [*map(int, given[1])], given[2], sizes)
    if name == "tensor_split" and len(given) == 3 and type(given[1]) in (tuple, list):
        return _splitting_at_the_end(*given)
    if name != "__getitem__":
        return None
    return _slicing(given[0], given[1], sizes) or _cutting_sinks(given[0], given[1], sizes)


def _joining(tensors: Any, axis: int, sizes: TracedSizes) -> JointCall | None:
    if len(tensors) < 2 or not all(-x.ndim <= axis < x.ndim for x in tensors):
        return None
    lengths = [x.shape[axis] for x in tensors]
    adds_sinks = lengths[1:] == [1] and axis in (-1, tensors[0].ndim - 1) and are_scores(tensors[0], sizes.symbols)
    if not (adds_sinks or all(sizes.symbols.monomial(length).symbols for length in lengths)):
        return None
    is_a_tables_length = lengths[0] in sizes.symbols.primes and sizes.real(sum(lengths)) in sizes.values
    if len(set(lengths)) == 1 and not is_a_tables_length:  # a multiple serves, and can be viewed
        return None
    total = sizes.total(lengths)

    def joined() -> Tensor:
        result = torch.cat(tensors, axis)  # which checks the other axes, and promotes the types
        shape = list(result.shape)
        shape[axis] = total
        return result.new_empty(shape)

    return JointCall(joined, (total,))


def _splitting(x: Tensor, lengths: list[int], axis: int, sizes: TracedSizes) -> JointCall | None:
    rest = sizes.other_parts(x.shape[axis], lengths[0]) if lengths else None
    if rest is None or sorted(rest) != sorted(lengths[1:]):
        return None
    return JointCall(lambda: tuple(_part(x, axis, length) for length in lengths), tuple(lengths))


def _splitting_at_the_end(x: Tensor, indices: Any, axis: int) -> JointCall | None:
    if [*map(type, indices)] != [SymbolicInt] or indices[0] != x.shape[axis]:
        return None
    return JointCall(lambda: (x.view_as(x), x.narrow(axis, 0, 0)), (x.shape[axis], 0))


def _slicing(x: Tensor, index: Any, sizes: TracedSizes) -> JointCall | None:
    """`x[:, :length]` or `x[:, length:]`, where that is the length of one of the joined sequences.

    Or `offsets[1:]` or `offsets[:-1]`, whose difference gives the lengths of packed sequences.
    """
    if (
        x.ndim == 1
        and not x.is_floating_point()
        and type(index) is slice
        and index in (slice(1, None), slice(None, -1))
    ):
        length = sizes.difference(x.shape[0], 1)
        return JointCall(partial(_part, x, 0, length), (length,)) if length else None
    items = index if type(index) is tuple else (index,)
    if not all(type(item) is slice for item in items):
        return None
    cuts = [(axis, item) for axis, item in enumerate(items) if item not in (slice(None), slice(0, None))]
    if len(cuts) != 1 or len(items) > x.ndim:
        return None
    ((axis, cut),) = cuts
    bound = cut.stop if cut.start is None else cut.start
    if cut.step is not None or None not in (cut.start, cut.stop) or type(bound) is not SymbolicInt:
        return None
    rest = sizes.other_parts(x.shape[axis], bound)
    lengths = rest and ([int(bound)] if cut.start is None else rest)
    return JointCall(partial(_part, x, axis, lengths[0]), (lengths[0],)) if lengths and len(lengths) == 1 else None


def _cutting_sinks(x: Tensor, index: Any, sizes: TracedSizes) -> JointCall | None:
    """`x[..., :-1]`, where a column has been joined to attention's scores."""
    is_cut = type(index) is tuple and [*map(type, index)] == [type(...), slice] and index[1] == slice(None, -1)
    rest = sizes.other_parts(x.shape[-1], 1) if is_cut and are_scores(x, sizes.symbols) else None
    return JointCall(partial(_part, x, -1, rest[0]), (rest[0],)) if rest and len(rest) == 1 else None


def _part(x: Tensor, axis: int, length: int) -> Tensor:
    """Not by `narrow`, since a part's prime may be larger than the whole's."""
    shape = list(x.shape)
    shape[axis] = length
    return x.as_strided(shape, x.stride())
