"""The models, with random weights and a random batch. Each also comes in a tiny size, for a CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LAYERS = 4
IGNORED = -100
DECODERS, MIXTURES, ENCODERS, CONVNETS = "decoders", "mixtures of experts", "encoders", "convnets"


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    attention_mask: Tensor | None = None
    others: Mapping[str, Tensor] = MappingProxyType({})
    """The model's further arguments, by name."""


class Workload(NamedTuple):
    model: nn.Module
    batch: Batch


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
    checkpointed: bool = False
    cudnn_attention: bool = True
    """Whether SDPA may choose cuDNN's kernels, for any contender."""
    quantize: str | None = None
    """The format of the frozen weights. Only ours can run such a model."""


def cut_vocabulary(size: int, layers: int) -> int:
    """In proportion to the depth, with the remainder by 128 kept: alignment decides a product's speed."""
    return round(size * LAYERS / layers / 128) * 128 + size % 128


def decoder(
    kind: str,
    layers: int,
    vocabulary: int,
    widths: tuple[int, ...],
    tiny: bool,
    *,
    tied: bool = False,
    whole: bool = False,
    **options: Any,
) -> Workload:
    """`widths` are the hidden size, the MLP's, the heads of queries and of keys, and a head's size."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if not whole:
        layers, vocabulary = LAYERS, cut_vocabulary(vocabulary, layers)
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=1 if tiny else layers,
        vocab_size=64 if tiny else vocabulary,
        tie_word_embeddings=tied,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        **dict(zip(names, (32, 64, 2, 1, 16) if tiny else widths, strict=True)),
        **options,
    )
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (4, 2048))
    return Workload(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), Batch(tokens, tokens))


def mixture(layers: int, vocabulary: int, widths: tuple[int, ...], experts: tuple[int, ...], tiny: bool) -> Workload:
    """`experts` are their number, how many of them a token goes to, and their hidden size."""
    names = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    options: dict[str, Any] = dict(zip(names, (4, 2, 16) if tiny else experts, strict=True))
    return decoder("qwen3_moe", layers, vocabulary, widths, tiny, **options)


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
    return Workload(model, Batch(tokens, tokens))


def bert(sizes: tuple[int, int, int, int], tiny: bool) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    layers, width, heads, vocabulary = (1, 32, 2, 50) if tiny else sizes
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
    return Workload(BertForMaskedLM(config), Batch(tokens, labels))


def classifier(name: str, batch: int, options: dict[str, Any], tiny_options: dict[str, Any], tiny: bool) -> Workload:
    import timm

    model: Any = timm.create_model(name, **(options | tiny_options | {"num_classes": 10} if tiny else options))
    images = torch.randn((2, 3, 32, 32) if tiny else (batch, 3, 224, 224))
    labels = torch.randint(model.num_classes, (len(images),))
    batch_of_images = Batch(images.contiguous(memory_format=torch.channels_last), labels)
    return Workload(model.to(memory_format=torch.channels_last), batch_of_images)


def convnext_tiny(name: str, batch: int) -> Network:
    options = {"ls_init_value": 0.1}  # at its initial scale of 1e-6 no block would show in the result, right or wrong
    tiny_options = {"depths": (0, 0, 1, 0), "dims": (8,) * 4}
    return Network(name, CONVNETS, partial(classifier, "convnext_tiny", batch, options, tiny_options))


_decoder = partial(Network, group=DECODERS, autocast=False, is_language_model=True)
_llama = partial(decoder, "llama", 32, 128256, (4096, 14336, 32, 8, 128))
LORA = _decoder("Llama-3-8B with LoRA", build=_llama, autocast=True, adapted=True)
LORA_ON_INT4 = replace(LORA, name=f"{LORA.name} on int4", quantize="int4")
_gemma = partial(decoder, "gemma3_text", 26, 262144, (1152, 6912, 4, 1, 256), tied=True, sliding_window=512)
_tiny_vit = {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 32}

QWEN = _decoder("Qwen2.5-1.5B", build=partial(decoder, "qwen2", 28, 151936, (1536, 8960, 12, 2, 128), tied=True))
VIT = Network("ViT-L", ENCODERS, partial(classifier, "vit_large_patch16_224", 128, {"depth": LAYERS}, _tiny_vit))
DENSE = [
    _decoder("Gemma-3-1B", build=_gemma),
    QWEN,
    _decoder("Qwen3-4B", build=partial(decoder, "qwen3", 36, 151936, (2560, 9728, 32, 8, 128), tied=True)),
    _decoder("Phi-3-mini", build=partial(decoder, "phi3", 32, 32064, (3072, 8192, 32, 32, 96))),
    _decoder("Llama-3-8B", build=_llama),
    LORA,
    Network("GPT-2", ENCODERS, gpt2, is_language_model=True),
    Network(
        "BERT-large", ENCODERS, partial(bert, (LAYERS, 1024, 16, cut_vocabulary(30522, 24))), is_language_model=True
    ),
    VIT,
    convnext_tiny("ConvNeXt-T", 128),
    Network("EfficientNet-B0", CONVNETS, partial(classifier, "efficientnet_b0", 256, {}, {})),
]

_mixture = partial(_decoder, group=MIXTURES)
LARGE_MIXTURE = _mixture("Qwen3-30B-A3B", build=partial(mixture, 48, 151936, (2048, 6144, 32, 4, 128), (128, 8, 768)))
SMALL_MIXTURE = _mixture(
    "32 experts, 1024 wide", build=partial(mixture, 24, 49152, (1024, 512, 16, 8, 64), (32, 8, 512))
)

_whole = partial(decoder, tied=True, whole=True)
WHOLE_QWEN = _decoder("Qwen2.5-0.5B", build=partial(_whole, "qwen2", 24, 151936, (896, 4864, 14, 2, 64)))
WHOLE_LLAMA = _decoder(
    "Llama-3.2-1B with LoRA",
    build=partial(_whole, "llama", 16, 128256, (2048, 8192, 32, 8, 64)),
    autocast=True,
    adapted=True,
    checkpointed=True,
)
WHOLE_BERT = Network("BERT-base", ENCODERS, partial(bert, (12, 768, 12, 30522)), is_language_model=True)
