"""Cuts a graph into branches: an optional norm, then steps of linear layers, each with the calls after it.

The arithmetic that this leaves, such as a rotation of a part of each head, then becomes branches without a layer.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..ops.branch.branch import Branch
from ..ops.common.arguments import accumulator_type
from .calls import (
    PERMUTES,
    REDUCTIONS,
    RESHAPES,
    SLICES,
    ancestors_from,
    depends_on_strides,
    layout_of,
    may_move,
    suits_an_epilogue,
)
from .graph import Primes, exits_of, is_parameter, is_view, name_of, value_of
from .lowering import Region
from .regions import MOST_CALLS_IN_A_NORM, RegionFinder
from .replacement import Found, Piece, draw_seeds_together, replace_by_branch
from .views import views_an_argument

_MOST_TRIED_IN_PAIRS = 4


def partition(graph: Graph, symbols: Primes) -> list[Branch]:
    """Rewrite the graph in place. Each branch becomes a node that has it as `meta["branch"]`."""
    finder, fused = _Finder(graph), set[Node]()
    for node in [x for x in graph.nodes if x.op == "call_function"]:
        sources = [x for x in node.all_input_nodes if not is_parameter(x)]
        if node not in fused and len(sources) == 1 and isinstance(x := value_of(sources[0]), Tensor):
            leading = _leading_sizes(x, symbols)
            if leading and (steps := finder.steps(sources[0], node, leading)):
                fused |= replace_by_branch(steps, sources[0], leading)
    _fuse_arithmetic(graph, symbols)
    draw_seeds_together(graph)
    return [x.meta["branch"] for x in graph.nodes if "branch" in x.meta]


def _fuse_arithmetic(graph: Graph, symbols: Primes) -> None:
    """Second, since an epilogue costs less than a kernel of its own."""
    finder, taken = _Finder(graph), _router_scores(graph)
    for node in [x for x in graph.nodes if x.op == "call_function" and suits_an_epilogue(x)]:
        for source in [] if node in taken else node.all_input_nodes:
            # The caller may overwrite an argument that torch would not have saved.
            may_be_overwritten = torch.is_grad_enabled() and views_an_argument(source)
            if is_parameter(source) or may_be_overwritten or not (leading := _token_sizes(source, symbols)):
                continue
            if region := finder.arithmetic(source, node, leading, taken):
                taken |= replace_by_branch([[Found((), region)]], source, leading)
                break


def _router_scores(graph: Graph) -> set[Node]:
    """The calls between a product and `topk`. Left as they are, the scores round, and tie, as they did."""
    scores, pending = set[Node](), [x for x in graph.nodes if name_of(x) == "topk"]
    while pending:
        if (node := pending.pop()) not in scores and "branch" not in node.meta:
            scores.add(node)
            pending += node.all_input_nodes
    return scores


def _token_sizes(node: Node, symbols: Primes) -> tuple[int, ...]:
    """As `_leading_sizes`, but the heads' axis may lie between them."""
    if not (isinstance(x := value_of(node), Tensor) and x.is_floating_point() and x.ndim):
        return ()
    leading = tuple(size for size in x.shape if symbols.monomial(size).symbols)
    return leading if len(set(leading)) == len(leading) and x.shape[-1] not in leading else ()


def _leading_sizes(x: Tensor, symbols: Primes) -> tuple[int, ...]:
    """Those of its rows, if it has any. One may be several symbolic sizes that the block has flattened."""
    leading = tuple(itertools.takewhile(lambda size: symbols.monomial(size).symbols, x.shape))
    columns = x.shape[len(leading) :]
    are_distinct = len(set(leading)) == len(leading)
    return leading if are_distinct and columns and not symbols.symbols_in(columns) and x.is_floating_point() else ()


class _Finder:
    """Finds the steps of a branch. What it must know of all later nodes, it learns in one walk from the graph's end."""

    def __init__(self, graph: Graph) -> None:
        output = graph.output_node()
        self._results_reached: dict[Node, frozenset[Node]] = {output: frozenset()}
        self._calls_to_a_reduction: dict[Node, int] = {}
        # The strides of a contiguous result are restored in any case.
        tensors = [x for node in exits_of(graph) for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
        self._keeps_strides = {x for x in tensors if not value_of(x).is_contiguous()}
        for node in [x for x in reversed(graph.nodes) if x.op == "call_function"]:
            own = frozenset([node] if output in node.users else [])
            self._results_reached[node] = own.union(*(self._results_reached[user] for user in node.users))
            distances = [self._calls_to_a_reduction.get(user, MOST_CALLS_IN_A_NORM) for user in node.users]
            if name_of(node) in REDUCTIONS:
                self._calls_to_a_reduction[node] = 0
            elif suits_an_epilogue(node) and distances and min(distances) < MOST_CALLS_IN_A_NORM:
                self._calls_to_a_reduction[node] = min(distances) + 1
            passes_strides_on = "linear" not in node.meta and value_of(node) is not None
            if passes_strides_on and (node in self._keeps_strides or depends_on_strides(node)):
                self._keeps_strides.update(node.all_input_nodes)

    def steps(self, source: Node, first: Node, leading: tuple[int, ...]) -> list[list[Found]]:
        """Of the branch that reads `source` and starts with the call `first`."""
        regions = RegionFinder(leading, accumulator_type(value_of(source).dtype), self._keeps_strides)
        steps, operand_types = list[list[Found]](), set[torch.dtype]()
        if "linear" not in first.meta:
            if first not in self._calls_to_a_reduction:
                return []
            if (norm := regions.norm(source, first, _independent_of([source]))) is None:
                return []
            steps, source = [[Found((), norm)]], norm.result
        while layers := self._layers(source, leading) if steps else self._layers_with(first, source, regions):
            # A branch has one type of operand and one of accumulator, so a wider layer starts another.
            operand_types.update(value_of(x).dtype for x in layers)
            if len(operand_types) > 1 or accumulator_type(*operand_types) != regions.dtype:
                break
            if steps and value_of(source).dtype not in (*operand_types, regions.dtype):  # autocast would round it again
                break
            if not (products := _products(layers, regions)):
                break
            steps.append(products)
            if len(products) > 1:
                break
            source = products[0].region.result
        return [] if _is_one_plain_layer(steps) else steps

    def arithmetic(self, source: Node, first: Node, leading: tuple[int, ...], excluded: set[Node]) -> Region | None:
        """The calls that read `source`, from `first` on, if one kernel would replace several."""
        regions = RegionFinder(leading, accumulator_type(value_of(source).dtype), self._keeps_strides)
        return regions.arithmetic(source, first, _independent_of([source]), excluded)

    def _layers(self, source: Node, leading: tuple[int, ...]) -> list[Node]:
        """All that read an earlier step's result, if they can be one step."""
        layers = list(source.users)
        if tuple(value_of(source).shape[:-1]) != leading or not all("linear" in x.meta for x in layers):
            return []
        # One node of autograd's graph would tie together results of the block that have nothing in common.
        return layers if len({self._results_reached[x] for x in layers}) == 1 else []

    def _layers_with(self, first: Node, source: Node, regions: RegionFinder) -> list[Node]:
        """Those that start a branch together. A router goes alone, and a gated pair, so that its branch can go on."""
        if tuple(value_of(source).shape[:-1]) != regions.leading:
            return []
        reached = self._results_reached
        layers = [x for x in source.users if "linear" in x.meta and reached[x] == reached[first]]
        layers = [x for x in layers if ("is_of_a_router" in x.meta) == ("is_of_a_router" in first.meta)]
        for pair in itertools.combinations(layers, 2) if 2 < len(layers) <= _MOST_TRIED_IN_PAIRS else ():
            if value_of(pair[0]).shape == value_of(pair[1]).shape and regions.after(pair, _independent_of(layers)):
                return list(pair) if first in pair else [x for x in layers if x not in pair]
        return layers


def _independent_of(nodes: Sequence[Node]) -> Callable[[Node], bool]:
    """Whether a node is computed without any of them."""
    return lambda node: set(nodes).isdisjoint(ancestors_from(min(nodes), [node]))


def _products(layers: Sequence[Node], regions: RegionFinder) -> list[Found]:
    pieces = [piece for layer in layers for piece in _pieces(layer, regions.leading)]
    is_pair = len(pieces) == 2 and len({(x.stop - x.start, x.layer.meta["linear"].recipe) for x in pieces}) == 1
    if (len(pieces) == 1 or is_pair) and (region := regions.after([x.node for x in pieces], lambda _: True)):
        return [Found(tuple(pieces), region)]
    products = []
    for piece in pieces:
        if (region := regions.after([piece.node], partial(_can_precede, min(layers)))) is None:
            return []
        products.append(Found((piece,), region))
    return products


def _can_precede(layer: Node, node: Node) -> bool:
    """A branch runs where its first result was computed, so what its other results read must be able to move there."""
    return all(map(may_move, ancestors_from(layer, [node])))


def _pieces(layer: Node, leading: tuple[int, ...]) -> list[Piece]:
    """The parts of a packed layer, if the block takes views of ranges that cover it, and reads nothing else."""
    width = value_of(layer).shape[-1]
    ends, views, pending = [], [], [layer]
    while pending:
        node = pending.pop()
        piece = _as_piece(layer, node, leading)
        is_part = piece is not None and piece.stop - piece.start < width
        if is_part or not node.users or not all(map(_only_selects, node.users)):
            ends.append(piece)
        else:
            views.append(node)
            pending += node.users
    parts = sorted(filter(None, ends), key=lambda x: x.start)
    if len(parts) < max(len(ends), 2) or [0, *(x.stop for x in parts)] != [*(x.start for x in parts), width]:
        return [Piece(layer, 0, width, layer)]
    return [part._replace(views=tuple(views)) for part in parts]


def _only_selects(node: Node) -> bool:
    """Not every view does: `detach` cuts the gradient off, and `view` may change the type."""
    return name_of(node) in PERMUTES | RESHAPES | SLICES and is_view(node)


def _as_piece(layer: Node, node: Node, leading: tuple[int, ...]) -> Piece | None:
    if not isinstance(x := value_of(node), Tensor) or (layout := layout_of(x.shape, leading)) is None:
        return None
    x, count = x.permute(layout.order), len(leading)
    has_the_same_rows = x.stride()[:count] == value_of(layer).stride()[:count]
    if not (layout.columns and has_the_same_rows and x[(0,) * count].is_contiguous()):
        return None
    start = int(x.storage_offset())
    return Piece(layer, start, start + math.prod(layout.columns), node)


def _is_one_plain_layer(steps: Sequence[Sequence[Found]]) -> bool:
    """The layer does that as well by itself."""
    if [*map(len, steps)] != [1] or len(steps[0][0].pieces) != 1:
        return False
    (piece,), region = steps[0][0]
    call = piece.layer.meta["linear"]
    return not (region.program.nodes or "down" in call.tensors or call.recipe)  # torch's own call would not be in fp8
