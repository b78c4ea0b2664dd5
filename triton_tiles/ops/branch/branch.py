"""A branch: the part of a block that is one node of autograd's graph. It names tensors by their place in a list."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...epilogues.ir.program import Program
from ...plans.product.spec import Storage
from ..fp8.matrix import BLOCK
from ..fp8.recipe import Recipe

INPUT = 0  # the place of the branch's input


class Argument(NamedTuple):
    """A tensor that an epilogue reads, in the `shape` that the program takes it in. -1 stands for the rows.

    One that `is_per_sample`, as adaLN's modulation, has a row for each sample, which all that sample's tokens share.
    """

    place: int
    shape: tuple[int, ...]
    is_per_sample: bool = False

    @property
    def has_rows(self) -> bool:
        return -1 in self.shape


class TracedEpilogue(NamedTuple):
    """A program with one result, whose inputs are the accumulators and then the `arguments`."""

    program: Program
    arguments: tuple[Argument, ...] = ()

    @property
    def runs_by_sample(self) -> bool:
        """Whether the program sees its rows as two axes: samples, and then tokens."""
        return any(argument.is_per_sample for argument in self.arguments)


class Adapter(NamedTuple):
    """LoRA, which adds `scaled(dropout(x) @ down.T) @ up.T` to a layer's result."""

    down: int
    up: int
    scaled: Program
    dropout: TracedEpilogue | None


class Layer(NamedTuple):
    weight: int
    is_transposed: bool  # stored as (K, N)
    bias: int | None
    adapter: Adapter | None
    scales: tuple[int, Storage] | None = None  # of a quantised weight. Any zero points have the next place.
    recipe: Recipe | None = None  # if its products are in fp8. Both its widths are then whole blocks.

    @property
    def scale_places(self) -> range:
        return range(self.scales[0], self.scales[0] + self.scales[1].tensors - 1) if self.scales else range(0)

    @property
    def places(self) -> list[int]:
        """Of all its tensors."""
        places = [self.weight, self.bias, *self.scale_places]
        if adapter := self.adapter:
            places += [adapter.down, adapter.up]
            places += [seed.place for seed in adapter.dropout.arguments] if adapter.dropout else []
        return [place for place in places if place is not None]


class Columns(NamedTuple):
    """A range of a layer's outputs: all of them, or a part of a packed weight's."""

    layer: Layer
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


class Product(NamedTuple):
    """One result. It has an accumulator for each of `columns`, or with none, it reads the step's input as it is."""

    columns: tuple[Columns, ...]
    epilogue: TracedEpilogue
    input_width: int = 0  # only of one without `columns`
    margins: tuple[int, int] = (0, 0)  # columns to leave free before and after the result: see margins.py

    @property
    def width(self) -> int:
        return self.columns[0].width if self.columns else self.input_width


class TensorView(NamedTuple):
    """How a branch sees the tensor that is at all these `places`: permuted, then `broadcast` along leading axes."""

    places: tuple[int, ...]
    order: tuple[int, ...]
    broadcast: tuple[int, ...]


class ResultView(NamedTuple):
    """How the block sees a result: `(*leading, *columns)`, permuted by `order`."""

    columns: tuple[int, ...]
    order: tuple[int, ...]


class Routing(NamedTuple):
    """Makes a branch ragged: see ragged.py. `experts` and `weights` are the places of a router's choices.

    If it `is_interleaved`, the first step's two accumulators take turns along their layer's columns.
    """

    experts: int
    weights: int
    is_interleaved: bool


# Products that share an input: a norm, an MLP's first or second half, or the queries, keys and values.
Step = tuple[Product, ...]


@dataclass(frozen=True, eq=False)  # launch lists are cached by its identity, which is quick
class Branch:
    """Each step but the last has one result, which is the next one's input.

    Where it `passes_input`, it returns its input too. A later residual reads that, so the residual's gradient comes
    back here and is added inside a kernel.
    """

    steps: tuple[Step, ...]
    results: tuple[ResultView, ...]
    leading_axes: int
    operand_dtype: torch.dtype
    passes_input: bool
    routing: Routing | None = None
    views: tuple[TensorView, ...] = ()  # the input's comes first

    def leading_sizes(self, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        shape = tensors[INPUT].shape
        if self.views and INPUT in self.views[0].places:
            return tuple([shape[axis] for axis in self.views[0].order[: self.leading_axes]])
        return shape[: self.leading_axes]

    def step_after(self, step: Step) -> Step:
        """It has no products if there is none."""
        return dict(itertools.pairwise(self.steps)).get(step, ())

    @functools.cached_property
    def with_tokens(self) -> dict[int, int]:
        """The places of the tensors that have rows, and for each the axis that is the last of the leading ones."""
        arguments = [x for step in self.steps for product in step for x in product.epilogue.arguments]
        index = [self.routing.experts] if self.routing else []
        places = [INPUT, *index, *(argument.place for argument in arguments if argument.has_rows)]
        last = max(self.leading_axes - 1, 0)
        viewed = {place: view.order[last] for view in self.views for place in view.places if last < len(view.order)}
        return {place: viewed.get(place, last) for place in places}

    @functools.cached_property
    def has_fp8(self) -> bool:
        return any(fp8_layers(step) for step in self.steps)

    @property
    def rows_multiple(self) -> int:
        """Each expert's rows are filled up to a multiple of this."""
        return BLOCK if self.has_fp8 else 1

    def block_channels(self, step: Step) -> tuple[int, int]:
        """How many channels share a scale in the gradient of a step's fp8 weights: of its input, and of its gradient.

        The main loop is faster if one side has square blocks. That is a side which no product casts, since a product's
        store stage has no registers for them.
        """
        index = self.steps.index(step)
        if index == 0 or not layers_of(self.steps[index - 1]):
            return BLOCK, 1
        return 1, (1 if self.step_after(step) else BLOCK)

    @functools.cached_property
    def without_fp8(self) -> "Branch":
        def plain(product: Product) -> Product:
            columns = tuple(x._replace(layer=x.layer._replace(recipe=None)) for x in product.columns)
            return product._replace(columns=columns)

        return replace(self, steps=tuple(tuple(map(plain, step)) for step in self.steps))

    def rows_for_each_weight(self, tensors: Sequence[torch.Tensor]) -> int:
        """For experts, their mean."""
        if not self.routing:
            return math.prod(self.leading_sizes(tensors))
        return tensors[self.routing.experts].numel() // tensors[layers_of(self.steps[0])[0].weight].shape[0]


def columns_of(step: Step) -> list[Columns]:
    """In the order of the layers' outputs, laid end to end. Those in fp8 come first."""
    found = [columns for product in step for columns in product.columns]
    return sorted(found, key=lambda x: (not x.layer.recipe, x.layer.weight, x.start))


def layers_of(step: Step) -> list[Layer]:
    return list(dict.fromkeys(columns.layer for columns in columns_of(step)))


def fp8_layers(step: Step) -> list[Layer]:
    return [layer for layer in layers_of(step) if layer.recipe]


def fp8_width(step: Step) -> int:
    return sum(columns.width for columns in columns_of(step) if columns.layer.recipe)


def spans_of(step: Step) -> dict[Layer, slice]:
    """Where each layer's outputs lie when all are laid end to end."""
    spans, start = {}, 0
    for layer in layers_of(step):
        width = sum(columns.width for columns in columns_of(step) if columns.layer == layer)
        spans[layer] = slice(start, start + width)
        start += width
    return spans


def width_of(step: Step) -> int:
    return sum(columns.width for columns in columns_of(step))
