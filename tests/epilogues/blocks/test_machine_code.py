"""What the casts of a gated MLP compile to."""

import re

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.epilogues.blocks import test_row_groups as row_groups
from tests.epilogues.blocks.test_fp8_results import BOTH, COPY, traced
from tests.kernels.gemm.machine_code import instructions
from tests.kernels.test_compile_targets import compile_all
from tests.support import kernels_of, planning_for
from triton_tiles.epilogues.ir.fp8 import with_fp8_input, with_fp8_results
from triton_tiles.ops.common.op import Call
from triton_tiles.ops.common.pointwise import pointwise
from triton_tiles.ops.product.op import call_of, gemm
from triton_tiles.plans.product.spec import GemmSpec, Operand, Term
from triton_tiles.runtime.compiler import resources

pytestmark = pytest.mark.triton_version

M, N, K = 4099, 2048, 1024  # no vector of a transposed result is known to be whole


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def product(weights, args, program):
    gemm(call_of(GemmSpec((Term(Operand(empty(M, K)), (Operand(empty(N, K).mT),) * weights),)), args, program))


def cast():
    pointwise(Call([empty(M, N)], [], with_fp8_results(COPY, 0, BOTH)))


def activation():
    program = traced(lambda gate, up: (F.silu(gate) * up, gate, up), (1, 1), torch.empty(1, 1))
    product(2, [], with_fp8_results(program, 0, BOTH))


def derivative():
    def gradients(of_hidden, gate, up):
        slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
        return of_hidden * up * slope, of_hidden * F.silu(gate), F.silu(gate) * up

    program = with_fp8_input(with_fp8_input(traced(gradients, (1, 1), *torch.empty(2, 1, 1)), 2), 1)
    for output, orientations in ((2, ("columns",)), (1, BOTH), (0, BOTH)):
        program = with_fp8_results(program, output, orientations)
    product(1, [empty(M, N, dtype=torch.float8_e4m3fn), empty(N // 128, M, dtype=torch.float32).mT] * 2, program)


@pytest.mark.parametrize(
    ("call", "vectors", "spilled_bytes"), [(cast, 16, 64), (activation, 8, 0), (derivative, 20, 16)]
)
def test_one_kernel_stores_whole_vectors_and_keeps_its_values_in_registers(call, vectors, spilled_bytes):
    """A cast alone gives up a few registers for a third program. Triton 3.9 spills four in the derivative."""
    with planning_for("sm_90") as plans:
        call()
    assert len(kernels_of(plans)) == 1
    (kernel,) = compile_all(plans, "sm_90").values()
    assert resources(kernel).spilled_bytes <= spilled_bytes
    assert kernel.asm["ptx"].count("st.global.v4.b32") >= vectors


def test_a_norms_weight_does_not_decide_the_layout_of_its_cast():
    program = with_fp8_results(traced(lambda x, weight: x * weight, (1, 1), empty(1)), 0, ("rows",))
    with planning_for("sm_90") as plans:
        pointwise(Call([empty(M, N)], [empty(N)], program))
    ptx = compile_all(plans, "sm_90")["pointwise"].asm["ptx"]
    assert "ld.global.b16" not in ptx
    assert ptx.count("shfl.sync") < 16


def stale_pairs(code):
    """The reads of a pair of fp8 values that come before the instruction which takes that pair out of its word."""
    found, masked = [], {}
    for line in (line.replace(".reuse", "") for line in code):
        if (taken := re.match(r"PRMT (R\d+), R\d+, 0x76(?:10|32), \1$", line)) and taken[1] in masked:
            found.append(masked[taken[1]])
        if written := re.match(r"(?:@\S+ )?(?!ST)\S+ (R\d+),", line):
            masked.pop(written[1], None)
        if (read := re.match(r"LOP3\.LUT (R\d+), (R\d+), 0xffff,", line)) and read[1] != read[2]:
            masked[read[2]] = line
    return found


def test_a_cast_that_is_stored_in_both_orientations_reads_no_stale_register():
    """See `convert_in_words`. The sample is from a kernel that ptxas had miscompiled."""
    sample = ["LOP3.LUT R29, R50, 0xffff, RZ, 0xc0, !PT", "PRMT R50, R12.reuse, 0x7610, R50"]
    assert stale_pairs(sample) == sample[:1]
    with planning_for("sm_90") as plans:
        pointwise(Call([empty(N, K)], [], with_fp8_results(COPY, 0, ("blocks", "transposed_blocks"))))
    assert stale_pairs(instructions(compile_all(plans, "sm_90")["pointwise"].asm["cubin"])) == []


def test_blocks_too_large_for_shared_memory_take_a_second_kernel():
    counts = tt.epilogue(lambda acc: (acc.unflatten(-1, (-1, 128)).flip(-1) > 0).unflatten(0, (-1, 128)).sum(1))
    with planning_for("sm_90") as plans:
        tt.linear(empty(M, K), empty(N, K), epilogue=counts)
    assert kernels_of(plans) == ["hopper_gemm", "pointwise"]


def test_the_ready_made_cast_compiles_in_the_portable_kernel():
    with planning_for("gfx942") as plans:
        tt.linear(empty(M, K), empty(N, K), epilogue=tt.epilogues.block_fp8_and_transpose)
    assert len(compile_all(plans, "gfx942")) == 1


@pytest.mark.parametrize("name", row_groups.IN_HOPPER)
def test_groups_of_rows_compile_for_the_hopper_kernel(name):
    with planning_for("sm_90") as plans:
        row_groups.in_the_hopper_kernel(name, 384)
    compile_all(plans, "sm_90")
