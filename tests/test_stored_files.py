"""What users stored with a release opens whole, and gives the results that it gave. data/write_stored.py wrote it."""

import io
from pathlib import Path

import pytest
import torch

import triton_tiles as tt
import triton_tiles.ops

RELEASE = Path(__file__).parent / "data" / "9cffb4d"
RELEASED_OPS = {
    *("addmm", "addmm_out", "copy", "copy_out", "depthwise_conv", "linear", "matmul", "matmul_out", "gemm_backward"),
    *("gemm", "gemm_out", "packed_gemm", "packed_gemm_out", "pointwise", "pointwise_out", "depthwise_weight_gradient"),
    *("depthwise_forward", "depthwise_forward_out", "depthwise_input_gradient", "depthwise_input_gradient_out"),
}


def test_an_exported_program_of_every_op():
    program = torch.export.load(RELEASE / "program.pt2")
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    assert {target[1] for target in targets if target[0] == "triton_tiles"} == RELEASED_OPS
    inputs, expected = torch.load(RELEASE / "program_results.pt")
    torch.testing.assert_close(program.module()(*inputs), expected)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_pickled_converted_model(saved_again, device):
    stored = torch.load(RELEASE / "model.pt", weights_only=False)
    if saved_again:
        torch.save(stored, file := io.BytesIO())
        stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(stored["traced"](stored["x"]), stored["model"][:5](stored["x"]))
    model, x = stored["model"].to(device), stored["x"].to(device).requires_grad_()
    assert isinstance(model[4], tt.nn.Linear)
    y = model(x)
    found = y.detach().cpu(), torch.autograd.grad(y.sum(), x)[0].cpu()
    torch.testing.assert_close(found, (stored["y"], stored["gradient"]), rtol=1e-4, atol=1e-4)
