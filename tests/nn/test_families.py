"""Converted models of many families give their own loss and gradients, and what should fuse does."""

import copy

import pytest
import torch

import triton_tiles as tt
from tests.nn.families import (
    assert_agree,
    assert_train_alike,
    branches_behind,
    fused_steps,
    loss_and_gradients,
    tiny,
    tokens,
    twins,
    with_lora,
)
from tests.support import DEVICE, kernels_of, randn, recording

GATED = "norm 3 | 1 | norm gated 1"
PLAIN = "norm 3 | 1 | norm 1 1"
NORMS_AFTER = "3 | 1 | 1 1"
# What one of the model's blocks must come to. See `fused_steps`.
FUSED = {
    "llama": GATED,
    "mistral": GATED,
    "qwen2": GATED,
    "qwen3": GATED,
    "gemma": GATED,
    "gemma2": GATED,
    "gemma3_text": GATED,
    "phi3": GATED,
    "granite": GATED,
    "smollm3": GATED,
    "helium": GATED,
    "glm4": "norm 4 | 1 | norm gated 1",
    "stablelm": "norm 4 | 1 | norm gated 1",
    "olmo2": "3 | 1 | gated 1",
    "exaone4": "3 | 1 | gated 1",
    "cohere": "norm 5 | 1",
    "phi": "norm 5 | 1",
    "gptj": "norm 4 | 1",
    "starcoder2": PLAIN,
    "gpt2": PLAIN,
    "vit": PLAIN,
    "bert": NORMS_AFTER,
    "roberta": NORMS_AFTER,
    "distilbert": NORMS_AFTER,
    "modernbert": "3 | 1 | norm gated 1",
    "convnext": "norm 1 1",
    "gpt_neox": "norm 1 | norm | norm | norm 1 1 | 1",
    "opt": "norm 3 | 1 | norm 1 1",
    "mixtral": "3",
    "swin": "1 1",
}


@pytest.fixture(autouse=True)
def _without_cudnn(monkeypatch):
    """Its convolutions use TF32 by default."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.mark.parametrize("family", [*FUSED, "bloom", "falcon"])
def test_loss_and_gradients(family):
    ours, theirs = twins(family)
    found = loss_and_gradients(ours)
    assert_agree(found, loss_and_gradients(theirs.double()))
    if family == "gptj" and "GPTJRotaryEmbedding" not in str(ours):
        return  # in transformers 5.17 its attention builds the rotation itself, and only its MLP fuses
    if family in FUSED:
        assert FUSED[family] in [fused_steps(module) for module in ours.modules()]
        assert branches_behind(found[0]) > FUSED[family].count("|")


def test_a_vision_language_model_on_an_image():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"vocab_size": 48, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(text_config=sizes | text, vision_config=sizes | vision, image_token_id=3)
    theirs = transformers.Qwen3VLForConditionalGeneration(config).to(DEVICE).eval()
    ours, ids = tt.nn.convert(copy.deepcopy(theirs)), torch.tensor([[4, 3, 5, 6]], device=DEVICE)
    image = {"pixel_values": randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]], device=DEVICE)}
    assert_train_alike(ours, theirs, input_ids=ids, mm_token_type_ids=(ids == 3).int(), **image)
    assert fused_steps(ours.model.language_model.layers[0]) == GATED
    assert fused_steps(ours.model.visual.blocks[0]) == PLAIN


def test_layers_share_their_branches_and_a_tied_head_adds_its_gradient():
    ours, theirs = twins(num_hidden_layers=2, tie_word_embeddings=True)
    assert_train_alike(ours, theirs)
    first, second = (layer._traces.latest.branches for layer in ours.model.layers)
    assert first == second != []


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("bert", "sdpa")])
def test_padding_is_masked(family, attention):
    ours, theirs = twins(family, attn_implementation=attention)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]], device=DEVICE)
    options = {"attention_mask": mask, "labels": tokens().masked_fill(mask * mask.roll(1, 1) == 0, -100)}
    loss_and_gradients(ours)
    found = loss_and_gradients(ours, **options)
    assert_agree(found, loss_and_gradients(theirs, **options))
    assert branches_behind(found[0]) >= 3


def test_each_sequence_has_its_own_positions():
    ours, theirs = twins()
    loss_and_gradients(ours)
    assert_train_alike(ours, theirs, position_ids=torch.tensor([[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]], device=DEVICE))


def assert_as_accurate(found, torchs, exact):
    """In 16 bits. Single tensors are too small for their errors to be compared, so those are bounded only loosely."""
    ours, its = (torch.cat([(x - y).flatten() for x, y in zip(run, exact, strict=True)]) for run in (found, torchs))
    assert [x.dtype for x in found] == [x.dtype for x in torchs]
    assert ours.norm() <= 2 * its.norm()
    assert_agree(found, exact, tolerance=0.1)


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3", torch.bfloat16), ("gpt2", torch.bfloat16), ("llama", torch.float16)], ids=str
)
def test_autocast(family, dtype):
    ours, theirs = twins(family)
    found, torchs = loss_and_gradients(ours, dtype), loss_and_gradients(theirs, dtype)
    assert_as_accurate(found, torchs, loss_and_gradients(theirs.double()))
    assert branches_behind(found[0]) >= 3


def test_fp16_holds_a_residual_stream_in_the_thousands():
    """Its squares overflow, and so would its products with a weight, were the norm applied after them."""
    theirs = tiny("llama", torch.float16)
    with torch.no_grad():
        theirs.model.embed_tokens.weight.mul_(40_000)
        found = tt.nn.convert(copy.deepcopy(theirs))(tokens()).logits
        assert_agree([found], [theirs.double()(tokens()).logits], tolerance=0.01)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "convert_first"), [("llama", False), ("llama", True), ("phi3", False), ("gpt2", True)]
)
def test_lora_stays_fused(family, convert_first):
    ours, theirs = twins(family)
    if convert_first:
        loss_and_gradients(ours)
    ours = with_lora(ours) if convert_first else tt.nn.convert(with_lora(copy.deepcopy(theirs)))
    found = loss_and_gradients(ours)
    assert_agree(found, loss_and_gradients(with_lora(theirs).double()))
    assert FUSED[family] in [fused_steps(module) for module in ours.modules()]
    assert branches_behind(found[0]) >= 3


def test_lora_under_autocast():
    theirs = with_lora(tiny("llama", torch.bfloat16), target_modules=["q_proj", "v_proj"])
    found = loss_and_gradients(tt.nn.convert(copy.deepcopy(theirs)), torch.bfloat16)
    assert_as_accurate(found, loss_and_gradients(theirs, torch.bfloat16), loss_and_gradients(theirs.double()))
    assert branches_behind(found[0]) >= 3


@pytest.mark.filterwarnings("ignore:All adapters are already merged")
def test_adapters_can_be_disabled_rescaled_and_merged():
    ours, theirs = map(with_lora, twins())

    def logits(model):
        results = [model(tokens()).logits]
        with model.disable_adapter():
            results.append(model(tokens()).logits)
        model.model.model.layers[0].mlp.up_proj.scale_layer(3.0)
        results.append(model(tokens()).logits)
        model.merge_adapter()
        results.append(model(tokens()).logits)
        return [*results, model.merge_and_unload()(tokens()).logits]

    with torch.no_grad():
        assert_agree(logits(ours), logits(theirs))


def products_in_backward(model):
    loss = model(tokens(), labels=tokens()).loss
    with recording() as plans:
        loss.backward()
    return sum(any("gemm" in name for name in kernels_of([plan])) for plan in plans)


def test_frozen_weights_cost_no_product():
    """Each of the eight linear layers has an input gradient, and those that add up may be one product."""
    model, _ = twins()
    model.requires_grad_(False).model.embed_tokens.requires_grad_(True)
    assert 5 <= products_in_backward(model) <= 8


def test_weights_under_lora_cost_no_product():
    model = with_lora(twins()[0])
    model.model.model.embed_tokens.requires_grad_(True)
    frozen = products_in_backward(model)
    model.model.model.layers[0].mlp.down_proj.base_layer.requires_grad_(True)
    assert products_in_backward(model) == frozen + 1
