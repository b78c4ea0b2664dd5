"""Makes one kernel of elementwise calls through which no gradient flows, as those of a rotary table or a router's mask.

Unlike a branch, it needs no input of its results' shape and no node in autograd's graph, and it takes any type.
Each value is rounded as torch rounds it.
"""

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..epilogues.decorator import Epilogue
from ..epilogues.ir.primitives import DTYPES, computed_in
from ..epilogues.ir.program import EpilogueError, Program
from ..epilogues.ir.staged import parse_epilogue
from ..ops.common.arguments import lower_epilogue
from ..ops.common.op import Call
from ..ops.common.pointwise import pointwise
from ..ops.common.replay import replay
from .calls import is_elementwise, makes_a_new_tensor
from .codegen import function_of
from .gradient_paths import GradientPaths
from .graph import Primes, SizeProduct, add_call, is_parameter, is_view, leaves, name_of, value_of
from .modes import Modes

_MOST_CALLS = 64
_EXACT = {"add", "radd", "sub", "rsub", "neg", "abs", "to", "where", "masked_fill", "clamp", "clamp_min", "clamp_max"}
_SCALING = {"mul", "rmul", "div", "truediv"}
_JUMPING = {"floor", "ceil", "round", "trunc", "frac", "sign", "remainder", "mod", "fmod", "floordiv", "floor_divide"}


def fuse_gradient_free(graph: Graph, symbols: Primes, reads_activations: bool) -> int:
    """Returns the number of kernels. What `reads_activations` should first have had its chance in a branch."""
    paths = GradientPaths(graph)
    device = next(x.device for x in map(value_of, graph.nodes) if isinstance(x, Tensor))  # of the first argument
    nodes = paths.without_gradient() if reads_activations else paths.without_activations
    inexact = _inexact_before_a_jump(graph)
    for node in inexact & paths.without_activations:
        node.meta["stays_torchs"] = True
    candidates, count = {x for x in nodes if _suits(x, device) and "stays_torchs" not in x.meta} - inexact, 0
    for last in sorted(candidates, reverse=True):
        if last in candidates and _token_axes(value_of(last).shape, symbols):
            calls = _ending_at(last, candidates)
            if len(calls) > 1 and _replace(calls, symbols, not paths.leading_to_a_result.isdisjoint(calls)):
                candidates -= set(calls)
                count += 1
        candidates.discard(last)
    return count


def _suits(node: Node, device: torch.device) -> bool:
    x, inputs = value_of(node), [value_of(source) for source in node.all_input_nodes]
    if not (inputs and all(isinstance(y, Tensor) and y.device == device for y in (x, *inputs))):
        return False
    if any(y.dtype not in DTYPES or y.dtype == torch.float64 for y in (x, *inputs)) or not x.numel():
        return False
    if any(isinstance(each, SizeProduct) for each in leaves((node.args, node.kwargs))):
        return False
    return _repeats(node) > 1 or (makes_a_new_tensor(node) and all(_broadcasts(y.shape, x.shape) for y in inputs))


def _repeats(node: Node) -> int:
    """How many times a `cat` lays one tensor's columns end to end. 1 for any other call."""
    if name_of(node) not in ("cat", "concat") or len(node.all_input_nodes) != 1 or not node.args:
        return 1
    is_along_columns = value_of(node).shape[:-1] == value_of(node.all_input_nodes[0]).shape[:-1]
    return len([*leaves(node.args[0])]) if is_along_columns else 1


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(x in (1, y) for x, y in zip(shape[::-1], to[::-1], strict=False))


def _inexact_before_a_jump(graph: Graph) -> set[Node]:
    """Our last bit may differ from torch's, and `floor(log(n) / log(2))` would then give another bucket."""
    before_a_jump = set[Node]()
    for node in reversed(graph.nodes):
        x = value_of(node)
        gives_integers = isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex())
        jumps = gives_integers or name_of(node) in _JUMPING or "rounding_mode" in node.kwargs
        if jumps or (node in before_a_jump and (is_elementwise(node) or is_view(node))):
            before_a_jump.update(node.all_input_nodes)
    return {node for node in before_a_jump if not _is_exact(node)}


def _is_exact(node: Node) -> bool:
    x, name = value_of(node), name_of(node)
    if not (isinstance(x, Tensor) and x.is_floating_point()) or name in _JUMPING:
        return True
    if name in _SCALING:  # a multiply may be contracted with the add after it
        factor: Any = node.args[-1]
        return type(factor) in (int, float) and abs(math.frexp(factor)[0]) == 0.5
    return name in _EXACT and "alpha" not in node.kwargs


def _token_axes(shape: Sequence[int], symbols: Primes) -> list[int]:
    """Those of the batch and the length. There are none unless one plan can serve a range of lengths."""
    axes = [axis for axis, size in enumerate(shape) if symbols.monomial(size).symbols]
    are_distinct = len({shape[axis] for axis in axes}) == len(axes)
    has_fixed_columns = len(shape) == 1 or len(shape) - 1 not in axes
    return axes if len(axes) <= 2 and are_distinct and has_fixed_columns else []


def _ending_at(last: Node, candidates: Collection[Node]) -> list[Node]:
    """The calls that can run in `last`'s place. Those that others read have its shape."""
    shape, calls, pending = value_of(last).shape, set[Node](), [last]
    while pending and len(calls) < _MOST_CALLS:
        node = pending.pop()
        if node in candidates and node not in calls and _can_widen(node, shape, calls):
            calls.add(node)
            pending += [*node.users, *node.all_input_nodes]
    for node in sorted(calls, reverse=True):
        readers, x = [user for user in node.users if user not in calls], value_of(node)
        is_a_result = x.shape == shape and x.is_contiguous() and all(user > last for user in readers)
        if (readers and not is_a_result) or not node.users:
            calls.remove(node)
    return sorted(calls) if last in calls else []


def _can_widen(node: Node, shape: Sequence[int], calls: Collection[Node]) -> bool:
    """Whether its tensor comes to the `shape` by broadcasting, or through the one repetition that the `calls` have."""
    own, repeats = value_of(node).shape, max(map(_repeats, calls), default=1)
    if _repeats(node) > 1:
        return own[-1] == shape[-1] and _broadcasts(own, shape) and repeats in (1, _repeats(node))
    return _broadcasts(own, shape) or _broadcasts(own, (*shape[:-1], shape[-1] // repeats))


@dataclass(frozen=True, eq=False)  # launch lists are cached by its identity
class _Kernel:
    """`sizes` has, for each axis of the results, an input that spans it. They are `repeats` times as wide as that."""

    program: Program
    sizes: tuple[int, ...]
    repeats: int
    token_axes: tuple[int, ...]
    with_tokens: dict[int, int]
    in_torch: Any  # the calls as they were, where a buffer that requires a gradient would get one

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self.in_torch and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return self.in_torch(*tensors)
        leading = tuple([tensors[self.sizes[axis]].shape[axis] for axis in self.token_axes])
        return replay(self, self._launch, [*tensors], leading, self.with_tokens)

    def _launch(self, tensors: list[Any]) -> list[Any]:
        shape = [tensors[place].shape[axis] for axis, place in enumerate(self.sizes, -len(self.sizes))]
        if self.repeats > 1:
            shape.insert(-1, self.repeats)
            tensors = [self._with_repeats(x, shape[-1]) if x.ndim else x for x in tensors]
        first, *others = (x.detach() for x in tensors)
        results = pointwise.run(Call([first.expand(*shape)], others, self.program))
        return [x.flatten(-2).detach() for x in results] if self.repeats > 1 else results

    def _with_repeats(self, x: Tensor, width: int) -> Tensor:
        return x[..., None, :] if x.shape[-1] <= width else x.view(*x.shape[:-1], self.repeats, width)


def _replace(calls: list[Node], symbols: Primes, may_need_gradients: bool) -> bool:
    """Whether an epilogue can make the calls."""
    graph, shape, repeats = calls[0].graph, value_of(calls[-1]).shape, max(map(_repeats, calls))
    inputs = list(dict.fromkeys(x for node in calls for x in node.all_input_nodes if x not in calls))
    inputs.sort(key=lambda x: -value_of(x).numel())
    results = [node for node in calls if not set(calls).issuperset(node.users)]
    shapes = [(1,) * (len(shape) - x.ndim) + x.shape if x.ndim else () for x in map(value_of, inputs)]
    spanning = []
    for axis, size in enumerate((*shape[:-1], shape[-1] // repeats), -len(shape)):
        spanning += [i for i, x in enumerate(inputs) if value_of(x).ndim >= -axis and shapes[i][axis] == size][:1]
    if len(spanning) < len(shape) or (program := _program_of(inputs, calls, results)) is None:
        return False
    *_, length = axes = tuple(axis - len(shape) for axis in _token_axes(shape, symbols))
    ranks = {place: value_of(x).ndim for place, x in enumerate(inputs)}
    with_tokens = {place: rank + length for place, rank in ranks.items() if rank and shapes[place][length] > 1}
    in_torch = function_of(inputs, calls, results, _as_it_was) if may_need_gradients else None
    kernel = _Kernel(program, tuple(spanning), repeats, axes, with_tokens, in_torch)
    with graph.inserting_before(calls[-1]):
        call = add_call(graph, kernel, inputs)
        call.meta["is_gradient_free"] = True
        for index, result in enumerate(results):
            item = add_call(graph, operator.getitem, (call, index), value=value_of(result))
            item.meta["is_parameter"] = is_parameter(result)
            result.replace_all_uses_with(item, lambda user: user not in calls)
    for node in reversed(calls):
        graph.erase_node(node)
    return True


def _program_of(inputs: Sequence[Node], calls: Sequence[Node], results: Sequence[Node]) -> Program | None:
    function, meta = function_of(inputs, calls, results, _on_elements), torch.device("meta")
    types = [value_of(x).dtype for x in inputs]
    args = [torch.empty((2, 2) if x.ndim else (), dtype=x.dtype, device=meta) for x in map(value_of, inputs[1:])]
    epilogue = Epilogue(lambda *tensors: function(*(x.to(y) for x, y in zip(tensors, types, strict=True))))
    try:
        text, _ = lower_epilogue(epilogue, args, (2, 2), meta, computed_in(types[0]), has_columns=False)
    except EpilogueError:
        return None
    program = parse_epilogue(text)
    if not isinstance(program, Program):
        return None
    return program.giving(x._replace(dtype=value_of(y).dtype) for x, y in zip(program.outputs, results, strict=True))


def _as_it_was(node: Node) -> Any:
    return node.meta["modes"].applied(node.target, Modes.current()) if "modes" in node.meta else node.target


def _on_elements(node: Node) -> Any:
    """Autocast may have given the call another type than it has here."""
    if _repeats(node) > 1:
        return _first_of
    return partial(_in_type, node.target, value_of(node).dtype)


def _first_of(tensors: Sequence[Tensor], *_: Any, **__: Any) -> Tensor:
    return tensors[0]


def _in_type(function: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs).to(dtype)
