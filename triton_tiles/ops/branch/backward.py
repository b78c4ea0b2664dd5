"""A branch's backward pass.

A step's input gradient stays an uncomputed sum, and the earlier step's derivative becomes its epilogue. That kernel
also writes the earlier step's result again, so the weight gradients that read it come after.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.program import Output, Program
from ...plans.strided import view_strides
from ..common.call_builder import in_groups
from ..fp8.matrix import BLOCK, Fp8Matrix
from .adapters import adapter_of
from .branch import (
    INPUT,
    Columns,
    Product,
    ResultView,
    Step,
    columns_of,
    fp8_width,
    spans_of,
    width_of,
)
from .casts import in_forms, transposed_weights
from .derivatives import adding_last
from .flow import FP8_WEIGHTS, Derivative, Flow
from .gates import Gated
from .parameter_gradients import ParameterGradients
from .pointwise_each import Part, run_each
from .sums import Sum, as_matrix, computed, evaluate, evaluate_into


class Backward(ParameterGradients):
    def __init__(self, flow: Flow, tensors: Sequence[Tensor], saved: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, saved)
        self._of_input: list[Tensor] = []  # addends: from residuals, and from a norm

    def gradients(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of all the branch's tensors, from those of its results, and of its input if it passes that on."""
        steps, count = self.branch.steps, len(self.branch.results)
        self._of_input += [self.rows(gradient) for gradient in incoming[count:] if gradient is not None]
        run_each([*self.copies_of_tables, *self.adapter_factors()])
        self.differentiate_results(incoming[:count])
        for index in reversed(range(1, len(steps))):
            (earlier,) = steps[index - 1]
            restated = self.differentiate((earlier,), earlier, self._input_gradient(index))
            self.weight_gradients(steps[index], self.values.get((earlier,), restated))
        self.finish(self._input_gradient(0))
        return [self.found[i].view(x.shape) if i in self.found else None for i, x in enumerate(self.tensors)]

    def finish(self, of_input: Sum) -> None:
        """The first step's weights, and then the input, which may take the memory of what those read."""
        first = self.branch.steps[0]
        is_read = self.flow.forms_read(first).plain
        self.weight_gradients(first, self.operand(INPUT) if is_read else None)
        if of_input.terms or self._of_input:
            total = of_input._replace(addends=(*of_input.addends, *self._of_input))
            self.found[INPUT] = computed(total, self.flow.dtype)

    def differentiate_results(self, incoming: Sequence[Tensor | None]) -> None:
        """Of several results, those whose derivatives are only elementwise share a launch."""
        step, parts = self.branch.steps[-1], dict[Columns, Part]()
        for product, gradient, view in zip(step, incoming, self.branch.results, strict=True):
            if gradient is None or product not in self.flow.derivatives:
                continue
            gradient, derivative = _unpermuted(gradient, view), self.flow.derivatives[product]
            if len(step) > 1 and derivative.accumulators and len(derivative.program.outputs) == 1:
                parts[product.columns[0]] = self._as_part(step, product, gradient)
            else:
                self.differentiate(step, product, Sum.of(self.rows(gradient)))
        run_each(self._summing_biases(step, parts))

    def _summing_biases(self, step: Step, parts: dict[Columns, Part]) -> list[Part]:
        """Parts that write a layer's whole gradient also sum it for its bias, which then takes no pass of its own."""
        for layer, place in self.unsummed_biases(step).items():
            own = [columns for columns in columns_of(step) if columns.layer == layer]
            if self.row_count and all(columns in parts for columns in own):
                total = self.found[place] = self.new_empty((self.tensors[place].numel(),), self.tensors[place].dtype)
                parts |= {columns: parts[columns].summing_rows(total[columns.start : columns.stop]) for columns in own}
        return [*parts.values()]

    def differentiate(self, step: Step, product: Product, gradient: Sum) -> Any:
        """Run the epilogue's derivative. Where that restates the epilogue's result, return it."""
        if (derivative := self.flow.derivatives.get(product)) is None:
            return None
        columns = [product.columns[index] for index in derivative.accumulators] if product.columns else []
        is_norm = bool(derivative.accumulators) and not product.columns
        places = [INPUT] * is_norm + [*derivative.arguments, *derivative.biases]
        types = [self.dtype] * len(columns) + [self.tensors[place].dtype for place in places]
        program, inputs = _giving_types(derivative.program, types), self._inputs(product, derivative)
        position = len(inputs)
        if is_norm:  # which adds the residuals' gradients to its own
            program = adding_last(program, len(self._of_input))
            inputs += [in_groups(addend, program) for addend in self._of_input]
            self._of_input = []
        inputs.insert(position, None)

        gradient = self.for_epilogue(gradient, product.epilogue)
        if gradient.terms and gradient.samples is None and self.casts_in_derivative(step, columns, program):
            results = self._run_derivative_in_fp8(step, columns, program, inputs, position, gradient)
        else:
            results = self.run_derivative(program, inputs, position, gradient, self._out(step, columns))
            if len(columns_of(step)) == len(columns) == 1:
                self.joined[step] = as_matrix(results[0])
        for place, result in zip(places, results[len(columns) :], strict=False):
            if place == INPUT:
                self._of_input.append(as_matrix(result))
            else:
                self.found[place] = result
        return as_matrix(results[-1]) if derivative.restates else None

    def casts_in_derivative(self, step: Step, columns: Sequence[Columns], program: Program) -> bool:
        """Whether the derivative can write the whole joined gradient in fp8. If not, that is cast afterwards."""
        are_blocks = all(x.layer.recipe and x.width % BLOCK == 0 for x in columns)
        is_whole = bool(columns) and len(columns) == len(columns_of(step))
        return is_whole and are_blocks and not program.group and self.flow.gradient_forms(step).any_fp8

    def _run_derivative_in_fp8(
        self, step: Step, columns: Sequence[Columns], program: Program, inputs: list[Any], position: int, gradient: Sum
    ) -> list[Any]:
        """Its kernel casts the accumulators' gradients, and the result that it restates for the next step's weights."""
        joined = self.empty_matrix((self.row_count, width_of(step)), self.flow.gradient_forms(step))
        self.joined[step], self.joined_in_fp8[step] = joined.plain, joined
        width = columns[0].width
        into = {index: joined.columns(slice(index * width, (index + 1) * width)) for index in range(len(columns))}
        read = self.flow.forms_read(self.branch.step_after(step))
        if self.flow.derivatives[step[0]].restates and read.columnwise:
            into[len(program.outputs) - 1] = self.empty_matrix((self.row_count, width), read)
        used = [index for index in program.used_inputs if index != position]
        return evaluate_into([gradient], program.taking((position, *used)), [inputs[index] for index in used], into)

    def run_derivative(
        self, program: Program, inputs: list[Any], position: int, gradient: Sum, out: Tensor | None
    ) -> list[Tensor]:
        """The program's results, with `gradient` as the input at `position`. The first ones may go to `out`.

        No result is stored twice, or copied needlessly.
        """
        stored = 0 if out is None else 1 if out.ndim == 2 else out.shape[0]
        names = [
            index if output.reduction or index < stored else output for index, output in enumerate(program.outputs)
        ]
        results: dict[int | Output, Tensor] = {}
        if not gradient.terms and len(gradient.addends) == 1:
            results[Output(position, gradient.addends[0].dtype)] = gradient.addends[0]
        if launched := {name: x for name, x in zip(names, program.outputs, strict=True) if name not in results}:
            rest = program.giving(launched.values())
            used = [index for index in rest.used_inputs if index != position]
            values = evaluate([gradient], rest.taking((position, *used)), [inputs[index] for index in used], out)
            results |= dict(zip(launched, values[:1] * stored + values[bool(stored) :], strict=True))
        return [results[name] for name in names]

    def _inputs(self, product: Product, derivative: Derivative) -> list[Any]:
        """The derivative's, up to the gradient. An accumulator that it does not read is None."""
        program = derivative.program
        inputs: list[Any] = [None] * len(product.columns) or [in_groups(self.matrix(INPUT), program)]
        inputs += self.arguments(product.epilogue)
        for index in derivative.saved:
            inputs[index] = self.kept_in_fp8((product, index)) or in_groups(self.values[product, index], program)
        if isinstance(derivative.instead, Gated):
            inputs[derivative.instead.up] = self.values.get((product,))
        return inputs

    def _as_part(self, step: Step, product: Product, gradient: Tensor) -> Part:
        derivative = self.flow.derivatives[product]
        inputs, out = self._inputs(product, derivative), self._out(step, product.columns)
        used = [index for index in derivative.program.used_inputs if index < len(inputs)]
        program = _giving_types(derivative.program, [self.dtype]).taking((len(inputs), *used))
        inputs, head = [inputs[index] for index in used], gradient.shape[-1]
        has_rows = view_strides(gradient.shape, gradient.stride(), (self.row_count, product.columns[0].width))
        fits_heads = not program.reads_indices and (program.group == head if program.group else not inputs)
        if has_rows or not fits_heads or gradient.ndim != len(self.leading) + 2:
            return Part(program, [in_groups(self.rows(gradient), program), *inputs], in_groups(out, program))
        # Its heads lie apart, as after `repeat_kv`. With each as a group of columns, it is read where it lies.
        program = replace(program, input_widths=program.input_widths or (head,))
        inputs = [x.view(*self.leading, *x.shape[1:]) if x.ndim == 3 and x.shape[0] != 1 else x for x in inputs]
        return Part(program, [gradient, *inputs], out.view(gradient.shape))

    def _out(self, step: Step, wanted: Sequence[Columns]) -> Any:
        """The part of the joined gradient that these accumulators get. A pair's is stacked. None if there is one."""
        if len(columns_of(step)) < 2 or not wanted:
            return None
        if step not in self.joined:
            self.joined[step] = self.new_empty((self.row_count, width_of(step)))
            run_each([Part.zeros(self.part_of(step, x)) for x in columns_of(step) if x not in self.flow.columns(step)])
        return self.part_of(step, *wanted) if len(wanted) == 1 else self.halves(self.joined[step])

    def part_of(self, step: Step, columns: Columns) -> Tensor:
        return self.joined[step][:, spans_of(step)[columns.layer]][:, columns.start : columns.stop]

    def halves(self, x: Tensor) -> Tensor:
        return x.view(self.row_count, 2, -1).permute(1, 0, 2)

    def _input_gradient(self, index: int) -> Sum:
        """Of a step. On the way, it finds the gradients of the adapters' narrow results."""
        step, is_wanted = self.branch.steps[index], self.flow.input_needs[index]
        terms, addends = list[tuple[Any, Any]](), list[Tensor]()
        self._cast_gradient(step)
        for layers in self.reached_adapters(step):
            adapter = adapter_of(layers)
            if is_wanted or self.needs[adapter.down]:
                of_narrow = self.product(self.of_layers(step, layers), self.operand(adapter.up))
                (self.of_adapters[adapter],) = evaluate([of_narrow], adapter.scaled)
            if is_wanted:
                of_dropped = self.product(self.of_adapters[adapter], self.operand(adapter.down))
                of_input = self.dropped(of_dropped, adapter.dropout)
                terms += of_input.terms
                addends += of_input.addends
        for layer in self.flow.layers(step) if is_wanted else ():
            if not layer.recipe:
                gradient = self.of_layers(step, [layer])
                terms.append((gradient, self.weight(Columns(layer, 0, gradient.shape[1]))))
        if is_wanted and step in self.joined_in_fp8:
            terms.append((self.joined_in_fp8[step].as_left, self._fp8_weights(step).as_right))
        return Sum(tuple(terms), tuple(addends), self.offsets)

    def _cast_gradient(self, step: Step) -> None:
        """Unless the derivative has, or no fp8 layer gets one."""
        if step in self.joined_in_fp8 or not any(layer.recipe for layer in self.flow.layers(step)):
            return
        forms, joined = self.flow.gradient_forms(step), self.joined[step]
        if fp8_width(step) < width_of(step):
            self.joined_in_fp8[step] = in_forms(joined[:, : fp8_width(step)], forms, self.dtype)
        else:
            self.joined_in_fp8[step] = in_forms(joined, forms, self.dtype)
            self.joined[step] = self.joined_in_fp8[step].plain

    def _fp8_weights(self, step: Step) -> Fp8Matrix:
        if (kept := self.kept_in_fp8((step, FP8_WEIGHTS))) is None:
            return transposed_weights(step, self.tensors)
        *batch, inputs, outputs = kept.data.shape
        return Fp8Matrix((*batch, outputs, inputs), columnwise=kept)


def _unpermuted(gradient: Tensor, view: ResultView) -> Tensor:
    return gradient.permute([view.order.index(axis) for axis in range(gradient.ndim)])


def _giving_types(program: Program, types: Sequence[torch.dtype]) -> Program:
    """With its first results stored in these types."""
    outputs = [output._replace(dtype=dtype) for output, dtype in zip(program.outputs, types, strict=False)]
    return program.giving([*outputs, *program.outputs[len(types) :]])
