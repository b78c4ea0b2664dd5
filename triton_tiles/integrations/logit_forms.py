"""Logits as a formula that `linear_cross_entropy` can compute. A change gives None where no such formula is left."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Form:
    """`scale * linear(rows, weight, bias)`, or with a `cap`, `cap * tanh` of that plus any constant."""

    rows: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    classes_second: bool = False  # where `F.cross_entropy` wants them. Otherwise they are the last axis.

    def scaled(self, factor: Any) -> "Form | None":
        if _is_learned_scale(factor) and self.cap is None:
            return replace(self, rows=self.rows * factor, bias=None if self.bias is None else self.bias * factor)
        if not (isinstance(factor, int | float) and 0 < factor < math.inf):
            return None
        return replace(self, scale=self.scale * factor) if self.cap is None else replace(self, cap=self.cap * factor)

    def divided(self, divisor: Any) -> "Form | None":
        is_divisor = _is_learned_scale(divisor) or (isinstance(divisor, int | float) and divisor != 0)
        return self.scaled(1 / divisor) if is_divisor else None

    def shifted(self, addend: Any) -> "Form | None":
        """It matters only to a cap that follows."""
        if not (isinstance(addend, int | float) and -math.inf < addend < math.inf):
            return None
        if self.cap is not None:
            return self
        bias = self.weight.new_zeros(self.weight.shape[:1]) if self.bias is None else self.bias
        return replace(self, bias=bias + addend / self.scale)

    def tanh(self) -> "Form | None":
        return replace(self, cap=1.0) if self.cap is None else None

    def sigmoid(self) -> "Form | None":
        """It is `(tanh(x / 2) + 1) / 2`."""
        return replace(self, scale=self.scale / 2, cap=0.5) if self.cap is None else None

    def converted(self, targets: list[Any]) -> "Form | None":
        """To the types and devices that `to` is given."""
        form = self
        for target in targets:
            if isinstance(target, torch.dtype) and target in (self.dtype, torch.float32):
                form = replace(form, dtype=target)
            elif not (isinstance(target, torch.device) and target == self.rows.device):
                return None
        return form

    def reshaped(self, shape: Any) -> "Form | None":
        rows, sizes = self.rows, shape[0] if len(shape) == 1 else shape
        if not isinstance(sizes, tuple | list) or not sizes or self.classes_second:
            return None
        implies_classes = sizes[-1] == -1 and math.prod(sizes[:-1]) == math.prod(rows.shape[:-1])
        if not (implies_classes or sizes[-1] == self.weight.shape[0]):
            return None
        return replace(self, rows=rows.reshape(*sizes[:-1], rows.shape[-1]))

    def indexed(self, parts: tuple[Any, ...]) -> "Form | None":
        """Tokens may be chosen in any way, and classes by a slice, as to drop a vocabulary's padding."""
        if self.classes_second or not all(x is ... or type(x) is int or isinstance(x, slice | Tensor) for x in parts):
            return None
        axes = sum([x.ndim if isinstance(x, Tensor) and x.dtype in _MASK_TYPES else 1 for x in parts])
        reaches_classes = axes >= self.rows.ndim or any(part is ... for part in parts)
        if not reaches_classes or (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
            return replace(self, rows=self.rows[parts])
        if not isinstance(parts[-1], slice):
            return None
        rows, weight = self.rows[(*parts[:-1], slice(None))], self.weight[parts[-1]]
        return replace(self, rows=rows, weight=weight, bias=None if self.bias is None else self.bias[parts[-1]])


_MASK_TYPES = (torch.bool, torch.uint8)


def _is_learned_scale(factor: Any) -> bool:
    return isinstance(factor, Tensor) and factor.ndim == 0 and factor.is_floating_point()
