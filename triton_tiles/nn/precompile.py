"""Compiles a model's kernels in parallel at its first call, by rehearsing that call on a copy of the model.

The copy has no hooks and none of the model's parameters, the arguments are copied, and random states are restored, so
the rehearsal leaves no trace. It cannot know what else a user's own `forward` does, so it runs only libraries' code.
Where there is no rehearsal, or past the point where one fails, kernels compile one by one as they are met.
"""

import contextlib
import copy
import inspect
import logging
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..ops.common import torch_private
from ..runtime.precompile import compiling_together
from ..tuning import tuner

_LIBRARIES = {"torch", "torchvision", "transformers", "kernels", "timm", "diffusers", "peft", "triton_tiles"}
_PARAMETER_SPACING = 256  # elements between two dummy parameters' starts: apart, and aligned like real ones

_log = logging.getLogger(__name__)


def compile_at_first_call(model: nn.Module) -> None:
    """Give the model a forward pre-hook that removes itself. Without a GPU there is nothing to compile."""
    if torch.cuda.device_count() and _before_first_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_first_call, with_kwargs=True)


def _before_first_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    torch_private.remove_hooks(model, lambda hook: hook is _before_first_call)
    if all(parameter.is_cuda for parameter in model.parameters()) and can_rehearse(model):
        with compiling_together():
            try:
                rehearse(model, args, kwargs)
            except Exception:  # the real call will raise it, if it is not the rehearsal's own
                _log.debug("the rehearsal of the first call ended early", exc_info=True)


def can_rehearse(model: nn.Module) -> bool:
    """Whether a call of a copy would go unnoticed: by the user's code, a tracer, a tuner, a capture and other ranks."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        torch_private.is_plain_eager()
        and not torch_private.has_hooks(nn.Module())  # those on all modules
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None  # type: ignore[attr-defined]
        and not tuner.open_blocks
        and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        and not (distributed and torch.distributed.get_world_size() > 1)
        and all(type(parameter) in torch_private.PLAIN_TYPES for parameter in model.parameters())
        and all(map(_runs_only_libraries, model.modules()))
    )


def _runs_only_libraries(module: nn.Module) -> bool:
    if (processor := getattr(module, "processor", None)) is not None:  # which diffusers' attention calls
        package = type(processor).__module__.partition(".")[0]
        if package not in _LIBRARIES:
            return False
    return has_libraries_forward(type(module)) and "forward" not in vars(module) and module._compiled_call_impl is None


def has_libraries_forward(kind: type) -> bool:
    # A mixin's subclass calls its original's present `forward`, but wraps the one that it was made with.
    members = [vars(base) for base in kind.__mro__ if "_original" not in vars(base)]
    forwards = [each["forward"] for each in members if "forward" in each]
    forwards += [inspect.unwrap(forward) for forward in forwards]
    packages = {getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0] for forward in forwards}
    return packages <= _LIBRARIES


def rehearse(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call a copy of the model on copies of the arguments, and run its backward pass if it has one."""
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    copies = {id(x): x.detach().clone().requires_grad_(x.requires_grad) for x in inputs} | _dummy_parameters(model)
    leaves = [x for x in copies.values() if x.requires_grad]
    hooks = [value for module in model.modules() for name, value in vars(module).items() if _holds_hooks(name, value)]
    twin, args, kwargs = copy.deepcopy((model, args, kwargs), copies | {id(each): type(each)() for each in hooks})
    devices = {x.device for x in copies.values() if x.is_cuda}
    kind = "cuda" if devices else "cpu"
    # Autocast's cache would hold the dummies' casts for as long as the real call's.
    uncached = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False)
    with _keeping_random_states(devices):
        with uncached:
            results = [x for x in tree_leaves(twin(*args, **kwargs)) if isinstance(x, Tensor) and x.requires_grad]
        results = [x for x in results if x.ndim == 0] or results[:1]  # a loss, or else the main result
        if results and torch.is_grad_enabled():
            with torch.autocast(kind, enabled=False):
                torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results], allow_unused=True)


def _holds_hooks(name: str, value: object) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _dummy_parameters(model: nn.Module) -> dict[int, Tensor]:
    """By the id of the real one. They overlap in one buffer, so together they take the room of the largest."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in model.parameters():
        kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter)
    dummies: dict[int, Tensor] = {}
    for parameters in kinds.values():
        layouts = [torch.empty_like(parameter, device="meta") for parameter in parameters]
        size = max(layout.numel() for layout in layouts) + _PARAMETER_SPACING * len(parameters)
        buffer = parameters[0].new_full((size,), 0.01)
        for index, (real, layout) in enumerate(zip(parameters, layouts, strict=True)):
            dummy = buffer.as_strided(layout.shape, layout.stride(), _PARAMETER_SPACING * index).data
            dummies[id(real)] = nn.Parameter(dummy, real.requires_grad)
    return dummies


@contextlib.contextmanager
def _keeping_random_states(devices: set[torch.device]) -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices)):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
