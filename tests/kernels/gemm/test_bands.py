"""The tile of 192 rows, whose three bands each have a warpgroup. The values are exact."""

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm import test_chained as chained
from tests.kernels.gemm.machine_code import instructions, spills_along_k
from tests.kernels.gemm.test_sm90 import operand, run
from tests.kernels.gemm.test_sm90_parts import K, M, N, assert_exact_statistics, named
from tests.kernels.test_compile_targets import compile_all, empty, waits_after_each_wgmma
from tests.support import configured, laid_out, planning_for, quarters
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.compiler import resources

BANDS = HopperConfig(192, 192, inline_ptx=True)
CONFIGS = [BANDS._replace(cluster=(2, 2)), HopperConfig(192, 168, swapped=True, inline_ptx=True)]
EACH_CONFIG = pytest.mark.parametrize("config", [*map(named, CONFIGS)])


@pytest.mark.hopper
@pytest.mark.parametrize("layouts", ["nt", "tn"])
@EACH_CONFIG
def test_ragged(config, layouts):
    """The smaller ones repeat tiles to fill a cluster, and leave bands below the matrix."""
    for m, n, k in [(M, N, K), (328, 648, K), (72, 264, 136), (8, 8, 8)]:
        a, b = operand(layouts[0], m, k), operand(layouts[1], k, n)
        assert torch.equal(run(config, a, b), (a.double() @ b.double()).bfloat16()), (m, n, k)


@pytest.mark.hopper
@EACH_CONFIG
def test_arguments_and_reductions(config):
    a, b, args = operand("n", M + 3, K), operand("t", K, N), (quarters(N), operand("n", M + 3, N))
    assert_exact_statistics(config, a, b, args)


@pytest.mark.hopper
def test_broadcast_batches_with_an_odd_width():
    a, b = quarters(2, 1, 201, 136, dtype=torch.float16), laid_out("t", quarters(2, 136, 267, dtype=torch.float16))
    assert torch.equal(run(BANDS, a, b), (a.double() @ b.double()).half())


@pytest.mark.hopper
def test_in_place():
    a, b, c = operand("n", 504, K), operand("t", K, 504), operand("n", 504, 504)
    expected = (c.double() + a.double() @ b.double()).bfloat16()
    with configured(BANDS):
        assert torch.equal(tt.addmm(c, a, b, out=c), expected)


@pytest.mark.hopper
def test_a_chained_pair():
    chained.a_pair_with_terms_of_its_own(BANDS._replace(columns=128))


@pytest.mark.triton_version
@EACH_CONFIG
def test_machine_code(config):
    with planning_for("sm_90") as plans, configured(config):
        tt.linear(empty(2048, 512), empty(2304, 512))
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    assert kernel.asm["sass"].count("UTMALDG.2D.MULTICAST") == 2
    assert not waits_after_each_wgmma(kernel)
    assert spills_along_k(instructions(kernel.asm["cubin"])) == []
    assert resources(kernel).spilled_bytes <= 24 * config.swapped  # only under Triton 3.9
