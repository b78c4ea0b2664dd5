"""An expert layer as grouped products and torch's own operations, for what cannot be a branch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..fp8.recipe import LEAST_ROWS_WITHOUT_GRADIENTS
from ..product.api import grouped_mm
from .layer import ExpertLayer, Projection

Norm = Callable[[Tensor, Tensor], Tensor]  # from the rows and their experts


def unfused_experts(layer: ExpertLayer, gate: Callable[[Tensor], Tensor], norm: Norm | None) -> Tensor:
    (tokens, top_k), count = layer.top_k_index.shape, layer.up.weight.shape[0]
    index = layer.top_k_index.flatten()
    is_local = (index >= 0) & (index < count)
    experts, order = torch.where(is_local, index, count).sort(stable=True)
    offs = torch.searchsorted(experts, torch.arange(count, device=index.device), right=True, out_int32=True)
    rows = project(gate(project(layer.x[order // top_k], offs, layer.up)), offs, layer.down)
    rows = norm(rows, experts.clamp(max=count - 1)) if norm else rows
    weights = torch.where(is_local, layer.top_k_weights.flatten(), 0)
    weighted = torch.empty_like(rows).index_copy(0, order, rows) * weights[:, None]
    return weighted.view(tokens, top_k, rows.shape[-1]).sum(1).to(rows.dtype)


def project(rows: Tensor, offs: Tensor, projection: Projection) -> Tensor:
    gains = torch.is_grad_enabled() or rows.shape[0] // offs.shape[0] >= LEAST_ROWS_WITHOUT_GRADIENTS
    precision = "fp8" if projection.recipe and gains else None
    result = grouped_mm(rows, projection.matrices, offs=offs, bias=projection.bias, precision=precision)
    for adapter in projection.adapters:
        down, up = (x.to(rows.dtype).contiguous().mT for x in (adapter.down, adapter.up))
        result = result.add(grouped_mm(grouped_mm(rows, down, offs=offs), up, offs=offs), alpha=adapter.scale)
    return result
