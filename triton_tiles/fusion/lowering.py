"""Lowers a region of a graph to an epilogue's program.

An epilogue sees every tensor as (rows, *columns), so a transpose inside it is nothing at all. It computes in the
accumulators' type throughout, and rounds only where the block casts a value or tests it, as for an overflow.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.composition import with_default_dtype
from ..epilogues.ir.program import EpilogueError, Program
from ..epilogues.ir.staged import parse_epilogue
from ..ops.common.arguments import accumulator_type, lower_epilogue
from .calls import (
    DIM_POSITIONS,
    PERMUTES,
    REDUCTIONS,
    RESHAPES,
    Layout,
    can_compute_in,
    is_elementwise,
    layout_of,
    may_move,
)
from .graph import SizeProduct, is_parameter, is_view, leaves, mapped, name_of, value_of
from .views import views_an_argument

MOST_CALLS = 256  # in a region. Each is one or two of the operations that an epilogue may have.

_ROWS = 10007  # of the tensors that an epilogue is traced on, and unlike any number of columns
_Arguments = tuple[tuple[int, tuple[int, ...]], ...]


class External(NamedTuple):
    """A tensor from outside a region, which has the `layout` once it is broadcast. It may have no rows of its own."""

    node: Node
    layout: Layout
    has_rows: bool


class Region(NamedTuple):
    """`nodes` compute `result`, and nothing else reads them. The `arguments` index `externals`, or the seed."""

    nodes: list[Node]
    result: Node
    program: Program
    externals: list[External]
    arguments: _Arguments


def lowered(
    sources: Sequence[Node], calls: list[Node], leading: Sequence[int], dtype: torch.dtype, is_norm: bool
) -> Region | None:
    """The `calls` as a function of the `sources` that computes in `dtype`, if an epilogue can do that."""
    # Arithmetic on the arguments, such as `1 + scale` or `silu(gate)`, would otherwise be launches of its own.
    readers = _argument_arithmetic(sources, calls, dtype)
    region = _lowered(sources, calls, readers, leading, dtype, is_norm)
    return _lowered(sources, calls, {}, leading, dtype, is_norm) if readers and not region else region


def _lowered(
    sources: Sequence[Node],
    calls: list[Node],
    readers: dict[Node, Node],
    leading: Sequence[int],
    dtype: torch.dtype,
    is_norm: bool,
) -> Region | None:
    """The keys of `readers` join the region too. Each broadcasts to its value, which is one of the `calls`."""
    nodes = [*_parameter_arithmetic([*readers, *calls], dtype), *sorted(readers), *calls]
    result, inside = [*sources, *calls][-1], {*sources, *nodes}
    outside = [(x, node) for node in nodes for x in node.all_input_nodes if x not in inside]
    read = {(x, node): _external(x, readers.get(node, node), leading) for x, node in outside}
    if None in read.values():
        return None
    externals: list[Any] = list(dict.fromkeys(read.values()))
    places = {x: place for place, x in enumerate([*sources, *externals, *nodes])}
    unrounded = set(nodes) if is_norm else inside

    def replayed(node: Node) -> _Call:
        def argument(x: Any) -> Any:
            if not isinstance(x, Node):
                return x
            rounds = _sees_type(node, x in unrounded and node is not result) and _is_narrower(x, dtype)
            return _Value(places[read.get((x, node), x)], value_of(x).dtype if rounds else None)

        args, kwargs = mapped(argument, (node.args, node.kwargs))
        return _on_rows(node, args, kwargs, leading, dtype, node is result)

    columns = [layout_of(value_of(x).shape, leading).columns for x in sources]
    function = _RegionFunction(columns, [*map(replayed, nodes)], places[result], dtype)
    if any(isinstance(x, SizeProduct) for call in function.calls for x in leaves((call.args, call.kwargs))):
        return None
    shapes = tuple(((_ROWS,) * x.has_rows + x.layout.columns, value_of(x.node).dtype) for x in externals)
    found = _checked_trace(function, shapes, tuple(_shapes(x, leading) for x in calls))
    return found and Region(nodes, result, found[0], externals, found[1])


class _Value(NamedTuple):
    place: int
    rounded_to: torch.dtype | None


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    widens: bool = False  # whether its result has a narrower type, which must not spread


class _RegionFunction:
    """A region's calls as a function of (rows, *columns) tensors. Equal regions are equal, and are traced once."""

    def __init__(self, columns: list[tuple[int, ...]], calls: list[_Call], result: int, dtype: torch.dtype) -> None:
        self.columns, self.calls, self.result, self.dtype = columns, calls, result, dtype
        self._key = repr((columns, calls, result, dtype)), tuple(call.function for call in calls)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RegionFunction) and self._key == other._key

    def run(self, *inputs: Tensor) -> Tensor:
        return self.values(*inputs)[self.result].flatten(1).to(self.dtype)

    def values(self, *inputs: Tensor) -> list[Any]:
        values = [*map(_with_columns, inputs, self.columns), *inputs[len(self.columns) :]]

        def argument(x: Any) -> Any:
            if not isinstance(x, _Value):
                return x
            return values[x.place].to(x.rounded_to) if x.rounded_to else values[x.place]

        for call in self.calls:
            value = call.function(*mapped(argument, call.args), **mapped(argument, call.kwargs))
            values.append(value.to(self.dtype) if call.widens else value)
        return values


def _is_narrower(node: Node, dtype: torch.dtype) -> bool:
    x = value_of(node)
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype.itemsize < dtype.itemsize


def _sees_type(node: Node, may_round: bool) -> bool:
    """Whether the call must get an operand in the block's type. A cast needs that only where it `may_round`."""
    if name_of(node) == "to":
        return may_round
    return isinstance(x := value_of(node), Tensor) and x.dtype == torch.bool


def _on_rows(
    node: Node, args: Any, kwargs: dict[str, Any], leading: Sequence[int], dtype: torch.dtype, is_result: bool
) -> _Call:
    """The call, for tensors whose leading axes are one."""
    name = name_of(node)
    if name in PERMUTES or name in RESHAPES:
        return _Call(_with_columns, (args[0], layout_of(value_of(node).shape, leading).columns), {})
    # A copy costs an epilogue nothing, and the block may go on to change it. The store casts the result.
    if name in ("contiguous", "clone") or (name == "to" and is_result):
        return _Call(Tensor.clone, args[:1], {})
    if name == "to":
        return _Call(Tensor.to, (args[0], value_of(node).dtype), {"copy": True}, _is_narrower(node, dtype))
    return _Call(node.target, *_counting_from_the_end(node, args, kwargs))  # type: ignore[arg-type]


def _with_columns(x: Tensor, columns: Sequence[int]) -> Tensor:
    return x if x.ndim == 2 and len(columns) == 1 else x.flatten(1).unflatten(1, tuple(columns))


def _counting_from_the_end(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The call's arguments, with axes named so that they hold once all leading axes are one."""
    if name_of(node) not in DIM_POSITIONS and node.target is not Tensor.__getitem__:
        return args, kwargs
    rank = value_of(node.all_input_nodes[0]).ndim + (name_of(node) == "stack")
    if node.target is Tensor.__getitem__:
        index = list(args[1]) if type(args[1]) is tuple else [args[1]]
        rest = index.index(...) if ... in index else len(index)
        index[rest : rest + 1] = [slice(None)] * (rank - sum(x not in (None, ...) for x in index))
        return (args[0], (..., *itertools.dropwhile(lambda x: x == slice(None), index))), kwargs

    def negative(dims: Any) -> Any:
        return mapped(lambda dim: dim - rank if type(dim) is int and dim >= 0 else dim, dims)

    args = tuple(negative(x) if place == DIM_POSITIONS[name_of(node)] else x for place, x in enumerate(args))
    return args, {name: negative(x) if name in ("dim", "axis") else x for name, x in kwargs.items()}


def _shapes(node: Node, leading: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple((_ROWS, *layout_of(x.shape, leading).columns) for x in leaves(value_of(node)))


def _argument_arithmetic(sources: Sequence[Node], calls: Sequence[Node], dtype: torch.dtype) -> dict[Node, Node]:
    """Functions of one activation each that only the `calls` read, with the call that each leads to."""
    readers, inside = dict[Node, Node](), {*sources, *calls}
    has_a_norm = not REDUCTIONS.isdisjoint(map(name_of, calls))
    for call in calls:
        for node in [x for x in call.all_input_nodes if x not in inside]:
            chain = []
            while node not in inside and _is_function_of_one(node) and can_compute_in(node, dtype):
                chain.append(node)
                (node,) = _activations_of(node)
            # The backward pass reads the chain's start. Of a block's arguments, only a norm's must be left unchanged.
            if node not in inside and (has_a_norm or not views_an_argument(node)):
                readers |= dict.fromkeys(chain, call)
    return readers if len(readers) + len(calls) <= MOST_CALLS else {}


def _is_function_of_one(node: Node) -> bool:
    if is_parameter(node) or len(node.users) != 1 or len(_activations_of(node)) != 1 or not may_move(node):
        return False
    x, y = value_of(_activations_of(node)[0]), value_of(node)
    if not (isinstance(x, Tensor) and is_elementwise(node)) or x is y or name_of(node) in ("clone", "contiguous"):
        return False
    return x.is_floating_point() and y.is_floating_point() and (x.shape, x.device) == (y.shape, y.device)


def _activations_of(node: Node) -> list[Node]:
    """Its inputs, but for vectors of parameters."""
    is_vector = {x: isinstance(value_of(x), Tensor) and value_of(x).ndim <= 1 for x in node.all_input_nodes}
    return [x for x in node.all_input_nodes if not (is_parameter(x) and is_vector[x]) or x.meta.get("is_buffer")]


def _parameter_arithmetic(calls: Sequence[Node], dtype: torch.dtype) -> list[Node]:
    """Elementwise calls on vectors of parameters, which only the `calls` read."""
    found, pending = list[Node](), list(calls)
    while pending and len(found) < MOST_CALLS:
        for x in pending.pop().all_input_nodes:
            is_only_read_here = x not in found and {*calls, *found}.issuperset(x.users)
            if is_parameter(x) and is_only_read_here and _is_on_vectors(x) and can_compute_in(x, dtype):
                found.append(x)
                pending.append(x)
    return sorted(found)


def _is_on_vectors(node: Node) -> bool:
    """Not on a buffer: the backward pass would read that again, perhaps after an update."""
    tensors = [value_of(x) for x in (node, *node.all_input_nodes)]
    if not all(isinstance(x, Tensor) and x.ndim == 1 and x.device == tensors[0].device for x in tensors):
        return False
    return is_elementwise(node) and may_move(node) and not any(x.meta.get("is_buffer") for x in node.all_input_nodes)


def _external(source: Node, user: Node, leading: Sequence[int]) -> External | None:
    x = value_of(source)
    if is_parameter(user):
        return External(source, Layout((0,), tuple(x.shape)), False)
    if not isinstance(value_of(user), Tensor) or is_view(user):
        return None
    if not (is_elementwise(user) or name_of(user) in REDUCTIONS):
        return None
    order = layout_of(value_of(user).shape, leading).order
    aligned = [*[1] * (len(order) - x.ndim), *x.shape]
    sizes = [aligned[axis] for axis in order]
    has_rows = math.prod(sizes[: len(leading)]) > 1
    columns = tuple(sizes[len(leading) :])
    if not has_rows:
        columns = columns[max(len(columns) - x.ndim, 0) :]
    return External(source, Layout(order, columns), has_rows)


@functools.lru_cache(1024)
def _checked_trace(
    function: _RegionFunction, externals: tuple[Any, ...], expected: tuple[Any, ...]
) -> tuple[Program, _Arguments] | None:
    """None unless every call gives the `expected` shapes on rows, as one that names a leading axis does not."""
    width, dtype = math.prod(function.columns[0]), function.dtype
    inputs = [torch.empty(_ROWS, width, device="meta", dtype=dtype) for _ in function.columns]
    for shape, kind in externals:
        inputs.append(torch.empty(shape, device="meta", dtype=dtype if kind.is_floating_point else kind))
    try:
        values = function.values(*inputs)
        if tuple(tuple(tuple(x.shape) for x in leaves(y)) for y in values[len(values) - len(expected) :]) != expected:
            return None
        return trace(lambda *values: function.run(*values), len(function.columns), width, externals, dtype)
    except (EpilogueError, IndexError, RuntimeError):
        return None


def trace(
    function: Callable[..., Tensor], accumulators: int, width: int, externals: Sequence[Any], dtype: torch.dtype
) -> tuple[Program, _Arguments]:
    """The program, whose result is in `dtype`, and which of the `externals` it reads in what shape."""
    args = [torch.empty(shape, dtype=kind, device="meta") for shape, kind in externals]
    meta, seen = torch.device("meta"), accumulator_type(dtype)
    text, _ = lower_epilogue(Epilogue(function), args, (_ROWS, width), meta, seen, accumulators)
    traced = parse_epilogue(text)
    if isinstance(traced, Program):
        program, shapes = traced, [(index, tuple(x.shape)) for index, x in enumerate(args)]
    else:
        program, sources, _ = traced.stages[0]
        if len(traced.stages) > 1 or program.outputs[0].reduction:
            raise EpilogueError("it takes more than one kernel")
        if program.from_blocks or program.outputs[0].transposed:
            raise EpilogueError("it works across tokens")
        given = [*(x.shape for x in args), ()]  # the seed is last
        shapes = [(x.slot.position, (*given[x.slot.position][: x.rank], *x.columns)) for x in sources]
    arguments = tuple((index, tuple(-1 if size == _ROWS else size for size in shape)) for index, shape in shapes)
    return with_default_dtype(program, dtype), arguments
