"""Attention as a model would write it out, and a check of the op against that."""

import torch

import triton_tiles as tt
from tests.support import DEVICE, assert_matches, randn
from triton_tiles.epilogues.ir.composition import with_default_dtype
from triton_tiles.epilogues.ir.staged import parse_epilogue
from triton_tiles.ops.attention.op import attend
from triton_tiles.ops.common.arguments import lower_epilogue
from triton_tiles.plans.attention.problem import Attention


@tt.epilogue
def masked(scores, mask):
    return scores * 0.125 + mask


@tt.epilogue
def capped(scores, mask):
    return (scores * 0.125 / 3).tanh() * 3 + mask


@tt.epilogue
def biased(scores, mask, bias, slopes):
    return scores * slopes + bias + mask


def causal_mask(batch, m, n, dtype, window=None, padding=0):
    """The first sample is padded on the left, so that its first rows may be all masked."""
    distances = torch.arange(n - m, n)[:, None] - torch.arange(n)
    is_seen = ((distances >= 0) & (distances < (window or n))).repeat(batch, 1, 1, 1)
    is_seen[0, ..., :padding] = False
    return torch.where(is_seen, 0, torch.finfo(dtype).min).to(DEVICE, dtype)


def attention_of(logits, arguments, **options):
    shape = torch.broadcast_shapes(*(x.shape for x in arguments))
    text, _ = lower_epilogue(logits, arguments, shape, arguments[0].device, torch.float32, has_columns=False)
    return Attention(with_default_dtype(parse_epilogue(text), torch.float32), **options)


def written_out(logits, query, key, value, sinks, *arguments, kept=1):
    """The output, the logsumexp and the weights."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = logits(query @ key.mT, *arguments)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]] * kept
    return weights @ value, scores.logsumexp(-1), weights


def operands(dtype, heads, sizes, m, n, batch=2):
    """Laid out as linear layers leave them."""
    shapes = (m, heads[0], sizes[0]), (n, heads[1], sizes[0]), (n, heads[1], sizes[1])
    return [randn(batch, *shape, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def check(dtype, heads, sizes, m, n, logits=masked, *, sinks=False, more=(), dropout=0.0, batch=2, **masking):
    """`heads` are the queries' and the keys', and `sizes` the keys' and the values'. `more` names further results."""
    arguments = [causal_mask(batch, m, n, dtype, **masking)]
    if logits is biased:
        arguments += [
            randn(heads[0], m, n, dtype=dtype, grad=True),
            (randn(heads[0], 1, 1, dtype=dtype) / 8).requires_grad_(),
        ]
    attention = attention_of(logits, arguments, dropout=dropout, has_heads_inner=True, **dict.fromkeys(more, dtype))
    inputs = [
        *operands(dtype, heads, sizes, m, n, batch),
        randn(heads[0], 1, 1, dtype=dtype, grad=True) if sinks else None,
    ]

    def ours(*tensors, attention=attention):
        torch.manual_seed(0)
        return attend(attention, *tensors)

    kept = 1
    if dropout:
        zeros = [x if x is None else torch.zeros_like(x) for x in (*inputs, *arguments)]
        kept = ours(*zeros, attention=attention._replace(weights=dtype))[-1] != 0
        assert abs(kept.float().mean() - (1 - dropout)) < 3 / kept.numel() ** 0.5

    def theirs(*tensors):
        factors = kept.to(tensors[0].dtype) / (1 - dropout) if dropout else 1
        output, logsumexp, weights = written_out(logits, *tensors, kept=factors)
        return output, *[logsumexp] * ("logsumexp" in more), *[weights] * ("weights" in more)

    assert_matches(ours, theirs, *inputs, *arguments, roundings=4 if dtype == torch.float32 else 1)
