"""`convert`. A module keeps its identity and all its state, and only its class changes."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..fusion.block import Block
from ..fusion.candidates import is_linear_subclass, may_be_block
from ..integrations import adapters, experts, experts_choice, loss
from ..integrations.checkpoints import takeover
from ..integrations.generation.model import replay_generation
from ..integrations.quantizable import quantizable
from ..ops.common.arguments import OPERAND_TYPES
from ..ops.common.distributed import any_distributed
from ..ops.depthwise.op import MOST_TAPS
from . import layers
from .class_change import change_class, hides_forward
from .experts import Experts
from .outcomes import IN_A_BLOCK, Outcome
from .patches import embeds_patches, kind_of_convolution
from .precision import check_model, put_in_fp8
from .precompile import compile_at_first_call
from .quantization import CONV1D, Choice, checked_choice, quantize_module
from .quantized_layer import QuantizedModule, quantized_modules
from .report import print_report, warning_for
from .selection import excluded_modules
from .subclasses import Mixin, subclass_of, type_name

_Model = TypeVar("_Model", bound=nn.Module)
_LAYERS: dict[type, type] = {nn.Linear: layers.Linear, nn.Conv1d: layers.DepthwiseConv1d, nn.Conv2d: layers.Conv2d}
EXCLUDED = "it is excluded"
_OURS = (layers.Linear, layers.DepthwiseConv1d, layers.DepthwiseConv2d, Mixin)


def convert(
    model: _Model,
    *,
    report: bool = False,
    fuse_loss: bool = False,
    quantize: str | tuple[str, tuple[int, int]] | None = None,
    exclude: Iterable[str] = (),
    precision: str | None = None,
) -> _Model:
    """Put the model's linear layers, experts and depthwise convolutions on our kernels, fuse its blocks, and return it.

    It works in place, and only on exact types. Parameters, ties, hooks and `state_dict` keys stay as they are.
    With `report`, it prints what will run on our kernels and why the rest will not, and at the first call, what
    was fused. Without, it warns of layers that someone else's change keeps off the kernels. With `fuse_loss`, a
    model that is trained with labels computes its cross-entropy with `linear_cross_entropy`, and
    returns no logits. Transformers keeps the choice of experts in the config, which another model may share.

    `quantize` is a format of `tt.quantize`, or a format and a block. It replaces the weights of linear layers and of
    experts, where that is safe, by frozen quantised ones. Layers that transformers loaded in fp8, compressed-tensors
    or MXFP4 are taken over as they are. `exclude` holds names of modules, or glob patterns. Each is left as it is,
    with its children.

    With `precision="fp8"`, the products of both passes run on operands that are cast to fp8 in blocks. Parameters and
    gradients keep their types. Heads, routers and small layers stay in 16 bits, and the report names them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_model(model, precision)
    excluded = excluded_modules(model, exclude)
    choice = None if quantize is None else _checked_choice(model, quantize)
    takeover.take_over(model, excluded)
    outcomes = [found for name, x in model.named_modules() if (found := _convert_layer(name, x, x in excluded))]
    outcomes += _convert_experts(model, excluded)
    adapters.match_wrappers(model)
    if choice:
        _quantize(model, choice, {*excluded, *(x.module for x in outcomes if x.reason)})
    outcomes = _with_formats(model, outcomes)
    for module in model.modules():
        # A block would fuse its excluded children too.
        if may_be_block(module) and not hides_forward(module) and excluded.isdisjoint(module.modules()):
            change_class(module, subclass_of(Block, type(module)))
    outcomes = _with_subclasses_in_blocks(model, outcomes)
    in_16_bits = put_in_fp8(model, outcomes) if precision else []
    replay_generation([x for x in model.modules() if x not in excluded], report)
    has_blocks = any(isinstance(x, Block) and any(y.ndim == 2 for y in x.parameters()) for x in model.modules())
    if not report and (warning := warning_for([x for x in outcomes if x.reason != EXCLUDED], has_blocks)):
        warnings.warn(warning, stacklevel=2)
    outcome = None
    if fuse_loss:
        outcome = loss.fuse_losses(model, excluded)
        if not report and outcome != "fused":
            warnings.warn(f"fuse_loss: {outcome}", stacklevel=2)
    if report:
        print_report(model, outcomes, of_loss=outcome, in_16_bits=in_16_bits)
    compile_at_first_call(model)
    return model


def _with_subclasses_in_blocks(model: nn.Module, outcomes: list[Outcome]) -> list[Outcome]:
    """A subclass of `nn.Linear` keeps its class, but a block round it can fuse the product that it calls."""
    inside = {part for module in model.modules() if isinstance(module, Block) for part in module.modules()}
    subclasses = set(filter(is_linear_subclass, inside))
    return [x._replace(reason=IN_A_BLOCK) if x.module in subclasses else x for x in outcomes]


def _checked_choice(model: nn.Module, quantize: Any) -> Choice:
    choice = checked_choice(quantize)
    earlier = {held[:2] for module in quantized_modules(model).values() for held in module._held.values()} - {choice}
    if found := earlier or takeover.loaded_method(model):
        raise ValueError(f"the model is already quantised, as {found}")
    return choice


def _quantize(model: nn.Module, choice: Choice, left: Collection[nn.Module]) -> None:
    try:
        for module in quantizable(model, {*left, *adapters.adapted_in_place(model)}).values():
            is_offloaded = any(parameter.is_meta for parameter in module.parameters())
            if not (is_offloaded or hides_forward(module)):
                quantize_module(module, choice)
    finally:
        adapters.match_wrappers(model)
    if not quantized_modules(model):
        warnings.warn("quantize: there is no layer that can be quantised", stacklevel=3)


def _with_formats(model: nn.Module, outcomes: list[Outcome]) -> list[Outcome]:
    """Quantised modules are a kind of their own. Some experts are on our kernels only when they are quantised."""
    known, quantized = {x.module for x in outcomes}, quantized_modules(model)
    outcomes = outcomes + [Outcome(name, x, "expert layer") for name, x in quantized.items() if x not in known]
    formats = {x: next(iter(x._held.values())).format for x in quantized.values()}
    return [x._replace(kind=f"{formats[x.module]} {x.kind}") if x.module in formats else x for x in outcomes]


def _convert_layer(name: str, module: Any, is_excluded: bool) -> Outcome | None:
    """What became of a linear layer or a convolution. None for any other module."""
    kind = type(module)
    is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d)
    if not (is_convolution or isinstance(module, nn.Linear) or CONV1D in map(type_name, kind.__mro__)):
        return None
    if is_convolution and not embeds_patches(module) and (reason := _unsupported_convolution(module)):
        return Outcome(name, module, "convolution", reason)
    what = kind_of_convolution(module) if is_convolution else "linear layer"
    if is_excluded:
        return Outcome(name, module, what, EXCLUDED)
    if isinstance(module, QuantizedModule) and module._original is not layers.Linear:
        module._is_converted = True  # type: ignore[attr-defined]
    if not isinstance(module, _OURS):
        if kind not in _LAYERS and type_name(kind) != CONV1D:
            return Outcome(name, module, what, f"{kind.__name__} is a subclass")
        if reason := _unsupported_parameter(module, is_convolution):
            return Outcome(name, module, what, reason, is_surprising=True)
        if hides_forward(module):
            return Outcome(name, module, what, "its forward has been replaced", is_surprising=True)
        change_class(module, _LAYERS.get(kind) or subclass_of(layers.Conv1D, kind))
        module._is_converted = True
    if module._is_patched():
        return Outcome(name, module, what, "its class has been patched", is_surprising=True)
    return Outcome(name, module, what)


def _convert_experts(model: nn.Module, excluded: Collection[nn.Module]) -> list[Outcome]:
    """Transformers chooses an implementation for all the experts that share a config, so one that is left holds all."""
    found = {name: x for name, x in model.named_modules() if experts.is_experts(x) and x not in excluded}
    reasons = {id(module.config): reason for module in found.values() if (reason := experts.why_left(module))}
    left = {
        name: x for name, x in model.named_modules() if x in excluded and (experts.is_experts(x) or type(x) is Experts)
    }
    experts_choice.choose_ours([x for x in found.values() if id(x.config) not in reasons], left.values())
    outcomes = [Outcome(name, x, "expert layer", reasons.get(id(x.config)), True) for name, x in found.items()]
    outcomes += [Outcome(name, x, "expert layer", EXCLUDED) for name, x in left.items()]
    ours = {name: x for name, x in model.named_modules() if isinstance(x, Experts) and name not in left}
    return outcomes + [Outcome(name, x, "expert layer") for name, x in ours.items()]


def _unsupported_parameter(module: nn.Module, is_convolution: bool) -> str | None:
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in (nn.Parameter, Tensor) and (is_convolution or not any_distributed([parameter])):
            return f"its {name} is a {type(parameter).__name__}"
        if parameter.dtype not in OPERAND_TYPES or parameter.layout != torch.strided:
            return f"its {name} is {parameter.dtype} in the layout {parameter.layout}"
    return None


def _unsupported_convolution(module: nn.Conv1d | nn.Conv2d) -> str | None:
    if module.groups != module.in_channels or (module.groups == 1 and not isinstance(module, _OURS)):
        return "it is not depthwise"
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    return f"its filter is over {MOST_TAPS} wide" if max(module.kernel_size) > MOST_TAPS else None
