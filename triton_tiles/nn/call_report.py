"""The second half of the report: what a model's calls came to."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..fusion.block import Block
from ..fusion.candidates import why_no_block
from ..integrations import loss
from .called import was_called
from .layers import Conv1D, DepthwiseConv1d, DepthwiseConv2d, Linear
from .outcomes import Outcome, lines_of
from .patches import kind_of_convolution
from .quantized_layer import QuantizedLayer

_LINEAR_LAYERS, _CONVOLUTIONS = (Linear, Conv1D, QuantizedLayer), (DepthwiseConv1d, DepthwiseConv2d)


def has_run(model: nn.Module) -> bool:
    return any(was_called(module) or _latest_trace(module) for module in model.modules())


def has_blocks(model: nn.Module) -> bool:
    """Whether there is any to report on, fused or not."""
    return any(_blocks(model, ""))


def block_lines(module: nn.Module, name: str = "") -> list[str]:
    blocks = list(_blocks(module, name))
    return [line for label in ("fused", "not fused") for line in lines_of(label, (x for y, x in blocks if y == label))]


def uncalled_layers(module: nn.Module, name: str = "") -> Iterator[Outcome]:
    """The converted ones. Of those in a compiled module, nothing is known."""
    if _is_compiled(module):
        return
    if isinstance(module, _LINEAR_LAYERS + _CONVOLUTIONS) and not was_called(module):
        kind = "linear layer" if isinstance(module, _LINEAR_LAYERS) else kind_of_convolution(module)
        yield Outcome(name, module, kind, "it was not called, so torch computes whatever uses its weight")
    for child_name, child in _children(module, name):
        yield from uncalled_layers(child, child_name)


def loss_lines(model: nn.Module) -> list[str]:
    fused = [module for module in model.modules() if isinstance(module, loss.FusedLoss)]
    bypassed = "not fused, as the forward of {} did not run"
    return [f"The loss: {loss.latest_outcomes.get(x) or bypassed.format(type(x).__name__)}." for x in fused]


def _blocks(module: nn.Module, name: str) -> Iterator[tuple[str, Outcome]]:
    """Each after its label. The children of a fused block are never called."""
    outcome, trace = Outcome(name, module, type(module).__name__), _latest_trace(module)
    if _is_compiled(module):
        yield "not fused", outcome._replace(reason="it is compiled")
        return
    if trace and trace.schedule:
        rest = f"all but {', '.join(trace.left_to_torch)}" if trace.left_to_torch else "all of it"
        yield "fused", outcome._replace(reason=rest)
        return
    if trace:
        yield "not fused", outcome._replace(reason=trace.reason)
    elif isinstance(module, Block):
        yield "not fused", outcome._replace(reason="it was not called in plain eager mode")
        if not has_run(module):
            return
    elif reason := why_no_block(module):
        yield "not fused", outcome._replace(reason=reason)
    for child_name, child in _children(module, name):
        yield from _blocks(child, child_name)


def _children(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{name}.{attribute}" if name else attribute, child) for attribute, child in module.named_children())


def _latest_trace(module: nn.Module) -> Any:
    return getattr(vars(module).get("_traces"), "latest", None)


def _is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, or as what `torch.compile(module)` returns."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
