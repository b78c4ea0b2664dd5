"""Epilogues that work across groups of columns, against torch in fp64."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton

import triton_tiles as tt
from tests.support import (
    BOTH_KERNELS,
    DEVICE,
    HAS_GPU,
    as_tuple,
    assert_accurate,
    assert_matches,
    kernels_of,
    launching,
    planning_for,
    quarters,
    randn,
    recording,
    surrounded,
)
from triton_tiles.runtime.compiler import Variant, resources

BRAIN = torch.bfloat16


def in_heads(size, function):
    """The epilogue that applies `function` to (..., heads, size), and flattens its first result."""

    def epilogue(acc, *args):
        first, *others = as_tuple(function(acc.unflatten(-1, (-1, size)), *args))
        return first.flatten(-2), *others

    return tt.epilogue(epilogue)


def rotate_half(heads):
    low, high = heads.chunk(2, -1)
    return torch.cat([-high, low], -1)


def norm_and_rotate(heads, gain, cos, sin):
    heads = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + 1e-6) * gain
    return heads * cos + rotate_half(heads) * sin


def tables(*rows, size, dtype):
    angles = randn(*rows, 1, size)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def assert_fuses(epilogue, x, weight, *args, bias=None, roundings=4):
    """The contract: the function on an unrounded product, with the results in the types that we give them."""
    types = []

    def ours(x, weight, bias, *args):
        results = as_tuple(tt.linear(x, weight, bias, epilogue=epilogue, args=args))
        types[:] = [y.dtype for y in results]
        return results

    def reference(x, weight, bias, *args):
        wide = torch.promote_types(x.dtype, torch.float32)
        x_type = x.dtype
        x, weight, bias, *args = (
            y.to(wide) if torch.is_tensor(y) and y.is_floating_point() else y for y in (x, weight, bias, *args)
        )
        results = as_tuple(epilogue(F.linear(x, weight, bias), *args))
        return results if x_type == torch.float64 else [y.to(kind) for y, kind in zip(results, types, strict=True)]

    assert_matches(ours, reference, x, weight, bias, *args, roundings=roundings)


def operands(*rows, n, k=16, dtype=torch.float64):
    return randn(*rows, k, dtype=dtype, grad=True), (randn(n, k, dtype=dtype) / 4).requires_grad_()


@BOTH_KERNELS
@pytest.mark.parametrize("size", [16, 64, 128, 256])
def test_a_norm_and_a_rotation_run_in_the_products_kernel(size, dtype, kernel):
    x, weight = operands(2, 37, n=3 * size, dtype=dtype)
    args = (randn(size, dtype=dtype, grad=True), *tables(37, size=size, dtype=dtype))
    epilogue = in_heads(size, norm_and_rotate)
    with launching(kernel):
        assert_fuses(epilogue, x, weight, *args, bias=randn(3 * size, dtype=dtype, grad=True))
    with torch.no_grad(), recording() as plans:
        tt.linear(x, weight, epilogue=epilogue, args=args)
    assert len(kernels_of(plans)) == 1


def assigned(heads):
    result = heads.clone()
    result[..., :4] = heads[..., 4:8].sin()
    return result


WITHIN_HEADS = {
    "slices": lambda h: h[..., :4] * h[..., 4:8] - h[..., 15:],
    "strided slices": lambda h: torch.stack([h[..., 1::2], -h[..., ::2]], -1).flatten(-2),
    "unbind": lambda h: sum(part * index for index, part in enumerate(h.unflatten(-1, (4, 4)).unbind(-2))),
    "flip and roll": lambda h: h.flip(-1) * h.roll(3, -1),
    "a partial rotation": lambda h: torch.cat([rotate_half(h[..., :4]), h[..., 4:]], -1),
    "glu": lambda h: F.glu(h),
    "rms_norm": lambda h: F.rms_norm(h, (16,), eps=1e-5),
    "layer_norm": lambda h: F.layer_norm(h, (16,)),
    "softmax": lambda h: h.softmax(-1),
    "log_softmax": lambda h: h.log_softmax(-1),
    "var": lambda h: h / h.var(-1, keepdim=True),
    "normalize": lambda h: F.normalize(h, dim=-1),
    "a value for each group": lambda h: (h - h.amax(-1, keepdim=True), h.logsumexp(-1), h.mean(-1).square()),
    "the best of each group": lambda h: (h * 2, *h.max(-1)),
    "a sum over rows and groups": lambda h: (h.flip(-1), h.square().sum((0, 1))),
    "a sum over rows": lambda h: (h.flip(-1), h.square().sum((0, 2))),
    "an assignment": assigned,
}


@pytest.mark.parametrize("name", WITHIN_HEADS)
@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [pytest.param(BRAIN, "hopper_gemm", marks=pytest.mark.hopper), (torch.float64, "portable_gemm")],
)
def test_operations_within_a_group(name, dtype, kernel):
    with launching(kernel):
        assert_fuses(in_heads(16, WITHIN_HEADS[name]), *operands(21, n=48, dtype=dtype))


@pytest.mark.parametrize("spelling", ["view", "reshape", "shape"])
def test_other_ways_to_split_the_last_axis(spelling):
    def epilogue(acc):
        heads = {
            "view": lambda: acc.view(*acc.shape[:-1], -1, 8),
            "reshape": lambda: acc.reshape(-1, 3, 8),
            "shape": lambda: acc.view(acc.size(0), acc.size(1), acc.size(2) // 8, 8),
        }[spelling]()
        return heads.softmax(-1).reshape(acc.shape)

    assert_fuses(tt.epilogue(epilogue), *operands(2, 5, n=24))


@pytest.mark.parametrize(("size", "heads"), [(80, 2), (96, 3), (4096, 1)])
@pytest.mark.parametrize("dtype", [pytest.param(BRAIN, marks=pytest.mark.gpu), torch.float64])
def test_other_sizes_take_a_second_kernel_and_explain_says_so(size, heads, dtype):
    x, weight = operands(5, n=heads * size, dtype=dtype)
    args = (randn(size, dtype=dtype, grad=True), *tables(5, size=size, dtype=dtype))
    epilogue = in_heads(size, norm_and_rotate)
    assert_fuses(epilogue, x, weight, *args, roundings=8)
    explanation = str(tt.explain(tt.linear, x.detach(), weight.detach(), epilogue=epilogue, args=args))
    assert f"second kernel: its groups have {size} columns" in " ".join(explanation.split())


@pytest.mark.parametrize("function", [lambda y: y.softmax(-1), lambda y: F.layer_norm(y, y.shape[-1:]), F.glu])
def test_a_whole_row_is_a_group(function):
    assert_fuses(tt.epilogue(function), *operands(7, n=40))


@pytest.mark.parametrize(
    "function",
    [
        lambda y, arg: y[..., :4],
        lambda y, arg: y.chunk(2, -1),
        lambda y, arg: y.reshape(-1),
        lambda y, arg: y.reshape(-1, 2),
        lambda y, arg: y * arg.unsqueeze(-1),
        lambda y, arg: y.squeeze(-1) / y.shape[-1] + torch.arange(6, device=y.device),
    ],
)
def test_slices_and_reshapes_of_a_square_result(function):
    assert_fuses(tt.epilogue(function), *operands(6, n=6), randn(6, dtype=torch.float64, grad=True))


def test_a_reduction_across_groups_of_runs_that_are_shorter_than_a_group():
    pairs = tt.epilogue(lambda y: y.unflatten(-1, (-1, 4)).softmax(-1).reshape(-1, 2).square().sum(0))
    assert_fuses(pairs, *operands(5, n=16), roundings=8)


def test_a_pair_of_weights_has_groups():
    x, weight = operands(9, n=64)
    epilogue = tt.epilogue(lambda gate, up: gate.unflatten(-1, (-1, 8)).softmax(-1).flatten(-2) * up)
    assert_matches(
        lambda x, w: tt.linear(x, w.chunk(2), epilogue=epilogue),
        lambda x, w: epilogue(*F.linear(x, w).chunk(2, -1)),
        x,
        weight,
    )


@pytest.mark.parametrize("size", [32, 96])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2], surrounded])
def test_a_copy_has_groups(size, view):
    x = view(randn(6, 6, 2 * size, dtype=torch.float64)).detach().requires_grad_()
    args = (randn(size, dtype=torch.float64, grad=True), *tables(x.shape[1], size=size, dtype=torch.float64))
    epilogue = in_heads(size, norm_and_rotate)
    assert_matches(lambda x, *args: tt.copy(x, epilogue=epilogue, args=args), epilogue, x, *args)


@pytest.mark.parametrize("rows", [0, 1])
def test_few_rows(rows):
    args = (randn(8, dtype=torch.float64, grad=True), *tables(rows, size=8, dtype=torch.float64))
    assert_fuses(in_heads(8, norm_and_rotate), *operands(rows, n=16), *args)


def test_nan_round_the_tensors_stays_out_and_out_keeps_its_neighbours():
    x, weight = (surrounded(y) for y in operands(19, n=48, dtype=BRAIN))
    args = [surrounded(y) for y in (randn(16, dtype=BRAIN), *tables(19, size=16, dtype=BRAIN))]
    epilogue, out = in_heads(16, norm_and_rotate), surrounded(torch.zeros(19, 48, dtype=BRAIN, device=DEVICE))
    tt.matmul(x, weight.t(), epilogue=epilogue, args=args, out=out)
    assert_accurate(out, *epilogue(F.linear(x.double(), weight.double()), *(y.double() for y in args)), roundings=2)
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


def test_a_second_derivative():
    epilogue = in_heads(4, lambda h: h.softmax(-1) * h.flip(-1))
    found = []
    for function in (lambda x, w: tt.linear(x, w, epilogue=epilogue), lambda x, w: epilogue(F.linear(x, w))[0]):
        torch.manual_seed(0)
        x, weight = operands(3, n=8)
        (gradient,) = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), (x, weight)))
    torch.testing.assert_close(*found)


def test_the_interleaved_rotation_is_a_complex_product():
    x, weight = operands(11, n=64)
    angles = randn(11, 1, 16, dtype=torch.float64)
    cos, sin = (y.repeat_interleave(2, -1) for y in (angles.cos(), angles.sin()))

    def reference(x, weight):
        pairs = torch.view_as_complex(F.linear(x, weight).view(11, 2, 16, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).view(11, 64)

    epilogue = tt.epilogues.rotary_interleaved
    assert_matches(lambda *inputs: tt.linear(*inputs, epilogue=epilogue, args=(cos, sin)), reference, x, weight)


@BOTH_KERNELS
def test_the_rotation_of_halves_is_llamas(dtype, kernel):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x, weight = operands(2, 11, n=128, dtype=dtype)
    cos, sin = tables(1, 11, size=64, dtype=dtype)

    def reference(x, weight):
        heads = F.linear(x, weight).view(2, 11, 2, 64)
        return llama.apply_rotary_pos_emb(heads, heads, cos[:, :, 0], sin[:, :, 0], unsqueeze_dim=2)[0].flatten(2)

    with launching(kernel):
        assert_matches(lambda *xs: tt.linear(*xs, epilogue=tt.epilogues.rotary, args=(cos, sin)), reference, x, weight)


@pytest.mark.parametrize("columns", [256, 200])
def test_block_fp8(columns):
    x, weight = quarters(9, 16, dtype=BRAIN), quarters(columns, 16, dtype=BRAIN)
    x[3] = 0
    weight[130, 0] = math.nan
    y, scale = tt.linear(x, weight, epilogue=tt.epilogues.block_fp8)
    assert (y.dtype, y.shape, scale.dtype, scale.shape) == (torch.float8_e4m3fn, (9, columns), torch.float32, (9, 2))
    exact = F.linear(x.double(), weight.double())[:, :128]
    assert scale[:, 1].isnan().all()
    assert scale[3, 0] == 1
    others = torch.arange(9, device=DEVICE) != 3
    torch.testing.assert_close(scale[others, 0].double(), exact[others].abs().amax(-1) / 448, rtol=1e-6, atol=0)
    torch.testing.assert_close(y[:, :128].double() * scale[:, :1], exact, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("columns", [256, 200])
def test_block_fp8_scales_the_last_block_by_its_own_columns(columns):
    x = randn(5, columns)
    y, scale = tt.copy(x, epilogue=tt.epilogues.block_fp8)
    torch.testing.assert_close(scale[:, 1], x[:, 128:].abs().amax(-1) / 448)
    torch.testing.assert_close(y[:, 128:].float() * scale[:, 1:], x[:, 128:], rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("columns", [256, 200])
def test_block_fp8_passes_a_gradient_through_its_rounding(columns):
    x, weight = operands(5, n=columns)
    y, scale = tt.linear(x, weight, epilogue=tt.epilogues.block_fp8)
    seed = quarters(5, columns, dtype=torch.float64).to(y.dtype)
    exact = F.linear(x, weight) / scale.detach().repeat_interleave(128, -1)[:, :columns]
    found, expected = torch.autograd.grad(y, (x, weight), seed), torch.autograd.grad(exact, (x, weight), seed.double())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)  # the scale was rounded to fp32


def test_queries_keys_and_values_from_one_product():
    @tt.epilogue
    def epilogue(acc, cos, sin):
        queries, keys, values = acc.split([32, 16, 16], -1)
        return tt.epilogues.rotary(queries, cos, sin), tt.epilogues.rotary(keys, cos, sin), values

    assert_fuses(epilogue, *operands(2, 3, n=64), *tables(3, size=8, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(4, 8), (4, 1), (4, 4, 1), (4, 1, 8)])
def test_an_argument_broadcasts_where_it_is_used_though_tokens_and_heads_are_as_many(shape):
    argument = randn(*shape, dtype=torch.float64, grad=True)
    assert_fuses(in_heads(8, lambda heads, x: heads * x), *operands(4, 4, n=32), argument)


def test_groups_of_the_bias_where_the_product_is_empty():
    bias = randn(16, dtype=torch.float64, grad=True)
    assert_fuses(in_heads(4, lambda heads: heads.softmax(-1)), *operands(3, n=16, k=0), bias=bias)


def test_none_is_an_argument():
    epilogue = tt.epilogue(lambda acc, gain, shift: acc * (2 if gain is None else gain) + shift)
    assert_fuses(epilogue, *operands(5, n=8), None, randn(8, dtype=torch.float64, grad=True))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y, torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)),
        lambda y: y.logsumexp(-1) - y.amax(-1),
        lambda y: y.sum(0).sqrt().nan_to_num().sum(),
        lambda y: y.var(-1),
    ],
)
def test_arithmetic_on_a_reduced_value(function):
    x, weight = (y.detach().abs().requires_grad_() for y in operands(9, n=300))
    assert_fuses(tt.epilogue(function), x, weight)


@pytest.mark.triton_version
@pytest.mark.skipif(HAS_GPU, reason="the other tests run these kernels")
@pytest.mark.parametrize(("size", "most_bytes"), [(64, 0), (128, 0 if triton.__version__ < "3.7" else 96), (256, 1024)])
def test_heads_spill_no_more_on_hopper_than_the_manual_says(size, most_bytes):
    x, weight = torch.empty(4096, 1024, dtype=BRAIN), torch.empty(2048, 1024, dtype=BRAIN)
    args = (torch.empty(size, dtype=BRAIN), *tables(4096, size=size, dtype=BRAIN))
    with planning_for("sm_90") as plans:
        tt.linear(x, weight, epilogue=in_heads(size, norm_and_rotate), args=args)
    assert kernels_of(plans) == ["hopper_gemm"]
    assert resources(Variant.of(plans[0].launches[0]).compile("sm_90")).spilled_bytes <= most_bytes
