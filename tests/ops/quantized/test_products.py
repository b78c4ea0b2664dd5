"""Products with quantised weights, against torch's product of the dequantised ones."""

import math

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.ops.grouped import reference
from tests.support import DEVICE, assert_matches, configured, kernels_of, planning_for, randn, recording
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.runtime.compiler import Variant, resources

BRAIN = torch.bfloat16
BLOCKS = {"fp8": (16, 32), "int4": (1, 48), "mxfp4": (1, 32)}
EACH_FORMAT = pytest.mark.parametrize("format", BLOCKS)


def weight(format, *shape, dtype=BRAIN):
    return tt.quantize(randn(*shape, dtype=dtype) * shape[-1] ** -0.5, format, BLOCKS[format])


@EACH_FORMAT
@pytest.mark.parametrize(
    ("leading", "n", "k", "dtype"), [((2, 3), 40, 128, BRAIN), ((), 21, 75, torch.float16)], ids=str
)
def test_linear_with_gradients(format, leading, n, k, dtype):
    w, x, bias = weight(format, n, k, dtype=dtype), *(randn(*s, dtype=dtype, grad=True) for s in [(*leading, k), (n,)])
    assert_matches(
        lambda x, bias: tt.linear(x, w, bias, epilogue=tt.epilogues.gelu),
        lambda x, bias: F.gelu(F.linear(x, w.dequantize().to(x), bias)),
        *(x, bias),
    )


@tt.epilogue
def gated(gate, up, scale):
    y = F.silu(gate) * up * scale
    return y, y.float().sum(-1)


def test_a_pair_with_an_argument_that_differs_along_a_batch():
    pair, x, scale = (
        [weight("int4", 24, 96) for _ in "gu"],
        *(randn(*s, dtype=BRAIN, grad=True) for s in [(2, 5, 96), (5, 1)]),
    )
    assert_matches(
        lambda x, scale: tt.linear(x, pair, epilogue=gated, args=(scale,)),
        lambda x, scale: gated(*(F.linear(x, w.dequantize().to(x)) for w in pair), scale),
        *(x, scale),
    )


@EACH_FORMAT
def test_grouped_with_gradients(format):
    w, offs = weight(format, 3, 24, 70), reference.offsets(4, 4, 17)
    assert_matches(
        lambda x, bias: tt.grouped_mm(x, w.mT, offs=offs, bias=bias),
        lambda x, bias: reference.grouped_mm(x, w.mT.dequantize().to(x), offs, bias),
        *(randn(*shape, dtype=BRAIN, grad=True) for shape in [(20, 70), (3, 24)]),
    )


def test_grouped_with_a_quantised_activation():
    x, w = tt.quantize(randn(9, 160, dtype=BRAIN), "fp8", (1, 128)), weight("fp8", 2, 24, 160)
    offs = reference.offsets(4, 8)
    assert_matches(
        lambda bias: tt.grouped_mm(x, w.mT, offs=offs, bias=bias),
        lambda bias: reference.grouped_mm(x.dequantize().to(bias), w.mT.dequantize().to(bias), offs, bias),
        randn(2, 24, dtype=BRAIN, grad=True),
    )


def test_activations_straight_from_an_epilogue():
    x, first, second = randn(5, 16, dtype=BRAIN), randn(256, 16, dtype=BRAIN), weight("fp8", 24, 256)
    hidden = tt.Quantized(*tt.linear(x, first, epilogue=tt.epilogues.block_fp8), "fp8", (1, 128))
    assert_matches(lambda *_: tt.linear(hidden, second), F.linear, hidden.dequantize(), second.dequantize())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("block", "step"), [((128, 128), 1), ((16, 128), 1), ((128, 128), 2)], ids=str)
def test_an_activation_is_dequantised_only_where_the_fp8_tensor_cores_cannot_take_it(arch, block, step):
    data, w = torch.empty(2, 8, 256, dtype=torch.uint8), tt.quantize(torch.zeros(128, 256), "fp8", block)
    x = tt.Quantized(data[:, ::step], torch.empty(2, 8, 2)[:, ::step], "fp8", (1, 128))
    with planning_for(arch) as plans:
        assert tt.linear(x, w).dtype == BRAIN
    assert ("dequantize" in kernels_of(plans)) != ((arch, block) == ("sm_90", (128, 128)))


def test_a_batch_of_quantised_activations_under_compile():
    x, w, bias = tt.quantize(randn(2, 3, 200, dtype=BRAIN), "fp8", (1, 128)), weight("fp8", 24, 200), randn(3, 24)
    ours = torch.compile(
        lambda bias: tt.linear(x, w, bias, epilogue=tt.epilogues.silu), backend="aot_eager", fullgraph=True
    )
    assert_matches(
        ours,
        lambda bias: F.silu(F.linear(x.dequantize().to(bias), w.dequantize().to(bias)) + bias),
        bias.to(BRAIN).requires_grad_(),
        roundings=2,
    )


def test_zero_points_and_split_k():
    stored, x = weight("int4", 8, 4200), randn(2, 4200, dtype=BRAIN)
    zero_points = torch.randint_like(stored.scales, -8, 8, dtype=torch.int8)
    w = tt.Quantized(stored.data, stored.scales, "int4", stored.block, zero_points=zero_points)
    with configured(PortableConfig((16, 16, 256), splits=3)):
        assert_matches(lambda x, _: tt.linear(x, w), F.linear, x, w.dequantize())


@EACH_FORMAT
def test_a_bad_block_spoils_only_what_it_meets(format):
    matrix, x = randn(40, 70, dtype=BRAIN), randn(3, 70, dtype=BRAIN, grad=True)
    matrix[35, 69] = math.nan
    w = tt.quantize(matrix, format, BLOCKS[format])
    y, bad = tt.linear(x, w), w.dequantize().isnan()
    assert torch.equal(y.isnan(), bad.any(1).expand_as(y))
    assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0].isnan(), bad.any(0).expand_as(x))


def test_rows_of_no_group_do_not_meet_a_bad_block():
    matrices = randn(2, 128, 192, dtype=BRAIN)
    matrices[1, 3, 191] = math.nan
    w, offs = tt.quantize(matrices, "fp8", (128, 128)), reference.offsets(2, 4)
    assert not tt.grouped_mm(randn(6, 192, dtype=BRAIN), w.mT, offs=offs)[4:].any()


def test_an_fp64_activation_with_its_gradient():
    w, x = weight("int4", 24, 96, dtype=torch.float32), randn(4, 96, dtype=torch.float64, grad=True)
    assert_matches(lambda x: tt.linear(x, w), lambda x: F.linear(x, w.dequantize(torch.float64)), x)


@pytest.mark.parametrize("way", ["autocast", "compile", "vmap"])
def test_other_ways_to_call(way):
    w, x = weight("int4", 24, 96, dtype=torch.float32), randn(4, 96, grad=True)

    def call(x):
        return tt.linear(x, w)

    if way == "autocast":
        with torch.autocast(DEVICE, BRAIN):
            assert torch.equal(call(x), tt.linear(x.to(BRAIN), w.dequantize(BRAIN)))
    else:
        ours = torch.vmap(call) if way == "vmap" else torch.compile(call, backend="aot_eager", fullgraph=True)
        assert_matches(ours, lambda x: F.linear(x, w.dequantize().to(x)), x, roundings=4)


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("arch", "rows", "kernels"), [("sm_80", 16, ["portable_gemm"]), ("sm_90", 8192, ["dequantize", "hopper_gemm"])]
)
def test_it_compiles_and_loads_whole_vectors(arch, rows, kernels):
    w = tt.Quantized(torch.empty(512, 64, dtype=torch.int32), torch.empty(512, 4, dtype=BRAIN), "int4", (1, 128))
    with planning_for(arch) as plans:
        tt.linear(torch.empty(rows, 512, dtype=BRAIN), w)
    assert kernels_of(plans) == kernels
    compiled = Variant.of(plans[0].launches[0]).compile(arch)
    assert resources(compiled).spilled_bytes == 0
    assert "ld.global.b8" not in compiled.asm["ptx"]


@pytest.mark.triton_version
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types_compile_for_a_card_with_fp64_tensor_cores(dtype):
    with planning_for("sm_90") as plans:
        tt.linear(torch.empty(3, 40, dtype=dtype), tt.quantize(torch.zeros(24, 40), "int4", (1, 16)))
    assert kernels_of(plans) == ["dequantize"] * (dtype == torch.float64) + ["portable_gemm"]
    assert ("f64" in Variant.of(plans[0].launches[-1]).compile("sm_90").asm["ptx"]) == (dtype == torch.float64)


@pytest.mark.hopper
@EACH_FORMAT
def test_many_rows_go_through_a_copy(format):
    w, x = weight(format, 264, 203), randn(300, 203, dtype=BRAIN, grad=True)
    with recording() as plans:
        assert_matches(lambda x: tt.linear(x, w), lambda x: F.linear(x, w.dequantize().to(x)), x)
    assert kernels_of(plans)[0] == "dequantize"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: tt.linear(x[:, :32], w), ValueError, r"shape \(4, 32\) cannot be multiplied"),
        (lambda x, w: tt.linear(x.int(), w), TypeError, "x has dtype torch.int32"),
        (lambda x, w: tt.linear(x, w.to("meta")), ValueError, "the quantised weight is on meta"),
        (lambda x, w: tt.linear(x, (w, x)), ValueError, "quantised alike"),
        (lambda x, w: F.linear(x, w), NotImplementedError, "torch's linear cannot take a Quantized"),
        (lambda x, w: tt.linear(x, w, scale_a=2.0), ValueError, "scales of its own"),
        (lambda x, w: tt.grouped_mm(x, w.mT, offs=reference.offsets(4)), ValueError, "one for each group"),
    ],
)
def test_wrong_input(call, error, words):
    with pytest.raises(error, match=words):
        call(randn(4, 96, dtype=BRAIN), weight("int4", 8, 96))
