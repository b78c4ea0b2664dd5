"""The suite's models, with random weights and a random batch. Each also comes in a tiny size, for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LAYERS = 4
IGNORED = -100
DECODERS, MIXTURES, ENCODERS, CONVNETS = "decoders", "mixtures of experts", "encoders", "convnets"


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Network:
    name: str
    group: str
    build: Callable[[bool], Workload]
    """Takes whether to make the tiny size."""
    autocast: bool = True
    is_language_model: bool = False
    adapted: bool = False
    """Whether it trains LoRA adapters on frozen weights."""
    quantize: str | None = None
    """The format of the frozen weights. Only ours can run such a model."""


def cut_vocabulary(size: int, layers: int) -> int:
    """In proportion to the depth, with the remainder by 128 kept: alignment decides a product's speed."""
    return round(size * LAYERS / layers / 128) * 128 + size % 128


def decoder(
    kind: str, layers: int, vocabulary: int, widths: tuple[int, ...], tiny: bool, *, tied: bool = False, **options: Any
) -> Workload:
    """`widths` are the hidden size, the MLP's, the heads of queries and of keys, and a head's size."""
    from transformers import AutoConfig, AutoModelForCausalLM

    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=1 if tiny else LAYERS,
        vocab_size=64 if tiny else cut_vocabulary(vocabulary, layers),
        tie_word_embeddings=tied,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        **dict(zip(names, (32, 64, 2, 1, 16) if tiny else widths, strict=True)),
        **options,
    )
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (4, 2048))
    return Workload(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokens, tokens)


def qwen3_30b_a3b(tiny: bool) -> Workload:
    sizes = (4, 2, 16) if tiny else (128, 8, 768)
    experts: dict[str, Any] = dict(
        zip(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), sizes, strict=True)
    )
    return decoder("qwen3_moe", 48, 151936, (2048, 6144, 32, 4, 128), tiny, **experts)


def with_lora(model: nn.Module) -> nn.Module:
    """Both matrices are random, as they are after some training. PEFT keeps them in fp32."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return get_peft_model(model, config)


def gpt2(tiny: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 50} if tiny else {}
    config = GPT2Config(bos_token_id=None, eos_token_id=None, **sizes)
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (12, 1024))
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # its default, which it would warn about
    return Workload(model, tokens, tokens)


def bert_large(tiny: bool) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    layers, width, heads, vocabulary = (1, 32, 2, 50) if tiny else (LAYERS, 1024, 16, cut_vocabulary(30522, 24))
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        vocab_size=vocabulary,
    )
    tokens = torch.randint(vocabulary, (2, 8) if tiny else (32, 512))
    labels = torch.full_like(tokens, IGNORED)
    labels[:, ::7] = torch.randint_like(tokens, vocabulary)[:, ::7]
    return Workload(BertForMaskedLM(config), tokens, labels)


def classifier(name: str, batch: int, options: dict[str, Any], tiny_options: dict[str, Any], tiny: bool) -> Workload:
    import timm

    model: Any = timm.create_model(name, **(options | tiny_options | {"num_classes": 10} if tiny else options))
    images = torch.randn((2, 3, 32, 32) if tiny else (batch, 3, 224, 224))
    return Workload(
        model.to(memory_format=torch.channels_last),
        images.contiguous(memory_format=torch.channels_last),
        torch.randint(model.num_classes, (len(images),)),
    )


_decoder = partial(Network, group=DECODERS, autocast=False, is_language_model=True)
_llama = partial(decoder, "llama", 32, 128256, (4096, 14336, 32, 8, 128))
LORA = _decoder("Llama-3-8B with LoRA", build=_llama, autocast=True, adapted=True)
LORA_ON_INT4 = replace(LORA, name=f"{LORA.name} on int4", quantize="int4")
_gemma = partial(decoder, "gemma3_text", 26, 262144, (1152, 6912, 4, 1, 256), tied=True, sliding_window=512)
_tiny_vit = {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 32}
_tiny_convnext = {"depths": (0, 0, 1, 0), "dims": (8,) * 4}

# The largest decoders come when other processes have ended and left room.
NETWORKS = [
    _decoder("Gemma-3-1B", build=_gemma),
    _decoder("Qwen2.5-1.5B", build=partial(decoder, "qwen2", 28, 151936, (1536, 8960, 12, 2, 128), tied=True)),
    _decoder("Qwen3-4B", build=partial(decoder, "qwen3", 36, 151936, (2560, 9728, 32, 8, 128), tied=True)),
    _decoder("Phi-3-mini", build=partial(decoder, "phi3", 32, 32064, (3072, 8192, 32, 32, 96))),
    _decoder("Llama-3-8B", build=_llama),
    LORA,
    LORA_ON_INT4,
    _decoder("Qwen3-30B-A3B", group=MIXTURES, build=qwen3_30b_a3b),
    Network("GPT-2", ENCODERS, gpt2, is_language_model=True),
    Network("BERT-large", ENCODERS, bert_large, is_language_model=True),
    Network("ViT-L", ENCODERS, partial(classifier, "vit_large_patch16_224", 128, {"depth": LAYERS}, _tiny_vit)),
    # At its initial scale of 1e-6 no block would show in the result, right or wrong.
    Network("ConvNeXt-T", CONVNETS, partial(classifier, "convnext_tiny", 128, {"ls_init_value": 0.1}, _tiny_convnext)),
    Network("EfficientNet-B0", CONVNETS, partial(classifier, "efficientnet_b0", 256, {}, {})),
]
