"""Calls a model's own attention function, and keeps torch's SDPA from waiting for the host on padded batches.

On Hopper and later cards SDPA prefers cuDNN, which plans anew for every length: on an H200, 150 ms for the two passes,
and now and then a compile of seconds. So where lengths vary, SDPA is left to its other kernels.
"""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

ROUND_LENGTH = 128  # jobs of one length use a multiple of it. Other lengths are odd.
LONG_LENGTH = 4096  # from it on, cuDNN's kernels win back their planning
_MASK_ALIGNMENT = 16  # of rows, or SDPA pads a copy
_SDPA = "transformers.integrations.sdpa_attention"

_switching = threading.RLock()  # torch's switch is the whole process's
# For each attention module, mode and length: whether it is kept from cuDNN. None stands for all odd lengths.
_choices = weakref.WeakKeyDictionary[Any, dict[tuple[bool, int | None], bool]]()


def call_attention(function: Any, module: Any, query: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(module, query, key, value, mask, ...)`, which is one of transformers' attention functions.

    The query, the key and the value may each be a tuple of segments. It then runs on each, and gives no weights.
    """
    if type(query) is tuple:
        segments = zip(query, key, args[0], strict=False)
        return [_call(function, module, True, *each, *args[1:], **kwargs)[0] for each in segments], None
    # An image's patches that are not packed have one number.
    is_sequence = _mask_of(args, kwargs) is not None or getattr(module, "is_causal", True)
    return _call(function, module, is_sequence, query, key, *args, **kwargs)


def _mask_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("attention_mask")


def _call(function: Any, module: Any, may_vary: bool, query: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    mask = _mask_of(args, kwargs)
    is_sdpa = getattr(function, "__module__", None) == _SDPA
    if is_sdpa and (bias := kwargs.get("position_bias")) is not None:
        kwargs["position_bias"] = _for_fused_kernels(bias, query)
    if not (is_sdpa and may_vary and _lengths_vary(module, key)):
        return function(module, query, key, *args, **kwargs)
    if len(args) > 1 and mask is not None and kwargs.get("position_bias") is None:
        args = (args[0], _masks.additive(mask, query.dtype, module), *args[2:])
    return without_cudnn(function, module, query, key, *args, **kwargs)


def _for_fused_kernels(bias: Tensor, query: Tensor) -> Tensor:
    """transformers 5.17 leaves T5's bias with its heads innermost. SDPA would then hold all the scores, in fp32.

    The fused kernels keep what their backward pass needs only if an operand other than the bias has a gradient.
    """
    is_trained_alone = bias.requires_grad and not query.requires_grad
    return bias if bias.stride(-1) == 1 or is_trained_alone else bias.contiguous()


def _lengths_vary(module: Any, key: Tensor) -> bool:
    """Whether this length is odd, or first came after an odd one.

    A length keeps its answer, because checkpointing must recompute with the same kernel.
    """
    length = key.shape[-2]
    if length >= LONG_LENGTH:
        return False
    choices, training = _choices.setdefault(module, {}), module.training
    if length % ROUND_LENGTH:
        return choices.setdefault((training, None), True)
    return choices.setdefault((training, length), (training, None) in choices)


def without_cudnn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Unless the user has chosen among the kernels, as with `sdpa_kernel`."""
    with _switching:
        if not (cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()):
            return function(*args, **kwargs)
        cuda.enable_cudnn_sdp(False)
        try:
            return function(*args, **kwargs)
        finally:
            cuda.enable_cudnn_sdp(True)


class _AdditiveMasks(threading.local):
    """SDPA turns a boolean mask into an additive one in each layer. This does so once for all the layers of a pass."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, tuple[Any, ...], Tensor, set[int]]] = {}

    def additive(self, mask: Tensor, dtype: torch.dtype, module: Any) -> Tensor:
        is_capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
        if type(mask) is not Tensor or mask.dtype != torch.bool or mask.is_inference() or is_capturing:
            return mask
        made, key, state = self._made, id(mask), (mask._version, dtype, torch.is_inference_mode_enabled())
        _, made_for, additive, users = made.get(key) or (None, None, mask, set())
        if made_for != state or id(module) in users:  # a module that comes again starts another pass
            additive, users = _additive(mask, dtype), set()
            made[key] = weakref.ref(mask, lambda _: made.pop(key, None)), state, additive, users
        users.add(id(module))
        return additive


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    *leading, length = mask.shape
    padded = mask.new_full((*leading, length + -length % _MASK_ALIGNMENT), -math.inf, dtype=dtype)
    return padded[..., :length].masked_fill_(mask, 0)


_masks = _AdditiveMasks()
