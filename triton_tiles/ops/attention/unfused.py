"""Attention from ops that each have derivatives of any order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...plans.attention.problem import Attention, Tensors
from ..common.op import Call
from ..common.pointwise import pointwise
from ..product.api import matmul


def attend_unfused(
    attention: Attention, tensors: Tensors, arguments: Sequence[Tensor], kept: Tensor | None
) -> list[Tensor]:
    """The results of `attend`. Dropout leaves the weights that are `kept`."""
    query, key, value, sinks = tensors[:4]
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        (logits,) = pointwise(Call([matmul(query, key.mT, out_dtype=torch.float32)], arguments, attention.program))
        logits = logits.float()
        if sinks is not None:
            logits = torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], -1)
        maxima = logits.detach().amax(-1, keepdim=True)
        exponentials = (logits - maxima).exp()
        totals = exponentials.sum(-1, keepdim=True)
        weights = (exponentials / totals)[..., : key.shape[2]]
        if kept is not None:
            weights = weights * kept / (1 - attention.dropout)
        results = [matmul(weights.to(value.dtype), value)]
    if attention.logsumexp:
        results.append((maxima + totals.log()).squeeze(-1).to(attention.logsumexp))
    if attention.weights:
        results.append(weights.to(attention.weights))
    return results
