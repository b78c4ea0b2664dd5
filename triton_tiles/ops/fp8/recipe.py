"""What `precision="fp8"` asks of a layer, and where it can be had."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...plans.product.spec import Storage
from ...runtime.device import describe_device
from ..common.torch_private import constant_under_compile
from .matrix import BLOCK

CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# Casting a weight takes as long as fp8 saves on about 600 rows, where there is no backward pass to share the cost.
LEAST_ROWS_WITHOUT_GRADIENTS = 1024


class Recipe(NamedTuple):
    """A layer's three products run in fp8, on the casts that matrix.py lists.

    A weight is cast by the call that reads it, so no cast is ever stale. If the layer `keeps_weight`, that one cast
    writes the transpose too, for the backward pass. A sharded weight is not kept, since the whole would be.
    """

    keeps_weight: bool = True


def recipe_of(layer: Any) -> Recipe | None:
    """For a linear layer or a module of experts, or a tracer's stand-in for one."""
    if not getattr(layer, "_is_in_fp8", False):
        return None
    return Recipe(keeps_weight=not getattr(layer, "_is_fsdp_managed_module", False))


def is_in_blocks(storage: Storage) -> bool:
    """Whether a quantised weight is stored as a cast one would be."""
    is_square = storage.block_rows == storage.block_columns == BLOCK
    return storage.name == "fp8" and is_square and not storage.has_zero_points


def check_precision(precision: Any) -> None:
    if precision is not None and precision != "fp8":
        raise ValueError(f"precision is {precision!r}; it must be 'fp8' or None")


def check_operand_type(dtype: torch.dtype) -> None:
    if dtype not in CAST_TYPES:
        raise TypeError(f"precision='fp8' takes operands in float16, bfloat16 or float32, not {dtype}")


def check_whole_blocks(inputs: int, outputs: Sequence[int]) -> None:
    """`convert` has checked a layer's widths, but pruning may change them afterwards."""
    for width in outputs:
        if inputs % BLOCK or width % BLOCK:
            raise ValueError(
                f"a layer in fp8 now has {inputs} inputs and {width} outputs, and both must be multiples of {BLOCK}; "
                "call tt.nn.revert, and convert the model again"
            )


@constant_under_compile
def check_card(device: torch.device) -> None:
    if device.type == "cuda" and (card := describe_device(device)).capability < 89:
        raise TypeError(
            f"precision='fp8' needs sm_89 (an L4, an RTX 40 series card or an H100) or later, and {device} is "
            f"{card.arch}; leave precision out"
        )
