"""Attention that is written out runs in our kernels, at any length, and computes what it did."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn import families
from tests.nn.test_own_models import HEADS, WIDTH, Bare, assert_alike, reason, result_and_gradients, twins
from tests.support import DEVICE, kernels_of, randn, recording
from triton_tiles.nn.call_report import block_lines
from triton_tiles.runtime.device import Device


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.out, self.attend = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), attend
        self.slopes = nn.Parameter(torch.rand(HEADS, 1, 1))

    def forward(self, x, mask):
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return self.out(self.attend(self, q, k, v, mask).transpose(1, 2).flatten(2)).tanh()


def by_bmm(s, q, k, v, mask):
    batch, heads, length, size = q.shape
    q, k, v = (x.reshape(batch * heads, length, size) for x in (q, k, v))
    bias = (s.slopes * mask[:, :, :1].exp()).flatten(0, 1)
    scores = torch.baddbmm(bias, q, k.transpose(1, 2), beta=0.5, alpha=0.25).view(batch, heads, length, length) + mask
    return torch.bmm(F.softmax(scores, dim=-1).view(-1, length, length), v).view(batch, heads, length, size)


def by_einsum(s, q, k, v, mask):
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) / 4 + mask
    return torch.einsum("...ij,...jd->...id", (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1), v)


def with_sinks(s, q, k, v, mask):
    sinks = s.slopes.expand(q.shape[0], -1, q.shape[2], 1)
    return torch.cat([q @ k.mT / 4 + mask, sinks], dim=-1).softmax(-1)[..., :-1] @ v


def with_repeats(repeat):
    return lambda s, q, k, v, mask: (q @ repeat(k[:, :1]).mT / 4 + mask).softmax(-1) @ repeat(v[:, 1:])


def with_weights_read(s, q, k, v, mask):
    weights = (q @ k.mT / 4 + mask).softmax(-1)
    return weights @ v * weights.square().sum(-1, keepdim=True)


def with_scores_read(s, q, k, v, mask):
    return ((scores := q @ k.mT) / 4 + mask).softmax(-1) @ v + scores.sum(-1, keepdim=True)


def with_constant_weights(s, q, k, v, mask):
    scores = q @ k.mT / 4 + mask
    with torch.no_grad():
        weights = scores.softmax(-1)
    return weights @ v + q + k


FUSED = {
    "filled in place": lambda s, q, k, v, mask: (0.25 * (q @ k.mT)).masked_fill_(mask < 0, -1e4).softmax(-1) @ v,
    "with a trained scale": lambda s, q, k, v, mask: torch.softmax(torch.matmul(q, k.mT) * s.slopes + mask, 3) @ v,
    "with a scale on the CPU": lambda s, q, k, v, mask: (q @ k.mT / torch.tensor(4.0) + mask).softmax(-1) @ v,
    "by bmm": by_bmm,
    "by einsum": by_einsum,
    "with sinks": with_sinks,
    "with heads repeated": with_repeats(lambda x: x.repeat_interleave(HEADS, 1)),
    "with heads broadcast": with_repeats(lambda x: x),
    "with the weights read": with_weights_read,
}
LEFT = {
    "with the scores read": with_scores_read,
    "with constant weights": with_constant_weights,
    "with a softmax down the columns": lambda s, q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-2) @ v,
    "with the weights changed": lambda s, q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1).square() @ v,
    "with the weights on the right": lambda s, q, k, v, mask: (v.mT @ (q @ k.mT / 4 + mask).softmax(-1)).mT,
}


def causal(batch, length):
    return torch.full((batch, 1, length, length), -torch.inf, device=DEVICE).triu(1)


@pytest.mark.parametrize("name", FUSED | LEFT)
def test_forms_of_attention(name):
    ours, theirs = twins(Attention((FUSED | LEFT)[name]))
    for batch, length in ((2, 5), (1, 3)):
        with recording() as plans:
            assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True), causal(batch, length))
        assert ("attend" in kernels_of(plans)) == (name in FUSED), reason(ours)
    assert ("softmax" in ours._traces.latest.unfused) == (name in LEFT), reason(ours)


MASKS = {
    "queries and keys": (lambda batch, length: (length, length), lambda mask: mask),
    "of each head": (lambda batch, length: (HEADS, length, length), lambda mask: mask),
    "of each sample": (lambda batch, length: (batch, length, length), lambda mask: mask[:, None]),
    "a sample's keys": (lambda batch, length: (batch, length), lambda mask: mask[:, None, None]),
}


@pytest.mark.parametrize("name", MASKS)
def test_one_trace_serves_a_mask_of_floats_with_fewer_axes(name):
    shape_of, widened = MASKS[name]
    ours, theirs = twins(Attention(lambda s, q, k, v, mask: (q @ k.mT / 4 + widened(mask)).softmax(-1) @ v))
    for batch, length in ((3, 5), (2, 2)):
        assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True), randn(*shape_of(batch, length)))
        assert (reason(ours), ours._traces.latest.unfused) == (None, ())
    assert ours._traces.count == 1


class CrossAttention(Attention):
    def forward(self, x, memory):
        q, (_, k, v) = self.out(x), self.qkv(memory).chunk(3, -1)
        return ((q @ k.mT / 4).softmax(-1) @ v).tanh()


def test_few_queries_for_many_keys_are_left_to_torch():
    ours, theirs = twins(CrossAttention(None))
    for queries, keys, is_fused in ((3, 7, True), (3, 49, False), (4, 49, True)):
        with recording() as plans:
            assert_alike(ours, theirs, randn(2, queries, WIDTH, grad=True), randn(2, keys, WIDTH))
        assert ("attend" in kernels_of(plans)) == is_fused, reason(ours)


class Remembering(Attention):
    def forward(self, x, memory):
        memory = memory.clone()
        return (self.out(x) @ memory.mT / 4).softmax(-1) @ memory


def test_a_memory_that_was_cloned_may_change_before_the_backward_pass():
    x, memory, gradients = randn(2, 3, WIDTH, grad=True), randn(2, 7, WIDTH), []
    with recording() as plans:
        for model in twins(Remembering(None)):
            y = model(x, given := memory.clone())
            given.zero_()
            gradients.append(torch.autograd.grad(y.square().sum(), x))
    assert "attend" in kernels_of(plans)
    families.assert_agree(*gradients)


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.float32, False), (torch.bfloat16, True)])
def test_large_heads_are_fused_only_in_16_bits(dtype, is_fused):
    ours, _ = twins(
        Attention(lambda s, q, k, v, mask: (q.repeat(1, 1, 1, 5) @ k.repeat(1, 1, 1, 5).mT).softmax(-1) @ v)
    )
    with recording() as plans, torch.no_grad():
        ours.to(dtype)(randn(2, 3, WIDTH, dtype=dtype), None)
    assert ("attend" in kernels_of(plans)) == is_fused, reason(ours)


def test_a_card_without_tensor_cores_keeps_torchs_attention(monkeypatch):
    monkeypatch.setattr("triton_tiles.fusion.attention.describe_device", lambda _: Device("sm_75", 40, 65_536))
    ours, _ = twins(Attention(lambda s, q, k, v, mask: (q @ k.mT / 7).softmax(-1) @ v))
    ours(randn(2, 3, WIDTH), None)
    assert "softmax" in ours._traces.latest.unfused


def test_under_autocast():
    ours, theirs = twins(Attention(with_sinks))
    with torch.autocast(DEVICE, torch.bfloat16), recording() as plans:
        assert_alike(ours, theirs, randn(2, 5, WIDTH, grad=True), causal(2, 5), tolerance=3e-2)
    assert "attend" in kernels_of(plans)


def test_dropout_follows_the_seed_under_checkpointing():
    def attend(s, q, k, v, mask):
        return F.dropout((q @ k.mT / 4 + mask).softmax(-1), 0.5, s.training) @ v

    (ours, _), args = twins(Attention(attend)), (randn(2, 5, WIDTH, grad=True), causal(2, 5))
    expected = result_and_gradients(ours, *args)
    assert ours._traces.latest.unfused == ()
    torch.manual_seed(1)
    y = checkpoint(ours, *args, use_reentrant=False)
    torch.testing.assert_close((y, *torch.autograd.grad(y.square().sum(), args[0])), expected[:2])
    assert not torch.allclose(ours(*args), y)


def left_padded(length):
    mask = (torch.arange(length) >= torch.tensor([[0], [2]])).long().to(DEVICE)
    return {"input_ids": families.tokens(2, length), "attention_mask": mask}


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "bert", "xglm"])
def test_eager_attention_of_transformers(family):
    """The rows of the padding are all masked, and their logits count in the loss."""
    options = {"attn_implementation": "eager", "sliding_window": 3, "attn_logit_softcapping": 0.5}
    ours, theirs = families.twins(family, **options, output_router_logits=False, use_cache=family != "xglm", ffn_dim=48)
    for length in (5, 7):
        with recording() as plans:
            families.assert_train_alike(ours, theirs, **left_padded(length))
        assert kernels_of(plans).count("attend") == 1
    assert not any(word in line for line in block_lines(ours) for word in ("attention", "contiguous"))


def test_rows_that_are_all_masked_in_fp16():
    ours, theirs = families.twins(attn_implementation="eager", dtype=torch.float16)
    torch.testing.assert_close(ours(**left_padded(5)).logits, theirs(**left_padded(5)).logits, rtol=0.02, atol=0.02)


def test_eager_attention_reads_a_cache_and_gives_its_weights():
    def second_call(model):
        cache = model(families.tokens(2, 4), use_cache=True).past_key_values
        return model(families.tokens(2, 3), past_key_values=cache, output_attentions=True)

    ours, theirs = families.twins(attn_implementation="eager")
    with torch.no_grad(), recording() as plans:
        found, expected = second_call(ours), second_call(theirs)
    assert kernels_of(plans).count("attend") == 2
    torch.testing.assert_close((found.logits, found.attentions), (expected.logits, expected.attentions))


def test_arithmetic_that_nothing_reads_is_dropped_unless_it_is_random():
    def body(s, x):
        _ = -s.bias.exp(), torch.rand_like(x) * 2, x.clone().bernoulli_()
        return (x @ s.a).tanh() + torch.rand_like(x)

    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert ours._traces.latest.unfused == ("rand_like", "clone", "bernoulli")
