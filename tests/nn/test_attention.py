"""A fused block's attention is the model's own, and does not wait for cuDNN to plan each new length."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_tiles as tt
from tests.nn.families import assert_agree, autograd_nodes, loss_and_gradients, tokens, twins
from tests.nn.test_own_models import WIDTH, Bare, norm
from tests.support import DEVICE, randn
from triton_tiles.integrations import attention
from triton_tiles.nn import precompile


def padded(length):
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long().to(DEVICE)
    return {"input_ids": tokens(2, length), "attention_mask": mask}


@pytest.fixture
def calls(monkeypatch):
    """Whether cuDNN was allowed in each call of SDPA, and the call's mask. The CPU is taken for a GPU."""
    from transformers.integrations import sdpa_attention

    def sdpa(*args, **kwargs):
        found.append((torch.backends.cuda.cudnn_sdp_enabled(), kwargs["attn_mask"]))
        return F.scaled_dot_product_attention(*args, **kwargs)

    found, functional = [], mock.Mock(scaled_dot_product_attention=sdpa)
    monkeypatch.setattr(sdpa_attention, "torch", mock.Mock(wraps=torch, nn=mock.Mock(functional=functional)))
    monkeypatch.setattr(attention, "ROUND_LENGTH", 4)
    monkeypatch.setattr(precompile, "can_rehearse", lambda model: False)
    return found


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_layers_share_one_additive_mask_at_odd_lengths(family, calls):
    ours, theirs = twins(family, num_hidden_layers=2)
    found = loss_and_gradients(ours, **padded(5))
    (first_allowed, first), (second_allowed, second) = calls
    assert (first_allowed, second_allowed, first is second, first.dtype) == (False, False, True, torch.float32)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert_agree(found, loss_and_gradients(theirs, **padded(5)))


def test_cudnn_keeps_the_round_lengths_that_came_first_and_those_that_the_user_gives_it(calls):
    ours, _ = twins()
    with torch.no_grad():
        for length in (4, 5, 4, 8):
            ours(**padded(length))
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            ours(**padded(5))
        ours.train()(**padded(8))
    assert [allowed for allowed, _ in calls] == [True, False, True, False, True, True]


def test_a_mask_is_made_again_for_each_pass_and_goes_with_its_source():
    mask, layers = torch.ones(1, 1, 3, 3, dtype=torch.bool), (object(), object())
    first, shared = (attention._masks.additive(mask, torch.float32, layer) for layer in layers)
    mask.data[..., 0] = False
    again = attention._masks.additive(mask, torch.float32, layers[0])
    assert (first is shared, first.sum().item(), again[0, 0, 0].tolist()) == (True, 0, [-torch.inf, 0, 0])
    reference = weakref.ref(again)
    del mask, again
    gc.collect()
    assert reference() is None


@pytest.mark.gpu
def test_cudnn_does_not_plan_an_odd_length_even_under_checkpointing():
    ours, theirs = twins(dtype=torch.bfloat16)
    assert not any("Cudnn" in name for name in autograd_nodes(ours(**padded(11)).logits))
    ours.train().gradient_checkpointing_enable()
    expected = loss_and_gradients(theirs.float(), **padded(11))
    assert_agree(loss_and_gradients(ours, **padded(11)), expected, tolerance=0.1)


def test_t5s_bias_reaches_sdpa_in_rows_that_its_fused_kernels_can_read(calls, monkeypatch):
    transformers = pytest.importorskip("transformers")
    # As in transformers 5.17. Later releases make the copy themselves.
    monkeypatch.setattr("transformers.integrations.sdpa_attention.create_position_bias_mask", lambda bias, *_: bias)
    config = transformers.T5Config(vocab_size=48, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    theirs = transformers.T5EncoderModel(config).to(DEVICE).eval()
    results = []
    for model in (tt.nn.convert(copy.deepcopy(theirs)), theirs):
        y = model(tokens()).last_hidden_state
        results.append([y, *torch.autograd.grad(y.sin().sum(), [*model.parameters()])])
    assert [mask.stride(-1) for _, mask in calls] == [1, 1, 2, 2]
    assert_agree(*results)


def attending(after):
    def body(s, x):
        q, k, v = ((norm(x) @ w).unflatten(-1, (2, -1)).transpose(1, 2) for w in (s.a, s.b, s.a.T))
        y = F.scaled_dot_product_attention(q, k, v)
        return after(s, y, x)

    return tt.nn.convert(Bare(body).to(DEVICE))


def rows(y):
    return y.transpose(1, 2).flatten(2)


AFTER_ATTENTION = {
    "a product": (lambda s, y, x: x + rows(y) @ s.b, True),
    "a gate": (lambda s, y, x: (rows(y) * x.cumsum(1).sigmoid()) @ s.b, True),
    "a norm of each head": (lambda s, y, x: rows(norm(y) * 2) @ s.b, True),
    "a wider cat": (lambda s, y, x: torch.cat([rows(y), x], -1) @ s.stacked.flatten(0, 1), False),
    "the block's end": (lambda s, y, x: y, False),
}


@pytest.mark.parametrize("name", AFTER_ATTENTION)
def test_cudnn_gets_only_gradients_that_are_dense_token_by_token(name, monkeypatch):
    (after, is_allowed), switches, gradients = AFTER_ATTENTION[name], [], []
    monkeypatch.setattr(attention.cuda, "enable_cudnn_sdp", switches.append)
    y = attending(after)(randn(2, 3, WIDTH, grad=True))
    assert switches == ([] if is_allowed else [False, True])
    pending = [y.grad_fn]
    while "ScaledDotProduct" not in (node := pending.pop()).name():
        pending += [source for source, _ in node.next_functions if source]
    node.register_prehook(lambda incoming: gradients.append(incoming[0]))
    y.square().sum().backward()
    assert gradients[0].transpose(1, 2).is_contiguous() or not is_allowed


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "bert"])
def test_a_transformers_layer_keeps_cudnn(family, calls):
    loss_and_gradients(twins(family)[0], input_ids=tokens(2, 8))
    assert [allowed for allowed, _ in calls] == [True]
