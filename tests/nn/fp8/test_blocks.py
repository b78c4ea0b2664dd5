"""Fused blocks and experts in fp8."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import assert_agree, fused_steps, loss_and_gradients, tokens, with_lora
from tests.nn.fp8.models import TOLERANCE, in_fp8, small, twins
from tests.nn.twins import result_and_gradients
from tests.ops.fp8 import reference
from tests.support import DEVICE, planning_for, randn
from triton_tiles.nn import precision
from triton_tiles.runtime.compiler import Variant, resources
from triton_tiles.runtime.device import TARGETS

pytestmark = pytest.mark.usefixtures("any_width")
on_gpu = pytest.mark.gpu


def assert_train_alike(ours, theirs, **options):
    assert_agree(loss_and_gradients(ours, **options), loss_and_gradients(theirs, **options), TOLERANCE)


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("qwen2", {}, 7),
        ("gpt2", {"n_inner": 128}, 4),
        pytest.param("qwen3", {"head_dim": 128, "intermediate_size": 384}, 7, marks=on_gpu),
        pytest.param("llama", {"num_key_value_heads": 1}, 5, marks=on_gpu),  # whose keys and values are half a block
        ("phi3", {"num_key_value_heads": 1}, 4),  # whose values start inside a block of the weight
        pytest.param("opt", {"ffn_dim": 256, "word_embed_proj_dim": 128}, 6, marks=on_gpu),
    ],
)
def test_a_decoder_rounds_each_operand_as_the_recipe_says(family, options, layers):
    ours, theirs = twins(small(family, **options))
    assert len(in_fp8(ours)) == layers
    assert_train_alike(ours, theirs, input_ids=tokens(2, 9))
    assert any(map(fused_steps, ours.modules()))


@pytest.mark.parametrize("quantize", [pytest.param(None, marks=on_gpu), "fp8"])
def test_lora_reads_the_frozen_weight_in_fp8_in_both_passes(quantize):
    model = small("llama")
    for weight in (x for x in model.parameters() if x.ndim == 2):
        weight.data[0, 0] = 448 / 512  # a scale that is a power of two, which no kernel needs to round
    model = with_lora(model, target_modules=["q_proj", "up_proj", "down_proj"])
    ours, theirs = twins(model, **{"quantize": quantize} if quantize else {})
    assert len(in_fp8(ours)) == 7
    assert_train_alike(ours, theirs)


def test_the_derivative_with_the_most_results_fits_in_shared_memory():
    """With adapters, it writes each gradient in fp32 too."""
    model = with_lora(small("llama").cpu(), target_modules=["q_proj", "up_proj", "down_proj"])
    with planning_for("sm_90") as plans:
        tt.nn.convert(model, precision="fp8")(tokens().cpu()).logits.sum().backward()
    *_, derivative = (x for plan in plans for x in plan.launches if "gemm" in x.name and "sigmoid" in x.name)
    assert resources(Variant.of(derivative).compile("sm_90")).shared_bytes <= TARGETS["sm_90"].shared_bytes


def weighted_swiglu(weights, gate, up):
    return F.silu(gate) * up * weights


def rounded_experts(experts, x, index, weights):
    result = torch.zeros_like(x)
    for expert in range(experts.num_experts):
        rows, choices = (index == expert).nonzero(as_tuple=True)
        if len(rows):
            gate, up = reference.linear(x[rows], experts.gate_up_proj[expert]).chunk(2, -1)
            down = partial(reference.linear, weight=experts.down_proj[expert])
            activation = partial(weighted_swiglu, weights[rows, choices, None])
            result = result.index_add(0, rows, reference.gated(down, activation, gate, up))
    return result


def check_experts(count):
    """One expert gets no token, and one choice is of no expert."""
    with mock.patch.object(precision, "LEAST_EXPERT_WIDTH", 128):
        experts = tt.nn.convert(tt.nn.Experts(3, 128, 128, device=DEVICE), precision="fp8")
    x, weights = randn(count, 128, grad=True), randn(count, 2, grad=True)
    index = torch.tensor([[0, 2], [2, 0], [2, 7]], device=DEVICE).repeat(count // 3, 1)
    runs = [experts(x, index, weights), rounded_experts(experts, x, index, weights)]
    seed = randn(count, 128)
    found, expected = ((y, *torch.autograd.grad(y, (x, weights, *experts.parameters()), seed)) for y in runs)
    assert_agree(found, expected, TOLERANCE)


@pytest.mark.parametrize("count", [9, pytest.param(777, marks=on_gpu)])
def test_experts(count):
    check_experts(count)


def test_experts_store_their_transposed_casts_in_whole_vectors():
    experts = tt.nn.convert(tt.nn.Experts(4, 256, 256, dtype=torch.bfloat16), precision="fp8")
    x, weights = (torch.empty(500, size, dtype=torch.bfloat16, requires_grad=True) for size in (256, 2))
    with planning_for("sm_90") as plans:
        experts(x, torch.zeros(500, 2, dtype=torch.int64), weights).backward(torch.empty_like(x))
    *_, derivative = (x for plan in plans for x in plan.launches if "gemm" in x.name and "sigmoid" in x.name)
    kernel = Variant.of(derivative).compile("sm_90")
    assert "st.global.b8" not in kernel.asm["ptx"]
    assert kernel.asm["ptx"].count("st.global.v4.b32") >= 20


class CastLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype))


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(128, elementwise_affine=False, device=DEVICE)
        self.first, self.second = (CastLinear(128, 128, bias=False, device=DEVICE) for _ in range(2))

    def forward(self, x):
        return self.second(self.first(self.norm(x)).cumsum(0))


def test_subclasses_of_linear_in_a_block():
    """The norm has no derivative to compute its result again, so the forward pass writes both orientations."""
    ours, theirs = twins(OwnBlock())
    x = randn(5, 128)
    assert in_fp8(ours) == ["first", "second"]
    assert_agree(result_and_gradients(ours, x), result_and_gradients(theirs, x), TOLERANCE)


def test_a_layer_on_its_own():
    ours, theirs = twins(nn.Sequential(nn.Linear(128, 256, device=DEVICE)))
    x = randn(131, 128, grad=True)
    assert_agree(result_and_gradients(ours, x), result_and_gradients(theirs, x), 1e-3)
