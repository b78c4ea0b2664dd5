"""The quantised suites at small sizes on the CPU. Torch's CUDA products have stand-ins that keep their rules."""

from dataclasses import replace

import pytest
import torch

from bench.suites import quantized
from tests.support import DEVICE, HAS_GPU, HAS_HOPPER

needs_block_scales = pytest.mark.skipif(HAS_GPU and not HAS_HOPPER, reason="cuBLAS has block scales only on Hopper")

RACES = {
    "int4": quantized.int4_race,
    "mxfp4": lambda shape: quantized.weight_only_race(shape, "mxfp4"),
    "fp8-weights": lambda shape: quantized.weight_only_race(shape, "fp8"),
    "block-fp8": quantized.block_fp8_race,
}


def convert_weight_to_int4pack(pairs, inner_k_tiles):
    """CUDA takes two codes in a byte, the first in its high half. The CPU takes one in each int32."""
    assert pairs.dtype == torch.uint8
    assert pairs.is_contiguous()
    assert 2 * pairs.shape[1] % (16 * inner_k_tiles) == 0
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1)
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), inner_k_tiles)


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    (m, k), n = a.shape, b.shape[1]
    assert m % 4 == k // 128 % 4 == 0
    assert (a.stride(), b.stride()) == ((k, 1), (1, k))
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert (scale_a.shape, scale_a.stride()) == ((m, k // 128), (1, m))
    assert (scale_b.shape, scale_b.stride()) == ((k // 128, n // 128), (1, k // 128))
    a = a.float() * scale_a.repeat_interleave(128, 1)
    return (a @ (b.float() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1))).to(out_dtype)


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert_weight_to_int4pack)
        monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *((name, 1) for name in ("int4", "mxfp4", "fp8-weights")),
        *(pytest.param("block-fp8", rows, marks=needs_block_scales) for rows in (1, 16)),
    ],
)
def test_contenders_agree_within_rounding(name, rows):
    assert replace(RACES[name]((rows, 256, 512)), peer_error=0.01).check(DEVICE)


@needs_block_scales
def test_a_product_that_scales_after_accumulating_would_pass():
    race = quantized.block_fp8_race((16, 256, 512))
    assert replace(race, ours=race.peers[quantized.SCALED_MM]).check(DEVICE)


@pytest.mark.parametrize("name", ["int4", "mxfp4", "fp8-weights"])
def test_the_quantised_weights_alone_outgrow_the_cache(name):
    sets = RACES[name]((1, 128, 128)).sets_past_cache(DEVICE, cache_bytes=40_000)
    stored = {data.data_ptr(): data.nbytes for _, _, data, *_ in sets}
    assert 80_000 <= sum(stored.values()) < 100_000


def test_torchs_products_take_every_layer():
    assert all(n % 128 == k % 512 == 0 for n, k in quantized.LAYERS)
