"""What a call would allocate, launch and compile on a GPU. None is needed to find out."""

import math
import random
from collections import Counter

import pytest
import torch

import triton_tiles as tt
from bench.cost_model.products import Product
from tests.support import kernels_of, laid_out, planning_for
from triton_tiles.kernels.gemm.pipeline import KernelSchedule
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.candidates import hopper_configs
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.sm90.workload import workload
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import TARGETS
from triton_tiles.runtime.plan import leaves


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
def test_an_aligned_call_allocates_only_its_output(layouts):
    a, b = (laid_out(layout, empty(2048, 2048)).requires_grad_() for layout in layouts)
    with planning_for("sm_90") as plans:
        y = tt.matmul(a, b)
        torch.autograd.grad(y, (a, b), torch.empty_like(y))
    assert kernels_of(plans) == ["hopper_gemm"] * 3
    assert [(len(plan.results), plan.workspaces) for plan in plans] == [(1, ())] * 3


def test_an_epilogue_costs_no_launch_and_no_memory():
    epilogue = tt.epilogue(lambda gate, up, residual: tt.epilogues.swiglu(gate, up) + residual)
    with planning_for("sm_90") as plans:
        weights, biases = empty(4096, 512).chunk(2), empty(4096).chunk(2)
        tt.linear(empty(4, 512, 512), weights, biases, epilogue=epilogue, args=(empty(4, 512, 2048),))
    assert kernels_of(plans) == ["hopper_gemm"]
    assert (len(plans[0].results), plans[0].workspaces) == (1, ())


@pytest.mark.parametrize(
    ("arch", "dtype", "k", "kernel"),
    [
        ("sm_90", torch.float16, 64, "hopper_gemm"),
        ("sm_90", torch.bfloat16, 64, "hopper_gemm"),
        ("sm_90", torch.bfloat16, 63, "portable_gemm"),
        ("sm_90", torch.float32, 64, "portable_gemm"),
        ("sm_80", torch.bfloat16, 64, "portable_gemm"),
        ("sm_100", torch.bfloat16, 64, "portable_gemm"),
        ("gfx942", torch.bfloat16, 64, "portable_gemm"),
    ],
    ids=str,
)
def test_which_kernel(arch, dtype, k, kernel):
    with planning_for(arch) as plans:
        tt.linear(empty(64, k, dtype=dtype), empty(64, k, dtype=dtype))
    assert kernels_of(plans) == [kernel]


def assert_few_compiles(plans, most=24):
    assert len({Variant.of(launch) for plan in plans for launch in plan.launches}) <= most


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("n", "k", "most"),
    [(n, k, 8192) for n, k in [(4096, 4096), (768, 3072), (3072, 768), (2048, 5384), (1000, 1001)]]
    + [(2384, 14864, 3200), (2088, 11760, 3200)],
)
def test_200_sizes_of_m_compile_at_most_24_kernels(n, k, most):
    x, weight = empty(8192, k), empty(n, k)
    with planning_for("sm_90") as plans:
        for m in [*range(1, 41), *random.Random(0).sample(range(41, most + 1), 160)]:
            tt.linear(x[:m], weight)
    assert len(plans) == 200
    assert_few_compiles(plans)


@pytest.mark.triton_version
@pytest.mark.parametrize(("layout", "k", "n"), [("n", 5056, 4968), ("t", 3304, 2152), ("n", 14592, 2304)])
def test_sizes_of_m_in_even_ratios_keep_that_limit_too(layout, k, n):
    """These weights are among those that need the most kernels, of 240 drawn at random."""
    x, weight = empty(16384, k), empty(k, n) if layout == "n" else empty(n, k).t()
    with planning_for("sm_90") as plans:
        for m in {round(2 ** (step / 20)) for step in range(281)}:
            tt.matmul(x[:m], weight)
    assert len(plans) >= 200
    assert_few_compiles(plans)


@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 4096), (3584, 18944), (14336, 4096)])
def test_a_quantised_weight_compiles_at_most_16(n, k):
    x, weight = empty(4096, k), tt.Quantized(empty(n, k // 2, dtype=torch.uint8), empty(n, k // 128), "int4", (1, 128))
    with planning_for("sm_90") as plans:
        for m in {round(2 ** (step / 8)) for step in range(97)}:
            tt.linear(x[:m], weight)
    assert_few_compiles(plans, 16)


def test_the_ranges_of_a_model_leave_out_narrow_tiles_for_quantised_weights():
    device = TARGETS["sm_90"]
    exact = Product((100, 1536, 1024), "int4", device).problem
    assert hopper_configs(device, exact)[0].columns == 64
    assert {x.columns for x in hopper_configs(device, exact._replace(serves_many_lengths=True))} == {128}


def stages_of(plan):
    (schedule,) = (x for x in plan.launches[0].arguments if isinstance(x, KernelSchedule))
    return schedule.stages


def test_an_epilogues_arguments_never_leave_a_quantised_weight_one_stage(monkeypatch):
    """Half of this much memory has room for two stages only without the arguments."""
    monkeypatch.setitem(TARGETS, "sm_90", TARGETS["sm_90"]._replace(shared_bytes=128 * 1024))
    weight = tt.Quantized(empty(2048, 128, dtype=torch.uint8), empty(2048, 2), "int4", (1, 128))
    epilogue, vectors = tt.epilogue(lambda acc, *rows: acc + sum(rows)), [empty(30, 1, dtype=torch.float64)] * 16
    with planning_for("sm_90") as plans:
        tt.linear(empty(30, 256), weight, epilogue=epilogue, args=vectors)
    assert stages_of(plans[0]) >= 2


def test_a_quantised_weight_is_never_left_one_stage():
    """Its main loop would wait for ever."""
    product = Product((30, 2048, 256), "int4", TARGETS["sm_90"]._replace(shared_bytes=96 * 1024))
    configs = hopper_configs(product.device, product.problem)
    assert min(stages_of(plan_gemm(product.job, x)) for x in configs) >= 2


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "fp8"])
def test_a_quantised_weight_has_three_stages_for_many_tokens(kind):
    product = Product((256, 3072, 16384), kind, TARGETS["sm_90"])
    configs = hopper_configs(product.device, product.problem)
    assert min(stages_of(plan_gemm(product.job, x)) for x in configs) >= 3


def test_the_cost_model_counts_the_stages_that_partial_sums_leave():
    product, whole = Product((256, 3072, 16384), "int4", TARGETS["sm_90"]), HopperConfig(128, 256, swapped=True)
    configs = whole, whole._replace(splits=4)
    waits = [workload(product.device, product.problem, x).waiting for x in configs]
    assert [x.barriers / x.latency for x in waits] == [stages_of(plan_gemm(product.job, x)) for x in configs] == [3, 2]


def test_a_quantised_pair_has_a_tile_on_an_odd_number_of_multiprocessors():
    device = TARGETS["sm_90"]._replace(multiprocessors=131)
    assert all(
        hopper_configs(device, Product((1, n, 256), "int4 swiglu", device).problem) for n in range(2048, 2200, 8)
    )


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_two_programs_to_a_multiprocessor_never_leave_it_to_chance_whether_they_share_one(kind):
    device = TARGETS["sm_90"]
    products = [Product((8, n, 8192), kind, device) for n in range(512, 20000, 1536)]
    paired = [(each.job, x) for each in products for x in hopper_configs(device, each.problem) if x.occupancy == 2]
    programs = {plan_gemm(job, x).launches[0].programs for job, x in paired}
    assert min(programs) <= 66
    assert max(programs) > 132
    assert not programs & set(range(67, 133))


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((4097, 1152, 4097), ["realign", "realign", "hopper_gemm"]),
        ((4096, 50257, 768), ["hopper_gemm"]),
    ],
    ids=["odd pitches", "an odd output"],
)
def test_ragged_products_reach_the_hopper_kernel(shape, kernels):
    m, n, k = shape
    with planning_for("sm_90") as plans:
        tt.linear(empty(m, k), empty(n, k))
    assert kernels_of(plans)[: len(kernels)] == kernels


@pytest.mark.parametrize(("k", "kernels"), [(2736, ["pointwise", "hopper_gemm"]), (2752, ["hopper_gemm"])])
def test_rows_at_odd_multiples_of_16_bytes_are_copied_where_no_tile_multicasts_them(k, kernels):
    a, b = empty(14344, k, dtype=torch.int8), empty(1688, k, dtype=torch.int8)
    with planning_for("sm_90") as plans:
        tt.matmul(a, b.t())
    assert kernels_of(plans)[: len(kernels)] == kernels


@pytest.mark.triton_version
def test_workspace_is_at_most_the_padded_operands_and_34_mib_of_partial_sums():
    draw = random.Random(0)
    for _ in range(300):
        m, n, k = (step * math.ceil(2 ** draw.uniform(0, 14) / step) for step in draw.choices([1, 8, 64], k=3))
        with planning_for("sm_90") as plans:
            tt.linear(empty(m, k), empty(n, k))
        used = Counter()
        for shape, _, dtype in plans[0].workspaces:
            used[dtype] += math.prod(shape) * dtype.itemsize
        assert used.pop(torch.bfloat16, 0) <= (m + n) * (2 * k + 127) * bool(k % 16)
        assert used.pop(torch.float32, 0) <= 34 << 20
        assert used.pop(torch.int64, 0) <= 132 * 8  # stream-K's flags
        assert not used


def first_launch(m, n, k, **options):
    with planning_for("sm_90") as plans:
        tt.linear(empty(m, k), empty(n, k), empty(n), **options)
    return plans[0].launches[0]


@pytest.mark.triton_version
@pytest.mark.parametrize(("k", "word"), [(2432, "inline PTX"), (2440, "multicast")])
def test_a_mid_sized_product_fills_one_wave(k, word):
    launch = first_launch(1256, 1920, k)
    assert word in launch.why
    assert 120 <= launch.programs <= 132


def test_a_sum_in_place_takes_no_cluster():
    """One that is chosen for a range's longest size may repeat a tile at another."""
    x, weight, total = empty(1280, 2440), empty(1920, 2440), empty(1280, 1920)
    with planning_for("sm_90") as plans:
        tt.addmm(total, x, weight.t())
        tt.addmm(total, x, weight.t(), out=total)
    assert ["multicast" in plan.launches[-1].why for plan in plans] == [True, False]


def test_a_heavier_epilogue_gets_the_finer_tiles_too():
    assert "ptx" in first_launch(1256, 1920, 2432, epilogue=tt.epilogues.gelu).name


@pytest.mark.parametrize(("mask_type", "is_wide"), [(torch.bfloat16, True), (torch.bool, False)])
def test_the_widest_ping_pong_takes_only_arguments_that_are_staged(mask_type, is_wide):
    """Its accumulators leave too few registers for any other."""
    epilogue, mask = tt.epilogue(lambda acc, mask: acc * mask), empty(8192, 3072, dtype=mask_type)
    assert ("128x192x64_pingpong" in first_launch(8192, 3072, 768, epilogue=epilogue, args=(mask,)).name) == is_wide


@pytest.mark.parametrize(("n", "k"), [(896, 4864), (4096, 4096), (3072, 768), (2152, 3304)])
def test_the_ranges_of_a_model_share_few_kernels(n, k):
    device = TARGETS["sm_90"]
    problem = Product((4096, n, k), "residual+squares", device).problem._replace(serves_many_lengths=True)
    chosen = [hopper_configs(device, problem.rows(0, m))[0] for m in range(256, 4097, 64)]
    assert any(config.inline_ptx for config in chosen)
    assert len({config._replace(realigned="").name for config in chosen}) <= 7


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_k_is_never_split_for_a_maximum(arch):
    """The gradient of amax recomputes in chunks and compares bits, so the order of a sum may not follow the shape."""
    with planning_for(arch) as plans:
        tt.linear(empty(64, 32768), empty(128, 32768), epilogue=tt.epilogue(lambda acc: acc.amax(-1)))
    assert kernels_of(plans)[1:] == ["finish_reduction"]


SETTINGS = {
    "default": (lambda: None, "ieee"),
    "allow_tf32": (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), "tf32"),
    "high": (lambda: torch.set_float32_matmul_precision("high"), "tf32"),
    "fp32_precision": (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), "tf32"),
}


@pytest.mark.parametrize(("change", "precision"), SETTINGS.values(), ids=SETTINGS)
def test_tf32_follows_torchs_setting(change, precision):
    a = empty(64, 64, dtype=torch.float32)
    try:
        change()
        with planning_for("sm_80") as plans:
            tt.matmul(a, a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert precision in [leaf for _, leaf in leaves(plans[0].launches[0].arguments) if isinstance(leaf, str)]


def test_k_is_not_split_where_a_descriptor_has_no_axis_to_spare():
    a, b = empty(2, 2, 2, 64, 8192), empty(2, 1, 2, 8192, 64)
    with planning_for("sm_90") as plans:
        tt.matmul(a, b)
        tt.matmul(a[0], b[0])
    assert kernels_of(plans) == ["hopper_gemm", "hopper_gemm", "pointwise"]
