"""`precision="fp8"` on `linear` and `grouped_mm`: each product against its dequantised operands in fp64."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.ops.fp8 import reference
from tests.support import DEVICE, HAS_GPU, kernels_of, planning_for, randn
from triton_tiles.ops.fp8 import recipe
from triton_tiles.runtime.device import TARGETS

linear, grouped_mm = partial(tt.linear, precision="fp8"), partial(tt.grouped_mm, precision="fp8")
# Hopper's tensor cores add the fp8 products of a block in 14 bits. A product that is left in 16 bits is off by 0.03.
TOLERANCE = 1e-3 if HAS_GPU else 1e-5


def assert_same_products(ours, theirs, *inputs, tolerance=TOLERANCE):
    """In the result and each gradient, relative to each row's norm, so that a small row counts as a large one does."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    found, exact = ours(*inputs), theirs(*wide)
    seed = randn(*found.shape).to(found.dtype)
    runs = [
        (y, *torch.autograd.grad(y, [x for x in given if x.requires_grad], seed.to(y.dtype)))
        for y, given in ((found, inputs), (exact, wide))
    ]
    for index, (mine, truth) in enumerate(zip(*runs, strict=True)):
        assert (mine.shape, mine.dtype) == (truth.shape, inputs[0].dtype)
        error, allowed = (mine - truth).norm(dim=-1), max(tolerance, torch.finfo(mine.dtype).eps) * truth.norm(dim=-1)
        assert (error <= allowed).all(), f"tensor {index} is off by {(error / truth.norm(dim=-1)).nan_to_num().max()}"


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype"),
    [
        ((1,), 128, 16, torch.float32),
        ((2, 67), 136, 150, torch.bfloat16),
        ((5,), 33, 7, torch.float16),
        pytest.param((3, 1111), 1024, 1152, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_all_three_products_of_a_layer(tokens, inputs, outputs, dtype):
    x, weight = randn(*tokens, inputs, dtype=dtype, grad=True), randn(outputs, inputs, dtype=dtype, grad=True)
    assert_same_products(linear, reference.linear, x, weight, randn(outputs, dtype=dtype, grad=True))


def test_zero_tiny_and_outlying_values_keep_their_own_scales():
    x, weight = randn(6, 256), randn(16, 256)
    x[0], x[1], x[2, :128], x[3, 7], weight[:, 128:] = 0, 1e-12 * x[1], 0, 1e12, 1e-4 * weight[:, 128:]
    assert_same_products(linear, reference.linear, x.requires_grad_(), weight.requires_grad_())
    assert not linear(torch.full_like(x, 1e-44), torch.zeros_like(weight)).any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row(value):
    x = randn(3, 128)
    x[1, 5] = value
    assert linear(x, randn(16, 128)).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("tokens", "inputs"), [(0, 32), (3, 0)])
def test_empty_operands(tokens, inputs):
    x, weight = randn(tokens, inputs, grad=True), randn(16, inputs, grad=True)
    y = linear(x, weight)
    assert y.shape == (tokens, 16)
    assert not any(z.any() for z in (y, *torch.autograd.grad(y.sum(), (x, weight))))


def test_a_pair_with_an_epilogue():
    def ours(x, gate, up):
        return linear(x, (gate, up), epilogue=tt.epilogues.swiglu)

    def theirs(x, gate, up):
        return F.silu(reference.linear(x, gate)) * reference.linear(x, up)

    operands = [(randn(*shape) / 4).requires_grad_() for shape in ((9, 128), (32, 128), (32, 128))]
    assert_same_products(ours, theirs, *operands, tolerance=0.02 if HAS_GPU else 1e-4)  # a rounding may tip


def test_a_published_weight_is_not_rounded_again():
    weight = tt.quantize(randn(144, 256), "fp8", (128, 128))
    exact = weight.dequantize().double()
    theirs = partial(reference.linear, weight=exact, is_rounded=True)
    assert_same_products(partial(linear, weight=weight), theirs, randn(5, 256, dtype=torch.bfloat16, grad=True))


@pytest.mark.parametrize("ends", [(3, 3, 140), pytest.param((700, 701, 701, 1980), marks=pytest.mark.gpu)])
def test_no_block_of_tokens_lies_across_two_groups(ends):
    offs = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    a, b = randn(ends[-1] + 2, 32), randn(len(ends), 16, 32, grad=True)
    a[: ends[0]] *= 1e-8  # which the next group's scale would flush to zero

    def run(function, a, b, bias):
        return function(a, b.mT, offs=offs, bias=bias)

    operands = a.requires_grad_(), b, randn(len(ends), 16, grad=True)
    assert_same_products(partial(run, grouped_mm), partial(run, reference.grouped_mm), *operands)


def test_under_autocast_gradients_have_the_parameters_type():
    x, weight = randn(4, 128, grad=True), randn(16, 128, grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = linear(x, weight)
    assert torch.equal(y, linear(x.bfloat16(), weight.bfloat16()))
    assert [z.dtype for z in torch.autograd.grad(y.sum(), (x, weight))] == [torch.float32] * 2


def test_compiled():
    compiled = torch.compile(
        lambda x, weight: linear(x, weight), fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager"
    )
    assert_same_products(compiled, reference.linear, randn(2, 3, 128, grad=True), randn(16, 128, grad=True))


def test_on_hopper_every_product_runs_on_fp8_tensor_cores():
    x, weights = torch.empty(2, 300, 256, dtype=torch.bfloat16), torch.empty(2, 384, 256, dtype=torch.bfloat16)
    x, weights, offs = x.requires_grad_(), weights.requires_grad_(), torch.zeros(2, dtype=torch.int32)
    with planning_for("sm_90") as plans:
        for y in (linear(x, weights[0]), grouped_mm(x[0], weights.mT, offs=offs)):
            torch.autograd.grad(y, (x, weights), torch.empty_like(y))
    products = [launch.name for plan in plans for launch in plan.launches if "gemm" in launch.name]
    assert [name.startswith("sm90_gemm") and "blockscaled" in name for name in products] == [True] * 6, products
    assert "dequantize" not in kernels_of(plans)


def test_wrong_input():
    x, weight = randn(4, 128), randn(16, 128)
    with pytest.raises(ValueError, match="precision is 'fp4'; it must be 'fp8' or None"):
        tt.linear(x, weight, precision="fp4")
    with pytest.raises(TypeError, match=r"float16, bfloat16 or float32, not torch\.float64"):
        linear(x.double(), weight.double())
    with pytest.raises(ValueError, match="leave out scale_a"):
        linear(x, weight, scale_a=2.0)
    with pytest.raises(ValueError, match=r"it must be \(N, K\)"):
        linear(x, weight[0])
    with pytest.raises(ValueError, match="must be fp8 in blocks of 128 by 128"):
        linear(x, tt.quantize(weight, "int4", (1, 128)))
    with pytest.raises(ValueError, match="with offs to cut the rows"):
        grouped_mm(x[None], weight.T[None])


def test_a_card_without_fp8_is_refused():
    with (
        mock.patch.object(recipe, "describe_device", return_value=TARGETS["sm_80"]),
        pytest.raises(TypeError, match=r"needs sm_89 .* is sm_80"),
    ):
        recipe.check_card(torch.device("cuda"))
    with planning_for("sm_80"), pytest.raises(TypeError, match="needs sm_89"):
        linear(torch.empty(4, 128), torch.empty(16, 128))
