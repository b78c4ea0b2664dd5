"""Where gradients flow in a branch, and so what its forward pass must save. It is worked out once, and holds no tensor.

A gradient reaches what it would reach in torch. All else gets None, and costs no launch and no memory.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import torch

from ...epilogues.autodiff.derivative import Wanted
from ...epilogues.ir.program import Program
from ..fp8.matrix import BLOCK, Forms
from . import derivatives
from .branch import INPUT, Branch, Columns, Layer, Product, Step, columns_of, fp8_layers, layers_of
from .gates import Gated, as_gated, derivative_from_result

Instead = Literal["slope", "result"] | Gated | None  # what an activation saves in an accumulator's stead
# With a step, each names the columnwise form of one of its operands.
FP8_INPUT, FP8_WEIGHTS = "input", "weights"


class Derivative(NamedTuple):
    """How one product's gradient goes back through its epilogue.

    The `program` takes a tensor for each of the epilogue's inputs, and then the result's gradient. It gives the
    gradients of the `accumulators`, the `arguments` and the `biases`, and where it `restates`, the epilogue's result.
    """

    program: Program
    accumulators: tuple[int, ...]  # their numbers in the product, in the order of the layers' outputs
    arguments: tuple[int, ...]  # their places
    biases: tuple[int, ...]  # their places
    restates: bool
    saved: dict[int, int]  # for an input of the program, the value of the epilogue that the forward pass saves as it
    instead: Instead

    @property
    def needs_input_again(self) -> bool:
        """Whether a second derivative must compute the accumulators again, since what is saved does not give them."""
        return self.instead == "slope" or isinstance(self.instead, Gated)


class Flow:
    """For a branch whose tensors `need` gradients, and an input of `dtype`.

    `arrives` says which of the branch's results have a gradient, if not all. The backward pass then reads no more.
    """

    def __init__(
        self, branch: Branch, needs: tuple[bool, ...], dtype: torch.dtype, arrives: tuple[bool, ...] | None
    ) -> None:
        self.branch, self.needs, self.dtype = branch, needs, dtype
        self.derivatives: dict[Product, Derivative] = {}
        self.saved: set[Hashable] = set()  # the names of what the forward pass makes and the backward pass reads
        self._read: set[int] = set()  # the places of the tensors that it reads
        self._shaping: set[int] = {INPUT}  # the places of those that the saved values may depend on
        self._only_added: set[int] = set()  # of those that it reads, the ones that torch would not

        self.input_needs: list[bool] = []  # for each step, whether its input requires a gradient
        self._sources: dict[Product, list[int]] = {}  # the epilogue's inputs that its result requires one through
        self._follow_requirements()
        self.constant_results = [i for i, product in enumerate(branch.steps[-1]) if not self._sources[product]]
        self._follow_gradients(arrives or (True,) * len(branch.results))

        # A layer's own tensors are kept in any case: they cost no memory, and a second derivative reads them.
        self._read.update(place for step in branch.steps for layer in layers_of(step) for place in layer.places)
        self._read.update([branch.routing.experts, branch.routing.weights] if branch.routing else [])
        self.passes_input = branch.passes_input and needs[INPUT]
        self.unread = [place for place in range(len(needs)) if place not in self._read]
        weights = {layer.weight for step in branch.steps for layer in layers_of(step)}
        shaping = self._shaping if self.saved - weights and not (branch.routing or branch.has_fp8) else ()
        # Not read, but a second derivative goes through the saved values to them.
        self.linked = [place for place in self.unread if needs[place] and place in shaping]
        # Read, though torch would not keep them, and without rows, so cheap to copy.
        self.copied = [place for place in self._only_added if not needs[place]]

    def columns(self, step: Step) -> list[Columns]:
        """Those whose accumulators get a gradient."""
        products = [product for product in step if product.columns and product in self.derivatives]
        return [product.columns[index] for product in products for index in self.derivatives[product].accumulators]

    def layers(self, step: Step) -> list[Layer]:
        """Those that get a gradient, for any of their columns."""
        reached = {columns.layer for columns in self.columns(step)}
        return [layer for layer in layers_of(step) if layer in reached]

    def reads_input(self, layers: Sequence[Layer]) -> bool:
        """Whether the gradients of these layers' weights are wanted, which are products with their input."""
        return any(self.needs[x.weight] or (x.adapter and self.needs[x.adapter.down]) for x in layers)

    def forms_read(self, step: Step) -> Forms:
        """Those in which the backward pass reads a step's input."""
        layers = self.layers(step)
        trained = [layer for layer in layers if self.needs[layer.weight]]
        trains_adapter = any(layer.adapter and self.needs[layer.adapter.down] for layer in layers)
        plain = trains_adapter or any(not layer.recipe for layer in trained)
        block_rows, _ = self.branch.block_channels(step)
        return Forms(plain, columnwise=block_rows if any(layer.recipe for layer in trained) else 0)

    def input_forms(self, step: Step) -> Forms:
        """Those that the forward pass makes of the input of a step that has fp8 layers."""
        plain = any(layer.adapter or not layer.recipe for layer in layers_of(step))
        return Forms(plain, 1, self.forms_read(step).columnwise if (step, FP8_INPUT) in self.saved else 0)

    def gradient_forms(self, step: Step) -> Forms:
        """Those that the backward pass makes of its joined gradient."""
        layers = layers_of(step)
        has_bias = any(layer.bias is not None for layer in layers) and not self.sums_biases(step)
        plain = has_bias or any(layer.adapter or not layer.recipe for layer in layers)
        rowwise, (_, block_rows) = self.input_needs[self.branch.steps.index(step)], self.branch.block_channels(step)
        return Forms(plain, int(rowwise), block_rows if self.forms_read(step).columnwise else 0)

    def saves_in_fp8(self, product: Product) -> bool:
        """Whether an MLP's activation saves its slope or its inputs so. Any other epilogue might magnify the error."""
        routing, (program, arguments) = self.branch.routing, product.epilogue
        later = self.branch.step_after((product,))
        if not (product in self.derivatives and product.columns and fp8_layers(later)) or program.group:
            return False
        if not all(columns.layer.recipe and columns.width % BLOCK == 0 for columns in product.columns):
            return False
        if routing:
            return not routing.is_interleaved
        return self.derivatives[product].instead == "slope" or (len(product.columns) == 2 and not arguments)

    def for_second_derivative(self) -> set[int]:
        """The places of the weights and biases that only a second derivative reads."""
        places: set[int | None] = set()
        for step, input_needs in zip(self.branch.steps, self.input_needs, strict=True):
            places |= {layer.weight for layer in layers_of(step) if not (input_needs and layer in self.layers(step))}
            places |= {layer.bias for layer in layers_of(step) if not self.branch.routing}
        return {place for place in places if place is not None}

    def sums_biases(self, step: Step) -> bool:
        """Whether the step's derivative gives the biases' gradients. If not, they are summed for all layers at once."""
        return len(step) == 1 and len(layers_of(step)) == len(step[0].columns) and not self.branch.routing

    def _follow_requirements(self) -> None:
        """From the input to the results."""
        input_needs = self.needs[INPUT]
        for step in self.branch.steps:
            self.input_needs.append(input_needs)
            for product in step:
                trained = [any(self.needs[place] for place in columns.layer.places) for columns in product.columns]
                needs = [input_needs or is_trained for is_trained in trained] or [input_needs]
                needs += [self.needs[argument.place] for argument in product.epilogue.arguments]
                reaching = derivatives.differentiable_inputs(product.epilogue.program)
                self._sources[product] = [index for index, need in enumerate(needs) if need and index in reaching]
            input_needs = bool(self._sources[step[0]])

    def _follow_gradients(self, arrives: Sequence[bool]) -> None:
        """From the results to the input."""
        read = Forms()  # of the step's result
        for index, step in reversed(list(enumerate(self.branch.steps))):
            for product, has_gradient in zip(step, arrives, strict=True):
                if has_gradient and self._sources[product]:
                    self._add_derivative(product, index, any(read))
            if not (step[0] in self.derivatives and self.derivatives[step[0]].restates):
                self.saved.update([step] if read.plain else [])
                self.saved.update([(self.branch.step_after(step), FP8_INPUT)] if read.columnwise else [])
            layers = self.layers(step)
            if self.input_needs[index]:
                self.saved.update(layer.weight for layer in layers)  # the name of its cast, if autocast makes one
                if layers and all(x.recipe and x.recipe.keeps_weight and not x.scales for x in fp8_layers(step)):
                    self.saved.update([(step, FP8_WEIGHTS)] if fp8_layers(step) else [])
            adapters = [layer.adapter for layer in layers_of(step) if layer.adapter]  # all, since they may be joined
            self.saved.update(adapter for adapter in adapters if layers and self.needs[adapter.up])
            arrives, read = [bool(layers)], self.forms_read(step)
        if self.branch.routing:  # a cast has a row for each choice, so the input itself is less to keep
            read = Forms(plain=any(read))
        if read.columnwise:
            self.saved.add((self.branch.steps[0], FP8_INPUT))
        if read.plain and self.dtype == self.branch.operand_dtype:
            self._read.add(INPUT)
        elif read.plain:
            self.saved.add(INPUT)

    def _add_derivative(self, product: Product, step: int, is_result_read: bool) -> None:
        program, count = product.epilogue.program, max(len(product.columns), 1)
        arguments = dict(enumerate(product.epilogue.arguments, count))
        in_order = [product.columns.index(columns) for columns in columns_of((product,))] or [0]
        accumulators = tuple(index for index in in_order if index in self._sources[product])
        trained = [index for index in self._sources[product] if index >= count]
        wanted = [Wanted(index, program.inputs[index]) for index in accumulators]
        for index in trained:
            axes = derivatives.broadcast_axes(product.epilogue, index, arguments[index], product.width)
            wanted.append(Wanted(index, program.inputs[index], axes))
        biases = {}  # their places, by their accumulators' numbers among the wanted
        if self.sums_biases(self.branch.steps[step]) and product.columns:
            for number, index in enumerate(accumulators):
                if (bias := product.columns[index].layer.bias) is not None and self.needs[bias]:
                    biases[number] = bias

        instead, values = self._saves_instead(product, step), _values_to_save(product)
        restates, rows = is_result_read and not instead, derivatives.row_axes(product.epilogue)
        if isinstance(instead, Gated):
            derivative = derivatives.with_sums(derivative_from_result(instead, tuple(wanted)), biases, rows)
        else:
            differentiated = derivatives.times_slope(program.inputs[0]) if instead == "slope" else program
            derivative = derivatives.derivative_of(differentiated, values, tuple(wanted), tuple(biases), rows, restates)

        saved = {}
        for index in derivative.used_inputs:
            if isinstance(instead, Gated) and index == instead.up:
                self.saved.add((product,))
            elif index < len(product.columns) or (index in arguments and values[index] != index):
                saved[index] = values[index]
                self.saved.add((product, index))
            elif index < len(values):
                self._read.add(arguments[index].place if index in arguments else INPUT)
        for index, argument in arguments.items():
            if step + 1 < len(self.branch.steps) or max(saved, default=0) >= count:
                self._shaping.add(argument.place)
            if index in derivative.used_inputs and not argument.has_rows and derivatives.only_added(program, index):
                self._only_added.add(argument.place)
        places = tuple(arguments[index].place for index in trained)
        found = Derivative(derivative, accumulators, places, tuple(biases.values()), restates, saved, instead)
        self.derivatives[product] = found
        if found.needs_input_again and self._follows_norm(step):
            self._read.update([INPUT, *(x.place for x in self.branch.steps[0][0].epilogue.arguments)])

    def _saves_instead(self, product: Product, step: int) -> Instead:
        """ReLU's result has the same slope as its accumulator, and the next layer keeps that result anyway.

        Another activation's slope shares most of its work with the activation. Worked out in the backward pass, beside
        the activation again, it made that product twice as slow as a bare one. A second derivative needs the
        accumulator, though, so the layer's input must be at hand: the weight's gradient reads it, or a norm makes it.
        So it must for a gated activation, which saves its result in the stead of one accumulator: see gates.py.
        """
        program, later = product.epilogue.program, self.branch.step_after((product,))
        if len(product.columns) != len(program.inputs) or program.group:
            return None
        has_input = self._follows_norm(step) or self.reads_input(layers_of((product,)))
        if len(product.columns) > 1:
            return as_gated(program) if has_input and later and not self.branch.has_fp8 else None
        if derivatives.is_relu(program) and later and not fp8_layers(later):
            return "result"
        return "slope" if has_input and derivatives.is_nonlinear(program) else None

    def _follows_norm(self, step: int) -> bool:
        return step == 1 and not layers_of(self.branch.steps[0]) and self.input_needs[1]


def _values_to_save(product: Product) -> tuple[int, ...]:
    """For each input of the epilogue: itself, or for a residual, the sum that it goes into.

    Callers may overwrite a residual before the backward pass, since torch saves only that sum.
    """
    program, count = product.epilogue.program, max(len(product.columns), 1)
    values, computed = list(range(len(program.inputs))), program.dependents_of(range(count))
    for index, argument in enumerate(product.epilogue.arguments, count):
        total = derivatives.only_added(program, index)
        if argument.has_rows and total in computed and program.widths[total] == program.widths[index]:
            values[index] = total
    return tuple(values)


flow_of = functools.lru_cache(4096)(Flow)
