"""Runs a branch as one node of autograd's graph. Each pass is planned once, and from then on is a list of launches."""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ...runtime.sizes import growing_axis
from ..common import torch_private
from ..common.replay import replay
from ..fp8.recipe import LEAST_ROWS_WITHOUT_GRADIENTS
from .backward import Backward
from .branch import INPUT, Branch
from .flow import Flow, flow_of
from .forward import Forward
from .ragged import RaggedBackward, RaggedForward
from .second_derivative import differentiable_gradients
from .views import gradients_before_views


def run_branch(branch: Branch, *tensors: Tensor) -> Sequence[Tensor]:
    """The branch's results, and then its input."""
    records, x = torch_private.records_gradients(), tensors[INPUT]
    if not records and branch.has_fp8 and branch.rows_for_each_weight(tensors) < LEAST_ROWS_WITHOUT_GRADIENTS:
        branch = branch.without_fp8
    flow = flow_of(branch, tuple([records and tensor.requires_grad for tensor in tensors]), x.dtype, None)
    if not flow.derivatives:
        return [*_replay_forward(flow, tensors)[:-1], x]
    given = [*tensors]
    for place in flow.copied:  # a buffer may be updated before the backward pass
        if not isinstance(given[place], Parameter):
            given[place] = given[place].clone()
    results = _BranchFunction.apply(flow, *given)
    return results if flow.passes_input else [*results[: len(branch.results)], x]


class _BranchFunction(torch_private.SingleLevelFunction):
    """A tensor that the backward pass does not read is replaced by a stand-in, which has only its shape and type.

    A second derivative has to reach the `linked` ones all the same, so their stand-ins are results, after all others.
    Parameters are held and not saved: they outlive the graph, and checkpointing's hooks are slow.
    """

    @staticmethod
    def forward(ctx: Any, flow: Flow, *tensors: Tensor) -> tuple[Tensor, ...]:
        *made, ctx.saved = _replay_forward(flow, tensors)
        count = len(flow.branch.results)
        results, given = made[:count], [*tensors, *made[count:]]
        if flow.constant_results:
            ctx.mark_non_differentiable(*[results[index] for index in flow.constant_results])
        if flow.passes_input:
            results.append(tensors[INPUT])

        held: list[Tensor | None] = [x if type(x) is Parameter else None for x in given]
        for place in flow.unread:
            x = tensors[place]
            held[place] = _stand_in(x.shape, x.dtype, x.device)
        for place in flow.linked:
            given[place], held[place] = held[place].detach(), None  # type: ignore[union-attr]
            results.append(given[place])
        ctx.flow, ctx.held, ctx.versions = flow, held, torch_private.versions_of(held)
        ctx.save_for_backward(*[x for x, holding in zip(given, held, strict=True) if holding is None])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        flow, saved = ctx.flow, iter(ctx.saved_tensors)
        if (versions := torch_private.versions_of(ctx.held)) != ctx.versions:
            _check_unchanged(ctx, versions)
        given = [next(saved) if x is None else x for x in ctx.held]
        del saved
        count = len(incoming) - len(flow.linked)
        if torch.is_grad_enabled():
            values = dict(zip(ctx.saved.names, given[len(flow.needs) :], strict=True))
            gradients = differentiable_gradients(flow, given[: len(flow.needs)], values, incoming[:count])
        else:
            torch_private.release_saved_tensors(ctx)  # so that each is freed after the last kernel that reads it
            arrives = tuple([gradient is not None for gradient in incoming[:count]])
            given += [gradient for gradient in incoming[:count] if gradient is not None]
            backward = partial(_backward, flow, arrives, ctx.saved.names)
            leading = flow.branch.leading_sizes(given)
            gradients = replay((flow, arrives), backward, given, leading, ctx.saved.with_tokens)
        for place, gradient in zip(flow.linked, incoming[count:], strict=True):
            if gradient is not None:
                gradients[place] = gradient if gradients[place] is None else gradients[place] + gradient
        return None, *gradients


def _check_unchanged(ctx: Any, versions: Sequence[int]) -> None:
    """Refuse a backward pass that would read a parameter which has changed."""
    places = [place for place, x in enumerate(ctx.held) if x is not None]
    unread = () if torch.is_grad_enabled() else ctx.flow.for_second_derivative()
    for place, version, expected in zip(places, versions, ctx.versions, strict=True):
        if version != expected and place not in unread:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: the "
                f"parameter of shape {list(ctx.held[place].shape)} is at version {version}; expected version {expected}"
            )


@lru_cache(32)
def _stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


class _Saved(NamedTuple):
    """The `names` of the saved values, and the places of the backward pass's tensors that are `with_tokens`."""

    names: tuple[Hashable, ...]
    with_tokens: dict[int, int]


def _replay_forward(flow: Flow, tensors: Sequence[Tensor]) -> list[Any]:
    """The results, the saved values, and a `_Saved`."""
    leading = flow.branch.leading_sizes(tensors)
    return replay(flow, partial(_forward, flow), [*tensors], leading, flow.branch.with_tokens)


def _forward(flow: Flow, tensors: Sequence[Any]) -> list[Any]:
    forward = (RaggedForward if flow.branch.routing else Forward)(flow, tensors, {})
    # Autograd forbids changing a function's result in place if it knows that to be a view.
    results = [x.detach() for x in forward.results()]
    saved = forward.saved() if flow.derivatives else {}
    given = [*tensors, *saved.values(), *results, tensors[INPUT]]
    with_tokens = {place: axis for place, x in enumerate(given) if (axis := growing_axis(x.shape)) is not None}
    return [*results, *saved.values(), _Saved(tuple(saved), with_tokens)]


def _backward(flow: Flow, arrives: tuple[bool, ...], names: Sequence[Hashable], given: Sequence[Any]) -> list[Any]:
    """`given` are the branch's tensors, the saved values, and the gradients that have arrived."""
    tensors, rest = given[: len(flow.needs)], iter(given[len(flow.needs) :])
    saved = {name: next(rest) for name in names}
    incoming = [next(rest) if has_gradient else None for has_gradient in arrives]
    flow = flow_of(flow.branch, flow.needs, flow.dtype, arrives[: len(flow.branch.results)])
    backward = (RaggedBackward if flow.branch.routing else Backward)(flow, tensors, saved)
    return gradients_before_views(flow, tensors, backward.gradients(incoming))
