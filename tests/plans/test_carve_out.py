"""Products are planned for however few multiprocessors a carve-out leaves."""

from unittest import mock

import pytest
import torch

import triton_tiles as tt
from tests.support import planning_for
from triton_tiles.runtime.device import TARGETS

pytestmark = pytest.mark.triton_version


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def fp8(rows, columns, block_rows):
    scales = empty(rows // block_rows, columns // 128, dtype=torch.float32)
    return tt.Quantized(empty(rows, columns, dtype=torch.uint8), scales, "fp8", (block_rows, 128))


def int4(*leading, columns):
    return tt.Quantized(empty(*leading, columns // 8, dtype=torch.int32), empty(*leading, 1), "int4", (1, columns))


def offsets():
    return torch.zeros(4, dtype=torch.int32)


PRODUCTS = {
    "dense": lambda m: tt.linear(empty(m, 4096), empty(640, 4096)),
    "unaligned rows": lambda m: tt.linear(empty(m, 1032), empty(640, 1032)),
    "a weight's gradient": lambda m: tt.matmul(empty(m, 648).mT, empty(m, 1032)),
    "a pair": lambda m: tt.linear(empty(m, 1024), empty(1280, 1024).chunk(2), epilogue=tt.epilogues.swiglu),
    "fp32": lambda m: tt.linear(empty(m, 4096, dtype=torch.float32), empty(64, 4096, dtype=torch.float32)),
    "fp8": lambda m: tt.linear(*(empty(rows, 1024, dtype=torch.float8_e4m3fn) for rows in (m, 640))),
    "int4": lambda m: tt.linear(empty(m, 4096), int4(640, columns=4096)),
    "block fp8": lambda m: tt.linear(fp8(m, 1024, 1), fp8(640, 1024, 128)),
    "ragged M": lambda m: tt.grouped_mm(empty(m, 256), empty(4, 256, 640), offs=offsets()),
    "ragged K": lambda m: tt.grouped_mm(empty(m, 256).mT, empty(m, 640), offs=offsets()),
    "ragged int4": lambda m: tt.grouped_mm(empty(m, 256), int4(4, 640, columns=256).mT, offs=offsets()),
}


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("multiprocessors", range(1, 9))
def test_every_program_has_a_multiprocessor(kind, multiprocessors):
    card = TARGETS["sm_90"]._replace(multiprocessors=multiprocessors)
    with mock.patch.dict(TARGETS, sm_90=card), planning_for("sm_90") as plans:
        for m in (8, 200, 1000):
            PRODUCTS[kind](m)
    products = [x for plan in plans for x in plan.launches if x.kernel.__name__.endswith("_gemm")]
    assert len(products) >= 3
    for launch in products:
        assert launch.programs >= launch.cluster
        assert launch.programs % launch.cluster == 0
        if launch.kernel.__name__ == "hopper_gemm":
            assert launch.programs <= multiprocessors * (2 if "2 to an SM" in launch.why else 1)
