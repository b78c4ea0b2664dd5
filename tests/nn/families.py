"""Tiny models of many families, with random weights, and a batch for each."""

import copy

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.support import DEVICE

VOCABULARY = 48
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager", "moe_intermediate_size": 16}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, **_EXPERTS}
_LATENT_ATTENTION = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_OPTIONS = {
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | {"head_dim": None, "num_key_value_heads": 2, **_LATENT_ATTENTION, **_EXPERTS},
    "falcon": {"head_dim": None},
    "gemma2": {"attn_implementation": "eager"},
    "gpt2": {"n_inner": 48},
    "gpt_oss": {"num_local_experts": 4, **_BALANCED},
    "gptj": {"rotary_dim": 8},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "mixtral": {"num_local_experts": 4, **_BALANCED},
    "olmoe": {"num_experts": 4, **_BALANCED},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "qwen3_moe": {"num_experts": 4, **_BALANCED},
}
_ENCODERS = {"bert", "roberta", "distilbert", "modernbert"}
_IMAGES = {
    "vit": ("vit_tiny_patch16_224", {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 32, "init_values": 0.5}),
    "convnext": ("convnext_tiny", {"depths": (0, 1, 0, 0), "dims": (16,) * 4}),
    "swin": ("swin_tiny_patch4_window7_224", {"depths": (2,), "num_heads": (2,), "embed_dim": 16, "img_size": 32}),
}


def tiny(family, dtype=torch.float32, **options):
    """No dropout is active, and no parameter has its initial value, which would hide a norm's weight or a bias."""
    model = _classifier(family) if family in _IMAGES else _language_model(family, options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=0.5 * (parameter.ndim == 1), std=0.2)
    return model.to(DEVICE, dtype).eval()


def _language_model(family, options):
    transformers = pytest.importorskip("transformers")
    options = {name: x for name, x in (_SIZES | _OPTIONS.get(family, {}) | options).items() if x is not None}
    kind = transformers.AutoModelForMaskedLM if family in _ENCODERS else transformers.AutoModelForCausalLM
    return kind.from_config(transformers.AutoConfig.for_model(family, **options))


def _classifier(family):
    name, options = _IMAGES[family]
    return pytest.importorskip("timm").create_model(name, num_classes=8, **options)


def twins(family="llama", **options):
    """A converted model, and the same one as it was."""
    theirs = tiny(family, **options)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs


def tokens(batch=2, length=5):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator, device="cpu").to(DEVICE)


def loss_and_gradients(model, autocast=None, **options):
    trained = [x for x in model.parameters() if x.requires_grad]
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        if hasattr(model, "config"):
            ids = options.pop("input_ids", tokens())
            loss = model(input_ids=ids, **{"labels": ids} | options).loss
        else:
            images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
            loss = model(images.to(trained[0])).logsumexp(-1).mean()
    return loss, *torch.autograd.grad(loss, trained, allow_unused=True, materialize_grads=True)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def assert_agree(found, expected, tolerance=1e-4):
    """In each tensor's norm. A gradient that is only rounding, as that of the keys' bias, is judged by the others."""
    floor = 0.01 * max(x.norm().item() for x in expected if x.ndim)
    for index, (mine, its) in enumerate(zip(found, expected, strict=True)):
        assert mine.shape == its.shape
        error = (mine.double() - its.double()).norm().item() / (its.double().norm().item() + floor)
        assert error <= tolerance, f"tensor {index} is off by {error:.3g} of its norm"


def assert_train_alike(ours, theirs, **options):
    assert_agree(loss_and_gradients(ours, **options), loss_and_gradients(theirs, **options))


def fused_steps(block):
    """The branches of a block's last trace, with " | " between them. None if it has none.

    A step is "norm", "gated", or its number of results: "norm 3" is a norm and then queries, keys and values.
    """
    names = {(0,): "norm", (2,): "gated"}
    if (traces := vars(block).get("_traces")) is None or traces.latest is None:
        return None
    branches = [[tuple(len(x.columns) for x in step) for step in branch.steps] for branch in traces.latest.branches]
    return " | ".join(" ".join(names.get(step, str(len(step))) for step in steps) for steps in branches) or None


def autograd_nodes(result):
    """The names of all nodes behind a tensor."""
    seen, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return [node.name() for node in seen]


def branches_behind(result):
    return autograd_nodes(result).count("_BranchFunctionBackward")
