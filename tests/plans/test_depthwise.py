"""What is planned for GPUs, and what it compiles to. No GPU is needed."""

import math
import re
from collections import Counter

import pytest
import torch

import triton_tiles as tt
from tests.ops.depthwise.helpers import FORMATS, ours
from tests.support import HAS_GPU, planning_for
from triton_tiles.runtime.compiler import Variant, resources
from triton_tiles.runtime.device import TARGETS

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the same with or without a GPU, whose time is dearer")


@tt.epilogue
def pooled(acc):
    return acc.relu(), acc.mean((-2, -1))


def plan_passes(arch, shape, taps, name, dtype=torch.bfloat16, **options):
    """The plans of the forward pass and of the two gradients. The tensors' memory is never touched."""
    x = torch.empty(shape, dtype=dtype)
    if name == "nhwc":
        x = x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    weight = torch.empty(shape[1], 1, *taps, dtype=dtype, requires_grad=True)
    with planning_for(arch) as plans:
        y = ours(x.requires_grad_(), weight, padding=tuple(size // 2 for size in taps), **options)
        if "epilogue" not in options:
            torch.autograd.grad(y, (x, weight), y)
    return plans


def compile_passes(arch, *call, **options):
    kernels = {}
    for launch in (launch for plan in plan_passes(arch, *call, **options) for launch in plan.launches):
        if re.search("convolution|weight_gradient|shift_filters", launch.kernel.__name__):
            kernels[launch.kernel.__name__] = kernel = Variant.of(launch).compile(arch)
            assert kernel.metadata.shared <= TARGETS[arch].shared_bytes
    return kernels


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=pytest.mark.triton_version if arch == "sm_90" else ()) for arch in TARGETS]
)
def test_every_kernel_compiles(arch):
    kernels = compile_passes(arch, (32, 8, 64, 64), (2, 11), "nchw")
    kernels |= compile_passes(arch, (2, 8, 10, 6), (2, 2), "nhwc", torch.float64, stride=(5, 1))
    kernels |= compile_passes(arch, (2, 8, 2, 8), (1, 3), "nchw", torch.float16, epilogue=pooled)
    assert set(kernels) == {
        "banded_convolution",
        "banded_weight_gradient",
        "direct_convolution",
        "shift_filters",
        "tiled_convolution",
        "tiled_weight_gradient",
    }


@pytest.mark.parametrize(("name", "store"), [("nhwc", "st.global.b32"), ("nchw", "st.global.v4.b32")])
def test_a_tile_stays_in_its_lane_and_moves_in_vectors(name, store):
    kernels = compile_passes("sm_90", (128, 144, 56, 56), (3, 3), name)
    assert [resources(kernel).spilled_bytes for kernel in kernels.values()] == [0, 0]
    ptx = kernels["tiled_convolution"].asm["ptx"]
    assert not re.search(r"shfl\.|\.shared", ptx)
    assert set(re.findall(r"st\.global\S*", ptx)) == {store}


def test_a_strided_input_gradient_multiplies_no_zeros():
    _, input_gradient, _ = plan_passes("sm_90", (8, 8, 16, 16), (3, 3), "nchw", stride=2)
    (launch,) = input_gradient.launches
    outputs = math.prod(map(int, re.search(r"(\d+)x(\d+) outputs", launch.why).groups()))
    assert Variant.of(launch).compile("sm_90").asm["ptx"].count("fma.rn.f32") == outputs * 9 // 4


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("shape", "taps", "stride"),
    [
        ((128, 144, 56, 56), (3, 3), 1),
        ((128, 96, 112, 112), (3, 3), 2),
        ((128, 240, 28, 28), (5, 5), 1),
        ((128, 96, 56, 56), (7, 7), 1),
        ((128, 384, 14, 14), (7, 7), 1),
        ((64, 128, 56, 56), (13, 13), 1),
        ((32, 128, 56, 56), (31, 31), 1),
        ((16, 64, 256, 256), (3, 3), 1),
        ((8, 4096, 2048), (4,), 1),
    ],
)
def test_workspace_is_smaller_than_the_input(shape, taps, stride, name):
    plans = plan_passes("sm_90", shape, taps, name, stride=stride)
    assert len(plans) == 3
    for plan in plans:
        assert sum(math.prod(size) * dtype.itemsize for size, _, dtype in plan.workspaces) < 2 * math.prod(shape)


@pytest.mark.parametrize("name", FORMATS)
def test_batch_sizes_and_lengths_share_their_kernels(name):
    variants = [set(), set(), set()]
    for step in range(200):
        for seen, plan in zip(variants, plan_passes("sm_90", (2 + step % 7, 16, 100 + step), (4,), name), strict=True):
            seen.update(map(Variant.of, plan.launches))
    assert max(map(len, variants)) <= 12


@pytest.mark.parametrize(("name", "taps", "stride"), [("nchw", 3, 1), ("nchw", 3, 2), ("nchw", 13, 1), ("nhwc", 3, 2)])
def test_200_resolutions_compile_each_kernel_at_most_12_times(name, taps, stride):
    variants = [set(), set(), set()]
    for side in range(64, 264):
        plans = plan_passes("sm_90", (2 + side % 7, 16, side, side), (taps, taps), name, stride=stride)
        for seen, plan in zip(variants, plans, strict=True):
            seen.update(map(Variant.of, plan.launches))
    assert max(count for seen in variants for count in Counter(variant.kernel for variant in seen).values()) <= 12


def test_sequence_first_inputs_share_a_kernel_across_batch_sizes():
    with planning_for("sm_90") as plans:
        for batch in range(2, 30):
            tt.depthwise_conv1d(torch.empty(64, batch, 16).permute(1, 2, 0), torch.empty(16, 1, 4))
    assert len({Variant.of(plan.launches[-1]) for plan in plans}) == 1
