"""A branch's forward pass."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...epilogues.ir.program import Output
from ...plans.product.spec import Operand
from ..fp8.matrix import BLOCK, Forms, Fp8Matrix, Scaled, plain_of
from ..fp8.recipe import check_card, check_operand_type, check_whole_blocks
from ..quantized.storage import quantized_rows
from .adapters import adapted_together, adapter_of, blocks_of, joined_factors
from .branch import INPUT, Columns, Layer, Product, Step, TracedEpilogue, columns_of, fp8_layers, layers_of, spans_of
from .casts import cast_weight, empty_weights, in_forms, with_row_scales
from .concatenation import evaluate_concatenated, products_to_concatenate
from .derivatives import with_slope
from .flow import FP8_INPUT, FP8_WEIGHTS, Flow
from .gates import Gated, with_gate
from .pointwise_each import Part, run_each
from .sums import Sum, as_matrix, cast, computed, evaluate, evaluate_into, gains_in_a_tile, reshaped, spec_of
from .views import viewed


class Pass:
    """What both passes need: the branch's tensors, and by their names, the `values` that the forward pass makes."""

    offsets: Tensor | None = None  # in a ragged branch, where each group of rows ends

    def __init__(self, flow: Flow, tensors: Sequence[Tensor], values: dict[Hashable, Tensor]) -> None:
        self.flow, self.branch, self.values = flow, flow.branch, values
        self.tensors, self.copies_of_tables = viewed(flow, tensors)
        self.dtype = self.branch.operand_dtype
        self.leading = tuple(self.tensors[INPUT].shape[: self.branch.leading_axes])

    def keep(self, name: Hashable, value: Tensor) -> Tensor:
        self.values[name] = value
        return value

    def kept_in_fp8(self, name: Hashable) -> Scaled | None:
        """A saved value in fp8 is two tensors."""
        return Scaled(self.values[name, "data"], self.values[name, "scales"]) if (name, "data") in self.values else None

    def rows(self, x: Tensor) -> Tensor:
        return reshaped(x, (math.prod(self.leading), -1))

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        return self.tensors[INPUT].new_empty(shape, dtype=dtype or self.dtype)

    def empty_matrix(self, shape: Sequence[int], forms: Forms) -> Fp8Matrix:
        return Fp8Matrix.empty(self.tensors[INPUT], shape, forms, self.dtype)

    def product(self, left: Any, right: Any) -> Sum:
        return Sum(((left, right),), offsets=self.offsets)

    def matrix(self, place: int) -> Tensor:
        return self.rows(self.tensors[place]) if place == INPUT else self.tensors[place]

    def operand(self, place: int) -> Any:
        """A matrix in the operands' type. A cast is made once, and serves the backward pass too."""
        if place in self.values:
            return self.values[place]
        x = self.matrix(place)
        return x if x.dtype == self.dtype else self.keep(place, cast(x, self.dtype))

    def stored(self, layer: Layer) -> Operand:
        """A quantised weight."""
        assert layer.scales is not None
        return Operand(self.tensors[layer.weight], layer.scales[1], [self.tensors[x] for x in layer.scale_places])

    def weight(self, columns: Columns) -> Any:
        """As (N, K): a tensor, or an `Operand`."""
        layer = columns.layer
        if layer.scales:
            return quantized_rows(self.stored(layer), columns.start, columns.stop, self.dtype)
        weight = self.operand(layer.weight)
        return (weight.mT if layer.is_transposed else weight)[..., columns.start : columns.stop, :]

    def arguments(self, epilogue: TracedEpilogue) -> list[Tensor]:
        arguments = []
        for place, shape, is_per_sample in epilogue.arguments:
            arguments.append(reshaped(self.tensors[place], (-1, 1, *shape[1:]) if is_per_sample else shape))
        return arguments

    def for_epilogue(self, total: Sum, epilogue: TracedEpilogue) -> Sum:
        return total._replace(samples=self.leading[0]) if epilogue.runs_by_sample else total

    def dropped(self, x: Sum, dropout: TracedEpilogue | None) -> Sum:
        """The seed is an argument, so both passes draw the same mask."""
        return Sum.of(as_matrix(evaluate([x], dropout.program, self.arguments(dropout))[0])) if dropout else x

    def adapted_together(self, step: Step) -> list[list[Layer]]:
        return adapted_together(step, self.tensors, self.flow.needs)

    def casts(self, places: Sequence[int]) -> list[Part]:
        """The copies that bring these matrices into the operands' type. They must run before any is used."""
        sources = {place: self.matrix(place) for place in places if self.tensors[place].dtype != self.dtype}
        return [Part.copy(x, self.keep(place, self.new_empty(x.shape))) for place, x in sources.items()]

    def adapter_factors(self) -> list[Part]:
        """The copies that cast and join them. Each pass makes its own: one launch costs less than saving so many."""
        parts = []
        for step in self.branch.steps:
            for layers in self.adapted_together(step):
                adapter = adapter_of(layers)
                if len(layers) == 1:
                    parts += self.casts([adapter.down, adapter.up])
                else:
                    down, up, copies = joined_factors(step, layers, self.tensors, self.dtype)
                    self.values |= {adapter.down: down, adapter.up: up}
                    parts += copies
        return parts


class Forward(Pass):
    def __init__(self, flow: Flow, tensors: Sequence[Tensor], values: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, values)
        self._low_rank: dict[Layer, tuple[Tensor, Tensor]] = {}  # an adapter's narrow result, and its `up`
        self._fp8_weights: dict[Layer, Operand] = {}
        self._saved_in_fp8: dict[Hashable, Any] = {}
        if self.branch.has_fp8:
            check_operand_type(self.dtype)
            check_card(tensors[INPUT].device)

    def results(self) -> list[Tensor]:
        self.prepare_operands()
        results = self.through_steps(self.operand(INPUT) if self._casts_input else self.matrix(INPUT))
        return [
            result.view(*self.leading, *view.columns).permute(view.order)
            for result, view in zip(results, self.branch.results, strict=True)
        ]

    def saved(self) -> dict[Hashable, Tensor]:
        """What the backward pass reads of the `values`."""
        saved = {name: value for name, value in self.values.items() if name in self.flow.saved}
        for name, scaled in self._saved_in_fp8.items():
            saved.pop(name, None)
            saved[name, "data"], saved[name, "scales"] = scaled
        return saved

    @property
    def _casts_input(self) -> bool:
        """Whether a product reads the input in the operands' type."""
        return any(layer.adapter or not layer.recipe for layer in layers_of(self.branch.steps[0]))

    def prepare_operands(self) -> None:
        """Copy the tables, make all of autocast's casts, and join the adapters, in one launch."""
        steps = self.branch.steps
        places = [INPUT] if self._casts_input else []
        places += [layer.weight for step in steps for layer in layers_of(step) if not (layer.scales or layer.recipe)]
        run_each([*self.copies_of_tables, *self.casts(places), *self.adapter_factors()])

    def through_steps(self, x: Any) -> list[Tensor]:
        """The last step's results, as matrices."""
        for step in self.branch.steps:
            if fp8_layers(step):
                x = self._cast_operands(step, x)
            for layers in self.adapted_together(step):
                self._run_adapter(step, layers, plain_of(x))
            made = self.concatenated_results(step, x) if len(step) > 1 and not fp8_layers(step) else {}
            results = [made[y] if y in made else self.result(y, self.accumulators(y, x)) for y in step]
            x = results[0]
            self.keep(step, plain_of(x))
        return results

    def _cast_operands(self, step: Step, x: Any) -> Fp8Matrix:
        """Cast the weights, and the input unless the step before has. Returns that."""
        check_whole_blocks(x.shape[-1], [span.stop - span.start for y, span in spans_of(step).items() if y.recipe])
        x = in_forms(x, self.flow.input_forms(step), self.dtype)
        if x.columnwise:
            self._saved_in_fp8[step, FP8_INPUT] = x.columnwise
        kept = empty_weights(step, self.tensors) if (step, FP8_WEIGHTS) in self.flow.saved else None
        if kept and kept.columnwise:
            self._saved_in_fp8[step, FP8_WEIGHTS] = kept.columnwise
        for layer in fp8_layers(step):
            if layer.scales:
                weight = self.stored(layer)
            else:
                weight = cast_weight(layer, self.tensors, kept.rows(spans_of(step)[layer]).columnwise if kept else None)
            is_cut_in_a_block = any(x.layer == layer and x.start % BLOCK for x in columns_of(step))
            self._fp8_weights[layer] = with_row_scales(weight) if is_cut_in_a_block else weight
        return x

    def fp8_results(self, product: Product, sums: Sequence[Sum], number: int, saved: dict[int, int]) -> dict[int, Any]:
        """Where those of a product's results go that its kernel casts, by their numbers in its program.

        `number` is that of the next step's input, and `saved` has those of the accumulators that are saved.
        """
        program, later = product.epilogue.program, self.branch.step_after((product,))
        is_whole = program.widths[program.outputs[0].value] == max(program.group, 1)
        if not (fp8_layers(later) and is_whole) or product.epilogue.runs_by_sample:
            return {}
        rows, width = spec_of(sums).shape if sums[0].terms else sums[0].addends[0].shape
        into = {number: self.empty_matrix((rows, width), self.flow.input_forms(later))}
        for index, place in saved.items() if self.flow.saves_in_fp8(product) else ():
            into[place] = self.empty_matrix((rows, width), Forms(rowwise=1))
            self._saved_in_fp8[product, index] = into[place].rowwise
        return into

    def concatenated_results(self, step: Step, x: Tensor) -> dict[Product, Tensor]:
        if not (products := products_to_concatenate(self.flow, step, x.shape[0])):
            return {}
        sums = [self.accumulator(product.columns[0], x) for product in products]
        programs = [product.epilogue.program for product in products]
        args = [self.arguments(product.epilogue) for product in products]
        return dict(zip(products, evaluate_concatenated(sums, programs, args), strict=True))

    def _run_adapter(self, step: Step, layers: Sequence[Layer], x: Any) -> None:
        adapter = adapter_of(layers)
        (dropped,) = self.dropped(Sum.of(x), adapter.dropout).addends
        (narrow,) = evaluate([self.product(dropped, self.operand(adapter.down).mT)], adapter.scaled)
        narrow, up = self.keep(adapter, narrow), self.operand(adapter.up)
        for layer, (outputs, ranks) in blocks_of(step, layers, narrow.shape[-1]).items():
            self._low_rank[layer] = narrow[:, ranks], up[..., outputs, ranks]

    def result(self, product: Product, sums: list[Sum]) -> Any:
        program, derivative = product.epilogue.program, self.flow.derivatives.get(product)
        out = self._between_margins(product)
        if derivative and derivative.instead == "result":
            return self.keep((product, 0), evaluate(sums, program)[0])
        if derivative and derivative.instead == "slope":
            into = self.fp8_results(product, sums, 0, {0: 1})
            result, self.values[product, 0] = evaluate_into(sums, with_slope(program, self.dtype), (), into, out)
            return result
        if derivative and isinstance(gated := derivative.instead, Gated):
            result, self.values[product, gated.gate] = evaluate(sums, with_gate(gated))
            return result
        saved = dict(derivative.saved) if derivative else {}
        args = self.arguments(product.epilogue)
        if product.columns and not gains_in_a_tile(program, sums, args, saves=bool(saved)):
            rounded = [computed(each, self.dtype) for each in sums]
            sums = [Sum.of(each) for each in rounded]
            for index, accumulator in enumerate(rounded):
                if saved.pop(index, None) is not None:
                    self.keep((product, index), accumulator)
        outputs = [Output(value, self._saved_type(product, index)) for index, value in saved.items()]
        into = self.fp8_results(product, sums, 0, {index: place for place, index in enumerate(saved, 1)})
        program = program.giving([*program.outputs, *outputs])
        sums = [self.for_epilogue(each, product.epilogue) for each in sums]
        result, *others = evaluate_into(sums, program, args, into, out)
        for index, value in zip(saved, others, strict=True):
            self.keep((product, index), as_matrix(value))
        return as_matrix(result)

    def _between_margins(self, product: Product) -> Tensor | None:
        before, after = product.margins
        if not (before or after):
            return None
        shape = math.prod(self.leading), before + product.width + after
        return self.new_empty(shape, product.epilogue.program.outputs[0].dtype)[:, before : before + product.width]

    def _saved_type(self, product: Product, index: int) -> torch.dtype:
        """A sum with a residual has the type that torch gives it."""
        count = max(len(product.columns), 1)
        if index < count:
            return self.dtype
        residual = self.tensors[product.epilogue.arguments[index - count].place]
        return torch.promote_types(residual.dtype, self.dtype if product.columns else self.flow.dtype)

    def accumulators(self, product: Product, x: Any) -> list[Sum]:
        return [self.accumulator(columns, x) for columns in product.columns] or [Sum.of(x)]

    def accumulator(self, columns: Columns, x: Any) -> Sum:
        layer, part = columns.layer, slice(columns.start, columns.stop)
        if layer in self._fp8_weights:
            weight = quantized_rows(self._fp8_weights[layer], columns.start, columns.stop, self.dtype)
        else:
            weight = self.weight(columns)
        terms: list[tuple[Any, Any]] = [(x.as_left if layer.recipe else plain_of(x), weight.mT)]
        if layer.adapter:
            narrow, up = self._low_rank[layer]
            terms.insert(0, (narrow, up[..., part, :].mT))
        bias = () if layer.bias is None else (self.tensors[layer.bias][..., part],)
        return Sum(tuple(terms), bias, self.offsets)
