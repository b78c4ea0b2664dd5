"""What `convert` says about its work: at once, and after the model's first call."""

import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..fusion.block import Block
from ..integrations import loss
from ..ops.common.torch_private import remove_hooks
from . import call_report
from .called import was_called
from .method_sources import is_only_used
from .outcomes import IN_A_BLOCK, Outcome, lines_of, phrases_of, plural
from .precision import is_in_fp8
from .quantized_layer import QuantizedModule
from .subclasses import is_pretrained


def print_report(
    model: nn.Module, outcomes: Sequence[Outcome], of_loss: str | None, in_16_bits: Sequence[Outcome] = ()
) -> None:
    """`of_loss` is what `fuse_loss` said. A block is traced when it is called, so the second half may have to wait."""
    has_run = call_report.has_run(model)
    layers, in_doubt = (_as_observed(model, outcomes), []) if has_run else _as_expected(model, outcomes)
    print(*_layer_lines(model, layers, in_doubt), sep="\n")
    in_fp8 = [x for x in outcomes if is_in_fp8(x.module)]
    for line in lines_of("in fp8", in_fp8) + lines_of("16 bits", in_16_bits):
        print(line)

    language_models = [module for module in model.modules() if isinstance(module, loss.FusedLoss)]
    awaits_loss = not all(module in loss.latest_outcomes for module in language_models)
    if of_loss not in (None, "fused"):
        print(f"The loss: {of_loss}.")
    elif awaits_loss:
        print(
            f"The loss: to be fused when {type(language_models[0]).__name__} is called with labels, in training mode."
        )
    elif language_models:
        print(*call_report.loss_lines(model), sep="\n")
    if has_run and (blocks := call_report.block_lines(model)):
        print(*blocks, sep="\n")
    if awaits_loss or (not has_run and (in_doubt or call_report.has_blocks(model))):
        print("  The next call will say what ran." if has_run else "  The first call will say which blocks are fused.")
        _await_call(model)


def warning_for(outcomes: Sequence[Outcome], has_blocks: bool) -> str | None:
    """Nothing, unless the result is one that the caller would not expect."""
    left = [x for x in outcomes if x.reason not in (None, IN_A_BLOCK)]
    converted = [x for x in outcomes if x.reason in (None, IN_A_BLOCK)]
    subclasses = [x for x in left if x.kind == "linear layer"]
    is_minor = sum(_parameters_of(subclasses).values()) <= sum(_parameters_of(converted).values())
    reasons = "; ".join(phrases_of(x for x in left if x.is_surprising or not (converted and is_minor)))
    if not (converted or has_blocks):
        return f"convert changed nothing: it left {reasons}" if reasons else "convert found no layer that it knows"
    return f"convert left {reasons}" if reasons else None


def _as_observed(model: nn.Module, outcomes: Sequence[Outcome]) -> list[Outcome]:
    reasons = {x.module: x.reason for x in call_report.uncalled_layers(model)}
    outcomes = [x._replace(reason=None) if x.reason == IN_A_BLOCK and was_called(x.module) else x for x in outcomes]
    return [x._replace(reason=x.reason or reasons.get(x.module)) for x in outcomes]


def _as_expected(model: nn.Module, outcomes: Sequence[Outcome]) -> tuple[list[Outcome], list[Outcome]]:
    """Before any call, only the source can say which layers will not be called. Those in doubt come second."""
    layers, in_doubt = [], []
    for outcome in outcomes:
        if outcome.reason:
            layers.append(outcome)
        elif is_only_used(model, outcome.name, r"\.weight\b"):
            layers.append(outcome._replace(reason="its parent uses its weight and never calls it"))
        elif is_only_used(model, outcome.name, r"\s*[,)]"):
            in_doubt.append(outcome._replace(reason="its parent does not call it, but passes it on"))
        else:
            layers.append(outcome)
    return layers, in_doubt


def _layer_lines(model: nn.Module, layers: Sequence[Outcome], in_doubt: Sequence[Outcome]) -> list[str]:
    """A line for each kind of module and each reason. Every parameter is counted once, however it is tied."""
    converted, left = [x for x in layers if not x.reason], [x for x in layers if x.reason]
    seen = _parameters_of(converted)
    covered, counts, others = sum(seen.values()), Counter[str](), []
    known = [*left, *in_doubt]
    for index, outcome in enumerate([*known, *_every_module(model)]):
        if new := {key: size for key, size in _parameters_of([outcome]).items() if key not in seen}:
            seen |= new
            counts[outcome.kind] += sum(new.values())
            others += [outcome] if index >= len(known) else []
    total = sum(seen.values())
    lines = [f"{type(model).__name__}: {covered / max(total, 1):.1%} of {total:,} parameters are on our kernels"]
    lines += lines_of("converted", converted) + lines_of("in doubt", in_doubt) + lines_of("left", left + others)
    shares = ", ".join(f"{count:,} in {plural(kind)}" for kind, count in counts.most_common())
    return [*lines, f"  The other parameters: {shares}."] if shares else lines


def _every_module(model: nn.Module) -> Iterator[Outcome]:
    """Each with the reason why its own parameters are left, if it is none of the layers that `convert` knows."""
    in_blocks = {part for module in model.modules() if isinstance(module, Block) for part in module.modules()}
    for name, module in model.named_modules():
        may_fuse = module in in_blocks and all(x.ndim <= 1 for x in module.parameters(recurse=False))
        reason = IN_A_BLOCK if may_fuse else "convert has no layer for its class"
        yield Outcome(name, module, type(module).__name__, reason)


def _parameters_of(outcomes: Iterable[Outcome]) -> dict[int, int]:
    """The sizes of the modules' own, by identity. A quantised weight counts as the parameter that it was."""
    counts: dict[int, int] = {}
    for module in (outcome.module for outcome in outcomes):
        counts |= {id(x): x.numel() for x in module.parameters(recurse=False)}
        if isinstance(module, QuantizedModule):
            counts |= {id(module._parameters[key]): 0 for name in module._held for key in module._stored_names(name)}
            counts[id(module)] = sum(math.prod(held.shape) for held in module._held.values())
    return counts


def _await_call(model: nn.Module) -> None:
    """Some trainers never call the model, but only its backbone, and so each model inside it gets a hook too."""
    _remove_hooks(model)
    model.register_forward_hook(_after_first_call)
    for name, module in model.named_modules():
        if name and is_pretrained(module):
            module.register_forward_hook(_AfterInnerCall(model, name))


def _remove_hooks(model: nn.Module) -> None:
    for module in model.modules():
        remove_hooks(module, lambda hook: hook is _after_first_call or type(hook) is _AfterInnerCall)


def _after_first_call(model: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _print_call(model, "")


class _AfterInnerCall:
    """The forward hook of the module with this `name` in the model."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self._model, self._name, self._has_waited = model, name, False

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        outer = {id(x) for x in self._model.modules() if x is not module and (x is self._model or is_pretrained(x))}
        callers = [x.f_code.co_name for x, _ in traceback.walk_stack(None) if id(x.f_locals.get("self")) in outer]
        if not callers:
            _print_call(self._model, self._name)
        elif "_call_impl" not in callers:  # a wrapper has called `forward`, so no hook will mark that call's end
            if self._has_waited:
                _print_call(self._model, "")
            self._has_waited = True


def _print_call(model: nn.Module, name: str) -> None:
    """Of the module with this `name`."""
    _remove_hooks(model)
    called = model.get_submodule(name)
    inside, uncalled = set(called.modules()), list(call_report.uncalled_layers(model))
    outside = [
        x._replace(reason="it is on our kernels only if it is called") for x in uncalled if x.module not in inside
    ]
    kind = type(called).__name__
    lines = [f"{kind} ({name}), as it was called on its own:" if name else f"{kind}, as it was called:"]
    lines += call_report.block_lines(called, name)
    lines += lines_of("not run", (x for x in uncalled if x.module in inside)) + lines_of("outside", outside)
    print(*lines, *call_report.loss_lines(model), sep="\n")
