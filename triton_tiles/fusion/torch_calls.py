"""Which calls of torch a trace can hold, and their results on fake tensors."""

import operator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException

from .graph import BELOW_SYMBOLS, Misfit, Primes, leaves, mapped
from .reasons import MAKE_A_STEP
from .sizes import TracedSizes
from .stand_ins import refuse
from .tape import Tape

# Questions that the signature and the guards settle.
FACTS = {
    "dtype",
    "device",
    "ndim",
    "dim",
    "is_cuda",
    "is_cpu",
    "is_floating_point",
    "is_nested",
    "is_sparse",
    "_assert",
    "promote_types",
}
SIZES = {"shape", "size", "numel", "__len__"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "tensor", "zeros"}
FACTORIES |= {"as_tensor", "scalar_tensor", "new_empty", "new_full", "new_ones", "new_zeros"}
CHANGES = {"__set__", "requires_grad_", "detach_", "resize_", "resize_as_", "set_", "as_strided_"}
CHANGES |= {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_KEYS_FOR_A_QUERY, _MANY = 16, 512  # so many queries fill the card, however many keys they have
_ALONG_KEYS = {"matmul", "__matmul__", "bmm", "einsum", "max", "amax", "logsumexp"}
_REDUCTIONS = {"max", "min", "sum", "mean", "any", "all"}


class SymbolicInt(int):
    """A `TracedSize` on its way through torch, which takes only real integers."""


def name_of_function(function: Any) -> str:
    """A tensor's property comes as its getter."""
    return function.__self__.__name__ if function.__name__ == "__get__" else function.__name__


def check_call(function: Any, name: str, args: Any, kwargs: dict[str, Any], symbols: Primes) -> None:
    # A functional that has been patched comes here as the patch, which has begun to run already.
    if isinstance(function, FunctionType) and function.__globals__["__name__"].partition(".")[0] != "torch":
        refuse("calls a function of torch that has been patched")
    if name.startswith("squeeze") and not _squeezes_fixed_axes(args, kwargs, symbols):
        refuse("uses squeeze on an axis whose size may change", "Name the axis, or index it with 0")
    if name in CHANGES or kwargs.get("out") is not None:
        refuse(f"uses {name}" + " with out=" * ("out" in kwargs), "Make a new tensor instead")
    check_statistics(name, kwargs)


def check_statistics(name: str, kwargs: dict[str, Any]) -> None:
    # These write to their running statistics, whose versions do not show it.
    if ("batch_norm" in name or "instance_norm" in name) and kwargs.get(
        "training", kwargs.get("use_input_stats", True)
    ):
        refuse(f"uses {name} with the batch's statistics")


def _squeezes_fixed_axes(args: Any, kwargs: dict[str, Any], symbols: Primes) -> bool:
    """A symbolic size may be 1 in one call, and not in the next."""
    axes = [*leaves((args[1:], kwargs))]
    return bool(args and axes) and not symbols.symbols_in([args[0].shape[axis] for axis in axes])


def fake_result(function: Any, name: str, args: Any, kwargs: Any, tape: Tape) -> Any:
    try:
        result = _call_with(_plain, function, args, kwargs)
    except DataDependentOutputException:
        result = None
    if not all(isinstance(x, Tensor) for x in leaves(result)):
        refuse(f"branches on, or computes with, the result of {name}", "Keep it a tensor, as with torch.where")
    given = list(leaves((args, kwargs)))
    if not isinstance(result, Tensor) and SymbolicInt in map(type, given):
        refuse(f"gives {name} the number of tokens", MAKE_A_STEP)
    # A slice or a reduction along a symbolic axis would leave a size that is wrong for the next call.
    wanted = tape.symbols.symbols_in([size for x in given if isinstance(x, Tensor) for size in x.shape])
    is_even_split = name == "split" and not any(type(x) in (tuple, list) for x in (*args, *kwargs.values()))
    cuts = is_even_split or name == "__getitem__"
    shown = leaves([result, _call_with(_shortened, function, args, kwargs)] if cuts else result)
    may_drop_an_axis = name in CASTS | FACTORIES or name == "scaled_dot_product_attention"  # that of the keys
    may_drop_an_axis |= name in _ALONG_KEYS and any(are_scores(x, tape.symbols) for x in given)
    may_drop_an_axis |= name in _REDUCTIONS and isinstance(result, Tensor) and result.ndim == 0
    if not may_drop_an_axis and any(not wanted <= tape.symbols.symbols_in(x.shape) for x in shown):
        refuse(f"applies {name} across tokens", MAKE_A_STEP, Misfit)
    may_copy = name == "contiguous" and tape.is_given(result)
    return result.view_as(result) if may_copy else result


def are_scores(x: Any, symbols: Primes) -> bool:
    """Whether it is a batch of matrices that have tokens along both axes."""
    return isinstance(x, Tensor) and x.ndim > 2 and all(symbols.monomial(size).symbols for size in x.shape[-2:])


def has_few_queries(scores: Any, sizes: TracedSizes) -> bool:
    """For so many keys, as in a step of decoding. Our attention would have too few programs, each with a long walk."""
    if not are_scores(scores, sizes.symbols):
        return False
    queries, keys = map(sizes.size, scores.shape[-2:])
    return sizes.compare(operator.lt, queries * _KEYS_FOR_A_QUERY, keys) and sizes.compare(operator.lt, queries, _MANY)


def sliced_axes(x: Tensor, index: Any, sizes: TracedSizes) -> dict[int, int]:
    """The axes that are cut to a symbolic size, with that size. A slice has it only while the axis is long enough."""
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    stops = {}
    for place, item in enumerate(items):
        if type(item) is slice and SymbolicInt in map(type, leaves(item)):
            is_from_the_end = any(each is ... for each in items[:place])
            axis, stop = place - len(items) if is_from_the_end else place, item.stop
            is_prefix = not item.start and item.step is None and stop > 0
            if not (is_prefix and sizes.compare(operator.le, sizes.size(int(stop)), sizes.size(x.shape[axis]))):
                refuse("slices by the number of tokens", MAKE_A_STEP)
            stops[axis] = int(stop)
    return stops


def fake_slice(function: Any, x: Tensor, index: Any, stops: dict[int, int], tape: Tape) -> Any:
    """A table that is long enough for the real tokens may be shorter than their prime, so it is stretched first."""
    shape = list(x.shape)
    for axis, stop in stops.items():
        shape[axis] = stop
    return fake_result(function, "__getitem__", (x.as_strided(shape, x.stride()), index), {}, tape)


def check_copies(x: Tensor, tape: Tape) -> None:
    """Under `no_grad`, a copy has no gradient, but a tensor that is given back keeps its own."""
    if tape.is_given(x):
        refuse("calls contiguous on an input under no_grad", "Clone it instead")


def as_on_a_tape(function: Any, args: Any, result: Any) -> Any:
    """The named tuple of a call such as `topk` is a plain one there, and setting items gives the tensor."""
    if function is Tensor.__setitem__:
        torch.autograd.graph.increment_version(args[0])  # also where the fake tensor has no such items
        return args[0]
    return tuple(result) if type(result) is _named_tuple_of(function) else result


def with_fields(function: Any, result: Any) -> Any:
    kind = _named_tuple_of(function)
    return kind(result) if kind and type(result) is tuple else result


def _named_tuple_of(function: Any) -> Any:
    return vars(torch.return_types).get(function.__name__)


def _call_with(change: Any, function: Any, args: Any, kwargs: Any) -> Any:
    return as_on_a_tape(function, args, function(*mapped(change, tuple(args)), **mapped(change, kwargs)))


def _plain(x: Any) -> Any:
    return int(x) if type(x) is SymbolicInt else x


def _shortened(x: Any) -> Any:
    """A bound that leaves the fake tensors whole may cut a real sequence. This one cuts both."""
    return max(-BELOW_SYMBOLS, min(x, BELOW_SYMBOLS)) if type(x) is int else _plain(x)
