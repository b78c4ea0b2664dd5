"""Bad calls fail with an error that names the argument and its value, before any launch."""

import pytest
import torch

import triton_tiles as tt
from tests.support import recording
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.epilogues.ir.serialization import serialize

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

A, B, C, SQUARE = torch.ones(3, 4), torch.ones(4, 5), torch.ones(3, 5), torch.ones(5, 5)
scaled = tt.epilogue(lambda acc, scale: acc * scale)
summed = tt.epilogue(lambda acc: acc.sum(-1))
peak = tt.epilogue(lambda acc: acc.amax(-1))

CALLS = {
    r"a of shape \(3, 4\).*b of shape \(3, 5\)": lambda: tt.matmul(A, C),
    r"a of shape \(\)": lambda: tt.matmul(A[0, 0], B),
    r"batch axes.*\(2, 3, 4\).*\(3, 4, 5\)": lambda: tt.matmul(A.expand(2, 3, 4), B.expand(3, 4, 5)),
    "b has dtype torch.float16, but a has torch.float32": lambda: tt.matmul(A, B.half()),
    "a has dtype torch.complex64": lambda: tt.matmul(A.cfloat(), B.cfloat()),
    "a has dtype torch.int64": lambda: tt.matmul(A.long(), B.long()),
    "b is on meta": lambda: tt.matmul(A, B.to("meta")),
    "a must be a dense tensor, not torch.sparse_coo": lambda: tt.matmul(A.to_sparse(), B),
    "a must be a dense tensor, not nested": lambda: tt.matmul(torch.nested.nested_tensor([A, A[:2]]), B),
    "a must be a tensor, not ndarray": lambda: tt.matmul(A.numpy(), B),
    "b must be a tensor or a pair.*3": lambda: tt.matmul(A, (B, B, B)),
    r"in b have shapes \(4, 5\) and \(4, 2\)": lambda: tt.matmul(A, (B, B[:, :2]), epilogue=tt.epilogues.swiglu),
    "a pair of weights cannot be used without an epilogue": lambda: tt.matmul(A, (B, B)),
    "out_dtype has dtype torch.complex64": lambda: tt.matmul(A, B, out_dtype=torch.complex64),
    r"out has shape \(3, 4\)": lambda: tt.matmul(A, B, out=A.clone()),
    "out has dtype torch.float16": lambda: tt.matmul(A, B, out=C.half()),
    "out is on meta": lambda: tt.matmul(A, B, out=C.to("meta")),
    "out must be a tensor, not list": lambda: tt.matmul(A, B, out=[]),
    r"out overlaps itself.*\(0, 1\)": lambda: tt.matmul(A, B, out=C[0].expand(3, 5)),
    r"out overlaps an input of shape \(3, 4\)": lambda: tt.matmul(C[:, :4], B, out=C),
    r"out overlaps an input of shape \(5,\)": lambda: tt.addmm(C[0], A, B, out=C),
    r"out overlaps an input of shape \(5, 5\)": lambda: tt.matmul(SQUARE, SQUARE, out=SQUARE.t()),
    "first result, which must not be a reduction": lambda: tt.matmul(A, B, epilogue=summed, out=C),
    "out= is not differentiable": lambda: tt.matmul(A.clone().requires_grad_(), B, out=C),
    r"x has shape \(3, 4\) and weight \(4, 5\)": lambda: tt.linear(A, B),
    r"bias has shape \(4,\)": lambda: tt.linear(A, B.t(), A[0]),
    "bias has dtype torch.float64": lambda: tt.linear(A, B.t(), C[0].double()),
    r"2 weight\(s\) and 1 .*bias": lambda: tt.linear(A, (A, A), C[:, 0], epilogue=tt.epilogues.swiglu),
    r"c has shape \(3, 4\)": lambda: tt.addmm(A, A, B),
    "c has dtype torch.float16": lambda: tt.addmm(C.half(), A, B),
    r"must be matrices.*\(4,\)": lambda: tt.addmm(C, A[0], B),
    "alpha must be a real number, not complex": lambda: tt.addmm(C, A, B, alpha=1j),
    "decorated with @tt.epilogue, not builtin": lambda: tt.matmul(A, B, epilogue=torch.relu),
    "args cannot be used without an epilogue": lambda: tt.matmul(A, B, args=(2,)),
    "args must be a tuple, not Tensor": lambda: tt.matmul(A, B, epilogue=scaled, args=C),
    r"args\[0\] must be a tensor or a real number, not str": lambda: tt.matmul(A, B, epilogue=scaled, args=("2",)),
    r"args\[0\] is 18446744073709551616": lambda: tt.matmul(A, B, epilogue=scaled, args=(2**64,)),
    r"args\[0\] has shape \(2, 3, 5\)": lambda: tt.matmul(A, B, epilogue=scaled, args=(C.expand(2, 3, 5),)),
    r"args\[0\] is on meta": lambda: tt.matmul(A, B, epilogue=scaled, args=(C.to("meta"),)),
    r"1 accumulator\(s\) and 0 argument\(s\).*scale": lambda: tt.matmul(A, B, epilogue=scaled),
    r"amax over an empty axis of shape \(3, 0\)": lambda: tt.matmul(A, B[:, :0], epilogue=peak),
    "tt.epilogue takes a function, not 3": lambda: tt.epilogue(3),
}


@pytest.mark.parametrize("message", CALLS)
def test_refused_by_name_before_any_launch(message):
    with recording() as plans, pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        CALLS[message]()
    assert not plans


@pytest.mark.gpu
def test_operands_on_different_devices():
    with pytest.raises(ValueError, match="b is on cpu, but the first operand is on cuda"):
        tt.matmul(A.cuda(), B)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemm", [-3, 0], "version 3"),
        ("gemm", [7], r"\(7,\) do not describe"),
        ("gemm", [-2, 0, 0, 2, 1, 1, 1, 1, 1], "do not describe a product of these operands"),
        ("gemm", [-2, 0, 0, 1, 1, 1, 9, 0, 4], "not a matrix packed along axis 0"),
        ("packed_gemm", [-1, 0], "does not say how two operands are packed"),
    ],
)
def test_settings_that_the_op_cannot_read(name, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(torch.ops.triton_tiles, name)([A, B], [], serialize(identity(torch.float32, torch.float32)), settings)
