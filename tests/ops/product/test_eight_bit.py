"""fp8 and int8 operands, and scales."""

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import DEVICE, assert_accurate, assert_matches, kernels_of, launching, planning_for, quarters, randn
from triton_tiles.runtime.compiler import Variant, resources

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# With an odd K, rows are unaligned, and so small a product is not worth copying them.
BOTH_KERNELS = pytest.mark.parametrize(("k", "kernel"), [(144, "hopper_gemm"), (77, "portable_gemm")])


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE)


@BOTH_KERNELS
def test_int8_is_exact(k, kernel):
    x, w = int8(70, k), int8(44, k)
    with launching(kernel):
        found = tt.linear(x, w)
    assert_accurate(found, None, (x.double() @ w.double().t()).int())


def test_int8_is_exact_beyond_fp32():
    x = torch.full((3, 2064), 127, dtype=torch.int8, device=DEVICE)
    x[:, 0] = 2
    expected = 2063 * 127**2 + 4
    assert int(torch.tensor(expected, dtype=torch.float32)) != expected
    assert tt.linear(x, x, epilogue=tt.epilogues.relu).unique().tolist() == [expected]


@BOTH_KERNELS
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (torch.int8, torch.int8)], ids=str)
def test_scales_then_bias_then_epilogue(dtypes, k, kernel):
    x, w = ((quarters(rows, k) * 4).to(dtype) for rows, dtype in zip((70, 40), dtypes, strict=True))
    scale_a, scale_b, bias = randn(70, 1) / 8, randn(40) / 8, randn(40, dtype=torch.bfloat16)
    with launching(kernel):
        found = tt.linear(x, w, bias, epilogue=tt.epilogues.gelu, scale_a=scale_a, scale_b=scale_b)
    assert found.dtype == torch.bfloat16
    assert_accurate(found, F.gelu(x.double() @ w.double().t() * scale_a * scale_b + bias))


def test_a_gated_pair_has_a_scale_for_each_weight():
    x, gate, up = (quarters(rows, 48).to(E4M3) for rows in (20, 24, 24))
    for scale_a in (0.5, 0.25):  # the second call comes from the launch cache
        scale_up = quarters(24) + 3
        found = tt.linear(x, (gate, up), epilogue=tt.epilogues.swiglu, scale_a=scale_a, scale_b=(2.0, scale_up))
        sums = [x.double() @ w.double().t() * scale_a for w in (gate, up)]
        assert_accurate(found, F.silu(sums[0] * 2) * sums[1] * scale_up)


def test_scales_and_bias_have_gradients():
    x, w = quarters(9, 32).to(E4M3), quarters(16, 32).to(E4M3)

    def ours(scale_a, scale_b, bias):
        return tt.linear(x, w, bias, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float32)

    def reference(scale_a, scale_b, bias):
        return x.to(bias.dtype) @ w.to(bias.dtype).t() * scale_a * scale_b + bias

    assert_matches(ours, reference, randn(9, 1, grad=True), randn(16, grad=True), randn(16, grad=True), roundings=4)


def test_scales_compile():
    x, w, scale = quarters(9, 32).to(E4M3), quarters(32, 16).to(E4M3), randn(16)
    product = torch.compile(lambda: tt.matmul(x, w, scale_a=0.5, scale_b=scale), backend="aot_eager", fullgraph=True)
    assert_accurate(product(), x.double() @ w.double() * 0.5 * scale)


@pytest.mark.hopper
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_fp8_accumulates_accurately_unless_asked(out_dtype):
    # Positive terms, so that the sum outgrows them and a short accumulator drops their low bits.
    x, w = (torch.rand(2048, 16384, device=DEVICE).to(E4M3) for _ in range(2))
    one, exact = torch.ones((), device=DEVICE), x.double() @ w.double().t()
    found = tt.linear(x, w, out_dtype=out_dtype)
    assert_accurate(found, exact, torch._scaled_mm(x, w.t(), one, one, out_dtype=out_dtype))
    fast = tt.linear(x, w, out_dtype=out_dtype, fast_accum=True)
    assert 2 * (found - exact).abs().max() < (fast - exact).abs().max() < 0.3 * exact.max()


@pytest.mark.hopper
def test_operands_across_k_are_copied_for_the_hopper_kernel():
    a, b = int8(1000, 520).t(), int8(1000, 777)
    with launching("hopper_gemm"):
        assert_accurate(tt.matmul(a, b), None, (a.double() @ b.double()).int())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tt.linear(x, x, randn(8)), ValueError, "a bias on torch.float8_e4m3fn operands needs scale"),
        (lambda x: tt.linear(x, x, scale_a=randn(8)), ValueError, r"scale_a has shape \(8,\)"),
        (lambda x: tt.linear(x, x, scale_b=randn(8, 1)), ValueError, r"scale_b has shape \(8, 1\)"),
        (lambda x: tt.linear(x, x, scale_b="2"), TypeError, "scale_b must be a tensor or a real number"),
        (lambda x: tt.linear(x, (x, x), epilogue=tt.epilogues.swiglu, scale_b=2), ValueError, "each weight needs"),
        (lambda x: tt.linear(x, x.to(torch.int8)), TypeError, "weight has dtype torch.int8"),
        (lambda x: tt.linear(x.requires_grad_(), x), ValueError, "have no gradient"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(quarters(8, 16).to(E4M3))


def test_fp8_is_refused_where_the_card_lacks_it():
    x = torch.empty(32, 32, dtype=E4M3)
    with planning_for("sm_80"), pytest.raises(TypeError, match="needs sm_89"):
        tt.linear(x, x)


@pytest.mark.triton_version
@pytest.mark.parametrize(
    ("arch", "dtype", "kernel"),
    [
        ("sm_90", E4M3, "hopper_gemm"),
        ("sm_90", torch.int8, "hopper_gemm"),
        ("sm_100", E4M3, "portable_gemm"),
        ("sm_80", torch.int8, "portable_gemm"),
        ("gfx942", torch.int8, "portable_gemm"),
    ],
    ids=str,
)
def test_compiles_without_spills(arch, dtype, kernel):
    x = torch.empty(4096, 4096, dtype=dtype)
    with planning_for(arch) as plans:
        tt.linear(x, x, scale_a=2.0)
    assert kernels_of(plans) == [kernel]
    assert resources(Variant.of(plans[0].launches[0]).compile(arch)).spilled_bytes == 0


def test_a_floating_result_of_unscaled_int8_is_not_truncated_unasked():
    x, w, dequantise = int8(5, 16), int8(6, 16), tt.epilogue(lambda acc, step: acc * step)
    with pytest.raises(TypeError, match=r"result 0 is floating.*pass out_dtype"):
        tt.linear(x, w, epilogue=dequantise, args=(2**-20,))
    found = tt.linear(x, w, epilogue=dequantise, args=(2**-20,), out_dtype=torch.float32)
    assert torch.equal(found.double(), x.double() @ w.double().t() * 2**-20)


def test_scales_with_a_vector_operand():
    matrices, vector, scale = quarters(2, 5, 8), quarters(8), quarters(2, 5)
    expected = matrices @ vector * scale
    assert torch.equal(tt.matmul(matrices, vector, scale_a=scale), expected)
    assert torch.equal(tt.matmul(vector, matrices.mT, scale_b=scale), expected)
    with pytest.raises(ValueError, match=r"scale_b has shape \(5,\)"):
        tt.matmul(matrices, vector, scale_b=scale[0])
