"""Gradients that can be differentiated in turn: the forward pass again, on the ops' own autograd.

Tensors that were not saved are stand-ins, which hold no values. So wherever the pass comes to a value that was saved,
it goes on with that one. The gradients depend on no others.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ...epilogues.ir.composition import from_values
from ...epilogues.ir.program import Output
from ..common.call_builder import in_groups
from .branch import Layer, Product, Step, layers_of
from .flow import Flow
from .forward import Forward
from .sums import Sum, as_matrix, computed, evaluate

NO_SECOND_DERIVATIVE = "an expert layer has no second derivative, so create_graph=True cannot be used with it"


def differentiable_gradients(
    flow: Flow, tensors: Sequence[Tensor], saved: dict[Hashable, Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Of the branch's tensors. `incoming` are the gradients of its results, and of its input if it passes that on."""
    if all(gradient is None for gradient in incoming):
        return [None] * len(tensors)
    if flow.branch.routing:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    if flow.branch.has_fp8:
        raise RuntimeError("a layer in fp8 has no second derivative, so create_graph=True cannot be used with it")
    views = [x.view_as(x) for x in tensors]  # one tensor may have two places
    wanted = [x if x.requires_grad else x.requires_grad_() for x, need in zip(views, flow.needs, strict=True) if need]
    results = [*_Recomputation(flow, views, saved).results(), views[0]]
    pairs = [(y, gradient) for y, gradient in zip(results, incoming, strict=False) if gradient is not None]
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in flow.needs]


class _Recomputation(Forward):
    def __init__(self, flow: Flow, tensors: Sequence[Tensor], saved: dict[Hashable, Tensor]) -> None:
        super().__init__(flow, tensors, {})
        # An adapter's narrow result may have been saved joined. It is made again, from the input that `down` keeps.
        adapters = [layer.adapter for step in flow.branch.steps for layer in layers_of(step) if layer.adapter]
        remade = {adapter for adapter in adapters if flow.needs[adapter.down]}
        self._saved = {name: value for name, value in saved.items() if name not in remade}

    def prepare_operands(self) -> None:
        """Each is cast as it is read, by an op that has a gradient."""
        for copy in self.copies_of_tables:
            copy.out.copy_(copy.inputs[0])

    def concatenated_results(self, step: Step, x: Tensor) -> dict[Product, Tensor]:
        return {}

    def adapted_together(self, step: Step) -> list[list[Layer]]:
        return [[layer] for layer in layers_of(step) if layer.adapter]

    def keep(self, name: Hashable, value: Tensor) -> Tensor:
        if name in self._saved:
            value = value.clone()
            value.detach().copy_(self._saved[name].view(value.shape))
        return super().keep(name, value)

    def result(self, product: Product, sums: list[Sum]) -> Tensor:
        program, derivative = product.epilogue.program, self.flow.derivatives.get(product)
        saved = derivative.saved if derivative and not derivative.needs_input_again else {}
        inputs = [in_groups(computed(each, self.dtype) if each.terms else each.addends[0], program) for each in sums]
        inputs += self.arguments(product.epilogue)
        values = list(range(len(inputs)))

        def evaluated(output: Output) -> Tensor:
            part = from_values(program, tuple(values), (output,))
            return evaluate([self.for_epilogue(Sum.of(as_matrix(inputs[0])), product.epilogue)], part, inputs[1:])[0]

        for index in sorted(saved, key=saved.__getitem__):
            value = inputs[index] if saved[index] == index else evaluated(Output(saved[index], program.inputs[index]))
            inputs[index], values[index] = self.keep((product, index), value), saved[index]
        return as_matrix(evaluated(program.outputs[0]))
