"""Every kernel at least once, on ragged shapes, for compute-sanitizer. docs/architecture.md has the command.

Without torch's caching allocator every tensor ends where its allocation does, so an access past it shows.
"""

import importlib
import math
import pkgutil
from functools import partial

import pytest
import torch
import triton

import triton_tiles as tt
from tests.epilogues.blocks import test_fp8_results as casts
from tests.kernels.gemm import test_block_scaled_sm90 as block_scaled
from tests.kernels.gemm import test_chained as chained
from tests.kernels.gemm import test_early_loads as early
from tests.kernels.gemm import test_epilogue_warps as epilogue_warps
from tests.kernels.gemm import test_padded_groups as padded
from tests.kernels.gemm import test_quantized_sm90 as quantized
from tests.kernels.gemm import test_sm90_parts as parts
from tests.kernels.gemm import test_staged_arguments as staged
from tests.kernels.gemm import test_warp_mma as warp_mma
from tests.nn.fp8 import test_blocks as fp8_blocks
from tests.ops.attention import reference as attention
from tests.ops.decoding import reference as decoding
from tests.ops.depthwise import helpers as depthwise
from tests.ops.grouped import reference as grouped
from tests.ops.grouped.test_experts import layer_of
from tests.ops.loss import reference as losses
from tests.ops.product import test_concatenated as concatenated
from tests.support import DEVICE, assert_matches, configured, kernels_of, laid_out, quarters, recording
from triton_tiles import lanes
from triton_tiles.inspection import TileCopy
from triton_tiles.ops.branch.pointwise_each import Part, run_each
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime import instructions

HALF, BRAIN = torch.float16, torch.bfloat16
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True, check_device=False)


def permutation(shape, order, dtype):
    x = torch.randint(-128, 128, shape).to(dtype)
    assert_equal(tt.copy(x.to(DEVICE).permute(order)), x.permute(order))


def unaligned_rows():
    x = torch.randint(256, (37, 563), dtype=torch.uint8)
    assert_equal(tt.copy(x.to(DEVICE)[:, 3:]), x[:, 3:])


@tt.epilogue
def with_reductions(x, bias):
    y = x + bias
    return y, y.sum(0), y.amax(1)


def reductions():
    x, bias = quarters(261, 75, device="cpu"), quarters(75, device="cpu")
    assert_equal(tt.copy(x.to(DEVICE), epilogue=with_reductions, args=(bias.to(DEVICE),)), with_reductions(x, bias))


def tile_copy():
    x = quarters(64, 128)
    assert_equal(TileCopy(lanes.PitchLinearStripminedThreadMap((64, 32), 128, 4))(x), x)


def product(config, m, n, k, dtype=BRAIN, layouts="nt", batch=()):
    a, b = (4 * quarters(*batch, *shape, device="cpu") for shape in [(m, k), (k, n)])
    with configured(config):
        y = tt.matmul(*(laid_out(layout, x).to(dtype).to(DEVICE) for layout, x in zip(layouts, (a, b), strict=True)))
    assert_equal(y, (a @ b).to(y.dtype))


@tt.epilogue
def with_sums(acc, residual):
    y = acc.relu() + residual
    return y, y.sum(-1)


def fused_product(config, n, k):
    x, weight, residual = (quarters(*size, dtype=BRAIN, device="cpu") for size in [(131, k), (n, k), (131, n)])
    with configured(config):
        found = tt.linear(x.to(DEVICE), weight.to(DEVICE), epilogue=with_sums, args=(residual.to(DEVICE),))
    y, sums = with_sums(x.float() @ weight.float().t(), residual)
    assert_equal(found, (y.bfloat16(), sums))


@tt.epilogue
def gated(gate, up):
    return gate.relu() * up


def gated_pair():
    x, weights, biases = (quarters(*size, device="cpu") for size in [(131, 136), (2, 72, 136), (2, 72)])
    pairs = ([each.to(DEVICE, BRAIN) for each in pair] for pair in (weights, biases))
    y = tt.linear(x.to(DEVICE, BRAIN), *pairs, epilogue=gated)
    assert_equal(y, gated(*(x @ weights.mT + biases[:, None])).bfloat16())


@tt.epilogue
def over_groups(x, gain):
    groups = x.unflatten(-1, (-1, len(gain)))
    return ((groups - groups.amax(-1, keepdim=True)) * gain).flatten(-2)


def groups(config, size):
    """The gain's gradient is a reduction down the rows."""

    def passes(function, x, weight, gain):
        y = function(x, weight, gain.requires_grad_())
        return y, *torch.autograd.grad(y, gain, torch.ones_like(y))

    inputs = [quarters(*shape, dtype=HALF, device="cpu") for shape in [(131, 8), (3 * size, 8), (size,)]]
    exact = passes(lambda x, weight, gain: over_groups(x @ weight.t(), gain), *(x.float() for x in inputs))
    with configured(config):
        found = passes(
            lambda x, weight, gain: tt.linear(x, weight, epilogue=over_groups, args=(gain,)),
            *(x.to(DEVICE) for x in inputs),
        )
    assert_equal(found, [each.half() for each in exact])


def packed_product():
    a, b = quarters(21, 37, device="cpu"), quarters(37, 19, device="cpu")
    assert_equal(tt.matmul(a.to(DEVICE), tt.pack(b.to(DEVICE), tt.layouts.RowMajorInterleaved(4))), a @ b)


def convolution(shape, taps, name, stride):
    def passes(function, x, weight):
        y = function(x.requires_grad_(), weight.requires_grad_(), None, stride, tuple(size // 2 for size in taps))
        return y, *torch.autograd.grad(y, (x, weight), torch.ones_like(y))

    x, weight, _ = depthwise.operands(shape, taps, name, BRAIN, grad=False, device="cpu")
    x[-1, -1, -1, -1] = math.nan  # for the tensor cores' second way through a tile
    exact = passes(depthwise.reference, x.double(), weight.double())
    with depthwise.tiles():
        found = passes(depthwise.ours, x.to(DEVICE), weight.to(DEVICE))
    assert_equal(found, [each.bfloat16() for each in exact])


ATTENTION_KERNELS = "attend query_gradients key_gradients"
LOSS_KERNELS = "weigh_tokens cross_entropy_gradient largest_magnitude sum_losses scale_unless_one"


def loss(dtype):
    x, matrix, _, target = losses.problem((5,), 75, 24, dtype)
    found = torch.autograd.grad(3 * tt.linear_cross_entropy(x, matrix, target), (x, matrix))
    expected = torch.autograd.grad(3 * losses.reference(x, matrix, target), (x, matrix))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.02)


def log_probs():
    x, matrix, bias, target = losses.problem((5,), 131, 24)
    losses.check_log_probs(x, matrix, bias, target)


def several_copies():
    """Into the blocks of one matrix, whose last is filled with zeros."""
    sources, out = [quarters(37, 5), quarters(301, 70).t()], torch.full((107, 306), 7.0, dtype=BRAIN, device=DEVICE)
    run_each([Part.copy(sources[0], out[:37, :5]), Part.copy(sources[1], out[37:, 5:]), Part.zeros(out[37:, :5])])
    expected = torch.block_diag(*sources).bfloat16()
    expected[:37, 5:] = 7
    assert_equal(out, expected)


def copies_with_sums():
    sources = [quarters(261, 72), quarters(261, 5)]
    out, totals = (torch.empty(*rows, 77, device=DEVICE) for rows in ([261], []))
    spans = zip(sources, (slice(72), slice(72, 77)), strict=True)
    run_each([Part.copy(source, out[:, span]).summing_rows(totals[span]) for source, span in spans])
    assert_equal((out, totals), (torch.cat(sources, 1), torch.cat(sources, 1).sum(0)))


def grouped_product(config, ragged):
    """The offsets fall, and pass the end."""
    a, b = grouped.operands(ragged, 4, 136, 264, 200, BRAIN, device="cpu")
    offs, bias = grouped.offsets(67, -1, 133, 999, device="cpu"), quarters(4, 264, device="cpu")
    with configured(config):
        found = tt.grouped_mm(a.to(DEVICE), b.to(DEVICE), offs=offs.to(DEVICE), bias=bias.to(DEVICE, BRAIN))
    assert_equal(found, grouped.grouped_mm(a.float(), b.float(), offs, bias).bfloat16())


def expert_layer(config, kind):
    ours, torchs, inputs = layer_of(kind, 45, 3, 3, 72, 40, BRAIN)
    with configured(config):
        assert_matches(ours, torchs, *inputs, roundings=2)


def grouped_product_in_fp8():
    """The weights' gradient spreads each group's rows over whole blocks."""
    a, b = grouped.operands("m", 4, 136, 264, 200, BRAIN, device="cpu")
    offs = grouped.offsets(67, -1, 133, 999, device="cpu")
    assert_matches(
        lambda a, b: tt.grouped_mm(a, b, offs=offs.to(DEVICE), precision="fp8"),
        lambda a, b: grouped.grouped_mm(a, b, offs),
        *(x.to(DEVICE).requires_grad_() for x in (a, b)),
    )


def quantized_product(format):
    weight, x = tt.quantize(quarters(37, 75, dtype=BRAIN), format, (4, 32)), quarters(5, 75, dtype=BRAIN, grad=True)
    assert_matches(lambda x: tt.linear(x, weight), lambda x: x @ weight.dequantize().to(x).t(), x)


def case(name, kernels, check, *arguments, **options):
    """`check` must launch each of `kernels`."""
    needs = {"hopper_gemm": "hopper", "tile_copy": "gpu", "gemm": "triton_version", "entropy": "triton_version"}
    marks = [getattr(pytest.mark, mark) for word, mark in needs.items() if word in kernels]
    return pytest.param(set(kernels.split()), partial(check, *arguments, **options), id=name, marks=marks)


def hopper(name, config, *arguments, **options):
    return case(name, "hopper_gemm", product, config, *arguments, **options)


CASES = [
    case("transpose of a batch", "transpose", permutation, (2, 72, 136), (0, 2, 1), BRAIN),
    case("transpose of bytes", "transpose", permutation, (144, 272), (1, 0), torch.int8),
    case("odd rows", "transpose_to_odd_rows", permutation, (137, 131), (1, 0), BRAIN),
    case("runs", "move_runs", permutation, (2, 9, 5, 24), (0, 2, 1, 3), HALF),
    case("to planes", "split_channels", permutation, (2, 272, 3), (0, 2, 1), torch.int8),
    case("from planes", "merge_channels", permutation, (2, 3, 264), (0, 2, 1), BRAIN),
    case("long rows", "pointwise", permutation, (3, 5, 301), (1, 0, 2), torch.float32),
    case("unaligned rows up to the last byte", "realign", unaligned_rows),
    case("several copies in one launch", "pointwise_each", several_copies),
    case("copies with sums", "pointwise_each finish_reduction", copies_with_sums),
    case("reductions over several tiles", "finish_reduction", reductions),
    case("a lane model's copy", "tile_copy", tile_copy),
    case("portable", "portable_gemm pointwise", fused_product, PortableConfig((64, 64, 32), splits=2), 75, 77),
    case("packed", "portable_gemm", packed_product),
    case("cooperative", "hopper_gemm finish_reduction", fused_product, HopperConfig(128, 256), 264, 136),
    case("ping-pong, plain stores", "hopper_gemm", fused_product, HopperConfig(128, 128, consumers=2), 267, 136),
    case("ping-pong, buffers handed on", "hopper_gemm", staged.check, "one of three apart"),
    case("epilogue warps", "hopper_gemm", epilogue_warps.check_arguments),
    case("a gated pair with biases", "hopper_gemm", gated_pair),
    case("groups in the store stage", "hopper_gemm", groups, HopperConfig(128, 128), 64),
    case("padded groups, narrow tables", "hopper_gemm", padded.check, padded.rotated_by_halves, 96),
    case("groups in a second kernel", "pointwise pointwise_down_rows", groups, None, 24),
    case("casts to fp8", "pointwise", casts.test_every_orientation, (130, 200)),
    case("a norm and its casts", "pointwise", casts.test_a_norm, 200, casts.BOTH),
    case("casts of two gradients", "hopper_gemm", casts.derivative_after_a_product, 130, 80, HopperConfig(128, 256)),
    case("casts of a pair", "hopper_gemm", casts.pair_after_a_product, 130, 80, HopperConfig(128, 256)),
    case("chained", "hopper_gemm", chained.a_pair_with_terms_of_its_own, HopperConfig(128, 256)),
    case("prefetched arguments", "hopper_gemm", chained.prefetched_arguments, HopperConfig(128, 256)),
    hopper("split-K", HopperConfig(64, 128, splits=3), 131, 264, 328),
    hopper("uneven split-K", HopperConfig(128, 192, uneven=2), 131, 264, 328),
    hopper(
        "a tail, realigned", HopperConfig(128, 256, tail=(128, HopperConfig(64, 64)), realigned="ab"), 131, 264, 136
    ),
    case("swapped", "hopper_gemm", fused_product, HopperConfig(128, 64, swapped=True), 264, 136),
    case("stream-K", "hopper_gemm", fused_product, HopperConfig(128, 128, stream_k=True), 264, 328),
    case("trimmed, K strided", "hopper_gemm", product, parts.TRIMMED[2], 232, 136, 200, BRAIN, "tn"),
    case("three bands", "hopper_gemm", fused_product, HopperConfig(192, 128, inline_ptx=True), 264, 328),
    case("trimmed, multicast", "hopper_gemm", fused_product, parts.TRIMMED[1], 264, 328),
    case("both operands multicast", "hopper_gemm", fused_product, parts.ANY_LAYOUT[3], 264, 328),
    case("clusters of four in a column", "hopper_gemm", fused_product, parts.TRIMMED[3], 264, 328),
    case("mixed input", "hopper_gemm", quantized.mixed_input, "int4", (1, 32), BRAIN, BRAIN, True),
    case("int4 by mma.sync", "hopper_gemm", quantized.mixed_input, "int4", (1, 64), BRAIN, BRAIN, True),
    case(
        "32 rows", "hopper_gemm", quantized.mixed_input, *warp_mma.INT4, config=warp_mma.SHORT._replace(stream_k=True)
    ),
    case("MXFP4, staged scales", "hopper_gemm", quantized.mixed_input, "mxfp4", (1, 32), torch.uint8, BRAIN, k=1152),
    case("int4, staged scales", "hopper_gemm", quantized.mixed_input, "int4", (1, 128), BRAIN, BRAIN, m=50, k=1280),
    case("weights loaded early", "hopper_gemm", early.check, None, 5, "bf16"),
    case("concatenated", "hopper_gemm pointwise_each", concatenated.check, None, form="int4"),
    case("concatenated, portable", "portable_gemm", concatenated.check, PortableConfig((16, 128, 64))),
    case("mixed input, grouped", "hopper_gemm", quantized.experts),
    case("block-scaled", "hopper_gemm", quantized.block_scaled),
    case("block-scaled, by column", "hopper_gemm", block_scaled.one_term, block_scaled.WIDE, 1),
    case("block-scaled, adapters", "hopper_gemm", block_scaled.adapters, block_scaled.WIDE),
    case("block-scaled, ragged K", "hopper_gemm", block_scaled.groups_of_tokens),
    hopper("clusters of two", HopperConfig(64, 64), 250, 1224, 136),
    hopper("clusters of two, inline PTX", HopperConfig(64, 128, inline_ptx=True), 250, 2440, 136),
    hopper("few rows", HopperConfig(64, 64), 3, 264, 136),
    hopper("a batch with K outermost", HopperConfig(128, 128), 136, 264, 75, layouts="tn", batch=(3,)),
    hopper("odd pitches", None, 515, 517, 519),
    hopper("fp8", HopperConfig(128, 128), 131, 264, 528, torch.float8_e4m3fn),
    *(case(f"ragged {axis}", "hopper_gemm", grouped_product, HopperConfig(128, 256), axis) for axis in "mnk"),
    case("ragged, portable", "list_work_tiles portable_gemm", grouped_product, PortableConfig((128, 128, 64), 8), "k"),
    case("gathered rows", "hopper_gemm", expert_layer, HopperConfig(128, 128), "swiglu"),
    case("gathered rows, interleaved", "hopper_gemm", expert_layer, HopperConfig(64, 128), "interleaved"),
    case("routing", "count_choices sort_choices sum_rows", expert_layer, PortableConfig((64, 64, 32)), "swiglu"),
    case("fp8, grouped", "align_groups sum_rows", grouped_product_in_fp8),
    case("fp8 experts", "count_choices sort_choices sum_rows", fp8_blocks.check_experts, 9),
    *(case(format, "dequantize portable_gemm", quantized_product, format) for format in ("fp8", "int4")),
    case("channels last", "tiled_convolution tiled_weight_gradient", convolution, (3, 12, 7, 9), (3, 3), "nhwc", 1),
    case("long stride", "tiled_convolution direct_convolution", convolution, (3, 5, 11, 12), (2, 3), "nchw", (5, 1)),
    case(
        "long filter",
        "shift_filters banded_convolution banded_weight_gradient",
        convolution,
        *((5, 1, 17, 40), (3, 11), "nchw", 1),
    ),
    case("loss from exponentials", f"label_logits {LOSS_KERNELS}", loss, BRAIN),
    case("decoding", "attend_to_cache finish_attention", decoding.check, BRAIN, (6, 2), (40, 24), 75, 76, padding=True),
    case("attention", ATTENTION_KERNELS, attention.check, BRAIN, (2, 1), (40, 24), 37, 75, sinks=True, window=20),
    case(
        "attention's weights",
        ATTENTION_KERNELS,
        attention.check,
        HALF,
        (2, 2),
        (24, 24),
        19,
        21,
        attention.biased,
        more=["weights"],
    ),
    case("loss from logits", LOSS_KERNELS, loss, HALF),
    case("log-probabilities", "weigh_tokens finish_log_probs largest_magnitude", log_probs),
]


@pytest.mark.parametrize(("kernels", "check"), CASES)
def test_case(kernels, check, monkeypatch):
    monkeypatch.setattr(instructions, "POOLED_BYTES", 0)  # the sanitizer sees no stray access inside one allocation
    with recording() as plans:
        check()
    assert kernels <= set(kernels_of(plans))


def test_every_kernel_has_a_case():
    """A kernel is a public jit function that returns nothing, and that no other calls."""
    found = pkgutil.walk_packages(tt.__path__, "triton_tiles.")
    modules = [importlib.import_module(x.name) for x in found if x.name.split(".")[1] in ("kernels", "inspection")]
    functions = {x.fn for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)}
    called = {name for function in functions for name in function.__code__.co_names}
    procedures = {x.__name__ for x in functions if x.__annotations__["return"] is None and x.__name__[0] != "_"}
    assert procedures - called == {kernel for each in CASES for kernel in each.values[0]}
