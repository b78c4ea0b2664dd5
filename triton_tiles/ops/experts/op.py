"""The two passes of the experts' branch as custom ops, for compilers and modes. Exported programs hold them."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..branch.branch import Branch
from ..branch.flow import Flow, flow_of
from ..branch.ragged import SAVED, RaggedBackward, RaggedForward
from ..branch.second_derivative import NO_SECOND_DERIVATIVE
from ..common import torch_private
from ..common.arguments import accumulator_type, autocast
from ..common.registration import define, library
from ..common.replay import replay
from ..product.op import is_column_major
from .layer import INDEX, WEIGHTS, ExpertLayer, Projection

_DIFFERENTIABLE, _TENSORS = 6, 7  # the leading fields of `_Arguments`


class _Arguments(NamedTuple):
    """`x` is a matrix. `up` is (experts, in, 1 or 2 times hidden), and `down` is (experts, hidden, out)."""

    x: Tensor
    top_k_weights: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    top_k_index: Tensor
    activation: str
    interleaved: bool

    def checked(self) -> tuple[ExpertLayer, Branch]:
        """The call may come from a stored model, so nothing about it is taken on trust."""
        up, down = _projection(self.up, self.up_bias), _projection(self.down, self.down_bias)
        layer = ExpertLayer(self.x, self.top_k_weights, self.top_k_index, up, down, self.activation, self.interleaved)
        layer.check(casts=False)
        if self.x.ndim != 2:
            raise ValueError(f"x has shape {tuple(self.x.shape)}; it must be a matrix")
        return layer, layer.branch(self.x.dtype)

    def result_types(self) -> list[tuple[Sequence[int], torch.dtype]]:
        """Of the layer's result, and of what the forward pass saves."""
        x, rows = self.x, self.top_k_index.numel()
        return [
            ((x.shape[0], self.down.shape[2]), x.dtype),
            ((self.up.shape[0],), torch.int32),
            ((rows,), torch.int32),
            ((rows, 1), accumulator_type(x.dtype)),
            (self.top_k_index.shape, torch.int32),
            ((rows, self.up.shape[2]), x.dtype),
        ]


def _projection(matrices: Tensor, bias: Tensor | None) -> Projection:
    """A weight's gradient is column-major where the weight is."""
    if matrices.ndim == 3 and is_column_major(matrices):
        return Projection(matrices.mT, False, bias)
    return Projection(matrices, True, bias)


def fits_the_op(layer: ExpertLayer) -> bool:
    is_transformed = not torch.compiler.is_compiling() and torch_private.transforms_are_active()
    are_plain = all(isinstance(x.weight, Tensor) and not x.adapters for x in (layer.up, layer.down))
    return bool(layer.activation) and are_plain and not is_transformed


def run_as_op(layer: ExpertLayer) -> Tensor:
    x, weights, index, up, down, *settings = layer
    arguments: tuple[Any, ...] = x, weights, up.matrices, down.matrices, up.bias, down.bias, index, *settings
    return _composite(*arguments) if torch.compiler.is_compiling() else _run(*arguments)


def _run(x: Tensor, weights: Tensor, *given: Any) -> Tensor:
    parameters = [None if tensor is None else autocast(tensor) for tensor in given[:4]]
    tensors = [tensor for tensor in (x, weights, *parameters) if tensor is not None]
    if torch_private.has_tangent(tensors):
        raise NotImplementedError("an expert layer has no forward-mode derivative")
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _forward_op(autocast(x), weights, *parameters, *given[4:], trains)[0]


def _fake_forward(*given: Any) -> list[Tensor]:
    arguments, saves = _Arguments(*given[:-1]), given[-1]
    arguments.checked()
    return [
        arguments.x.new_empty(shape, dtype=dtype) for shape, dtype in arguments.result_types()[: None if saves else -1]
    ]


def _forward(*given: Any) -> list[Tensor]:
    (layer, branch), saves = _Arguments(*given[:-1]).checked(), given[-1]
    if not layer.top_k_index.numel():
        return [result.zero_() for result in _fake_forward(*given)]
    tensors = layer.tensors
    flow = flow_of(branch, tuple(saves and place == WEIGHTS for place in range(len(tensors))), layer.x.dtype, None)
    return replay((_forward, flow), partial(_forward_pass, flow), tensors, layer.x.shape[:1], branch.with_tokens)


def _forward_pass(flow: Flow, tensors: list[Tensor]) -> list[Tensor]:
    forward = RaggedForward(flow, tensors, {})
    return [*forward.results(), *forward.saved().values()]


def _fake_backward(*given: Any) -> list[Tensor]:
    (x, weights, up, down, *_), needs = given, given[-1]
    gradients = [x.new_empty(x.shape), x.new_empty(weights.shape, dtype=accumulator_type(x.dtype))]
    gradients += [x.new_empty(y.mT.shape).mT if is_column_major(y) else x.new_empty(y.shape) for y in (up, down)]
    gradients += [x.new_empty(y.shape[::2]) for y in (up, down)]
    return [gradient for gradient, need in zip(gradients, needs, strict=True) if need]


def _backward(*given: Any) -> list[Tensor]:
    """The gradients of those of the first six tensors that are needed."""
    arguments, (gradient, saved, needs) = _Arguments(*given[:-3]), given[-3:]
    (layer, branch), device = arguments.checked(), arguments.x.device
    expected = [(tuple(shape), dtype, device) for shape, dtype in arguments.result_types()]
    if [(x.shape, x.dtype, x.device) for x in (gradient, *saved)] != expected or len(needs) != _DIFFERENTIABLE:
        raise ValueError("the gradient and the saved tensors are not those of this layer's forward pass")
    if not layer.top_k_index.numel():
        return [result.zero_() for result in _fake_backward(*given)]
    up, down = (product.columns[0].layer for (product,) in branch.steps)
    places = [0, WEIGHTS, up.weight, down.weight, up.bias, down.bias]
    wanted = [place for place, need in zip(places, needs, strict=True) if need and place is not None]
    if len(wanted) != sum(needs):
        raise ValueError("the gradient of a bias is asked for, but the layer has none")
    tensors = layer.tensors
    # With the routing weights among them, the flow reads the pre-activation that was saved, whatever else it needs.
    flow = flow_of(branch, tuple(place in (WEIGHTS, *wanted) for place in range(len(tensors))), layer.x.dtype, None)
    with_tokens = branch.with_tokens | dict.fromkeys(range(len(tensors) + 1, len(tensors) + len(SAVED) + 1), 0)
    tensors += [*(x.contiguous() for x in saved), gradient]
    found = replay((_backward, flow), partial(_backward_pass, flow), tensors, layer.x.shape[:1], with_tokens)
    turned = [x.weight for x in (up, down) if not x.is_transposed]
    return [found[place].mT if place in turned else found[place] for place in wanted]


def _backward_pass(flow: Flow, given: list[Tensor]) -> list[Tensor | None]:
    count = len(flow.needs)
    tensors = given[:count]
    saved: dict[Hashable, Tensor] = dict(zip(SAVED, given[count:-1], strict=True))
    tensors[WEIGHTS] = saved["weights"].view(tensors[INDEX].shape)  # unread, it gives their gradient its wide type
    return RaggedBackward(flow, tensors, saved).gradients(given[-1:])


_LAYER = (
    "Tensor x, Tensor top_k_weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, Tensor top_k_index, "
    "str activation, bool interleaved"
)
_composite = define(f"experts({_LAYER}) -> Tensor", _run)
_forward_op = define(f"experts_forward({_LAYER}, bool saves) -> Tensor[]", _forward, _fake_forward)
_backward_op = define(
    f"experts_backward({_LAYER}, Tensor gradient, Tensor[] saved, bool[] needs) -> Tensor[]", _backward, _fake_backward
)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
    ctx.settings = inputs[_TENSORS:-1]


def _gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad
    if incoming[0] is None:
        return (None,) * len(needs)
    layer, saved = (*tensors[:_TENSORS], *ctx.settings), tensors[_TENSORS:]
    found = iter(_backward_op(*layer, incoming[0], saved, needs[:_DIFFERENTIABLE]))
    return tuple(next(found) if need else None for need in needs)


torch.library.register_autograd(_forward_op, _gradients, setup_context=_setup_context, lib=library)
