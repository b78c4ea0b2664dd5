"""Every private torch API that the ops use."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled, is_inference_mode_enabled
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_F = TypeVar("_F", bound=Callable[..., Any])
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)  # in torch.nn.modules.module
PATCHER_OF_MODULE_INIT = "torch._dynamo.mutation_guard"  # from a process's first torch.compile on

# Unlike autograd.Function, it may be applied inside an op's autograd kernel, once for each level of torch.func.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level = enable_single_level_autograd_function
transforms_are_active = torch._C._are_functorch_transforms_active
any_autocast_is_enabled = torch._C._is_any_autocast_enabled
sm_carve_out = torch._C._get_sm_carveout_experimental  # the SMs that products leave to other streams, or None
dict_version = torch._C._dynamo.guards.dict_version  # type: ignore[attr-defined]
is_fake = fake_tensor.is_fake  # as under a compiler, which traces backward passes with `is_compiling()` false
is_zero_tensor = torch.Tensor._is_zerotensor  # some gradients are: they have no memory, yet a slice has an address

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_tracing = torch._C._is_tracing


def constant_under_compile(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_tangent(tensors: Iterable[torch.Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_plain_eager() -> bool:
    """Whether no compiler, tracer, transform, mode or forward-mode level is active. A default device is none."""
    if _function_mode() and any(type(x) is not DeviceContext for x in _get_current_function_mode_stack()):
        return False
    return not (_dispatch_modes() or transforms_are_active() or _tracing() or forward_ad._current_level >= 0)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def records_gradients() -> bool:
    return is_grad_enabled() and not is_inference_mode_enabled()


def can_skip_dispatcher(tensors: Iterable[torch.Tensor]) -> bool:
    return is_plain_eager() and all(
        type(x) in PLAIN_TYPES and torch._C._dispatch_keys(x).raw_repr() in _PLAIN_KEYS for x in tensors
    )


def guard_on(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's check that as many distinct tensors are like these in everything but their addresses and values."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _plain_keys() -> frozenset[int]:
    """Dispatch keys of dense tensors. Others, such as a lazy negation's, ask for work that the dispatcher does."""
    keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
    plain = []
    for backend in ("CPU", "CUDA"):
        inference = keys(getattr(key, backend)).add(getattr(key, f"Autocast{backend}"))
        plain += [inference, inference.add(getattr(key, f"Autograd{backend}")).add(key.ADInplaceOrView)]
    return frozenset(keyset.raw_repr() for keyset in plain)


_PLAIN_KEYS = _plain_keys()


@contextlib.contextmanager
def outer_levels_differentiating() -> Iterator[None]:
    """A Function's forward turns both modes of autograd off, also for the outer levels of torch.func."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def redispatch_below_autograd(op: Any, keyset: Any, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def release_saved_tensors(ctx: Any) -> None:
    """In the middle of a backward pass, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def versions_of(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """Each grows when its tensor is changed in place."""
    return [x._version for x in tensors if x is not None]


def tf32_is_allowed() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def set_forward_hooks(module: torch.nn.Module, *hooks: Callable[..., Any]) -> None:
    """Replace all of a module's forward hooks. Dynamo traces this, but not `register_forward_hook`."""
    module._forward_hooks = OrderedDict(enumerate(hooks))


def remove_hooks(module: torch.nn.Module, is_removed: Callable[[Any], bool]) -> None:
    """Of its forward hooks and pre-hooks. A handle would not follow a module through a copy or a pickle."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_removed(hook)]:
            hooks.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of the module does more than its `forward`."""
    own = [getattr(module, name) for name in MODULE_HOOKS]
    return any(own + [getattr(torch.nn.modules.module, name) for name in GLOBAL_HOOKS])


def is_watched(module: torch.nn.Module) -> bool:
    """Whether someone could tell if a block read its parameters and never called it.

    Accelerate's offloading, for one, sets `forward` on the instance.
    """
    return has_hooks(module) or "forward" in module.__dict__
