"""A linear layer in fp8 on its own. As a branch it casts each matrix once, and saves its input in fp8."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...plans.product.spec import Storage
from ..common import torch_private
from ..common.arguments import autocast_type
from ..fp8.recipe import CAST_TYPES, LEAST_ROWS_WITHOUT_GRADIENTS, Recipe
from .branch import Branch, Columns, Layer, Product, ResultView, TracedEpilogue
from .function import run_branch


def gains_from_fp8(x: Tensor) -> bool:
    """Whether a call on this input pays for the cast of the weight."""
    return torch.is_grad_enabled() or math.prod(x.shape[:-1]) >= LEAST_ROWS_WITHOUT_GRADIENTS


def linear_as_branch(
    x: Tensor, weight: Sequence[Tensor], storage: Storage | None, bias: Tensor | None, recipe: Recipe | None
) -> Tensor | None:
    """None unless this is plain eager code with fitting operands. `weight` is (N, K), followed by any scales."""
    tensors = [x, *weight] if bias is None else [x, *weight, bias]
    if torch.compiler.is_compiling() or not torch_private.can_skip_dispatcher(tensors):
        return None
    width, depth = weight[0].shape
    if x.ndim < 2 or not x.numel() or x.shape[-1] != depth or any(y.device != x.device for y in tensors):
        return None
    floats = [x, *([] if storage else weight), *([] if bias is None else [bias])]
    dtype = autocast_type(x)
    if not all(y.dtype in CAST_TYPES and (dtype or y.dtype == x.dtype) for y in floats):
        return None
    return run_branch(_branch(width, x.ndim - 1, dtype or x.dtype, storage, bias is not None, recipe), *tensors)[0]


@functools.lru_cache(256)  # a model's layers share their branch, and with it the recordings
def _branch(
    width: int, leading_axes: int, dtype: torch.dtype, storage: Storage | None, has_bias: bool, recipe: Recipe | None
) -> Branch:
    bias = (3 if storage else 2) if has_bias else None
    layer = Layer(1, False, bias, None, (2, storage) if storage else None, recipe)
    product = Product((Columns(layer, 0, width),), TracedEpilogue(identity(torch.float32, dtype)))
    return Branch(((product,),), (ResultView((width,), tuple(range(leading_axes + 1))),), leading_axes, dtype, False)
