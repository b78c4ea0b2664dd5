"""A ping-pong's consumers hand their arguments' buffers on to each other, and write results over the arguments."""

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm.test_sm90 import operand
from tests.ops.grouped import reference as grouped
from tests.support import HAS_GPU, as_tuple, configured, planning_for, quarters, recording
from triton_tiles.kernels.gemm.staging import Staging
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.compiler import Variant, resources

BRAIN, FLOAT, HALF = torch.bfloat16, torch.float32, torch.float16
PING_PONG = HopperConfig(128, 128, consumers=2)
SWAPPED = HopperConfig(128, 144, consumers=2, swapped=True, inline_ptx=True, cluster=(2, 1))
# Ragged along every axis. On a GPU, some programs have three tiles and some four.
M, N, K = (2696, 2568, 136) if HAS_GPU else (392, 264, 72)

# The arguments' types, the epilogue, and the argument that each staged result is written over.
EPILOGUES = {
    "two over two": ((BRAIN, BRAIN), lambda acc, x, y: (acc * x, acc - y), (0, 1)),
    "one of three apart": ((BRAIN, HALF), lambda acc, x, y: (acc + x, x * y, acc - y), (0, 1, None)),
    "by size": ((BRAIN, FLOAT), lambda acc, x, y: ((acc * x + y).float(),), (1,)),
    "no staged result": ((BRAIN,), lambda acc, x: ((acc * x).amax(-1),), ()),
}


def call_of(name, m=M, n=N, k=K):
    types, function, _ = EPILOGUES[name]
    return operand("n", m, k), operand("t", k, n), tt.epilogue(function), [quarters(m, n, dtype=x) for x in types]


def staging_of(plans):
    return next(x for plan in plans for launch in plan.launches for x in launch.arguments if isinstance(x, Staging))


def check(name, config=PING_PONG):
    a, b, epilogue, args = call_of(name)
    with configured(config), recording() as plans:
        found = tt.matmul(a, b, epilogue=epilogue, args=args)
    assert staging_of(plans).hands_on
    assert staging_of(plans).reused == EPILOGUES[name][2]
    exact = epilogue((a.double() @ b.double()).float(), *(x.float() for x in args))
    assert all(torch.equal(ours, truth.to(ours.dtype)) for ours, truth in zip(as_tuple(found), exact, strict=True))


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "config"), [*((x, PING_PONG) for x in EPILOGUES), ("two over two", SWAPPED)], ids=str)
def test_values(name, config):
    check(name, config)


@pytest.mark.hopper
def test_ragged_rows():
    a, b = grouped.operands("m", 3, M, N, K, BRAIN)
    offs, residual = grouped.offsets(67, M // 2, M), quarters(M, N, dtype=BRAIN)
    with configured(PING_PONG), recording() as plans:
        found = tt.grouped_mm(a, b, offs=offs, epilogue=tt.epilogue(lambda acc, x: acc + x), args=(residual,))
    assert staging_of(plans).reused == (0,)
    assert torch.equal(found, (grouped.grouped_mm(a.double(), b.double(), offs) + residual).bfloat16())


@pytest.mark.triton_version
def test_two_arguments_leave_five_stages_and_spill_nothing():
    a, b, epilogue, args = call_of("two over two", 512, 512, 64)
    with planning_for("sm_90") as plans, configured(PING_PONG, poisons=False):
        tt.matmul(a.cpu(), b.cpu(), epilogue=epilogue, args=[x.cpu() for x in args])
    (launch,) = plans[0].launches
    assert [x.stages for x in launch.arguments if hasattr(x, "stages")] == [5]
    assert resources(Variant.of(launch).compile("sm_90")).spilled_bytes == 0
