"""The arguments of a linear cross-entropy, their checks, and the weight that they give each token's terms."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import checks
from ..common.arguments import OPERAND_TYPES, accumulator_type, check_matching_dtype

LOSS_SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "str reduction, int ignore_index, float label_smoothing, float? softcap, float z_loss"
)


class LossSpec(NamedTuple):
    """The ops' leading arguments. The first three have gradients."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float

    @property
    def classes(self) -> int:
        return self.linear_weight.shape[0]

    @property
    def loss_type(self) -> torch.dtype:
        return accumulator_type(self.input.dtype)

    @property
    def gradient_type(self) -> torch.dtype:
        """Gradients are made before the loss's scale is known, and unscaled they would underflow in fp16."""
        return torch.float32 if self.input.dtype == torch.float16 else self.input.dtype

    def check(self, casts: bool) -> None:
        """With `casts`, autocast is still to be applied."""
        self._check_tensors(casts)
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {self.reduction!r}')
        if not isinstance(self.ignore_index, int | torch.SymInt | numbers.Integral):
            raise TypeError(f"ignore_index must be an integer, not {type(self.ignore_index).__name__}")
        for name, value in (
            ("label_smoothing", self.label_smoothing),
            ("z_loss", self.z_loss),
            ("softcap", self.softcap),
        ):
            is_real = isinstance(value, float | int | torch.SymFloat | numbers.Real)
            if not is_real and not (name == "softcap" and value is None):
                raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, not {self.label_smoothing}")
        if not 0 <= self.z_loss < math.inf:
            raise ValueError(f"z_loss must be finite and not negative, not {self.z_loss}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, or None, not {self.softcap}")

    def _check_tensors(self, casts: bool) -> None:
        x, matrix = self.input, self.linear_weight
        checks.check_tensor("input", x, OPERAND_TYPES)
        checks.check_tensor("linear_weight", matrix, OPERAND_TYPES)
        checks.check_device("linear_weight", matrix, x.device)
        check_matching_dtype("linear_weight", matrix, "input", x, casts)
        if x.ndim == 0 or matrix.ndim != 2 or x.shape[-1] != matrix.shape[1] or matrix.shape[0] == 0:
            raise ValueError(
                f"input has shape {tuple(x.shape)} and linear_weight {tuple(matrix.shape)}; they must be "
                "(..., features) and (classes, features), with at least one class"
            )
        checks.check_tensor("target", self.target, (torch.int64, torch.int32))
        checks.check_device("target", self.target, x.device)
        if self.target.shape != x.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(self.target.shape)}, but input of shape {tuple(x.shape)} needs a class "
                f"index for each of {tuple(x.shape[:-1])}"
            )
        for name, vector in (("linear_bias", self.linear_bias), ("weight", self.weight)):
            if vector is not None:
                checks.check_tensor(name, vector, OPERAND_TYPES)
                checks.check_device(name, vector, x.device)
                if vector.shape != matrix.shape[:1]:
                    raise ValueError(f"{name} has shape {tuple(vector.shape)}, but there are {self.classes} classes")
        if self.linear_bias is not None:
            check_matching_dtype("linear_bias", self.linear_bias, "input", x, casts)


class Statistics(NamedTuple):
    """What the loss needs of each token's logits. `nll` is the label's negated log-probability.

    `smoothed_nll` is the sum of every class's, times the class's weight. Only label smoothing needs it.
    """

    nll: Tensor
    smoothed_nll: Tensor | None
    logsumexp: Tensor


class TokenWeights:
    """The factors of each token's `Statistics` in the loss, worked out on the device.

    Every `label` is a valid index. A token whose target is out of range has weights of NaN, as raising an error
    would make the host wait for the GPU.
    """

    def __init__(self, spec: LossSpec) -> None:
        target = spec.target.reshape(-1)
        self._spec, self._ignored = spec, target == spec.ignore_index
        self.label = target.clamp(0, spec.classes - 1)
        counted = torch.where(self.label == target, 1.0, math.nan).to(spec.loss_type).masked_fill_(self._ignored, 0)
        self.class_weights = None if spec.weight is None else spec.weight.to(spec.loss_type).contiguous()
        weights = counted if self.class_weights is None else counted * self.class_weights[self.label]
        self._divisor = weights.sum() if spec.reduction == "mean" else None
        self.label_weight = weights * (1 - spec.label_smoothing) if spec.label_smoothing else weights
        self.smoothing_weight = counted * (spec.label_smoothing / spec.classes) if spec.label_smoothing else None
        self.z_weight = counted * spec.z_loss if spec.z_loss else None
        if self.z_weight is not None and self._divisor is not None and spec.weight is not None:
            self.z_weight *= self._divisor / counted.sum().clamp_min(1)  # its mean is not weighted

    def loss(self, statistics: Statistics) -> Tensor:
        losses = self.label_weight * statistics.nll
        if self.smoothing_weight is not None:
            assert statistics.smoothed_nll is not None
            losses += self.smoothing_weight * statistics.smoothed_nll
        if self.z_weight is not None:
            losses += self.z_weight * statistics.logsumexp.square()
        losses.masked_fill_(self._ignored, 0)
        if self._spec.reduction == "none":
            return losses.view(self._spec.target.shape)
        return losses.sum() if self._divisor is None else losses.sum() / self._divisor

    def loss_gradients(self, gradient: Tensor | None) -> Tensor:
        """The gradient of each token's loss, from that of the result. None stands for 1."""
        each = self.label_weight.new_ones(()) if gradient is None else gradient.reshape(-1).to(self._spec.loss_type)
        return torch.where(self._ignored, 0, each if self._divisor is None else each / self._divisor)
