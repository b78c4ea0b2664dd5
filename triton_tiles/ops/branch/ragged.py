"""The passes of an expert layer: an MLP with weights for each expert, whose rows are a router's sorted choices.

    sum_rows((activation(x[tokens] @ up) * weights) @ down)

The routing weights scale the first step's result, so that its derivative gives their gradient too. The last layer's
bias is therefore scaled by them as well. Of all that has a row for each choice, only the pre-activation is saved, and
the adapters' narrow results.

In fp8, rows of zeros fill up each expert's to whole blocks, so that no block of scales lies across two experts.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Builder, Output, Program
from ...kernels.routing import SortedChoices
from ...plans.product.spec import Operand
from ...plans.routing import plan_sort
from ..common.arguments import accumulator_type
from ..common.op import Call, UntunedOp
from .backward import Backward
from .branch import INPUT, Columns, Layer, Product, Step, width_of
from .derivatives import constant
from .flow import Flow
from .forward import Forward, Pass
from .pointwise_each import Part, run_each
from .sums import Sum, as_matrix, computed, evaluate, evaluate_into, sum_rows

PREACTIVATION = "preactivation"
SAVED = (*SortedChoices._fields, PREACTIVATION)  # the names that it saves besides the flow's


_sort_choices = UntunedOp("sort_choices", plan_sort)


class _RaggedPass(Pass):
    def __init__(self, flow: Flow, tensors: Sequence[Tensor], values: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, values)
        assert self.branch.routing is not None
        self.routing, self.wide = self.branch.routing, accumulator_type(self.dtype)
        (self.up,), (self.down,) = self.branch.steps

    def use_sorted(self) -> None:
        """From here on the rows are the sorted choices, and the routing weights a column beside them."""
        self.sorted = SortedChoices(*(self.values[name] for name in SortedChoices._fields))
        self.offsets, self.row_count = self.sorted.offsets, self.sorted.tokens.shape[0]
        self.tensors = [self.sorted.weights if i == self.routing.weights else x for i, x in enumerate(self.tensors)]

    def gathered(self, x: Tensor) -> Operand:
        """Each choice's row of `x`."""
        return Operand(x, rows=self.sorted.tokens)

    def adapter_factors(self) -> list[Part]:
        """Copy those that do not lie in rows, as PEFT's `up` does not: its experts take turns. No part is left."""
        for adapter in filter(None, (product.columns[0].layer.adapter for product in (self.up, self.down))):
            for place in (adapter.down, adapter.up):
                if (x := self.tensors[place]).stride(-1) != 1:
                    run_each([Part.copy(x, self.keep(place, self.new_empty(x.shape)))])
        return []

    def halves(self, x: Tensor) -> Tensor:
        """The columns of each of the activation's inputs, stacked."""
        count = len(self.up.columns)
        if self.routing.is_interleaved:
            return x.view(self.row_count, -1, count).permute(2, 0, 1)
        return x.view(self.row_count, count, -1).permute(1, 0, 2)


class RaggedForward(_RaggedPass, Forward):
    def results(self) -> list[Tensor]:
        choices = [self.rows(self.tensors[place]) for place in (self.routing.experts, self.routing.weights)]
        experts = self.tensors[self.up.columns[0].layer.weight].shape[0]
        routing = _sort_choices.run(Call(choices, [], identity(self.wide), (experts, self.branch.rows_multiple)))
        self.values.update(zip(SortedChoices._fields, routing, strict=True))
        self.use_sorted()
        run_each(self.adapter_factors())
        (rows,) = self.through_steps(self.gathered(self.operand(INPUT)))
        return [sum_rows(rows, self.sorted.positions, self.dtype).view(*self.leading, -1)]

    def saved(self) -> dict[Hashable, Tensor]:
        return super().saved() | {name: self.values[name] for name in SAVED if name in self.values}

    def accumulators(self, product: Product, x: Any) -> list[Sum]:
        if product is self.up and self.routing.is_interleaved:  # TMA cannot skip every other column
            return [self.accumulator(Columns(product.columns[0].layer, 0, width_of((product,))), x)]
        return super().accumulators(product, x)

    def result(self, product: Product, sums: list[Sum]) -> Any:
        if product is self.down:
            (total,) = sums
            if not total.addends:
                return computed(total, self.dtype)
            args = [self.sorted.weights, total.addends[0][:, None]]
            return evaluate([total._replace(addends=())], _adding_product(self.wide, self.dtype), args)[0]
        sums = [each._replace(addends=(), bias=each.addends[0]) if each.addends else each for each in sums]
        saves, is_interleaved = product in self.flow.derivatives, self.routing.is_interleaved
        program = _activating(product.epilogue.program, is_interleaved, saves)
        weights, out = self.sorted.weights[:, None] if is_interleaved else self.sorted.weights, None
        if self.branch.has_fp8 and not is_interleaved:
            saved = {index: index for index in range(len(sums)) if saves}
            into = self.fp8_results(product, sums, len(saved), saved)
            return evaluate_into(sums, program, [weights], into)[-1]
        if saves:
            out = self.keep(PREACTIVATION, self.new_empty((self.row_count, width_of((product,)))))
            out = out if is_interleaved else self.halves(out)
        return as_matrix(evaluate(sums, program, [weights], out)[-1])


class RaggedBackward(_RaggedPass, Backward):
    def __init__(self, flow: Flow, tensors: Sequence[Tensor], saved: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, saved)
        self._given = tensors
        self.use_sorted()
        if PREACTIVATION in saved:
            halves = self.halves(saved[PREACTIVATION])
            self.values.update({(self.up, index): halves[index] for index in range(halves.shape[0])})

    def differentiate_results(self, incoming: Sequence[Tensor | None]) -> None:
        """The last epilogue does nothing. The fast kernel gathers only contiguous rows, unlike a sum's gradient."""
        if incoming[0] is not None:
            given = rows = self.rows(incoming[0])
            if given.stride(1) != 1:
                rows = self.new_empty(given.shape)
                run_each([Part.copy(given, rows)])
            self.joined[self.down,] = self.gathered(rows)

    def run_derivative(
        self, program: Program, inputs: list[Any], position: int, gradient: Sum, out: Tensor | None
    ) -> list[Tensor]:
        if not (self.routing.is_interleaved and out is not None and out.ndim == 3 and self.dtype.itemsize == 2):
            return super().run_derivative(program, inputs, position, gradient, out)
        # Each gate and its up projection as one int32. Apart they would be loaded and stored two bytes at a time.
        words, of_words = (x.view(torch.int32) for x in (self.values[PREACTIVATION], self.joined[self.up,]))
        results = evaluate([gradient], _on_words(program), [words, self.sorted.weights], of_words)
        return [out[0], out[1], *results[1:]]

    def casts_in_derivative(self, step: Step, columns: Sequence[Columns], program: Program) -> bool:
        return not self.routing.is_interleaved and super().casts_in_derivative(step, columns, program)

    def part_of(self, step: Step, columns: Columns) -> Tensor:
        return self.halves(self.joined[step])[self.up.columns.index(columns)]

    def bias_gradients(self, step: Step, places: dict[Layer, int]) -> None:
        """A product sums each expert's rows: with a column of ones, or of the weights that scale the last bias."""
        for place in places.values():
            column = self.new_empty((self.row_count, 8))[:, :1]  # at a pitch that TMA can read
            program = identity(self.wide, self.dtype) if step[0] is self.down else constant(1, self.dtype)
            run_each([Part(program, [self.sorted.weights], column)])
            self.found[place] = self.empty_like(place)
            self.contract(column, self.joined[step], self.found[place][:, None])

    def finish(self, of_input: Sum) -> None:
        """The input's gradient comes first, so that its many rows are gone before the weights' gradient is made."""
        positions, weights = self.sorted.positions, self.routing.weights
        if of_input.terms:
            self.found[INPUT] = sum_rows(computed(of_input, self.dtype), positions, self.flow.dtype)
        reads_input = self.flow.reads_input(self.flow.layers((self.up,)))
        self.weight_gradients((self.up,), self.gathered(self.operand(INPUT)) if reads_input else None)
        if weights in self.found:
            of_rows, bias = self.found[weights], self.down.columns[0].layer.bias
            if bias is not None:
                through_bias = self.product(self.joined[self.down,], self.operand(bias)[..., None])
                of_rows = computed(through_bias._replace(addends=(of_rows,)), self.wide)
            self.found[weights] = sum_rows(of_rows, positions.view(-1, 1), self._given[weights].dtype)
        self.tensors = list(self._given)


@functools.lru_cache(256)
def _activating(weighted: Program, is_interleaved: bool, saves: bool) -> Program:
    """The accumulators if it `saves` them, and then the weighted activation. Interleaved ones are groups of two."""
    if is_interleaved:
        builder = Builder(weighted.inputs[1:], [2, 1])
        (result,) = builder.inline(weighted, [builder.gather([0], [0]), builder.gather([0], [1]), 1])
    else:
        builder = Builder(weighted.inputs)
        (result,) = builder.inline(weighted, range(len(weighted.inputs)))
    accumulators = range(len(builder.inputs) - 1) if saves else ()
    return builder.finish([*(Output(index, result.dtype) for index in accumulators), result])


@functools.lru_cache(16)
def _adding_product(wide: torch.dtype, dtype: torch.dtype) -> Program:
    """`acc + weight * bias`."""
    builder = Builder([wide] * 3)
    return builder.finish([Output(builder.emit("add", wide, 0, builder.emit("mul", wide, 1, 2)), dtype)])


@functools.lru_cache(256)
def _on_words(derivative: Program) -> Program:
    """From the gradient, a word for the activation's two inputs, and the weight, to a word for their gradients."""
    wide, dtype = derivative.inputs[0], derivative.outputs[0].dtype
    assert dtype is not None
    builder = Builder((wide, torch.int32, wide))
    halves = [builder.emit("unpack", dtype, 1, parameters=[half]) for half in (0, 1)]
    results = builder.inline(derivative, [*halves, 2, 0])
    word = builder.emit("pack", torch.int32, *(builder.cast(result.value, dtype) for result in results[:2]))
    return builder.finish([Output(word, torch.int32), *results[2:]])
