"""Two warps of their own run the epilogue, on sums that are rounded to the operands' type."""

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm import machine_code
from tests.kernels.gemm.test_sm90 import operand, run
from tests.support import HAS_GPU, configured, planning_for, quarters
from triton_tiles.plans.product.sm90.epilogue_warps import WITH_EPILOGUE_WARPS
from triton_tiles.runtime.compiler import Variant, resources

BRAIN = torch.bfloat16
# Ragged along every axis. On a GPU, some programs have two tiles and some three.
M, N, K = (2696, 3336, 328) if HAS_GPU else (200, 264, 72)


def sums(a, b):
    return (a.double() @ b.double()).bfloat16().float()


@pytest.mark.hopper
@pytest.mark.parametrize("layouts", ["nt", "tn"])
def test_bare(layouts):
    a, b = operand(layouts[0], M, K), operand(layouts[1], K, N)
    assert torch.equal(run(WITH_EPILOGUE_WARPS, a, b).float(), sums(a, b))


@tt.epilogue
def with_two(acc, bias, x, y):
    return (acc + bias) * x, (acc - y).float()


def check_arguments():
    a, b, args = operand("n", M, K), operand("t", K, N), (quarters(N), operand("n", M, N), operand("n", M, N))
    found = run(WITH_EPILOGUE_WARPS, a, b, epilogue=with_two, args=args, fast_accum=True)
    first, second = with_two(sums(a, b), *(x.float() for x in args))
    torch.testing.assert_close(found, (first.bfloat16(), second), rtol=0, atol=0)


@pytest.mark.hopper
def test_arguments():
    check_arguments()


@pytest.mark.hopper
def test_a_pair_in_batches():
    a, bs = quarters(2, M // 2, K, dtype=BRAIN), [quarters(2, K, N // 2 + 4, dtype=BRAIN) for _ in range(2)]
    epilogue = tt.epilogue(lambda gate, up: gate.relu() - 2 * up)
    found = run(WITH_EPILOGUE_WARPS, a, bs, epilogue=epilogue, fast_accum=True)
    assert torch.equal(found, epilogue(*(sums(a, b) for b in bs)).bfloat16())


@pytest.mark.hopper
def test_in_place():
    a, b, c = operand("n", M, K), operand("t", K, N), operand("n", M, N)
    expected, epilogue = (sums(a, b) + c).bfloat16(), tt.epilogue(lambda acc, c: acc + c)
    assert torch.equal(run(WITH_EPILOGUE_WARPS, a, b, epilogue=epilogue, args=(c,), out=c, fast_accum=True), expected)


def launch_of(m, n, k, weights=1, dtype=BRAIN, **options):
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(k, n, dtype=dtype)
    with planning_for("sm_90") as plans:
        tt.matmul(a, b if weights == 1 else (b, b), **options)
    return plans[0].launches[0]


GATED = {"weights": 2, "epilogue": tt.epilogues.swiglu}


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((8192, 4096, 8192), {}, True),
        ((8192, 4096, 8192), {"out_dtype": torch.float32}, False),
        ((2048, 2048, 8192), {}, False),
        ((8192, 14336, 4096), GATED, False),
        ((8192, 14336, 4096), GATED | {"fast_accum": True}, True),
        ((8192, 14336, 4096), GATED | {"fast_accum": True, "dtype": torch.float16}, False),
    ],
)
def test_sums_are_rounded_only_where_that_is_exact_or_allowed(sizes, options, expected):
    assert ("epiloguewarps" in launch_of(*sizes, **options).name) == expected


def test_a_reduction_is_refused():
    with configured(WITH_EPILOGUE_WARPS, poisons=False), pytest.raises(ValueError, match="only elementwise"):
        launch_of(512, 512, 64, epilogue=tt.epilogue(lambda acc: acc.sum(0)), fast_accum=True)


@pytest.mark.triton_version
def test_machine_code():
    args = [torch.empty(shape, dtype=BRAIN) for shape in [(512,), (512, 512), (512, 512)]]
    with configured(WITH_EPILOGUE_WARPS, poisons=False):
        compiled = Variant.of(launch_of(512, 512, 64, epilogue=with_two, args=args, fast_accum=True)).compile("sm_90")
    code = machine_code.instructions(compiled.asm["cubin"])
    assert resources(compiled).spilled_bytes == 0
    assert sum("WARPGROUP.DEPBAR" in line for line in code) == 2  # so no wgmma is serialised
    assert not machine_code.races_with_wgmma(code)
    assert all("128" in line for line in code if "STG." in line)
