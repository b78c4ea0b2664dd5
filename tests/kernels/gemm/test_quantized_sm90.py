"""The Hopper kernel's parts for quantised operands, on values whose products are exact."""

import contextlib
import math

import pytest
import torch

import triton_tiles as tt
from tests.ops.grouped import reference
from tests.support import DEVICE, assert_matches, configured, quarters, recording
from triton_tiles.plans.product.sm90.config import HopperConfig

pytestmark = pytest.mark.hopper

HALF, BRAIN, SINGLE, BYTE = torch.float16, torch.bfloat16, torch.float32, torch.uint8


def quantized(format, block, shape, scale_type, has_zero_points=False):
    """With scales that are powers of two, and differ from block to block."""
    *leading, columns = shape
    if format == "fp8":
        data = quarters(*shape).to(torch.float8_e4m3fn)
    else:
        data = torch.randint(256, (*leading, columns // 2), dtype=BYTE).to(DEVICE)
    exponents = torch.randint(-2, 2, (*shape[:-2], *(math.ceil(x / y) for x, y in zip(shape[-2:], block, strict=True))))
    scales = (exponents + 127 if scale_type == BYTE else 2.0**exponents).to(DEVICE, scale_type)
    zero_points = torch.randint(-8, 8, scales.shape, dtype=torch.int8).to(DEVICE) if has_zero_points else None
    return tt.Quantized(data, scales, format, block, zero_points=zero_points)


def exact(x):
    return (x.dequantize(SINGLE) if isinstance(x, tt.Quantized) else x).double()


@contextlib.contextmanager
def running(word, config=None):
    """The first product inside must have this word in its kernel's name."""
    with configured(config), recording() as plans:
        yield
    names = [x.name for plan in plans for x in plan.launches if "gemm" in x.name]
    assert names[0].startswith("sm90_gemm")
    assert word in names[0]


def mixed_input(format, block, scale_type, dtype, has_zero_points=False, m=13, config=None, k=672):
    w, x = quantized(format, block, (264, k), scale_type, has_zero_points), quarters(m, k, dtype=dtype)
    with running(format, config):
        found = tt.linear(x, w, out_dtype=SINGLE)
    assert torch.equal(found.double(), exact(x) @ exact(w).t())


@pytest.mark.parametrize(
    "form",
    [
        ("int4", (1, 128), BRAIN, BRAIN),
        ("int4", (1, 128), BYTE, BRAIN),
        ("int4", (1, 32), HALF, HALF, True),
        ("int4", (1, 64), HALF, HALF, True),
        ("int4", (5, 384), SINGLE, BRAIN, True),
        ("int4", (1, 672), BRAIN, BRAIN, True),
        ("int4", (3, 48), SINGLE, BRAIN, True),
        ("mxfp4", (1, 32), BYTE, BRAIN),
        ("mxfp4", (1, 32), BYTE, HALF),
        ("fp8", (128, 128), SINGLE, BRAIN),
    ],
    ids=str,
)
def test_each_way_to_dequantise(form):
    mixed_input(*form)


@pytest.mark.parametrize(
    ("m", "config"),
    [
        (1, HopperConfig(64, 8, splits=2, swapped=True)),
        (13, HopperConfig(64, 16, swapped=True, stream_k=True, occupancy=2)),
        (29, HopperConfig(128, 32, swapped=True, stream_k=True)),
        (29, HopperConfig(64, 32, splits=3, swapped=True, occupancy=2)),
        (70, HopperConfig(64, 64, swapped=True, stream_k=True, occupancy=2)),
        (70, HopperConfig(256, 64, swapped=True)),
        (200, HopperConfig(256, 128, swapped=True, stream_k=True)),
        (300, HopperConfig(128, 256, swapped=True)),
    ],
    ids=str,
)
def test_each_tile(m, config):
    mixed_input("int4", (1, 128), BRAIN, BRAIN, m=m, config=config)


@pytest.mark.parametrize(
    "form", [("int4", (1, 128), BRAIN), ("mxfp4", (1, 32), BYTE), ("fp8", (5, 64), SINGLE)], ids=str
)
def test_scales_that_are_whole_words_come_with_the_stages(form):
    mixed_input(*form, BRAIN, m=50, k=1280)


@pytest.mark.parametrize(
    "form", [("int4", (1, 128), BRAIN), ("mxfp4", (1, 32), BYTE), ("fp8", (128, 128), SINGLE)], ids=str
)
def test_one_token_in_16_bits_with_several_tiles_for_each_program(form):
    w, x = quantized(*form[:2], (28672, 512), form[2]), quarters(1, 512, dtype=BRAIN)
    with running(form[0]):
        found = tt.linear(x, w)
    assert torch.equal(found, (exact(x) @ exact(w).t()).bfloat16())


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8"])
def test_it_rounds_as_dequantize_does(format):
    """Over the whole range of the scales. An identity matrix shows each weight, unless its row has a NaN or an Inf."""
    block = {"int4": (1, 128), "mxfp4": (1, 32), "fp8": (1, 128)}[format]
    w = quantized(format, block, (256, 128), {"int4": BRAIN, "mxfp4": BYTE, "fp8": SINGLE}[format])
    every_exponent = torch.arange(256, device=DEVICE)[:, None]
    w.scales.copy_(every_exponent if format == "mxfp4" else 1.37 * 2.0 ** (every_exponent - 127.0))
    with running(format):
        found = tt.linear(torch.eye(128, dtype=BRAIN, device=DEVICE), w).t()
    weights = w.dequantize(BRAIN)
    finite = weights.isfinite().all(1)
    assert torch.equal(found[finite], weights[finite])
    assert not found[~finite].isfinite().any()
    assert found[weights.isnan().any(1)].isnan().all()


@tt.epilogue
def gated(gate, up, residual):
    y = gate.relu() - up + residual
    return y, y.amax(-1)


def a_pair(word, x, pair):
    residual = quarters(x.shape[-2], pair[0].shape[0], dtype=BRAIN)
    with running(word):
        found = tt.linear(x, pair, epilogue=gated, args=(residual,))
    y, peaks = gated(*(exact(x) @ exact(w).t() for w in pair), residual)
    torch.testing.assert_close(found, (y.bfloat16(), peaks.float()), rtol=0, atol=0)


def test_a_pair_on_a_batch():
    a_pair("mxfp4", quarters(2, 9, 288, dtype=BRAIN), [quantized("mxfp4", (1, 32), (136, 288), BYTE) for _ in "gu"])


def test_a_pair_in_int4_on_few_tokens():
    a_pair("int4", quarters(3, 288, dtype=BRAIN), [quantized("int4", (1, 128), (136, 288), BRAIN) for _ in "gu"])


def test_experts_in_int4_on_few_tokens():
    w, offs = quantized("int4", (1, 128), (8, 136, 288), BRAIN), reference.offsets(1, 1, 1, 11, 12, 12, 12, 13)
    x = quarters(14, 288, dtype=BRAIN)
    with running("x8x256"):
        found = tt.grouped_mm(x, w.mT, offs=offs)
    assert torch.equal(found, reference.grouped_mm(exact(x), exact(w).mT, offs, None).bfloat16())


def test_experts_in_mxfp4_on_few_tokens_with_staged_scales():
    """The last rows belong to no group, and so must not see the NaN among the first expert's scales."""
    w, offs = quantized("mxfp4", (1, 32), (4, 136, 384), BYTE), reference.offsets(0, 3, 3, 12)
    w.scales[0] = w.scales[2] = 255
    x = quarters(14, 384, dtype=BRAIN)
    with running("x8x256"):
        found = tt.grouped_mm(x, w.mT, offs=offs)
    assert torch.equal(found, reference.grouped_mm(exact(x), exact(w).nan_to_num().mT, offs, None).bfloat16())


def experts(format="mxfp4", block=(1, 32), scale_type=BYTE):
    """One group outgrows the tile, one is empty, and the last rows belong to none."""
    w, offs = quantized(format, block, (4, 136, 288), scale_type), reference.offsets(3, 3, 40, 45)
    x, bias = quarters(48, 288, dtype=BRAIN), quarters(4, 136, dtype=BRAIN)
    with running(format):
        found = tt.grouped_mm(x, w.mT, offs=offs, bias=bias)
    assert torch.equal(found, reference.grouped_mm(exact(x), exact(w).mT, offs, exact(bias)).bfloat16())


@pytest.mark.parametrize("form", [("mxfp4", (1, 32), BYTE), ("int4", (1, 96), BRAIN)], ids=str)
def test_experts(form):
    experts(*form)


def test_block_scaled_experts():
    x, w = quantized("fp8", (1, 128), (200, 272), SINGLE), quantized("fp8", (128, 128), (3, 136, 272), SINGLE)
    offs, bias = reference.offsets(3, 3, 150), quarters(3, 136, dtype=BRAIN)
    with running("blockscaled"):
        found = tt.grouped_mm(x, w.mT, offs=offs, bias=bias)
    assert torch.equal(found, reference.grouped_mm(exact(x), exact(w).mT, offs, exact(bias)).bfloat16())


@tt.epilogue
def below_each_heads_peak(acc, gain):
    heads = acc.unflatten(-1, (-1, 64))
    return ((heads - heads.amax(-1, keepdim=True)) * gain).flatten(-2)


@pytest.mark.parametrize("offs", [None, (4, 9)], ids=["plain", "grouped"])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_an_epilogue_over_groups_of_columns(format, offs):
    w, gain = quantized(format, (128, 128), (*[2] * bool(offs), 192, 256), BRAIN), quarters(64)
    x = quantized("fp8", (1, 128), (9, 256), SINGLE) if format == "fp8" else quarters(9, 256, dtype=BRAIN)
    options = {"epilogue": below_each_heads_peak, "args": (gain,)}
    with running("blockscaled" if format == "fp8" else format):
        found = tt.grouped_mm(x, w.mT, offs=reference.offsets(*offs), **options) if offs else tt.linear(x, w, **options)
    sums = reference.grouped_mm(exact(x), exact(w).mT, reference.offsets(*offs)) if offs else exact(x) @ exact(w).t()
    assert torch.equal(found, below_each_heads_peak(sums, gain).bfloat16())


def block_scaled(m=200, config=None):
    x, w = quantized("fp8", (1, 128), (m, 656), SINGLE), quantized("fp8", (128, 128), (264, 656), SINGLE)
    with running("blockscaled", config):
        found = tt.linear(x, w, out_dtype=SINGLE)
    assert torch.equal(found.double(), exact(x) @ exact(w).t())


@pytest.mark.parametrize(
    ("m", "config"),
    [
        (1, None),
        (200, None),
        (17, HopperConfig(64, 128, splits=4)),
        (200, HopperConfig(128, 128, stream_k=True)),
        (200, HopperConfig(128, 256, uneven=2)),
    ],
    ids=str,
)
def test_block_fp8_on_both_sides(m, config):
    block_scaled(m, config)


def test_a_block_scaled_pair_on_a_batch():
    x = quantized("fp8", (1, 128), (2, 70, 272), SINGLE)
    a_pair("blockscaled", x, [quantized("fp8", (128, 256), (200, 272), BYTE) for _ in "gu"])


def test_the_gradient_of_a_bias_before_an_activation():
    x, w = quantized("fp8", (1, 128), (9, 256), SINGLE), quantized("fp8", (128, 128), (136, 256), SINGLE)
    with running("blockscaled"):
        assert_matches(
            lambda bias: tt.linear(x, w, bias, epilogue=tt.epilogues.silu),
            lambda bias: torch.nn.functional.silu((exact(x) @ exact(w).t()).to(bias) + bias),
            quarters(136, dtype=BRAIN, grad=True),
        )
