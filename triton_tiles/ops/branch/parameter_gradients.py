"""The gradients of a step's weights, biases and adapters, from those of its accumulators.

Those are `joined`: they lie side by side, so that one product can take them all.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ...epilogues.ir.program import Output, Program
from ...plans.product.spec import Groups, Operand
from ..common.arguments import accumulator_type
from ..fp8.matrix import Forms, Fp8Matrix, plain_of
from ..product.op import contract
from .adapters import adapter_of, blocks_of
from .branch import (
    Adapter,
    Layer,
    Step,
    fp8_layers,
    layers_of,
    spans_of,
    width_of,
)
from .casts import in_forms
from .flow import FP8_INPUT, Flow
from .forward import Pass
from .pointwise_each import Part, run_each
from .sums import Sum, evaluate


class ParameterGradients(Pass):
    """The part of a backward pass that nothing else in it waits for."""

    def __init__(self, flow: Flow, tensors: Sequence[Tensor], saved: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, saved)
        self.needs, self.row_count = flow.needs, math.prod(self.leading)
        self.found: dict[int, Tensor] = {}  # by place
        self.joined: dict[Step, Any] = {}
        self.joined_in_fp8: dict[Step, Fp8Matrix] = {}  # the part that belongs to the step's fp8 layers
        self.of_adapters: dict[Adapter, Tensor] = {}  # of their narrow results

    def of_layers(self, step: Step, layers: Sequence[Layer]) -> Any:
        """One layer's columns of the joined gradient, or for several, all of it."""
        spans = spans_of(step)
        return self.joined[step][:, spans[layers[0]]] if len(layers) == 1 < len(spans) else self.joined[step]

    def reached_adapters(self, step: Step) -> list[list[Layer]]:
        return [layers for layers in self.adapted_together(step) if set(layers) & set(self.flow.layers(step))]

    def unsummed_biases(self, step: Step) -> dict[Layer, int]:
        """The places of the step's biases that get a gradient, and that no derivative has given one."""
        places = {layer: layer.bias for layer in self.flow.layers(step) if layer.bias is not None}
        return {layer: place for layer, place in places.items() if self.needs[place] and place not in self.found}

    def weight_gradients(self, step: Step, x: Any) -> None:
        """Of the step's weights, biases and adapters. `x` is its input, if any of those needs it."""
        if (read := self.flow.forms_read(step)).columnwise:
            x = self._with_columnwise(step, x, read)
            self._multiply_by_input(step, fp8_layers(step), x.as_right)
        elif fp8_layers(step) and read.plain:
            x = in_forms(x, read, self.dtype)
        x = plain_of(x)
        self._multiply_by_input(step, [layer for layer in layers_of(step) if not layer.recipe], x)
        self.bias_gradients(step, self.unsummed_biases(step))
        for adapted in self.reached_adapters(step):
            self._adapter_gradients(step, adapted, x)

    def _with_columnwise(self, step: Step, x: Any, forms: Forms) -> Fp8Matrix:
        """The step's input, of which the forward pass may have saved that form."""
        if (kept := self.kept_in_fp8((step, FP8_INPUT))) is None:
            return in_forms(x, forms, self.dtype)
        return Fp8Matrix((self.row_count, kept.data.shape[0]), plain=plain_of(x), columnwise=kept)

    def _multiply_by_input(self, step: Step, layers: Sequence[Layer], x: Any) -> None:
        """Find the weights' gradients. The `layers` are all of the step's in one precision, which `x` is in."""
        spans, reached = spans_of(step), self.flow.layers(step)
        trained = [layer for layer in layers if layer in reached and self.needs[layer.weight]]
        types = {self.tensors[layer.weight].dtype for layer in trained}
        is_joint = len(trained) == len(spans) > 1 and len(types) == 1 and not any(x.is_transposed for x in trained)

        def gradient_of(part: Sequence[Layer]) -> Any:
            if not part[0].recipe:
                return self.of_layers(step, part)
            columns = slice(spans[part[0]].start, spans[part[-1]].stop)
            return self.joined_in_fp8[step].columns(columns).as_right

        if is_joint:
            of_all = self.new_empty((width_of(step), x.shape[-1]), types.pop())
            self.contract(gradient_of(trained), x, of_all)
            self.found |= {layer.weight: of_all[spans[layer]] for layer in trained}
            return
        for layer in trained:
            gradient = self.found[layer.weight] = self.empty_like(layer.weight)
            self.contract(gradient_of([layer]), x, gradient.mT if layer.is_transposed else gradient)

    def bias_gradients(self, step: Step, places: dict[Layer, int]) -> None:
        for dtype in dict.fromkeys(self.tensors[place].dtype for place in places.values()):
            column_sums = Program((accumulator_type(self.dtype),), (), (Output(0, dtype, "sum", (-2,)),))
            spans = {place: spans_of(step)[x] for x, place in places.items() if self.tensors[place].dtype == dtype}
            start, stop = min(x.start for x in spans.values()), max(x.stop for x in spans.values())
            (sums,) = evaluate([Sum.of(self.joined[step][:, start:stop])], column_sums)
            self.found |= {place: sums[x.start - start : x.stop - start] for place, x in spans.items()}

    def _adapter_gradients(self, step: Step, layers: Sequence[Layer], x: Any) -> None:
        adapter, gradient = adapter_of(layers), self.of_layers(step, layers)
        down, up = self.tensors[adapter.down], self.tensors[adapter.up]
        rank, copies = len(layers) * down.shape[-2], []
        blocks = {adapter_of([y]): z for y, z in blocks_of(step, layers, rank).items() if y in self.flow.layers(step)}
        if self.needs[adapter.up]:
            of_up = self.new_empty((*up.shape[:-2], gradient.shape[1], rank), up.dtype)
            self.contract(gradient, self.values[adapter], of_up)
            for each, (outputs, ranks) in blocks.items():  # a block is copied out, or autograd would do so, one by one
                self.found[each.up] = of_up if len(layers) == 1 else self.empty_like(each.up)
                copies += [] if len(layers) == 1 else [Part.copy(of_up[outputs, ranks], self.found[each.up])]
            run_each(copies)
        if self.needs[adapter.down]:
            of_down = self.new_empty((*down.shape[:-2], rank, down.shape[-1]), down.dtype)
            (dropped,) = self.dropped(Sum.of(x), adapter.dropout).addends
            self.contract(self.of_adapters[adapter], dropped, of_down)
            self.found |= {each.down: of_down[..., ranks, :] for each, (_, ranks) in blocks.items()}

    def empty_like(self, place: int) -> Tensor:
        return self.new_empty(self.tensors[place].shape, self.tensors[place].dtype)

    def contract(self, gradient: Any, x: Any, out: Tensor) -> None:
        """`gradient.T @ x`, summed over all rows, or over each group's."""
        groups = None if self.offsets is None else Groups(self.offsets, multiple_of=self.branch.rows_multiple)
        if (storage := Operand.of(gradient).storage) and storage.block_rows > 1:  # square blocks go on the right
            gradient, x, out = x, gradient, out.mT
        contract(gradient.mT, x, out, None, None, groups)
