"""ATen operations written in simpler ones. Each returns NotImplemented where its operation is already a primitive.

torch's own decompositions serve for everything else. They are right in value, but a program is differentiated after
it is decomposed, so these also keep torch's gradient at kinks and never let an unused branch overflow into 0 * Inf.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, where

from .refusal import Refusal

Value = Tensor | float

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _tensor(value: Value, like: Value) -> Tensor:
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.result_type(value, like))


@functools.cache
def _first_takes_ties(function: Callable[..., Tensor], tensor_bound: bool = True) -> bool:
    """Whether all the gradient of `function(x, bound)` goes to x where the two are equal. Newer torch says no."""

    def slope() -> bool:
        x = torch.zeros((), requires_grad=True)
        function(x, torch.zeros(()) if tensor_bound else 0).backward()
        return bool(x.grad == 1)

    with ThreadPoolExecutor(1) as thread:  # out of the recorder's sight
        return thread.submit(slope).result()


def _bounded(x: Tensor, bound: Value, below: bool) -> Tensor:
    """`x`, kept from going `below` the bound, or else above it."""
    within, beyond = (torch.ge, torch.lt) if below else (torch.le, torch.gt)
    if not isinstance(bound, Tensor):
        reaches = beyond if _first_takes_ties(torch.clamp, tensor_bound=False) else torch.le if below else torch.ge
        return where(reaches(x, bound), bound, x)
    if _first_takes_ties(torch.clamp):
        return where(~within(x, bound) & (x == x), bound, x)  # a NaN on either side comes through
    return torch.maximum(x, bound) if below else torch.minimum(x, bound)


def _clamp(x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    x = x if min is None else _bounded(x, min, below=True)
    return x if max is None else _bounded(x, max, below=False)


def _extreme_of_numbers(x: Tensor, y: Tensor, largest: bool) -> Tensor:
    """fmax and fmin, which pass over a NaN."""
    if _first_takes_ties(torch.fmax):
        return where((x >= y if largest else x <= y) | y.isnan(), x, y)
    return where(y.isnan(), x, where(x.isnan(), y, torch.maximum(x, y) if largest else torch.minimum(x, y)))


def _hardtanh(x: Tensor, min_val: Value = -1, max_val: Value = 1) -> Tensor:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _softplus(x: Tensor, beta: Value = 1, threshold: Value = 20) -> Tensor:
    linear = x * beta > threshold
    return where(linear, x, where(linear, 0, x * beta).exp().log1p() / beta)


def _elu(x: Tensor, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Tensor:
    return where(x > 0, x, (where(x > 0, 0, x) * input_scale).expm1() * alpha) * scale


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate == "none":
        return NotImplemented
    return x * torch.sigmoid(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * (x * x)))  # (1 + tanh u) / 2 = sigmoid 2u


def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    if approximate == "none":
        return NotImplemented
    gate = torch.sigmoid(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * (x * x)))
    return gradient * (gate + x * gate * (1 - gate) * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * (x * x)))


def _pow(x: Value, exponent: Value) -> Any:
    if isinstance(exponent, Tensor) or not isinstance(x, Tensor):
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if exponent not in range(-8, 9):
        return NotImplemented
    power = math.prod([x] * abs(int(exponent)), start=torch.ones_like(x))
    return power if exponent >= 0 else 1 / power


def _fmod(x: Tensor, y: Value) -> Any:
    if torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return x - y * torch.div(x, y, rounding_mode="trunc")


def _truncated_too_high(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where rounding a quotient towards zero went up, so that flooring gives one less."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(x: Value, y: Value) -> Tensor:
    x, y = _tensor(x, y), _tensor(y, x)
    rest = torch.fmod(x, y)
    return where(_truncated_too_high(rest, y), rest + y, rest)


def _div(x: Tensor, y: Value, rounding_mode: str | None = None) -> Any:
    floating = torch.result_type(x, y).is_floating_point
    if rounding_mode == "trunc" and floating:
        return (x / y).trunc()
    if rounding_mode != "floor":
        return NotImplemented
    x, y = _tensor(x, y), _tensor(y, x)
    rest = torch.fmod(x, y)
    truncated = where(y == 0, x / y, ((x - rest) / y).round()) if floating else x.div(y, rounding_mode="trunc")
    return where(_truncated_too_high(rest, y), truncated - 1, truncated)


def _round(x: Tensor, decimals: int = 0) -> Any:
    return (x * 10.0**decimals).round() / 10.0**decimals if decimals else NotImplemented


def _times_logarithm(x: Value, y: Value, logarithm: Callable[[Tensor], Tensor]) -> Tensor:
    """0 where x is 0, even if the logarithm is not finite."""
    x, y = _tensor(x, y), _tensor(y, x)
    ignored = (x == 0) & (y == y) & ~logarithm(y).isfinite()
    return where(ignored, 0, x * logarithm(where(ignored, 1, y)))


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * exponent.exp2()


def _logit(x: Tensor, eps: Value | None = None) -> Tensor:
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


def _index_put(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = number`."""
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool or mask.shape != x.shape or value.ndim:
        raise Refusal("only `x[mask] = number` is elementwise; use torch.where")
    return where(mask, x + value if accumulate else value, x)


def _sinc(x: Tensor) -> Tensor:
    angle = where(x == 0, 1, x) * math.pi
    return where(x == 0, 1, angle.sin() / angle)


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    """ATen numbers a loss's reductions: none, mean, sum."""
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _huber(x: Tensor, target: Tensor, delta: Value) -> Tensor:
    error = x - target
    return where(error.abs() < delta, 0.5 * error * error, (error.abs() - 0.5 * delta) * delta)


def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    loss = -(positive * F.logsigmoid(x) + (1 - target) * F.logsigmoid(-x))
    return _reduced(loss if weight is None else loss * weight, reduction)


# These get their operands as they are. All others get them in the type that the result is computed in.
WITHOUT_PROMOTION = {"masked_fill", "index_put", "copy"}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=None: NotImplemented if alpha is None else x + _tensor(y, x) * alpha,
    "sub": lambda x, y, alpha=None: NotImplemented if alpha is None else x - _tensor(y, x) * alpha,
    "rsub": lambda x, y, alpha=1: torch.sub(_tensor(y, x), x * alpha),
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: torch.div(_tensor(1, x), x),
    "div": _div,
    "floor_divide": lambda x, y: _div(x, y, "floor"),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _pow,
    "round": _round,
    "frac": lambda x: x - x.trunc(),
    "sign": _sign,
    "sgn": _sign,
    "xlogy": lambda x, y: _times_logarithm(x, y, torch.log),
    "special_xlog1py": lambda x, y: _times_logarithm(x, y, torch.log1p),
    "sinc": _sinc,
    "fmax": functools.partial(_extreme_of_numbers, largest=True),
    "fmin": functools.partial(_extreme_of_numbers, largest=False),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x),
    "signbit": lambda x: (torch.copysign(torch.ones_like(x), x) if x.is_floating_point() else x) < 0,
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
    "bitwise_not": lambda x: x ^ (True if x.dtype == torch.bool else -1),
    "logical_not": lambda x: ~x.bool(),
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda x, value: where(torch.zeros_like(x, dtype=torch.bool), x, value),
    "copy": lambda x, source, non_blocking=False: source,
    "index_put": _index_put,
    "ldexp": _ldexp,
    "logit": _logit,
    "special_entr": lambda x: where(x < 0, -math.inf, -torch.xlogy(x, x)),
    "zero": torch.zeros_like,
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "_prelu_kernel": lambda x, weight: where(x > 0, x, x * weight),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * F.hardsigmoid(x),
    "hardshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x - _sign(x) * lambd),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-_softplus(-x, threshold=40), torch.zeros_like(x)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x, threshold=40).tanh(),
    "rrelu_with_noise": lambda x, noise, lower=1 / 8, upper=1 / 3, training=False, generator=None: (
        torch.rand_like(x) if training else F.leaky_relu(x, (lower + upper) / 2)
    ),
    "mse_loss": lambda x, target, reduction=1: _reduced((x - target) ** 2, reduction),
    "huber_loss": lambda x, target, reduction=1, delta=1.0: _reduced(_huber(x, target, delta), reduction),
    "smooth_l1_loss": lambda x, target, reduction=1, beta=1.0: _reduced(_huber(x, target, beta) / beta, reduction),
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "sigmoid_backward": lambda gradient, y: gradient * ((1 - y) * y),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
}
