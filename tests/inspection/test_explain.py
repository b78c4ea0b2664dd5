import io
from html.parser import HTMLParser

import pytest
import torch
import triton
import triton.language as tl
from rich.console import Console

import triton_tiles as tt
from tests.support import configured, kernels_of, recording
from triton_tiles import lanes
from triton_tiles.inspection.tile_copy import run
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.device import TARGETS
from triton_tiles.runtime.plan import Launch, Pointer


def meta(*shape, grad=False):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=grad)


@pytest.fixture(scope="module")
def large():
    return tt.explain(tt.linear, meta(4000, 1008), meta(3000, 1008))


@pytest.mark.triton_version
def test_meta_tensors_are_planned_for_an_h100(large):
    (launch,) = large.launches
    assert (launch.kernel, launch.target, large.result.shape) == ("hopper_gemm", "sm_90", (4000, 3000))
    assert [(each.axis, each.extent) for each in launch.tiling] == [("m", 4000), ("n", 3000), ("k", 1008)]
    assert all(each.whole * each.tile + each.residue == each.extent for each in launch.tiling)
    assert 32 < launch.registers < 256
    assert 0 < launch.shared_bytes <= TARGETS["sm_90"].shared_bytes
    assert {type(each.model) for each in launch.layouts if each.role == "accumulator"} == {lanes.WgmmaAccumulator}


@pytest.mark.triton_version
def test_another_target_gets_its_own_plan_and_layouts(large):
    (launch,) = large.on("sm_80").launches
    assert launch.kernel == "portable_gemm"
    assert "sm_80" in launch.why
    by_role = {each.role: each for each in launch.layouts}
    assert isinstance(by_role["accumulator"].model, lanes.MmaAccumulator)
    assert isinstance(by_role["load"].cutlass, lanes.PitchLinearStripminedThreadMap)
    assert by_role["load"].model.vector == 8
    assert "CUTLASS's PitchLinearStripminedThreadMap" in str(large.on("sm_80"))


def test_layouts_with_no_model_are_shown_as_the_compiler_wrote_them(large):
    assert "amd_mfma" in str(large.on("gfx942"))


def test_every_keyword_goes_to_the_function(device):
    def function(*, fn, target, self):
        return tt.matmul(fn, target) * self

    x = torch.ones(5, 3, device=device)
    explanation = tt.explain(function, fn=x, target=x.t(), self=2)
    assert torch.equal(explanation.result, torch.full((5, 5), 6.0, device=device))
    assert [each.extent for each in explanation.launches[0].tiling] == [5, 5, 3]


def test_meta_tensors_take_the_path_of_real_ones_through_backward_and_out():
    def step(x, weight):
        tt.linear(x, weight, epilogue=tt.epilogues.gelu).sum().backward()
        tt.matmul(x.detach(), weight.detach().t(), out=x.new_empty(8, 16))

    def kernels(device):
        with recording() as plans:
            tt.explain(step, *(torch.ones(rows, 4, device=device, requires_grad=True) for rows in (8, 16)))
        return kernels_of(plans)

    assert kernels("meta") == kernels("cpu")
    assert len(kernels("meta")) >= 4


def test_meta_tensors_are_found_wherever_they_are_passed():
    x, module = meta(64, 64), tt.nn.Linear(64, 64, device="meta", dtype=torch.bfloat16)
    packed = tt.pack(x, tt.layouts.RowMajorInterleaved(4))
    for call in [
        (lambda batch: tt.copy(batch["x"][0]), {"x": [x]}),
        (tt.unpack, packed),
        (tt.Quantized.dequantize, tt.Quantized(meta(64, 16).int(), meta(64, 1), "int4", (1, 128))),
        (lambda layer: layer(x), module),
    ]:
        with recording() as plans:
            tt.explain(*call)
        assert len(kernels_of(plans)) == 1
    assert "among the arguments" in str(tt.explain(lambda: tt.copy(x)))


def test_block_fp8_shows_its_tiles_and_how_its_scales_travel():
    x = tt.Quantized(meta(4096, 512).byte(), meta(4096, 4).float(), "fp8", (1, 128))
    (launch,) = tt.explain(tt.linear, x, x).launches
    assert [(each.extent, each.tile) for each in launch.tiling] == [(4096, 128), (4096, 256), (512, 128)]
    assert "b_panels: none for its scales, one for each 1×128: the producer copies them" in launch.transfers


def test_a_convolution_has_tiles_and_residues():
    (launch,) = tt.explain(tt.depthwise_conv2d, meta(2, 3, 31, 22), meta(3, 1, 1, 2)).launches
    assert [(each.axis, each.extent) for each in launch.tiling] == [("height", 31), ("width", 21)]
    assert "{}x{} outputs".format(*(each.tile for each in launch.tiling)) in launch.why


def test_an_expert_layer_shows_its_gathered_rows_and_ragged_blocks():
    experts = tt.nn.Experts(4, 512, 256, device="meta", dtype=torch.bfloat16)
    x, weights = (torch.empty(2048, size, device="meta", dtype=torch.bfloat16) for size in (512, 2))
    with configured(HopperConfig(128, 256)):
        explanation = tt.explain(lambda x: experts(x, weights.long(), weights).backward(x), x)
        up, *_, of_down, _ = (report for report in explanation.launches if report.kernel == "hopper_gemm")
    assert up.transfers[0] == "a: none, as the producer gathers its rows with cp.async"
    assert up.transfers[-1] == "staging: 4096×256 bfloat16 in blocks of 128×32, cut off at each group's end"
    assert [tiling.extent for tiling in of_down.tiling] == [512, 256, 4096]
    assert any(layout.shape == (128, 64) and layout.cutlass for layout in up.layouts)


def test_a_cast_shows_its_blocks_and_why_they_take_a_second_kernel():
    cast = tt.epilogue(lambda acc: acc.unflatten(-2, (-1, 32)).amax(-2))
    _, second = tt.explain(tt.linear, meta(512, 64), meta(256, 64), epilogue=cast).launches
    assert second.settings["reduced blocks"] == "32×1"
    assert "cannot be cut into its blocks of 32x1" in second.why


def test_the_sums_of_int4_on_few_tokens_have_a_lane_model():
    weight = tt.Quantized(meta(1000, 128).int(), meta(1000, 8), "int4", (1, 128))
    report = tt.explain(tt.linear, meta(3, 1024), weight).launches[0]
    models = [repr(x.model) for x in report.layouts if x.role == "accumulator"]
    assert models == [repr(tt.lanes.MmaAccumulator((32, 8), (1, 1)))]  # in each of eight slices of K
    assert "sliced-K, by mma.sync" in report.why


def test_a_swapped_tile_is_shown_along_the_products_own_axes():
    weight = tt.Quantized(meta(1000, 128).int(), meta(1000, 8), "int4", (1, 128))
    report = tt.explain(tt.linear, meta(20, 1024), weight).launches[0]
    assert report.tiling == (("m", 20, 32), ("n", 1000, 64), ("k", 1024, 256))
    assert [x.model.tile for x in report.layouts if x.role == "accumulator"] == [(64, 32)]
    assert report.transfers[0].startswith("swapped: `a` is the product's B")


@pytest.mark.triton_version
def test_a_tile_in_inline_ptx_shows_its_trimmed_width_and_its_accumulators():
    with configured(HopperConfig(128, 88, swapped=True, inline_ptx=True, cluster=(2, 1))):
        report = tt.explain(tt.linear, meta(300, 512), meta(1000, 512)).launches[0]
    assert "88 columns in use, clusters of 2x1" in report.why
    assert report.tiling == (("m", 300, 88), ("n", 1000, 128), ("k", 512, 64))
    assert [x.model.tile for x in report.layouts if x.role == "accumulator"] == [(128, 32)]


def test_repeated_launches_are_listed_all_and_shown_once():
    explanation = tt.explain(lambda x, w: [tt.linear(x, w) for _ in range(3)], meta(4000, 1008), meta(3000, 1008))
    assert len(explanation.launches) == 3
    assert str(explanation).count("hopper_gemm") == 1
    assert "3 times" in str(explanation)


@triton.jit
def fill(pointer, size: tl.constexpr):
    tl.store(pointer + tl.arange(0, size), 1.0)


def test_any_kernel_is_described_and_its_text_stays_text():
    why = "[/bold] <script>alert(1)</script> &amp;"
    launch = Launch(fill, 1, (Pointer(0, torch.float32, 16), 256), (), why)
    explanation = tt.explain(run, launch, [torch.empty(256)])
    assert explanation.launches[0].settings == {"size": 256}

    terminal = io.StringIO()
    Console(file=terminal, width=200).print(explanation)
    assert why in terminal.getvalue()
    page, tags, text = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), text.append
    page.feed(explanation._repr_html_())
    assert why in text
    assert "script" not in tags


def test_bad_input(large):
    assert "No triton_tiles kernel" in str(tt.explain(torch.ones, 3))
    with pytest.raises(TypeError, match="takes a function"):
        tt.explain(torch.ones(3))
    with pytest.raises(ValueError, match=r"sm_90.*'h100'"):
        large.on("h100")
    with pytest.raises(ValueError, match="cannot be multiplied"):
        tt.explain(tt.matmul, meta(2, 3), meta(4, 5))


@pytest.mark.gpu
def test_gpu_tensors_are_described_as_they_ran():
    x = torch.ones(300, 136, dtype=torch.float16, device="cuda")
    with recording() as plans:
        explanation = tt.explain(tt.linear, x, x)
    assert [launch.kernel for launch in explanation.launches] == kernels_of(plans)
    assert "as run on" in str(explanation)
