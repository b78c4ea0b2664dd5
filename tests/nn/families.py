"""Tiny models of many families, with random weights, and a batch for each."""

import pytest
import torch
from torch import nn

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
_EXPERTS = {"num_experts_per_tok": 1, "experts_implementation": "eager"}
_OPTIONS = {
    "falcon": {"head_dim": None},
    "gemma2": {"attn_implementation": "eager"},
    "gpt2": {"n_inner": 48},
    "gptj": {"rotary_dim": 8},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "mixtral": {"num_local_experts": 2, **_EXPERTS},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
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


def tokens(batch=2, length=5):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def loss_and_gradients(model, autocast=None, **options):
    trained = [x for x in model.parameters() if x.requires_grad]
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        if hasattr(model, "config"):
            loss = model(input_ids=tokens(), labels=tokens(), **options).loss
        else:
            images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
            loss = model(images.to(trained[0])).logsumexp(-1).mean()
    return loss, *torch.autograd.grad(loss, trained, allow_unused=True, materialize_grads=True)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))
