"""The MMA part for int4 on few tokens must not give up a stage while it still reads it."""

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm.machine_code import arrivals_during_shared_loads
from tests.kernels.gemm.test_quantized_sm90 import exact, quantized
from tests.kernels.test_compile_targets import compile_all, empty
from tests.support import planning_for, quarters

BRAIN, SINGLE = torch.bfloat16, torch.float32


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
