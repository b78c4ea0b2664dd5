"""Every kernel compiles for every target, with no GPU, into code of the expected quality."""

import re

import pytest
import torch

import triton_tiles as tt
from bench.lanes import gathers
from tests.epilogues.vocabulary import every_primitive
from tests.kernels.gemm.machine_code import instructions, races_with_wgmma
from tests.support import HAS_GPU, configured, kernels_of, laid_out, planning_for, run_script
from triton_tiles.epilogues.ir.primitives import PRIMITIVES
from triton_tiles.epilogues.tracing.invocation import Input, Invocation
from triton_tiles.epilogues.tracing.tracer import trace
from triton_tiles.kernels.gemm.cluster import CLUSTER_SHAPES
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.compiler import Variant, resources
from triton_tiles.runtime.device import TARGETS

pytestmark = pytest.mark.triton_version

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def empty(*shape, dtype=BRAIN):
    return torch.empty(shape, dtype=dtype)


def compile_all(plans, arch):
    """The last compiled kernel of each name."""
    kernels = {}
    for launch in (launch for plan in plans for launch in plan.launches):
        kernels[launch.kernel.__name__] = kernel = Variant.of(launch).compile(arch)
        assert kernel.metadata.shared <= TARGETS[arch].shared_bytes
        if launch.kernel.__name__ == "hopper_gemm":
            assert races_with_wgmma(instructions(kernel.asm["cubin"])) == []
    return kernels


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("arch", TARGETS)
def test_default_plan(arch, dtype):
    with planning_for(arch) as plans:
        tt.linear(empty(4096, 4096, dtype=dtype), empty(4096, 4096, dtype=dtype))
    ((name, kernel),) = compile_all(plans, arch).items()
    if name == "hopper_gemm":
        assert resources(kernel).spilled_bytes == 0
        assert "wgmma.mma_async" in kernel.asm["ptx"]
        assert "cp.async.bulk.tensor" in kernel.asm["ptx"]
    elif arch == "gfx942":
        assert set(re.findall(r"(?:global|buffer)_load_(\w+)", kernel.asm["amdgcn"])) == {"dwordx4"}
    else:
        loads = re.findall(r"ld\.global\S*|cp\.async\.c[ag]\.shared\.global.*", kernel.asm["ptx"])
        assert loads
        assert [load for load in loads if not re.search(r"v4\.b32|v2\.b64|\], 0x10", load)] == []


@pytest.mark.parametrize("arch", TARGETS)
def test_tf32(arch):
    torch.set_float32_matmul_precision("high")
    try:
        with planning_for(arch) as plans:
            tt.linear(empty(4096, 4096, dtype=SINGLE), empty(4096, 4096, dtype=SINGLE))
    finally:
        torch.set_float32_matmul_precision("highest")
    (code,) = (kernel.asm for kernel in compile_all(plans, arch).values())
    assert re.search(r"mfma.*xf32", code["amdgcn"]) if arch == "gfx942" else re.search("mma.*tf32", code["ptx"])


@tt.epilogue
def reductions(acc, residual):
    y = acc + residual
    return y, y.sum(-1), y.amax(0), y.amin(), y.logsumexp(-1), y.mean(0)


@pytest.mark.parametrize("arch", TARGETS)
def test_split_k_and_every_reduction_on_unaligned_batches(arch):
    with planning_for(arch) as plans, configured(PortableConfig((32, 32, 32), splits=3)):
        tt.matmul(empty(2, 9, 301), empty(2, 301, 7), epilogue=reductions, args=(empty(9, 7),))
    assert compile_all(plans, arch).keys() == {"portable_gemm", "pointwise", "finish_reduction"}


@pytest.mark.parametrize("layouts", ["nn", "tn", "tt"])
def test_hopper_layouts_do_not_spill(layouts):
    with planning_for("sm_90") as plans:
        tt.matmul(*(laid_out(layout, empty(2048, 2048)) for layout in layouts))
    assert resources(compile_all(plans, "sm_90")["hopper_gemm"]).spilled_bytes == 0


def test_the_warpgroups_of_the_fp8_loop_do_not_meet_after_their_wait():
    """One is to add its sums while the other multiplies."""
    with planning_for("sm_90") as plans:
        tt.linear(*empty(2, 2048, 2048, dtype=torch.float8_e4m3fn))
    code = compile_all(plans, "sm_90")["hopper_gemm"].asm["ptx"]
    after_the_wait = code.rpartition("wgmma.wait_group")[2]
    assert re.search(r"bar(?:rier)?\.sync|add\.(?:rn\.)?f32", after_the_wait)[0].startswith("add")


def waits_after_each_wgmma(kernel):
    """ptxas falls back on that, with only a remark, when it cannot tell that the registers are left alone."""
    return kernel.asm["sass"].count("DEPBAR.LE gsb0, 0x0") >= kernel.asm["sass"].count("GMMA")


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
def test_masking_rows_does_not_serialise_the_wgmmas(dtype):
    masked, keep = tt.epilogue(lambda acc, keep: torch.where(keep, acc, 0)), empty(4096, 1, dtype=torch.bool)
    with planning_for("sm_90") as plans, configured(HopperConfig(128, 256)):
        tt.linear(*empty(2, 4096, 512, dtype=dtype), epilogue=masked, args=(keep,))
    assert not waits_after_each_wgmma(compile_all(plans, "sm_90")["hopper_gemm"])


def test_a_tile_in_inline_ptx_of_one_width_does_not_serialise_its_wgmmas():
    with planning_for("sm_90") as plans, configured(HopperConfig(128, 224, inline_ptx=True)):
        tt.linear(empty(2048, 512), empty(2304, 512))
    assert not waits_after_each_wgmma(compile_all(plans, "sm_90")["hopper_gemm"])


def test_one_kernel_in_inline_ptx_has_every_cluster_and_four_widths_and_no_barrier_in_their_loops():
    config = HopperConfig(256, 104, swapped=True, inline_ptx=True, cluster=(2, 1), stream_k=True)
    with planning_for("sm_90") as plans:
        for each in (config._replace(columns=120), *(config._replace(cluster=shape) for shape in CLUSTER_SHAPES)):
            with configured(each):
                tt.linear(empty(2000, 512), empty(4096, 512))
    assert len({Variant.of(plan.launches[0]) for plan in plans}) == 1
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    sass = kernel.asm["sass"]
    assert set(re.findall(r"HGMMA\.64x(\d+)", sass)) == {"104", "112", "120", "128"}
    assert "UTMALDG.2D.MULTICAST" in sass
    until_each_release = re.findall(r"DEPBAR\.LE gsb0, 0x1(.*?)SYNCS\.ARRIVE", sass, re.DOTALL)
    assert ["BAR.SYNC" in x for x in until_each_release] == [False] * 4
    assert not waits_after_each_wgmma(kernel)
    assert resources(kernel).spilled_bytes == 0


@pytest.mark.parametrize(
    "config",
    [
        HopperConfig(64, 128, swapped=True, inline_ptx=True),
        HopperConfig(128, 160, 2, swapped=True, inline_ptx=True),
        HopperConfig(192, 192, inline_ptx=True),
    ],
    ids=lambda config: config.name,
)
def test_a_producer_that_may_multicast_does_not_diverge(config):
    """Where ptxas takes it for divergent, it moves each load's operands to uniform registers in a loop."""
    with planning_for("sm_90") as plans, configured(config):
        tt.matmul(empty(512, 2000).mT, empty(512, 4096))
    code = instructions(compile_all(plans, "sm_90")["hopper_gemm"].asm["cubin"])
    loads = [index for index, line in enumerate(code) if "UTMALDG" in line]
    assert [line for line in code[loads[0] : loads[-1]] if "BSYNC" in line or "R2UR" in line] == []


def test_a_trimmed_tile_whose_k_is_strided_expects_the_bytes_of_whole_boxes():
    """Any other count would hang the kernel."""
    with planning_for("sm_90") as plans, configured(HopperConfig(128, 136, 2, swapped=True, inline_ptx=True)):
        tt.matmul(empty(512, 2000).mT, empty(512, 4096))
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    boxes = [kernel.asm["sass"].count(load) for load in ("UTMALDG.2D ", "UTMALDG.2D.MULTICAST")]
    assert (plans[0].launches[0].arguments[1].value, boxes) == (5 * 64 * 128, [5, 5])
    assert not waits_after_each_wgmma(kernel)
    assert resources(kernel).spilled_bytes == 0


@pytest.mark.parametrize(
    ("format", "block", "instruction"), [("int4", (1, 32), r"HGMMA\S+ R\d+, R\d+,"), ("fp8", (128, 128), "QGMMA")]
)
def test_quantised_operands_reach_the_tensor_cores_with_no_copy(format, block, instruction):
    """int4 comes from registers, and block fp8 on both sides as it is."""
    x, weight = empty(16, 1024).zero_(), tt.quantize(empty(256, 1024).zero_(), format, block)
    x = tt.quantize(x, "fp8", (1, 128)) if format == "fp8" else x
    with planning_for("sm_90") as plans:
        tt.linear(x, weight)
    assert kernels_of(plans) == ["hopper_gemm", "pointwise"]  # which adds up the splits of K
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    assert re.search(instruction, kernel.asm["sass"])
    assert not waits_after_each_wgmma(kernel)
    assert resources(kernel).spilled_bytes == 0


def block_fp8(block_rows):
    scales = empty(4096 // block_rows, 4, dtype=SINGLE)
    return tt.Quantized(empty(4096, 512, dtype=torch.uint8), scales, "fp8", (block_rows, 128))


@pytest.mark.parametrize("block_rows", [128, 1])
def test_block_fp8_adds_one_slice_before_it_multiplies_the_next(block_rows):
    """In the same registers, and with no barrier but the turns that let the other warpgroup multiply meanwhile."""
    x, w = block_fp8(1), block_fp8(block_rows)
    with planning_for("sm_90") as plans:
        tt.linear(x, w)
    code = "\n".join(instructions(compile_all(plans, "sm_90")["hopper_gemm"].asm["cubin"]))
    _, *slices, _ = code.split("WARPGROUP.DEPBAR")[:4]  # the loop's first, and its second up to the last step's wait
    assert [x.count("QGMMA") for x in slices] == [4, 4]
    assert len(set(re.findall(r"QGMMA\.64x128x32\S+ (R\d+)", "".join(slices)))) == 1
    assert [re.findall(r"\bBAR\.(\w+)\S* R", x) for x in slices] == [["SYNC", "ARV"]] * 2
    assert [len(re.findall(r"\bBAR\.", x)) for x in slices] == [2, 2]
    if block_rows > 1:  # a scale for each column takes 32 more registers, and spills a few
        assert [x.partition("BAR.SYNC")[0].count("FFMA") for x in slices] == [64, 64]
        assert not re.search("LDL|STL", code)


@pytest.mark.parametrize(("weights", "group", "kernels"), [(2, 128, 1), (1, 256, 2)])
def test_a_slice_of_block_fp8_holds_groups_of_up_to_128_columns(weights, group, kernels):
    @tt.epilogue
    def centred(acc, *others):
        groups = sum(others, acc).unflatten(-1, (-1, group))
        return (groups - groups.amax(-1, keepdim=True)).flatten(-2)

    x, w = block_fp8(1), block_fp8(128)
    with planning_for("sm_90") as plans:
        tt.linear(x, (w, w) if weights == 2 else w, epilogue=centred)
    assert "blockscaled" in plans[0].launches[0].name
    assert len(compile_all(plans, "sm_90")) == kernels


@pytest.mark.parametrize("gathered", ["rows of A", "K of B"])
def test_gathered_rows_cross_a_proxy_fence_before_each_wgmma(gathered):
    plan = gathers.plan(gathered, gathers.inputs(gathered, "cpu"), TARGETS["sm_90"])
    kernel = compile_all([plan], "sm_90")["hopper_gemm"]
    steps = re.findall(r"mbarrier\.try_wait|fence\.proxy\.async|wgmma\.fence", kernel.asm["ptx"])
    before_each = [steps[index - 2 : index] for index, step in enumerate(steps) if step == "wgmma.fence"]
    assert before_each == [["mbarrier.try_wait", "fence.proxy.async"]] * 2  # the first step, and the loop's
    assert not waits_after_each_wgmma(kernel)
    assert resources(kernel).spilled_bytes == 0


def test_a_race_with_a_wgmma_is_found_on_any_path():
    start, wait = "HGMMA.64x8x16.F32.BF16 R24, R28, gdesc[UR16], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x"
    read, overwrite = "F2FP.BF16.F32.PACK_AB R3, R27, R26", "PRMT R31, R4, R0, RZ"
    assert races_with_wgmma([start, wait + "0", read, overwrite]) == []
    assert races_with_wgmma([start, wait + "1", read, overwrite, "MOV R2, R28"]) == [read, overwrite]
    assert races_with_wgmma([start, "@P0 BRA `(.L_x_1)", wait + "0", ".L_x_1", read]) == [read]


def test_one_token_times_int4_takes_few_instructions_for_each_weight():
    weight = tt.Quantized(empty(4096, 2048, dtype=torch.uint8), empty(4096, 32), "int4", (1, 128))
    with planning_for("sm_90") as plans:
        tt.linear(empty(1, 4096), weight)
    kernel = compile_all(plans, "sm_90")["hopper_gemm"]
    counts = [len(re.findall(name, kernel.asm["sass"])) for name in ("HGMMA", "HMMA", "H(?:FMA|MUL|ADD)2\\.BF16")]
    assert counts == [0, 16, 4 * 16]  # one for each register of an MMA's first operand
    assert resources(kernel).spilled_bytes == 0


def test_one_token_times_int4_reads_its_sums_only_after_the_last_wgmma():
    """With four accumulators for each lane and no split of K, ptxas is prone to convert them before the wait."""
    weight = tt.Quantized(empty(28672, 128, dtype=torch.uint8), empty(28672, 8), "int4", (1, 32))
    with planning_for("sm_90") as plans, configured(HopperConfig(64, 8, swapped=True, occupancy=2)):
        tt.linear(empty(1, 256), weight)
    assert plans[0].launches[0].name == "sm90_gemm_64x8x256_swapped_int4"
    compile_all(plans, "sm_90")


def test_hopper_with_a_64_bit_result():
    with planning_for("sm_90") as plans:
        tt.matmul(empty(64, 64), empty(64, 64), out_dtype=DOUBLE)
    assert "HGMMA" in Variant.of(plans[0].launches[0]).compile("sm_90").asm["sass"]


def test_hopper_with_every_reduction():
    with planning_for("sm_90") as plans, configured(HopperConfig(rows=128, columns=64)):
        tt.linear(empty(2048, 512), empty(4096, 512), epilogue=reductions, args=(empty(2048, 4096),))
    assert compile_all(plans, "sm_90").keys() == {"hopper_gemm", "finish_reduction"}


def test_hopper_with_gating_and_its_backward_pass():
    with planning_for("sm_90") as plans:
        y = tt.linear(empty(2048, 512).requires_grad_(), empty(4096, 512).chunk(2), epilogue=tt.epilogues.swiglu)
        y.backward(torch.empty_like(y))
    assert "hopper_gemm" in compile_all(plans, "sm_90")


def test_a_later_process_reuses_the_compiled_kernel(tmp_path, monkeypatch):
    script = """
        import torch, triton, triton_tiles as tt
        from tests.support import planning_for
        from triton_tiles.runtime.compiler import Variant

        x = torch.empty(64, 64, dtype=torch.bfloat16)
        with planning_for("sm_90") as plans:
            tt.linear(x, x, epilogue=tt.epilogue(lambda acc, scale: acc.sigmoid() * scale), args=(2.0,))
        triton.knobs.compilation.listener = lambda cache_hit, **details: print(cache_hit)
        Variant.of(plans[0].launches[0]).compile("sm_90")
    """
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert [run_script(script).strip() for _ in range(2)] == ["False", "True"]


def test_the_sample_has_every_primitive():
    program = trace(Invocation(every_primitive(), 1, [Input(SINGLE, (True, True)), Input(torch.int64, (True,))]))
    traced = PRIMITIVES.keys() - {"approximate_reciprocal", "flushed_exp2"}  # which `sigmoid` calls
    assert {node.op for node in program.nodes} == {*traced, "const", "cast", "where"}


@pytest.mark.skipif(HAS_GPU, reason="slow to compile, and with a GPU the primitives are run instead")
@pytest.mark.parametrize(
    ("arch", "dtype", "kernel"),
    [
        ("sm_80", BRAIN, "portable_gemm"),
        ("sm_100", DOUBLE, "portable_gemm"),
        ("gfx942", BRAIN, "portable_gemm"),
        ("gfx942", DOUBLE, "portable_gemm"),
        ("sm_90", BRAIN, "hopper_gemm"),
    ],
    ids=str,
)
def test_every_primitive(arch, dtype, kernel):
    config = HopperConfig(rows=64, columns=32) if kernel == "hopper_gemm" else PortableConfig((16, 16, 16), warps=8)
    epilogue = tt.epilogue(every_primitive(fp8=arch != "sm_80"))
    with planning_for(arch) as plans, configured(config):
        args = (empty(64, dtype=torch.int64),)
        tt.linear(empty(64, 64, dtype=dtype), empty(64, 64, dtype=dtype), epilogue=epilogue, args=args)
    assert kernels_of(plans) == [kernel]
    compile_all(plans, arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_an_expert_layer_gathers_asynchronously_and_does_not_spill(arch):
    module, x = tt.nn.Experts(4, 512, 256, dtype=BRAIN), empty(2048, 512)
    with planning_for(arch) as plans:
        module(x, empty(2048, 2, dtype=torch.int64), empty(2048, 2)).backward(x)
    launches = [launch for plan in plans for launch in plan.launches]
    kernels = [(launch.name, Variant.of(launch).compile(arch)) for launch in launches]
    assert sum("gather" in name and "cp.async.cg" in kernel.asm["ptx"] for name, kernel in kernels) == 4
    assert [name for name, kernel in kernels if resources(kernel).spilled_bytes] == []
