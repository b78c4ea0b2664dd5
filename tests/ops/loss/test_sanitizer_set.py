"""Each of the loss's kernels once, on ragged shapes, for compute-sanitizer."""

import pytest
import torch

import triton_tiles as tt
from tests.ops.loss.reference import problem, reference
from tests.support import kernels_of, recording

pytestmark = pytest.mark.triton_version


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["exponentials", "logits"])
def test_each_kernel(dtype):
    x, matrix, _, target = problem((5,), 75, 24, dtype)
    with recording() as plans:
        found = torch.autograd.grad(3 * tt.linear_cross_entropy(x, matrix, target), (x, matrix))
    assert {"cross_entropy_gradient", "scale_unless_one"} <= set(kernels_of(plans))
    expected = torch.autograd.grad(3 * reference(x, matrix, target), (x, matrix))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.02)
