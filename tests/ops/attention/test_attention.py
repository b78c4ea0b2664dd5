"""The op that fused blocks run in place of written-out attention, against torch in fp64."""

import pytest
import torch

import triton_tiles as tt
from tests.ops.attention.reference import (
    attention_of,
    biased,
    capped,
    causal_mask,
    check,
    masked,
    operands,
    written_out,
)
from tests.support import planning_for, randn
from triton_tiles.ops.attention.op import attend
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import TARGETS

BRAIN, SINGLE = torch.bfloat16, torch.float32
CASES = {
    "grouped heads under a window": ((BRAIN, (2, 1), (24, 8), 70, 70, capped), {"window": 20, "batch": 1}),
    "rows that are all masked": ((SINGLE, (1, 1), (16, 16), 35, 35), {"padding": 18}),
    "sinks": ((SINGLE, (2, 2), (8, 8), 19, 40), {"sinks": True, "window": 9, "batch": 1}),
    "a trained bias and scale": ((SINGLE, (2, 1), (8, 8), 33, 33, biased), {}),
    "dropout, and every result": ((SINGLE, (2, 1), (8, 8), 9, 20), {"dropout": 0.25, "more": ("logsumexp", "weights")}),
    "the largest heads, and one query": ((torch.float16, (2, 1), (256, 192), 1, 16), {"batch": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    check(*CASES[name][0], **CASES[name][1])


def test_a_row_of_minus_infinity_gives_nan_as_in_torch():
    inputs, mask = operands(SINGLE, (1, 1), (8, 8), 20, 20, batch=1), causal_mask(1, 20, 20, SINGLE, padding=17) * 2
    (output,) = attend(attention_of(masked, [mask]), *inputs, None, mask)
    torch.testing.assert_close(output, written_out(masked, *inputs, None, mask)[0], equal_nan=True)
    assert output[:, :, :17].isnan().all()


def test_second_derivative_has_the_same_dropout():
    inputs = [*operands(SINGLE, (2, 1), (8, 8), 5, 7), randn(2, 1, 1, grad=True)]
    mask = causal_mask(2, 5, 7, SINGLE)
    output, weights = attend(attention_of(capped, [mask], dropout=0.5, weights=SINGLE), *inputs, mask)

    def second_derivative(y):
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    expected = written_out(capped, *inputs, mask, kept=2 * (weights != 0))[0]
    torch.testing.assert_close(second_derivative(output), second_derivative(expected), rtol=1e-4, atol=1e-4)


def test_the_output_may_be_changed_in_place():
    inputs, mask = operands(SINGLE, (1, 1), (8, 8), 5, 5), causal_mask(2, 5, 5, SINGLE)
    outputs = attend(attention_of(masked, [mask]), *inputs, None, mask)[0], written_out(masked, *inputs, None, mask)[0]
    torch.testing.assert_close(*(torch.autograd.grad(x.mul_(3).sum(), inputs) for x in outputs), rtol=1e-4, atol=1e-5)


def launches(arch, size, length, batch=2):
    """Of both passes."""
    inputs = [torch.empty(batch, heads, length, size, dtype=BRAIN, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.empty(batch, 1, length, length, dtype=BRAIN)
    with planning_for(arch) as plans:
        (output,) = attend(attention_of(capped, [mask]), *inputs, None, mask)
        output.backward(torch.empty_like(output))
    return [launch for plan in plans for launch in plan.launches]


def test_one_compile_of_each_kernel_serves_all_lengths():
    lengths = [*range(2, 40), 128, 129, 500, 1000, 1024]
    variants = {Variant.of(x) for length in lengths for x in launches("sm_90", 64, length, 2 + length % 3)}
    own = [x.kernel.__name__ for x in variants if "attention" in x.kernel.__module__]
    assert sorted(own) == ["attend", "key_gradients", "query_gradients"]
    assert len(variants) <= 9, sorted(x.name for x in variants)


@pytest.mark.parametrize(
    ("target", "dtype", "size"), [("sm_90", BRAIN, 256), ("sm_80", SINGLE, 64), ("gfx942", BRAIN, 64)]
)
def test_every_part_compiles_and_is_explained(target, dtype, size):
    def both_passes():
        shapes = *[(2, heads, 75, size) for heads in (4, 2, 2)], (4, 1, 1), (2, 1, 75, 75), (4, 75, 75), (4, 1, 1)
        tensors = [torch.empty(shape, dtype=dtype, requires_grad=shape[1] > 1) for shape in shapes]
        attention = attention_of(biased, tensors[4:], dropout=0.1, logsumexp=dtype, weights=dtype)
        results = attend(attention, *tensors)
        torch.autograd.backward(results, [*map(torch.empty_like, results)])

    with planning_for(target):
        explanation = tt.explain(both_passes)
    reports = {x.kernel: x for x in explanation.on(target).launches}
    for name in ("attend", "query_gradients", "key_gradients"):
        assert [(x.axis, x.extent) for x in reports[name].tiling] == [("m", 75), ("n", 75)]
        assert reports[name].shared_bytes <= TARGETS[target].shared_bytes
