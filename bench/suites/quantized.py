"""A linear layer with quantised weights, against cuBLAS in bf16 and against torch's own quantised products."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_tiles as tt
from bench.operands import label, normal, weight
from bench.race import Race
from bench.suite import Suite
from bench.suites.grouped import SHORT_SAMPLE_US
from bench.timing import SAMPLE_US, Inputs

Shape = tuple[int, int, int]

# Of Qwen3-32B, Qwen2.5-7B and Llama-3-70B, with 105 to 470 MB in bf16. No tile was chosen on them.
LAYERS = [(10240, 5120), (3584, 18944), (37888, 3584), (8192, 28672)]
SMALL_LAYER = (4096, 4096)


def _on_each_layer(*tokens: int) -> list[Shape]:
    return [(m, n, k) for n, k in LAYERS for m in tokens]


WEIGHT_ONLY_SHAPES = {
    "up to 16 tokens": _on_each_layer(1, 16),
    "64 tokens": _on_each_layer(64),
    "more tokens": [(256, *LAYERS[1]), (4096, *LAYERS[0])],
    "a small weight": [(m, *SMALL_LAYER) for m in (1, 64)],
}
BLOCK_FP8_SHAPES = {"large weights": _on_each_layer(16, 64, 256, 4096), "a small weight": [(64, *SMALL_LAYER)]}
FEW_ROWS = 64  # up to which reading the weight is most of the work
BLOCKS = {"int4": (1, 128), "mxfp4": (1, 32), "fp8": (128, 128)}
ACTIVATION_BLOCK = (1, 128)
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
INNER_K_TILES = 8  # gives torch's int4 kernel its widest loads
SCALED_MM_ROW_STEP = 4  # cuBLASLt refuses block scales for other numbers of rows
BF16, INT4PACK, SCALED_MM = "bf16 cuBLAS", "int4pack", "scaled_mm"


def dequantized(operand: tt.Quantized) -> Tensor:
    """The operand in bf16, by torch alone, so that a fault in our decoding cannot reach the reference."""
    scales = operand.scales.float()
    if operand.format == "fp8":
        values = operand.data.float()
    else:
        pairs = operand.data.view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        if operand.format == "int4":
            values = codes.float().sub_(8)
        else:
            magnitudes = scales.new_tensor(E2M1_MAGNITUDES)
            values, scales = torch.cat([magnitudes, -magnitudes])[codes.int()], torch.exp2(scales - 127)
    blocks = values.view(len(scales), operand.block[0], -1, operand.block[1])
    return blocks.mul_(scales[:, None, :, None]).view_as(values).bfloat16()


def in_bf16(x: Tensor, dense: Tensor, *_: Tensor) -> Tensor:
    return F.linear(x, dense)


def weight_only_race(shape: Shape, format: str) -> Race:
    """Its inputs are the activation, the weight in bf16, and the weight's data and scales."""
    (m, n, k), block = shape, BLOCKS[format]

    def inputs(device: str) -> Inputs:
        stored = tt.quantize(weight(device, n, k), format, block)
        return normal(device, m, k), dequantized(stored), stored.data, stored.scales

    return Race(
        label(*shape),
        inputs=inputs,
        # Wrapping launches nothing, so a graph holds only the product.
        ours=lambda x, dense, data, scales, *_: tt.linear(x, tt.Quantized(data, scales, format, block)),
        reference=in_bf16,
        peers={BF16: in_bf16},
        least_bytes_read=n * k if format == "fp8" else n * k // 2,
        flops=2 * m * n * k,
        sample_us=SHORT_SAMPLE_US if m <= FEW_ROWS else SAMPLE_US,
    )


def int4pack_operands(data: Tensor, scales: Tensor) -> Inputs:
    """Repack an int4 weight for torch, whose element is `(code - 8) * scale + zero`."""
    pairs = data.view(torch.uint8)
    first_in_high_half = pairs << 4 | pairs >> 4
    scales_and_zeros = torch.stack([scales.t(), torch.zeros_like(scales.t())], dim=-1).contiguous()
    return torch._convert_weight_to_int4pack(first_in_high_half, INNER_K_TILES), scales_and_zeros


def int4_race(shape: Shape) -> Race:
    race = weight_only_race(shape, "int4")

    def inputs(device: str) -> Inputs:
        x, dense, data, scales = race.inputs(device)
        return x, dense, data, scales, *int4pack_operands(data, scales)

    def int4pack(x: Tensor, *others: Tensor) -> Tensor:
        packed, scales_and_zeros = others[-2:]
        return torch._weight_int4pack_mm(x, packed, BLOCKS["int4"][1], scales_and_zeros)

    return replace(race, inputs=inputs, beside={INT4PACK: int4pack})


def scaled_mm_activation(x: tt.Quantized) -> Inputs:
    """Pad an fp8 activation to rows that torch takes, and make its scales column-major."""
    padding = -x.shape[0] % SCALED_MM_ROW_STEP
    data = F.pad(x.data.view(torch.uint8), (0, 0, 0, padding)).view(x.data.dtype)
    return data, F.pad(x.scales.t(), (0, padding), value=1).contiguous().t()


def block_fp8_race(shape: Shape) -> Race:
    race = weight_only_race(shape, "fp8")

    def inputs(device: str) -> Inputs:
        x, *weights = race.inputs(device)
        stored = tt.quantize(x, "fp8", ACTIVATION_BLOCK)
        return dequantized(stored), *weights, stored.data, stored.scales, *scaled_mm_activation(stored)

    def ours(x: Tensor, dense: Tensor, data: Tensor, scales: Tensor, *activations: Tensor) -> Tensor:
        x_data, x_scales = activations[:2]
        return tt.linear(
            tt.Quantized(x_data, x_scales, "fp8", ACTIVATION_BLOCK), tt.Quantized(data, scales, "fp8", BLOCKS["fp8"])
        )

    def scaled_mm(x: Tensor, dense: Tensor, data: Tensor, scales: Tensor, *activations: Tensor) -> Tensor:
        x_data, x_scales = activations[2:]
        # Torch refuses `use_fast_accum` with block scales.
        return torch._scaled_mm(x_data, data.t(), x_scales, scales.t(), out_dtype=torch.bfloat16)[: len(x)]

    return replace(race, inputs=inputs, ours=ours, peers={SCALED_MM: scaled_mm}, beside={BF16: in_bf16})


def _in_groups(race: Callable[[Shape], Race], shapes: Mapping[str, list[Shape]]) -> list[Race]:
    return [replace(race(shape), group=group) for group in shapes for shape in shapes[group]]


def _weight_only_suite(name: str, weights: str, race: Callable[[Shape], Race]) -> Suite:
    about = (
        f"`x @ W.T` at M×N×K with a bf16 activation and {weights}. The ratio is against the same weights in bf16, "
        "where all but the small one are over 100 MB."
    )
    return Suite(name, about, _in_groups(race, WEIGHT_ONLY_SHAPES))


SUITES = [
    _weight_only_suite("int4", "int4 weights in blocks of 1×128, which torch's int4pack gets repacked", int4_race),
    _weight_only_suite("mxfp4", "MXFP4 weights", partial(weight_only_race, format="mxfp4")),
    _weight_only_suite("fp8-weights", "fp8 weights in blocks of 128×128", partial(weight_only_race, format="fp8")),
    Suite(
        "block-fp8",
        "`x @ W.T` at M×N×K in fp8, with a scale for each 1×128 of `x` and each 128×128 of `W`, both quantised "
        "beforehand. The peer is `torch._scaled_mm`. The large weights are over 100 MB in bf16.",
        _in_groups(block_fp8_race, BLOCK_FP8_SHAPES),
    ),
]
