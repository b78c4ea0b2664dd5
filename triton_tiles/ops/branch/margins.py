"""Joins tensors along their features without copying the widest, which a branch has stored between margins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.replay import replay
from ..common.torch_private import SingleLevelFunction
from .pointwise_each import Part, run_each


def join_in_margins(parts: Sequence[Tensor], stored: int) -> Tensor:
    """`torch.cat(parts, -1)`. Part number `stored` lacks its margins where its kernel has other work, as in fp8."""
    widths = [x.shape[-1] for x in parts]
    x = parts[stored]
    has_margins = x.stride(-2) == sum(widths) and x.storage_offset() == sum(widths[:stored]) and x.shape[-2] > 1
    return _Join.apply(stored, *parts) if has_margins else torch.cat(list(parts), -1)


class _Join(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, stored: int, *parts: Tensor) -> Tensor:
        ctx.widths, leading = [x.shape[-1] for x in parts], parts[stored].shape[:-1]
        rows, width = leading.numel(), sum(ctx.widths)
        joined = parts[stored].as_strided((rows, width), (width, 1), 0)
        pairs = [
            pair for index, pair in enumerate(zip(parts, joined.split(ctx.widths, 1), strict=True)) if index != stored
        ]
        tensors = [x.reshape(rows, -1).detach() for pair in pairs for x in pair]
        replay(_copy_pairs, _copy_pairs, tensors, (rows,), dict.fromkeys(range(len(tensors)), 0))
        # Autograd forbids changing a function's result in place if it knows that to be a view.
        return joined.view(*leading, width).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.widths, -1)


def _copy_pairs(tensors: Sequence[Any]) -> list[Tensor]:
    run_each([Part.copy(source, out) for source, out in zip(tensors[::2], tensors[1::2], strict=True)])
    return []
