"""The product op on sums of terms whose operands are gathered, quantised or ragged. The values are exact."""

import pytest
import torch

import triton_tiles as tt
from tests.ops.grouped.reference import grouped_mm, offsets
from tests.support import DEVICE, assert_matches, kernels_of, planning_for, quarters
from triton_tiles.epilogues.ir.composition import identity, preceded_by
from triton_tiles.epilogues.ir.program import Output, Program
from triton_tiles.ops.product.op import call_of, contract, gemm
from triton_tiles.plans.product.spec import FORMATS, GemmSpec, Groups, Operand, Packing, Storage, Term

BRAIN, FLOAT = torch.bfloat16, torch.float32
BOTH = Program((FLOAT,) * 2, (), (Output(0, FLOAT), Output(1, FLOAT)))


def term(a, *bs):
    return Term(Operand.of(a), tuple(None if b is None else Operand.of(b) for b in bs))


def bare(*terms, groups=None):
    return call_of(GemmSpec(terms, groups), [], BOTH if len(terms[0].bs) == 2 else identity(FLOAT, FLOAT))


def dispatched(call):
    return gemm.op(*call.serialized())


def halves(*shape, **options):
    """Sums of their products are exact even in bf16, to which a sum's smaller terms may be rounded."""
    return (quarters(*shape, dtype=BRAIN, **options) * 2).round() / 2


def fp8_weight(*shape, block_rows=1, device=DEVICE):
    """As the right operand, and its value."""
    *batch, n, k = shape
    data = halves(*shape, device=device).to(torch.float8_e4m3fn)
    scales = torch.full((*batch, -(-n // block_rows), -(-k // 128)), 2.0, device=device)
    return Operand(data, Storage(FORMATS["fp8"], block_rows, 128, k, 0), (scales,)).mT, 2 * data.double().mT


def test_a_pair_of_sums_with_gradients():
    def ours(x, gate, up, narrow, adapter):
        return dispatched(bare(term(x, gate, up), term(narrow, None, adapter)))

    shapes = (2, 5, 12), (12, 9), (12, 9), (2, 5, 3), (3, 9)
    inputs = [quarters(*shape, grad=True) for shape in shapes]
    assert_matches(ours, lambda x, gate, up, narrow, adapter: (x @ gate, x @ up + narrow @ adapter), *inputs)


def test_a_ragged_sum_with_a_bias_and_gradients():
    offs = offsets(3, 3, 8)

    def ours(x, w, narrow, adapter, bias):
        return dispatched(bare(term(x, w), term(narrow, adapter), groups=Groups(offs, [bias])))

    def torchs(x, w, narrow, adapter, bias):
        return grouped_mm(x, w, offs, bias) + grouped_mm(narrow, adapter, offs)

    shapes = (10, 12), (3, 12, 9), (10, 2), (3, 2, 9), (3, 9)
    assert_matches(ours, torchs, *(quarters(*shape, grad=True) for shape in shapes))


def test_vmap_over_one_term_of_a_sum():
    x, w, narrow, adapter = quarters(5, 12), quarters(12, 9), quarters(2, 5, 3), quarters(3, 9)
    found = torch.vmap(lambda each: dispatched(bare(term(x, w), term(each, adapter)))[0])(narrow)
    assert torch.equal(found, x @ w + narrow @ adapter)


@pytest.mark.parametrize("rows", [5, 130])
def test_a_sum_with_a_pair_that_is_not_quantised_alike(rows):
    (gate, exact_gate), (up, exact_up) = fp8_weight(16, 32), fp8_weight(16, 32, block_rows=8)
    x, narrow, adapter = halves(rows, 32), halves(rows, 8), halves(8, 16)
    found = dispatched(bare(term(x, gate, up), term(narrow, adapter, None)))
    assert torch.equal(found[0].double(), x.double() @ exact_gate + narrow.double() @ adapter.double())
    assert torch.equal(found[1].double(), x.double() @ exact_up)


def test_gathered_rows_by_quantised_experts_with_an_argument_for_each_group():
    x, tokens, offs = halves(4, 32), offsets(3, 0, 0, 2, 1, 3, 2), offsets(2, 2, 7)
    (weight, exact), shift = fp8_weight(3, 16, 32), quarters(3, 1, 16)
    spec = GemmSpec((term(Operand(x, rows=tokens), weight),), Groups(offs, skips_rest=True))
    (found,) = gemm.run(call_of(spec, [shift], preceded_by(identity(FLOAT, FLOAT), "add", 1)))
    assert torch.equal(found.double(), grouped_mm(x.double()[tokens], exact, offs, shift[:, 0].double()))


@pytest.mark.parametrize("is_column_major", [False, True])
def test_a_weights_gradient_from_gathered_rows(is_column_major):
    x, gradient, tokens, offs = halves(4, 16), halves(7, 8), offsets(3, 0, 0, 2, 1, 3, 2), offsets(2, 2, 7)
    like = torch.empty(3, 8, 16, device=DEVICE).mT if is_column_major else torch.empty(3, 16, 8, device=DEVICE)
    contract(Operand(x, rows=tokens).mT, gradient, like, None, None, Groups(offs))
    assert torch.equal(like, grouped_mm(x[tokens].float().mT, gradient.float(), offs))


def test_an_out_that_stacks_two_results():
    x, gate, up, joined = quarters(5, 12), quarters(12, 8), quarters(12, 8), quarters(5, 16)
    gemm.run(bare(term(x, gate, up)), joined.view(5, 2, 8).permute(1, 0, 2))
    assert torch.equal(joined, torch.cat([x @ gate, x @ up], 1))


def test_an_adapter_leaves_a_block_scaled_product_on_the_fp8_tensor_cores():
    x, (weight, _) = fp8_weight(256, 256, device="cpu")[0].mT, fp8_weight(128, 256, block_rows=128, device="cpu")
    with planning_for("sm_90") as plans:
        dispatched(bare(term(x, weight), term(halves(256, 16, device="cpu"), halves(16, 128, device="cpu"))))
    assert kernels_of(plans) == ["transpose", "hopper_gemm"]  # of the adapter, whose K is strided
    assert "chained_blockscaled" in plans[0].launches[1].name


def test_a_groups_bias_gets_its_gradient_unrounded_beside_an_fp8_input():
    x, w = (tt.quantize(halves(*shape), "fp8", (1, 128)) for shape in ((2, 128), (1, 8, 128)))
    bias, seed = halves(1, 8).requires_grad_(), torch.full((2, 8), 1 + 2**-6, dtype=BRAIN, device=DEVICE)
    tt.grouped_mm(x, w.mT, offs=offsets(2), bias=bias).backward(seed)
    assert torch.equal(bias.grad, 2 * seed[:1])


A, B, STACK, ROWS = torch.ones(3, 4), torch.ones(4, 5), torch.ones(2, 4, 5), torch.zeros(3, dtype=torch.int32)
GROUPS = Groups(ROWS[:2])
REFUSED = {
    "must agree in their shapes": lambda: bare(term(A, B), term(A[:2], B)),
    "first a `b` for each": lambda: bare(term(A, B, None), term(A, B, B)),
    "along the ragged M or K": lambda: bare(term(Operand(A, rows=ROWS), B)),
    "rows has dtype torch.int64": lambda: bare(term(Operand(A, rows=ROWS.long()), STACK), groups=GROUPS),
    "from a matrix that has rows": lambda: bare(term(Operand(A[:0], rows=ROWS), STACK), groups=GROUPS),
    "no packed operand": lambda: bare(term(Operand(A[None], packing=Packing(1, 4)), STACK), groups=GROUPS),
    "a bias must be an argument": lambda: bare(term(A, B), groups=GROUPS._replace(biases=[STACK[:, 0]])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_sum_that_cannot_be_planned_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        dispatched(REFUSED[message]())
