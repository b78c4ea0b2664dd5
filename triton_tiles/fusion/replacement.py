"""Replaces the calls that were found by one call of a branch. The calls that stay keep their order."""

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..epilogues.ir.program import Program
from ..ops.branch.branch import (
    INPUT,
    Adapter,
    Argument,
    Branch,
    Columns,
    Layer,
    Product,
    ResultView,
    Step,
    TensorView,
    TracedEpilogue,
)
from ..ops.branch.derivatives import row_axes
from ..ops.branch.function import run_branch
from ..ops.common.arguments import draw_seed
from .barriers import after_step
from .calls import ancestors_from, is_unused_item, layout_of
from .graph import LinearCall, add_call, is_view, value_of
from .lowering import External, Region, trace
from .views import before_views


class Piece(NamedTuple):
    """The `node` that is a range of a linear layer's columns, and the `views` on the way to it."""

    layer: Node
    start: int
    stop: int
    node: Node
    views: tuple[Node, ...] = ()


class Found(NamedTuple):
    """A product, in the graph's terms."""

    pieces: tuple[Piece, ...]
    region: Region


def replace_by_branch(found: list[list[Found]], source: Node, leading: tuple[int, ...]) -> set[Node]:
    """Returns the nodes that are gone. The branch takes the place of its first result."""
    graph, products = source.graph, [product for step in found for product in step]
    results = [x.region.result for x in found[-1]]
    place = min(results)
    read = [x.node for product in products for x in product.region.externals]
    read += [x for product in products for piece in product.pieces for x in piece.layer.meta["linear"].tensors.values()]
    for node in sorted(ancestors_from(place, read)):
        place.prepend(node)

    fused = {node for x in products for node in x.region.nodes}
    fused |= {node for x in products for piece in x.pieces for node in (piece.layer, piece.node, *piece.views)}
    fused |= {user for node in fused for user in node.users if is_unused_item(user)}
    others = [x for x in source.users if x not in fused and value_of(x) is not None]
    others = [x for x in others if x.target is after_step or not is_view(x)]
    residuals = [x for x in others if any(node in results for node in ancestors_from(place, [x]))]
    if value_of(source).shape[: len(leading)] != leading:  # a branch passes on only an input that it does not permute
        residuals = []

    with graph.inserting_before(place):
        builder = _Builder(source, leading)
        branch = builder.branch(found, passes_input=bool(residuals))
        call = add_call(graph, functools.partial(run_branch, branch), builder.tensors)
        call.meta["branch"] = branch
        for index, result in enumerate(results):
            result.replace_all_uses_with(add_call(graph, operator.getitem, (call, index), value=value_of(result)))
        if residuals:  # they read the branch's input as the branch returns it
            passed = add_call(graph, operator.getitem, (call, len(results)), value=value_of(source))
            for user in residuals:
                user.replace_input_with(source, passed)
    inputs = [x for node in fused for x in node.all_input_nodes]
    for node in sorted(fused, reverse=True):
        graph.erase_node(node)
    while inputs:  # the views that the branch takes itself
        if (node := inputs.pop()) not in fused and node.op == "call_function" and not node.users:
            fused.add(node)
            inputs += node.all_input_nodes
            graph.erase_node(node)
    return fused


def draw_seeds_together(graph: Graph) -> None:
    """One call draws the seeds of all the block's dropouts."""
    by_device = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=draw_seed):
        by_device[node.args[0]].append(node)
    for device, nodes in by_device.items():
        if len(nodes) > 1:
            with graph.inserting_before(nodes[0]):
                seeds = add_call(graph, _draw_seeds, (device, len(nodes)))
                for index, node in enumerate(nodes):
                    node.replace_all_uses_with(add_call(graph, operator.getitem, (seeds, index)))
            for node in nodes:
                graph.erase_node(node)


def _draw_seeds(device: torch.device, count: int) -> Sequence[Tensor]:
    """They lie 16 bytes apart, so that all are aligned alike and share their kernels."""
    return torch.randint(2**63 - 1, (count, 2), device=device)[:, 0].unbind()


class _Builder:
    """Turns what was found into a `Branch`, and lists the nodes of its `tensors`."""

    def __init__(self, source: Node, leading: tuple[int, ...]) -> None:
        self._graph, self._source, self._leading = source.graph, source, leading
        self.tensors: list[Node] = []
        self._layers: dict[Node, Layer] = {}
        self._views: dict[tuple[Node, tuple[int, ...], tuple[int, ...]], list[int]] = defaultdict(list)

    def branch(self, found: list[list[Found]], passes_input: bool) -> Branch:
        layers = [piece.layer for step in found for x in step for piece in x.pieces]
        self._dtype = value_of(layers[0] if layers else self._source).dtype
        if passes_input:
            self._place(self._source)
        else:
            self._place_before_views(self._source, layout_of(value_of(self._source).shape, self._leading).order)
        steps = tuple(self._step(step, is_last=step is found[-1]) for step in found)
        layouts = [layout_of(value_of(x.region.result).shape, self._leading) for x in found[-1]]
        results = tuple(ResultView(x.columns, tuple(map(x.order.index, range(len(x.order))))) for x in layouts)
        views = tuple(TensorView(tuple(places), *how) for (_, *how), places in self._views.items())
        return _shared(steps, results, len(self._leading), self._dtype, passes_input, views=views)

    def _step(self, found: Sequence[Found], is_last: bool) -> Step:
        products = []
        for pieces, region in found:
            columns = tuple(Columns(self._layer(x.layer), x.start, x.stop) for x in pieces)
            dtype = value_of(region.result).dtype if is_last else self._dtype
            program = region.program.giving(output._replace(dtype=dtype) for output in region.program.outputs)
            # Several products may share a launch, in which all have the same rows.
            epilogue = TracedEpilogue(program, self._arguments(region, may_run_by_sample=len(found) == 1))
            epilogue = _counting_samples(epilogue) if epilogue.runs_by_sample else epilogue
            width = value_of(region.result).numel() // math.prod(self._leading)
            products.append(Product(columns, epilogue, 0 if columns else width))
        return tuple(products)

    def _place(self, node: Node) -> int:
        self.tensors.append(node)
        return len(self.tensors) - 1

    def _layer(self, node: Node) -> Layer:
        if node not in self._layers:
            call: LinearCall = node.meta["linear"]
            places = {name: self._place(tensor) for name, tensor in call.tensors.items()}
            adapter = None
            if "down" in places:
                dropout = self._dropout(call.lora_dropout, value_of(node.all_input_nodes[0]).shape[-1])
                adapter = Adapter(places["down"], places["up"], _scaled(call.lora_scale, self._dtype), dropout)
            scales = (places["scales"], call.storage) if "scales" in places else None
            layer = Layer(places["weight"], call.is_transposed, places.get("bias"), adapter, scales, call.recipe)
            self._layers[node] = layer
        return self._layers[node]

    def _dropout(self, rate: float, width: int) -> TracedEpilogue | None:
        if not rate:
            return None
        program, seeds = _dropping(rate, width, self._dtype)
        return TracedEpilogue(program, tuple(Argument(self._seed(), shape) for _, shape in seeds))

    def _seed(self) -> int:
        return self._place(add_call(self._graph, draw_seed, [value_of(self._source).device]))

    def _arguments(self, region: Region, may_run_by_sample: bool) -> tuple[Argument, ...]:
        externals = region.externals
        return tuple(
            self._external(externals[index], shape, may_run_by_sample)
            if index < len(externals)
            else Argument(self._seed(), shape)
            for index, shape in region.arguments
        )

    def _external(self, external: External, shape: tuple[int, ...], may_run_by_sample: bool) -> Argument:
        node, (order, _), has_rows = external
        if node is self._source and order == layout_of(value_of(node).shape, self._leading).order:
            return Argument(INPUT, shape)
        missing = len(order) - value_of(node).ndim  # the axes that broadcasting puts in front
        own_order = [axis - missing for axis in order if axis >= missing]
        absent = [axis for axis, size in enumerate(self._leading) if has_rows and size not in value_of(node).shape]
        if may_run_by_sample and absent and absent == [*range(1, len(self._leading))]:
            return Argument(self._place_before_views(node, own_order), shape, is_per_sample=True)
        return Argument(self._place_before_views(node, own_order, tuple(absent)), shape)

    def _place_before_views(self, node: Node, order: Sequence[int], broadcast: tuple[int, ...] = ()) -> int:
        node, order = before_views(node, order, self._leading)
        place, shape = self._place(node), value_of(node).shape
        axes = [axis for axis in order if shape[axis] > 1]
        if broadcast or axes != sorted(axes) or (place == INPUT and shape[: len(self._leading)] != self._leading):
            self._views[node, order, broadcast].append(place)
        return place


def _counting_samples(epilogue: TracedEpilogue) -> TracedEpilogue:
    """Dropout numbers the elements along the rows, and must go on from one sample to the next."""
    samples, tokens = row_axes(epilogue)
    nodes = [
        x._replace(parameters=(samples, *x.parameters)) if x.op == "index" and tokens in x.parameters else x
        for x in epilogue.program.nodes
    ]
    return epilogue._replace(program=dataclasses.replace(epilogue.program, nodes=tuple(nodes)))


@functools.lru_cache(256)
def _scaled(scale: float, dtype: torch.dtype) -> Program:
    return trace(lambda acc: acc * scale, 1, 1, (), dtype)[0]


@functools.lru_cache(256)
def _dropping(rate: float, width: int, dtype: torch.dtype) -> tuple[Program, Sequence[tuple[int, tuple[int, ...]]]]:
    return trace(lambda acc: F.dropout(acc, rate), 1, width, (), dtype)


# A model's layers share their branches, and with them the launch lists.
_shared = functools.lru_cache(1024)(Branch)
