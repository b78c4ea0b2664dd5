"""Each kernel once, on ragged shapes. For compute-sanitizer, give every tensor an allocation of its own:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 python -m pytest tests/test_sanitizer_set.py
"""

import pytest
import torch

import triton_tiles as tt
from tests.support import DEVICE, configured, kernels_of, quarters, recording
from triton_tiles.plans.gemm.portable import PortableConfig
from triton_tiles.plans.gemm.sm90_config import HopperConfig

pytestmark = pytest.mark.triton_version


@tt.epilogue
def with_sums(acc, residual):
    y = acc.relu() + residual
    return y, y.sum(-1)


@pytest.mark.parametrize(
    ("config", "n", "k", "kernels"),
    [
        (PortableConfig((64, 64, 32), splits=2), 75, 77, ["portable_gemm", "pointwise"]),
        pytest.param(HopperConfig(rows=128, columns=256), 264, 136, ["hopper_gemm"], marks=pytest.mark.hopper),
        pytest.param(
            HopperConfig(rows=128, columns=128, consumers=2), 267, 136, ["hopper_gemm"], marks=pytest.mark.hopper
        ),
    ],
    ids=["portable", "hopper", "hopper with ping-pong and plain stores"],
)
def test_each_kernel(config, n, k, kernels):
    x, weight, residual = (quarters(*size, dtype=torch.bfloat16, device="cpu") for size in [(131, k), (n, k), (131, n)])
    with configured(config), recording() as plans:
        y, sums = tt.linear(x.to(DEVICE), weight.to(DEVICE), epilogue=with_sums, args=(residual.to(DEVICE),))
    assert kernels_of(plans) == [*kernels, "finish_reduction"]
    expected = with_sums(x.double() @ weight.double().t(), residual)
    assert torch.equal(y.cpu(), expected[0].bfloat16())
    assert torch.equal(sums.cpu(), expected[1].float())


PATHS = {
    "split-K": (HopperConfig(64, 128, splits=3), (131, 264, 328), torch.bfloat16),
    "uneven split-K": (HopperConfig(128, 192, uneven=2), (131, 264, 328), torch.bfloat16),
    "a tail, realigned": (
        HopperConfig(128, 256, tail=(128, HopperConfig(64, 64)), realigned="ab"),
        (131, 264, 136),
        torch.bfloat16,
    ),
    "clusters of two": (HopperConfig(64, 64), (250, 1224, 136), torch.bfloat16),
    "odd pitches": (None, (515, 517, 519), torch.bfloat16),
    "fp8": (HopperConfig(128, 128), (131, 264, 528), torch.float8_e4m3fn),
}


@pytest.mark.hopper
@pytest.mark.parametrize(("config", "shape", "dtype"), PATHS.values(), ids=PATHS)
def test_each_path_of_the_hopper_kernel(config, shape, dtype):
    x, weight = (quarters(rows, shape[2], device="cpu").to(dtype) for rows in shape[:2])
    with configured(config), recording() as plans:
        y = tt.linear(x.to(DEVICE), weight.to(DEVICE))
    assert "hopper_gemm" in kernels_of(plans)
    assert torch.equal(y.cpu(), (x.double() @ weight.double().t()).bfloat16())
