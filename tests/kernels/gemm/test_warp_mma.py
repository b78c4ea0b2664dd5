"""The MMA part for 4-bit weights on few tokens. It must not give up a stage while it still reads it."""

import re

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm.machine_code import arrivals_during_shared_loads
from tests.kernels.gemm.test_quantized_sm90 import exact, mixed_input, quantized
from tests.kernels.test_compile_targets import compile_all, empty
from tests.support import configured, planning_for, quarters
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.compiler import resources

BRAIN, SINGLE = torch.bfloat16, torch.float32
MXFP4 = HopperConfig(128, 8, swapped=True, occupancy=2, warp_mma=True)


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


@pytest.mark.hopper
def test_weights_larger_than_the_cache_give_the_exact_sums_every_time():
    """The producer is then ahead, and fills a stage as soon as it is released."""
    shapes = [(28672, 4096), (4096, 14336)]
    operands = [(quarters(1, k, dtype=BRAIN), quantized("int4", (1, 128), (n, k), BRAIN)) for n, k in shapes]
    expected = torch.cat([exact(x) @ exact(w).T for x, w in operands], 1)
    found = [tt.linear(x, w, out_dtype=SINGLE) for _ in range(1000) for x, w in operands]
    assert (torch.cat(found, 1).view(1000, -1) != expected).sum() == 0


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "stream_k"), [(1, True), (13, False)])
def test_mxfp4(tokens, stream_k):
    config = MXFP4._replace(columns=8 if tokens <= 8 else 16, stream_k=stream_k)
    mixed_input("mxfp4", (1, 32), torch.uint8, BRAIN, m=tokens, config=config)


@pytest.mark.hopper
def test_mxfp4_with_every_scale():
    """Each token shows one column of the weights. The two largest scales overflow, and 255 is NaN."""
    w = quantized("mxfp4", (1, 32), (256, 256), torch.uint8)
    w.scales.copy_(torch.arange(256)[:, None])
    with configured(MXFP4):
        found = tt.linear(torch.eye(8, 256, dtype=BRAIN, device=w.scales.device), w, out_dtype=SINGLE).T
    assert torch.equal(found[:253].double(), exact(w)[:253, :8])
    assert found[255].isnan().all()


@pytest.mark.triton_version
def test_mxfp4_takes_one_16_bit_instruction_for_each_pair():
    weight = tt.Quantized(empty(4096, 2048, dtype=torch.uint8), empty(4096, 128, dtype=torch.uint8), "mxfp4", (1, 32))
    with planning_for("sm_90") as plans, configured(MXFP4):
        tt.linear(empty(1, 4096), weight)
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    assert len(re.findall(r"H(?:FMA|MUL)2\.BF16", kernel.asm["sass"])) == 4 * kernel.asm["sass"].count("HMMA") == 128
    assert resources(kernel).spilled_bytes == 0
    assert arrivals_during_shared_loads(kernel.asm["cubin"]) == []
