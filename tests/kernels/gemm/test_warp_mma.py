"""The MMA part for 4-bit weights on few tokens. It must not give up a stage while it still reads it."""

import re

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm.machine_code import arrivals_during_shared_loads
from tests.kernels.gemm.test_quantized_sm90 import exact, mixed_input, quantized
from tests.kernels.test_compile_targets import compile_all, empty
from tests.support import configured, planning_for, quarters
from triton_tiles.ops.common.described import describe
from triton_tiles.plans.product.quantized import staged_scale_bytes
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.spec import FORMATS, Operand, Storage
from triton_tiles.runtime.compiler import resources

BRAIN, SINGLE = torch.bfloat16, torch.float32
PAIRED = HopperConfig(128, 8, swapped=True, occupancy=2)
SLICED = HopperConfig(64, 16, swapped=True, sliced_k=True)
SHORT = HopperConfig(32, 16, swapped=True, occupancy=2)
INT4, MXFP4 = ("int4", (1, 128), BRAIN, BRAIN), ("mxfp4", (1, 32), torch.uint8, BRAIN)


@pytest.mark.triton_version
@pytest.mark.parametrize(("tokens", "weights"), [(1, 1), (1, 2), (16, 1)])
def test_no_stage_is_released_while_a_load_from_it_is_in_flight(tokens, weights):
    weight = tt.Quantized(empty(4096, 2048, dtype=torch.uint8), empty(4096, 32), "int4", (1, 128))
    with planning_for("sm_90") as plans:
        if weights == 1:
            tt.linear(empty(tokens, 4096), weight)
        else:
            tt.linear(empty(tokens, 4096), [weight, weight], epilogue=tt.epilogues.swiglu)
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    assert "mma.sync" in kernel.asm["ptx"]
    assert arrivals_during_shared_loads(kernel.asm["cubin"]) == []


@pytest.mark.triton_version
def test_scales_in_bytes_are_exponents_and_not_integers():
    weight = tt.Quantized(empty(4096, 2048, dtype=torch.uint8), empty(4096, 32, dtype=torch.uint8), "int4", (1, 128))
    with planning_for("sm_90") as plans:
        tt.linear(empty(1, 4096), weight)
    code = compile_all(plans, "sm_90")["hopper_gemm"].asm["ptx"]
    assert "mma.sync" in code
    assert "cvt.rn.f32.u" not in code


@pytest.mark.triton_version
@pytest.mark.parametrize(("format", "block", "dtype"), [("int4", 256, BRAIN), ("mxfp4", 64, torch.uint8)], ids=str)
def test_blocks_longer_than_a_run_compile(format, block, dtype):
    scales = empty(4096, 4096 // block, dtype=dtype)
    with planning_for("sm_90") as plans:
        tt.linear(empty(1, 4096), tt.Quantized(empty(4096, 2048, dtype=torch.uint8), scales, format, (1, block)))
    assert "mma.sync" in compile_all(plans, "sm_90")["hopper_gemm"].asm["ptx"]


@pytest.mark.hopper
def test_weights_larger_than_the_cache_give_the_exact_sums_every_time():
    """The producer is then ahead, and fills a stage as soon as it is released."""
    shapes = [(28672, 4096), (4096, 14336)]
    operands = [(quarters(1, k, dtype=BRAIN), quantized("int4", (1, 128), (n, k), BRAIN)) for n, k in shapes]
    expected = torch.cat([exact(x) @ exact(w).T for x, w in operands], 1)
    found = [tt.linear(x, w, out_dtype=SINGLE) for _ in range(1000) for x, w in operands]
    assert (torch.cat(found, 1).view(1000, -1) != expected).sum() == 0


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("form", "config", "k"),
    [
        (INT4, SLICED, 1280),
        (INT4, PAIRED._replace(stream_k=True), 1280),
        ((*INT4, True), SLICED._replace(splits=2), 1280),
        (MXFP4, SLICED._replace(stream_k=True), 1152),
        (MXFP4, PAIRED, 2880),  # whose rows of scales are no whole words
        (MXFP4, PAIRED._replace(rows=64), 1152),
        (INT4, SHORT, 1280),
        ((*INT4, True), SLICED._replace(rows=32), 2304),
        (MXFP4, SHORT._replace(stream_k=True), 2880),
    ],
    ids=str,
)
def test_each_way_to_slice_k_with_a_last_step_that_is_partial_or_whole(form, config, k):
    mixed_input(*form, m=config.columns - 3, config=config, k=k)


@tt.epilogue
def with_both_sums(acc, residual):
    y = acc + residual
    return y, y.sum(-1), y.sum(-2)


@pytest.mark.hopper
@pytest.mark.parametrize("config", [SLICED, SHORT, SLICED._replace(rows=32)], ids=lambda config: config.name)
def test_rows_that_several_warps_hold_are_counted_once(config):
    x, w = quarters(13, 256, dtype=BRAIN), quantized("int4", (1, 128), (136, 256), BRAIN)
    residual = quarters(13, 136, dtype=BRAIN)
    with configured(config):
        found = tt.linear(x, w, epilogue=with_both_sums, args=(residual,), out_dtype=SINGLE)
    expected = with_both_sums(exact(x) @ exact(w).T, residual)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.hopper
@pytest.mark.parametrize("config", [SHORT, SHORT._replace(rows=64, stream_k=True)], ids=lambda config: config.name)
def test_a_pair_of_weights_with_fewer_rows_than_the_warps_cover(config):
    x, pair = quarters(13, 1280, dtype=BRAIN), [quantized("int4", (1, 128), (136, 1280), BRAIN) for _ in range(2)]
    with configured(config):
        found = tt.linear(x, pair, epilogue=tt.epilogue(lambda gate, up: gate - 2 * up), out_dtype=SINGLE)
    assert torch.equal(found.double(), exact(x) @ (exact(pair[0]) - 2 * exact(pair[1])).T)


@pytest.mark.hopper
def test_mxfp4_with_every_scale():
    """Each token shows a column of one block. The two largest scales overflow, and 255 is NaN."""
    w = quantized("mxfp4", (1, 32), (256, 256), torch.uint8)
    below_the_largest = torch.tensor([0, 1, 100, 7, 60, 3, 0, 120])
    w.scales.copy_((torch.arange(256)[:, None] - below_the_largest).clamp(min=0))
    with configured(PAIRED):
        found = tt.linear(torch.eye(256, dtype=BRAIN, device=w.device)[::32], w, out_dtype=SINGLE).T
    assert torch.equal(found[:253].double(), exact(w)[:253, ::32])
    assert found[255].isnan().all()


@pytest.mark.parametrize(
    ("scales", "staged"),
    [
        (torch.empty(64, 32, dtype=BRAIN), 4),
        (torch.empty(64, 32), 8),
        (torch.empty(64, 32, dtype=torch.uint8), 0),  # half a word in a step
        (torch.empty(64, 33, dtype=BRAIN)[:, :32], 0),
        (torch.empty(64, 34, dtype=BRAIN)[:, 1:33], 0),
        (torch.empty(32, 64, dtype=BRAIN).T, 0),
    ],
    ids=lambda x: str(x if isinstance(x, int) else (x.dtype, x.stride())),
)
def test_only_scales_that_lie_in_whole_words_are_staged(scales, staged):
    weight = Operand(None, Storage(FORMATS["int4"], 1, 128, 4096, 0), [describe(0, scales)])
    assert staged_scale_bytes(weight, 256) == staged


@pytest.mark.triton_version
def test_mxfp4_takes_one_16_bit_instruction_for_each_pair():
    weight = tt.Quantized(empty(4096, 2048, dtype=torch.uint8), empty(4096, 128, dtype=torch.uint8), "mxfp4", (1, 32))
    with planning_for("sm_90") as plans, configured(PAIRED):
        tt.linear(empty(1, 4096), weight)
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    assert len(re.findall(r"H(?:FMA|MUL)2\.BF16", kernel.asm["sass"])) == 4 * kernel.asm["sass"].count("HMMA") == 128
    assert resources(kernel).spilled_bytes == 0
    assert arrivals_during_shared_loads(kernel.asm["cubin"]) == []
