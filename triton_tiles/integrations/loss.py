"""`convert(model, fuse_loss=True)`: a language model's head and loss as one `linear_cross_entropy`.

The model's own `forward` still runs. In a training call, its head returns `DeferredLogits`.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..nn.called import note_call
from ..nn.class_change import change_class
from ..nn.layers import Linear
from ..nn.subclasses import Mixin, subclass_of
from ..ops.common.arguments import OPERAND_TYPES
from ..ops.common.torch_private import PLAIN_TYPES, is_watched
from .deferred_logits import DeferredLogits
from .deferring_forward import DeferringForward
from .heads import is_users, name_of_head

_NO_LABELS = "not fused, as there were no labels"
_NO_LOSS = (
    "skipped, as there is no language model of transformers with a head to convert, and no forward that takes "
    "F.cross_entropy of a linear layer's result"
)

# For the report: what came of the loss in each model's latest call outside a compiler.
latest_outcomes = weakref.WeakKeyDictionary[nn.Module, str]()


def fuse_losses(model: nn.Module, excluded: Collection[nn.Module]) -> str:
    """Fuse each loss in the model, and say what came of the first.

    Of the user's modules only the outermost is taken, as it may need the logits that an inner one returns.
    """
    outcomes, inner = [], set[nn.Module]()
    for module in model.modules():
        if module not in inner and (outcome := fuse_loss(module, excluded)):
            outcomes.append(outcome)
            inner.update(module.modules() if isinstance(module, FusedOwnLoss) else ())
    return outcomes[0] if outcomes else _NO_LOSS


def fuse_loss(module: Any, excluded: Collection[nn.Module] = ()) -> str | None:
    """Fuse the module's loss and say what came of it. None means that it has no head and loss to convert."""
    if not isinstance(module, FusedLoss):
        if _is_language_model(module):
            name, head = None, module.get_output_embeddings()
        elif (name := name_of_head(module)) and not any(map(_is_language_model, module.modules())):
            head = module.get_submodule(name)
        else:
            return None
        if module in excluded or head in excluded:
            return None
        if "forward" in vars(module):
            return "skipped, as its forward has been replaced"
        change_class(module, subclass_of(FusedOwnLoss if name else FusedLoss, type(module)))
        if name:
            module._head_name = name
    _, obstacle = _head_layers(module)
    return f"unfused while {obstacle}" if obstacle else "fused"


def _is_language_model(module: Any) -> bool:
    """Asks the class, because wrappers such as PEFT's pass on their model's attributes."""
    kind = type(module)
    if not (hasattr(kind, "get_output_embeddings") and hasattr(kind, "loss_function")):
        return False
    return "labels" in inspect.signature(kind.forward).parameters and module.get_output_embeddings() is not None


class FusedLoss(Mixin):
    """For a model of transformers."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)  # first, since the model may be a block, which sets `forward` too
        if "_original" in vars(cls):
            # transformers reads a class's source file for what it supports, and the signature for what to pass.
            cls.__module__, cls.__doc__ = cls._original.__module__, cls._original.__doc__
            cls.forward = fusing_forward(cls._original, issubclass(cls, FusedOwnLoss))  # type: ignore[attr-defined]


class FusedOwnLoss(FusedLoss):
    """For a model whose own code calls `F.cross_entropy`. Which of its arguments are labels is not known."""

    _head_name: str

    def _head(self) -> Any:
        head: Any = self
        for attribute in self._head_name.split("."):
            head = getattr(head, attribute, None)
        return head


def fusing_forward(original: Any, is_own_loss: bool) -> Any:
    position = None if is_own_loss else list(inspect.signature(original.forward).parameters).index("labels") - 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_labels = position is None or (args[position] if len(args) > position else kwargs.get("labels")) is not None
        if not (has_labels and self.training):  # in eval mode the logits are wanted, as for `Trainer`'s metrics
            _note(self, "not fused, as the model was in eval mode" if has_labels else _NO_LABELS)
            return original.forward(self, *args, **kwargs)
        layers, obstacle = _head_layers(self)
        if obstacle:
            _warn(self, obstacle)
            return original.forward(self, *args, **kwargs)
        heads = [DeferringForward(layer) for layer in layers]
        try:
            for head in heads:
                head.attach()
            result = _without_stand_ins(original.forward(self, *args, **kwargs))
        finally:
            for head in heads:
                head.detach()
        calls = [call for head in heads for call in head.calls]
        if is_own_loss:
            for call in calls:
                call.end()
        if is_own_loss and not (any(call.is_fused for call in calls) or _holds_a_loss(result)):
            _note(self, _NO_LABELS)
        elif needs := [call.needed_by for call in calls if call.needed_by]:
            _warn(self, f"its logits are needed, by {needs[0]}")
        elif not calls:
            _warn(self, next((x.obstacle for x in heads if x.obstacle), "its forward does not call its head"))
        else:
            _note(self, "fused")
            note_call(*[call.layer for call in calls])
        return result

    return forward


def _holds_a_loss(result: Any) -> bool:
    """It decides only whether to warn."""
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(x, Tensor) and x.ndim == 0 for x in tree_leaves(getattr(result, "__dict__", None) or result))


def _head_layers(model: Any) -> tuple[list[nn.Linear], str | None]:
    """The layers that give logits, and what stops their fusing. Hooks and wrappers come and go, so each call asks.

    They are the head, or the widest linear layers inside a wrapper, such as PEFT's for a head that is trained.
    """
    head = model._head() if isinstance(model, FusedOwnLoss) else model.get_output_embeddings()
    modules = [] if head is None else list(head.modules())
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    if len(layers) > 1:
        widest = max([layer.out_features for layer in layers])
        layers = [layer for layer in layers if layer.out_features == widest]
    return layers, _obstacle(model, modules, layers)


def _obstacle(model: Any, head: list[nn.Module], layers: list[nn.Linear]) -> str | None:
    if not layers:
        return "its head is not a linear layer"
    if any(is_watched(module) for module in head):
        return "its head has a hook, or its forward has been replaced"
    for layer in layers:
        is_known = type(layer) in (nn.Linear, Linear) or is_users(type(layer))
        if not is_known or Linear._is_patched(layer):  # type: ignore[arg-type]
            return f"its head is a {type(layer).__name__} with a forward of its own"
        if type(layer.weight) not in PLAIN_TYPES or layer.weight.dtype not in OPERAND_TYPES:
            return f"its head's weight is a {type(layer.weight).__name__} of {layer.weight.dtype}"
    if "_loss_function" in vars(model) or F.cross_entropy.__module__ != F.__name__:
        return "its loss function has been replaced"
    return None


def _without_stand_ins(result: Any) -> Any:
    """A tuple keeps None in the logits' place. transformers' outputs hold no key for a field that is None."""
    if isinstance(result, DeferredLogits):
        return result.as_result()
    if type(result) in (tuple, list):
        return type(result)([_without_stand_ins(each) for each in result])
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return type(result)(*[_without_stand_ins(each) for each in result])
    if type(result) is dict:
        return {key: _without_stand_ins(each) for key, each in result.items()}
    if isinstance(result, dict) and any(isinstance(each, DeferredLogits) for each in result.values()):
        return type(result)(**{key: _without_stand_ins(each) for key, each in result.items()})
    if not (result is None or isinstance(result, dict | Tensor)):
        for name in getattr(result, "__dataclass_fields__", ()):
            if isinstance(logits := getattr(result, name, None), DeferredLogits):
                object.__setattr__(result, name, logits.as_result())  # it may be frozen
    return result


def _note(model: nn.Module, outcome: str) -> None:
    if not torch.compiler.is_compiling():
        latest_outcomes[model] = outcome


def _warn(model: nn.Module, reason: str) -> None:
    _note(model, f"not fused, as {reason}")
    if not torch.compiler.is_compiling():
        warnings.warn(f"the loss of {type(model).__name__} is not fused, as {reason}", stacklevel=3)
