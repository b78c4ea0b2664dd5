"""Each copy, pointwise and finishing kernel once, on ragged shapes, for compute-sanitizer.

Every tensor ends where its allocation does, so that an access past it shows. docs/architecture.md has the command.
"""

import pytest
import torch

import triton_tiles as tt
from tests.support import DEVICE, kernels_of, quarters, recording


@pytest.mark.parametrize(
    ("kernel", "shape", "order", "dtype"),
    [
        ("transpose", (2, 72, 136), (0, 2, 1), torch.bfloat16),
        ("transpose", (144, 272), (1, 0), torch.int8),
        ("transpose_to_odd_rows", (137, 131), (1, 0), torch.bfloat16),
        ("move_runs", (2, 9, 5, 24), (0, 2, 1, 3), torch.float16),
        ("split_channels", (2, 272, 3), (0, 2, 1), torch.int8),
        ("merge_channels", (2, 3, 264), (0, 2, 1), torch.bfloat16),
        ("pointwise", (3, 5, 301), (1, 0, 2), torch.float32),
    ],
    ids=str,
)
def test_each_permutation(kernel, shape, order, dtype):
    x = torch.randint(-128, 128, shape).to(dtype)
    with recording() as plans:
        found = tt.copy(x.to(DEVICE).permute(order))
    assert kernels_of(plans) == [kernel]
    assert torch.equal(found.cpu(), x.permute(order))


def test_unaligned_rows_up_to_the_last_byte():
    x = torch.randint(256, (37, 563), dtype=torch.uint8)
    with recording() as plans:
        found = tt.copy(x.to(DEVICE)[:, 3:])
    assert kernels_of(plans) == ["realign"]
    assert torch.equal(found.cpu(), x[:, 3:])


@tt.epilogue
def with_reductions(x, bias):
    y = x + bias
    return y, y.sum(0), y.amax(1)


def test_reductions_over_several_tiles():
    x, bias = quarters(261, 75, device="cpu"), quarters(75, device="cpu")
    with recording() as plans:
        found = tt.copy(x.to(DEVICE), epilogue=with_reductions, args=(bias.to(DEVICE),))
    assert kernels_of(plans)[1:] == ["finish_reduction"] * 2
    torch.testing.assert_close([each.cpu() for each in found], list(with_reductions(x, bias)), rtol=0, atol=0)
