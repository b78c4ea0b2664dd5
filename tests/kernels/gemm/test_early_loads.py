"""Constant weights are loaded while earlier kernels still run, and no others are. The values are exact."""

import pytest
import torch

from tests.kernels.gemm.test_quantized_sm90 import exact, quantized
from tests.kernels.test_compile_targets import compile_all
from tests.support import DEVICE, configured, planning_for, quarters, recording
from triton_tiles.ops.branch.sums import Sum, cast, computed
from triton_tiles.ops.common.replay import holding_constant, replay
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.spec import FORMATS, Operand, Storage

BRAIN, SINGLE = torch.bfloat16, torch.float32
WIDTH, DEPTH = 264, 2400  # more steps than stages


def product(tensors):
    """After a kernel that makes the input, and for a weight in fp32 one that casts it."""
    x, data, *scales = tensors
    weight = Operand(data, Storage(FORMATS["int4"], 1, 128, DEPTH, 0), scales) if scales else cast(data, BRAIN)
    return [computed(Sum(((cast(x, BRAIN), weight.mT),)), SINGLE)]


def run(x, weight, constant):
    with holding_constant({each.untyped_storage().data_ptr() for each in constant}):
        return replay(product, product, [x, *weight])[0]


def check(config, m, form):
    x, w = quarters(m, DEPTH), quarters(WIDTH, DEPTH, dtype=BRAIN)
    w = quantized("int4", (1, 128), (WIDTH, DEPTH), BRAIN) if form == "int4" else w
    tensors = [w.data, w.scales] if form == "int4" else [w]
    with configured(config), recording() as plans:
        found = run(x, tensors, tensors)
    assert "early" in plans[-1].launches[0].name
    assert torch.equal(found.double(), exact(x) @ exact(w).T)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("config", "m", "form"),
    [
        (None, 1, "bf16"),
        (None, 29, "bf16"),
        (HopperConfig(64, 64), 3, "bf16"),
        (HopperConfig(128, 192, splits=4), 50, "bf16"),
        (None, 1, "int4"),
        (None, 29, "int4"),
    ],
    ids=str,
)
def test_products(config, m, form):
    check(config, m, form)


@pytest.mark.skipif(DEVICE != "cpu", reason="plans for CPU tensors")
@pytest.mark.parametrize(
    ("dtype", "is_held", "is_early"), [(BRAIN, True, True), (BRAIN, False, False), (SINGLE, True, False)], ids=str
)
def test_only_a_weight_that_nothing_writes_is_loaded_early(dtype, is_held, is_early):
    x, w = quarters(1, DEPTH), quarters(WIDTH, DEPTH, dtype=dtype)
    with planning_for("sm_90") as plans:
        run(x, [w], [w] if is_held else [x])
    assert ("early" in plans[-1].launches[0].name) == is_early


@pytest.mark.triton_version
@pytest.mark.skipif(DEVICE != "cpu", reason="plans for CPU tensors")
def test_one_load_comes_before_the_producers_wait_and_it_is_the_weights():
    x, w = quarters(1, DEPTH), quarters(WIDTH, DEPTH, dtype=BRAIN)
    with planning_for("sm_90") as plans:
        run(x, [w], [w])
    lines = compile_all(plans[-1:], "sm_90")["hopper_gemm"].asm["ttgir"].splitlines()
    wait = max(index for index, line in enumerate(lines) if "griddepcontrol.wait" in line)  # the consumer's is first
    (load,) = (line for line in lines[:wait] if "async_tma_copy_global_to_local" in line)
    assert "64x128xbf16" in load
