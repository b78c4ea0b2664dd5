"""`grouped_mm` in all its forms, against loops in torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.ops.grouped import reference
from tests.ops.grouped.reference import offsets, operands
from tests.support import DEVICE, assert_matches, kernels_of, quarters, recording, surrounded

BRAIN = torch.bfloat16
ENDS = {
    "uneven": (5, 24, 25, 40),
    "empty groups": (0, 19, 19, 40, 40),
    "one has all": (0, 40, 0),
    "a rest": (3, 21),
    "all is rest": (0, 0),
    "falling": (17, 9, -5, 33),
    "past the end": (11, 2**31 - 1, 41),
}


def sizes(ragged, length=40):
    return [length if axis == ragged else size for axis, size in zip("mnk", (24, 16, 32), strict=True)]


@pytest.mark.parametrize("ends", ENDS.values(), ids=ENDS)
@pytest.mark.parametrize("ragged", "mnk")
def test_values_and_gradients(ragged, ends):
    m, n, k = sizes(ragged)
    a, b = operands(ragged, len(ends), m, n, k, BRAIN, grad=True)
    offs, bias = offsets(*ends), quarters(len(ends), n, dtype=BRAIN, grad=True)
    assert_matches(
        lambda a, b, bias: tt.grouped_mm(a, b, offs=offs, bias=bias),
        lambda a, b, bias: reference.grouped_mm(a, b, offs, bias),
        *(a, b, bias),
    )


def test_two_batches_need_no_offsets():
    a, b, bias = (quarters(3, *shape, grad=True) for shape in [(5, 8), (8, 7), (7,)])
    ours, torchs = (lambda a, b, bias, f=f: f(a, b, bias=bias) for f in (tt.grouped_mm, reference.grouped_mm))
    assert_matches(ours, torchs, a, b, bias)


@pytest.mark.parametrize("ragged", "mnk")
def test_it_equals_torchs_own(ragged):
    a, b = operands(ragged, 3, *sizes(ragged), BRAIN)
    offs = offsets(8, 32, 40)
    assert torch.equal(tt.grouped_mm(a, b, offs=offs), F.grouped_mm(a, b, offs=offs))


@pytest.mark.parametrize(
    ("ragged", "layouts", "dtype"),
    [("m", "tn", torch.float16), ("n", "tn", torch.float32), ("k", "nt", torch.float64), ("k", "nn", BRAIN)],
)
def test_other_layouts_and_types_read_nothing_outside(ragged, layouts, dtype):
    a, b = operands(ragged, 3, 37, 19, 21, dtype)
    a, b = (surrounded(x) if kind == "n" else surrounded(x.mT).mT for kind, x in zip(layouts, (a, b), strict=True))
    offs = offsets(3, 0, 10, 0, 18, 0)[::2]
    found = tt.grouped_mm(a, b, offs=offs, out_dtype=torch.float64)
    assert torch.equal(found, reference.grouped_mm(a.double(), b.double(), offs))


@pytest.mark.parametrize("ragged", "mk")
def test_nan_stays_in_its_group(ragged):
    a, b = operands(ragged, 3, *sizes(ragged), BRAIN)
    (a if ragged == "m" else b)[[12, 39]] = math.nan  # in the second group, and in none
    offs = offsets(11, 14, 38)
    found, expected = tt.grouped_mm(a, b, offs=offs), reference.grouped_mm(a, b, offs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("ragged", "mnk")
def test_least_sizes(ragged, shape):
    offs, (a, b) = offsets(0, 5), operands(ragged, 2, *shape, BRAIN, grad=True)
    assert_matches(lambda *x: tt.grouped_mm(*x, offs=offs), lambda *x: reference.grouped_mm(*x, offs), a, b)


@tt.epilogue
def gated(gate, up, scale):
    y = F.silu(gate) * up * scale
    return y, y.float().sum(-1)


@pytest.mark.parametrize("ragged", "mnk")
def test_a_pair_with_biases(ragged):
    m, n, k = sizes(ragged)
    offs, (a, gate), (_, up) = offsets(7, 7, 35), *(operands(ragged, 3, m, n, k, BRAIN, grad=True) for _ in "gu")
    rest = [quarters(*shape, dtype=BRAIN, grad=True) for shape in [(3, n), (3, n), (m, 1)]]
    assert_matches(
        lambda a, g, u, *x: tt.grouped_mm(a, (g, u), offs=offs, bias=x[:2], epilogue=gated, args=x[2:]),
        lambda a, g, u, *x: gated(reference.grouped_mm(a, g, offs, x[0]), reference.grouped_mm(a, u, offs, x[1]), x[2]),
        *(a, gate, up, *rest),
    )


EPILOGUES = {
    "column sums": (lambda acc, y: (acc.relu() * y).sum(-2), "m"),
    "row maxima": (lambda acc, y: (acc + y).amax(-1), "n"),
    "heads": (lambda acc, y: acc.unflatten(-1, (-1, 8)).softmax(-1).flatten(-2) + y, "n"),
    "argmax": (lambda acc, y: (acc * y, (acc + y).argmax(-1)), "n"),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("ragged", "mnk")
def test_epilogues(ragged, name):
    (function, needs_second_kernel), (m, n, k) = EPILOGUES[name], sizes(ragged)
    offs, (a, b), y = offsets(9, 9, 37), operands(ragged, 3, m, n, k, grad=True), quarters(m, n, grad=True)
    with recording() as plans:
        assert_matches(
            lambda a, b, y: tt.grouped_mm(a, b, offs=offs, epilogue=tt.epilogue(function), args=(y,)),
            lambda a, b, y: function(reference.grouped_mm(a, b, offs), y),
            *(a, b, y),
        )
    assert any("pointwise" in name for name in kernels_of(plans[:1])) == (ragged == needs_second_kernel)


def test_second_derivatives():
    offs, inputs = offsets(2, 5), operands("m", 2, 6, 3, 2, torch.float64, grad=True)
    bias = quarters(2, 3, dtype=torch.float64, grad=True)

    def penalty(product):
        def run(*inputs):
            gradients = torch.autograd.grad(product(*inputs).square().sum(), inputs, create_graph=True)
            return sum(x.square().sum() for x in gradients)

        return run

    ours = penalty(lambda a, b, bias: tt.grouped_mm(a, b, offs=offs, bias=bias, epilogue=tt.epilogues.silu))
    assert_matches(ours, penalty(lambda a, b, c: F.silu(reference.grouped_mm(a, b, offs, c))), *inputs, bias)


def test_a_new_routing_reuses_the_plan_and_repeats_to_the_bit():
    a, b = (x.normal_().requires_grad_() for x in operands("m", 3, 40, 16, 32, BRAIN))
    runs = []
    for ends in [(5, 20, 40), (0, 39, 39), (5, 20, 40)]:
        with recording() as plans:
            y = tt.grouped_mm(a, b, offs=offsets(*ends), epilogue=tt.epilogues.gelu)
            runs.append((plans, y, *torch.autograd.grad(y, (a, b), torch.ones_like(y))))
    assert [*map(id, runs[0][0])] == [*map(id, runs[1][0])]
    assert all(map(torch.equal, runs[0][1:], runs[2][1:]))
    assert runs[0][-1].stride() == b.stride()


def test_autocast_gives_gradients_in_the_parameters_type():
    offs, (a, b), bias = offsets(9, 40), operands("m", 2, 40, 16, 8, grad=True), quarters(2, 16, grad=True)
    with torch.autocast(DEVICE, BRAIN):
        y = tt.grouped_mm(a, b, offs=offs, bias=bias)
    expected = reference.grouped_mm(a, b, offs, bias)
    assert torch.equal(y, expected.to(BRAIN))
    for found, wanted in zip(*(torch.autograd.grad(x.sum(), (a, b, bias)) for x in (y, expected)), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


class Grouped(torch.nn.Module):
    def forward(self, a, b, offs):
        return tt.grouped_mm(a, b, offs=offs, epilogue=tt.epilogues.relu)


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_with_any_number_of_rows(tracer):
    a, b = operands("m", 2, 40, 16, 8)
    if tracer == "compile":
        traced = torch.compile(Grouped(), backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        traced = torch.export.export(
            Grouped(), (a, b, offsets(1, 2)), dynamic_shapes=({0: torch.export.Dim("rows")}, {}, {})
        )
        traced = traced.module()
    for rows in (40, 23):
        offs, inputs = offsets(9, rows), [x.clone().requires_grad_() for x in (a[:rows], b)]
        assert_matches(traced, lambda *x: reference.grouped_mm(*x).relu(), *inputs, offs)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"a": zeros(8)}, ValueError, r"must be \(M, K\)"),
        ({"a": zeros(6, 5)}, ValueError, r"a has shape \(6, 5\) and b \(2, 4, 8\)"),
        ({"a": zeros(6, 4, dtype=BRAIN)}, TypeError, "b has dtype torch.float32"),
        ({"a": zeros(6, 4, dtype=torch.int8)}, TypeError, "a has dtype torch.int8"),
        ({"a": zeros(2, 6, 4)}, ValueError, "leave offs out"),
        ({"a": zeros(3, 6, 4), "offs": None}, ValueError, "different numbers of groups"),
        ({"offs": None}, ValueError, "offs must say"),
        ({"offs": [3, 6]}, TypeError, "offs must be a tensor"),
        ({"offs": zeros(2, dtype=torch.int64)}, TypeError, "supported are int32"),
        ({"offs": offsets(1, 2, 3)}, ValueError, "one offset for each group"),
        ({"offs": offsets(1, 2, device="meta")}, ValueError, "offs is on meta"),
        ({"b": zeros(4, 8), "offs": offsets()}, ValueError, "there are 0 groups"),
        ({"b": zeros(4, 8), "offs": offsets(*range(4097))}, ValueError, "from 1 to 4096"),
        ({"bias": zeros(8)}, ValueError, r"must be \(groups, N\), which is \(2, 8\)"),
        ({"bias": zeros(2, 8, dtype=BRAIN)}, TypeError, "bias has dtype"),
        ({"b": (zeros(2, 4, 8), zeros(2, 4, 8))}, ValueError, "without an epilogue"),
    ],
)
def test_wrong_input_is_refused_before_any_launch(changed, error, words):
    given = {"a": zeros(6, 4), "b": zeros(2, 4, 8), "offs": offsets(3, 6)} | changed
    with recording() as plans, pytest.raises(error, match=words):
        tt.grouped_mm(**given)
    assert not plans
