"""The product ops of earlier releases keep their gradients, with nothing imported but `triton_tiles.ops`."""

from tests.support import run_script


def test_old_ops_have_gradients():
    script = """
        import torch
        import triton_tiles.ops

        ops, bare = torch.ops.triton_tiles, "epilogue v1 6eac6ec2; input float32; result float32 0"
        x, offs = torch.ones(3, 16, requires_grad=True), torch.tensor([1, 3], dtype=torch.int32)
        packed, stack, bias = (torch.ones(shape, requires_grad=True) for shape in [(4, 5, 4), (2, 16, 5), (2, 5)])
        fp8, scales = torch.ones(2, 5, 16).to(torch.float8_e4m3fn), torch.full((2, 5, 1), 2.0)
        for y, inputs in [
            (ops.packed_gemm([x, packed], [], bare, [-1, 0, 0, 16]), (x, packed)),
            (ops.grouped_gemm([x, stack, offs, bias], [], bare, []), (x, stack, bias)),
            (ops.quantized_gemm([x, fp8, scales, offs, bias], [], bare, [0, 0, 1, 16, 16, 0]), (x, bias)),
        ]:
            print([found.unique().tolist() for found in (y[0], *torch.autograd.grad(y[0].sum(), inputs))])
    """
    assert run_script(script).splitlines() == [
        "[[16.0], [5.0], [3.0]]",
        "[[17.0], [5.0], [1.0, 2.0], [1.0, 2.0]]",
        "[[33.0], [10.0], [1.0, 2.0]]",
    ]
