"""Models other than Llama's relatives, at their published widths. Each stack of layers is cut as in `networks`."""

from functools import partial
from typing import Any

import torch

from bench.steps.networks import (
    DECODERS,
    IGNORED,
    LAYERS,
    Batch,
    Network,
    Workload,
    cut_vocabulary,
    decoder,
)
from bench.steps.plain_gpt import PlainGPT

VISION_LANGUAGE, DIFFUSION, ENCODER_DECODERS = "vision-language", "diffusion", "encoder-decoders"


def plain_gpt(tiny: bool) -> Workload:
    layers, width, heads, vocabulary = (1, 32, 2, 64) if tiny else (LAYERS, 1280, 10, cut_vocabulary(65536, 20))
    tokens = torch.randint(vocabulary, (2, 8) if tiny else (8, 2048))
    return Workload(PlainGPT(layers, width, heads, vocabulary, tokens.shape[1]), Batch(tokens, tokens.roll(-1, 1)))


def gemma4(tiny: bool) -> Workload:
    """Its last layer reads the keys and values of the one before."""
    kinds = ["full_attention"] if tiny else ["sliding_attention"] * 2 + ["full_attention"] * 2
    options: dict[str, Any] = {"layer_types": kinds, "num_kv_shared_layers": 0 if tiny else 1}
    options |= {"global_head_dim": 16 if tiny else 512, "hidden_size_per_layer_input": 16 if tiny else 256}
    options["vocab_size_per_layer_input"] = 64 if tiny else cut_vocabulary(262144, 35)
    workload = decoder("gemma4_text", 35, 262144, (1536, 6144, 8, 1, 256), tiny, tied=True, **options)
    # Its attention has no scale of its own. With gains of 1, rounding would decide the gradients, and the check.
    for name, gain in workload.model.named_parameters():
        if name.endswith("q_norm.weight"):
            torch.nn.init.constant_(gain, len(gain) ** -0.5)
    return workload


def qwen3_5(tiny: bool) -> Workload:
    """Three of its four layers have linear attention. Its sequences are short, as Inductor unrolls the loop on them."""
    options: dict[str, Any] = {"linear_num_key_heads": 2 if tiny else 16, "linear_num_value_heads": 2 if tiny else 16}
    options |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16 if tiny else 128)
    model, batch = decoder("qwen3_5_text", 24, 248320, (2048, 6144, 8, 2, 256), tiny, tied=True, **options)
    tokens = batch.inputs if tiny else batch.inputs.view(-1, 512)
    return Workload(model, Batch(tokens, tokens))


def qwen3_vl(tiny: bool) -> Workload:
    """Each sequence has one image, of 1,024 by 768 pixels."""
    from transformers import AutoModelForImageTextToText, Qwen3VLConfig

    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
    sizes = (32, 64, 2, 1, 16, 64) if tiny else (2048, 6144, 16, 8, 128, cut_vocabulary(151936, 28))
    text: dict[str, Any] = dict(zip(names, sizes, strict=True), num_hidden_layers=1 if tiny else LAYERS)
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 2, 2] if tiny else [24, 20, 20]}
    names = ("hidden_size", "intermediate_size", "num_heads", "patch_size", "out_hidden_size", "depth")
    sizes = (32, 64, 2, 2, 32, 1) if tiny else (1024, 4096, 16, 16, 2048, LAYERS)
    vision: dict[str, Any] = dict(zip(names, sizes, strict=True), deepstack_visual_indexes=[0])
    config = Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=0, tie_word_embeddings=True)

    sequences, length, height, width = (2, 8, 2, 4) if tiny else (4, 2048, 48, 64)
    tokens = torch.randint(1, text["vocab_size"], (sequences, length))
    tokens[:, 1 : 1 + height * width // 4] = config.image_token_id  # four patches make a token
    is_image = tokens == config.image_token_id
    others = {
        "pixel_values": torch.randn(sequences * height * width, 3 * 2 * vision["patch_size"] ** 2),
        "image_grid_thw": torch.tensor([[1, height, width]] * sequences),
        "mm_token_type_ids": is_image.int(),
    }
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    return Workload(model, Batch(tokens, tokens.masked_fill(is_image, IGNORED), others=others))


def flux(tiny: bool) -> Workload:
    """One block of two streams and two of one, as its 19 and 38 are. An image has 1,024 by 1,024 pixels."""
    from diffusers import FluxTransformer2DModel

    options: dict[str, Any] = {"num_layers": 1, "num_single_layers": 1 if tiny else 2}
    if tiny:
        options |= {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
        options |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    model: Any = FluxTransformer2DModel(**options)
    side, words = (2, 3) if tiny else (64, 512)
    randn = partial(torch.randn, dtype=torch.bfloat16)
    others = {
        "encoder_hidden_states": randn(2, words, model.config.joint_attention_dim),
        "pooled_projections": randn(2, model.config.pooled_projection_dim),
        "timestep": torch.tensor([0.25, 0.5]),  # a thousand times these is exact in bf16
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side))).float(),
        "txt_ids": torch.zeros(words, 3),
    }
    latents = randn(2, side * side, model.config.in_channels)
    return Workload(model.bfloat16(), Batch(latents, torch.randn(latents.shape), others=others))


def whisper(tiny: bool) -> Workload:
    """Each clip has 30 seconds."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    layers, width, heads, vocabulary = (1, 32, 2, 64) if tiny else (LAYERS, 1280, 20, cut_vocabulary(51866, 32))
    clips, bins, frames, length = (2, 8, 12, 5) if tiny else (8, 128, 3000, 128)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    options: dict[str, Any] = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    options |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    options |= {"num_mel_bins": bins, "max_source_positions": frames // 2, "begin_suppress_tokens": None}
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=width, vocab_size=vocabulary, **options))
    return Workload(model, _with_targets(torch.randn(clips, bins, frames), vocabulary, length))


def t5(tiny: bool) -> Workload:
    """Version 1.1, without dropout as in its pre-training."""
    from transformers import T5Config, T5ForConditionalGeneration

    names = ("num_layers", "d_model", "d_ff", "num_heads", "d_kv", "vocab_size")
    sizes = (2, 32, 64, 2, 16, 64) if tiny else (LAYERS, 2048, 5120, 32, 64, cut_vocabulary(32128, 24))
    options: dict[str, Any] = dict(zip(names, sizes, strict=True))
    config = T5Config(feed_forward_proj="gated-gelu", dropout_rate=0.0, decoder_start_token_id=0, **options)
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (16, 512))
    return Workload(T5ForConditionalGeneration(config), _with_targets(tokens, config.vocab_size, 5 if tiny else 128))


def _with_targets(inputs: torch.Tensor, vocabulary: int, length: int) -> Batch:
    text = torch.randint(vocabulary, (len(inputs), length + 1))
    return Batch(inputs, text[:, 1:].contiguous(), others={"decoder_input_ids": text[:, :-1].contiguous()})


_in_bf16 = partial(Network, autocast=False, is_language_model=True)
# In torch 2.11, cuDNN's attention goes wrong on gradients of one shape and different strides, in eager too.
FLUX = Network("FLUX.1", DIFFUSION, flux, autocast=False, cudnn_attention=False)
WHISPER = Network("Whisper-large-v3", ENCODER_DECODERS, whisper, is_language_model=True)
T5 = Network("T5-XL", ENCODER_DECODERS, t5, is_language_model=True)
QWEN3_VL = _in_bf16("Qwen3-VL-2B", VISION_LANGUAGE, qwen3_vl)
OTHERS = [
    _in_bf16("GPT in plain torch", DECODERS, plain_gpt),
    _in_bf16("Gemma-4-E2B", DECODERS, gemma4),
    _in_bf16("Qwen3.5-2B", DECODERS, qwen3_5),
    QWEN3_VL,
    FLUX,
    WHISPER,
    T5,
]
