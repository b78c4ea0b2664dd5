"""Heads that are no power of two, and tables narrower than a head, in the Hopper kernel's own store stage."""

import pytest
import torch

import triton_tiles as tt
from tests.support import DEVICE, configured, kernels_of, laid_out, planning_for, quarters, recording, surrounded
from triton_tiles.plans.column_groups.padding import tile_columns
from triton_tiles.runtime.compiler import Variant, resources

ROWS, DEPTH = 1400, 136  # with 12 tiles across, they fill one wave and end inside a tile


@tt.epilogue
def rotated(acc, cos, sin):
    heads = acc.unflatten(-1, (-1, cos.shape[-1]))
    low, high = heads.chunk(2, -1)
    return (heads * cos + torch.cat([-high, low], -1) * sin).flatten(-2)


@tt.epilogue
def rotated_by_halves(acc, cos, sin):
    """With a reduction over each head, and the accumulator as a second result."""
    heads = acc.unflatten(-1, (-1, 2 * cos.shape[-1]))
    low, high = (heads - heads.amax(-1, keepdim=True)).chunk(2, -1)
    return torch.cat([low * cos + high * sin, high * cos - low * sin], -1).flatten(-2), acc.to(torch.bfloat16)


def operands(epilogue, size, rows=ROWS, device=DEVICE):
    columns, table = 12 * tile_columns(size) - size, size if epilogue is rotated else size // 2
    shapes = [(rows, DEPTH), (columns, DEPTH), (columns,), (rows, 1, table), (rows, 1, table)]
    return [quarters(*shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def check(epilogue, size, layout="n"):
    x, weight, bias, *tables = operands(epilogue, size)
    with configured(None), recording() as plans:
        found = tt.linear(x, laid_out(layout, weight), bias, epilogue=epilogue, args=tuple(map(surrounded, tables)))
    assert kernels_of(plans)[-1] == "hopper_gemm"
    exact = epilogue(x.double() @ weight.double().T + bias, *tables)
    exact = exact.bfloat16() if epilogue is rotated else tuple(each.bfloat16() for each in exact)
    torch.testing.assert_close(found, exact, rtol=0, atol=0)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("epilogue", "size", "layout"),
    [
        (rotated, 96, "n"),
        (rotated, 80, "t"),
        (rotated, 48, "n"),
        (rotated, 256, "n"),
        (rotated_by_halves, 96, "t"),
        (rotated_by_halves, 192, "n"),
        (rotated_by_halves, 128, "n"),
    ],
)
def test_values(epilogue, size, layout):
    check(epilogue, size, layout)


def plan(arch, size, rows=ROWS):
    x, weight, _, *tables = operands(rotated, size, rows, "cpu")
    with planning_for(arch) as plans:
        tt.linear(x, weight, epilogue=rotated, args=tuple(tables))
    return plans


@pytest.mark.parametrize(
    ("arch", "size", "rows", "kernels"),
    [("sm_90", 96, ROWS, 1), ("sm_90", 96, 300, 2), ("sm_90", 72, ROWS, 2), ("sm_80", 96, ROWS, 2)],
)
def test_a_second_kernel_remains_where_such_tiles_do_not_suit(arch, size, rows, kernels):
    assert len(kernels_of(plan(arch, size, rows))) == kernels


@pytest.mark.triton_version
def test_the_compiler_knows_where_each_column_goes():
    """Selections at run time would also spill."""
    ((launch,),) = (each.launches for each in plan("sm_90", 96))
    kernel = Variant.of(launch).compile("sm_90")
    assert "FSEL" not in kernel.asm["sass"]
    assert resources(kernel).spilled_bytes == 0


class Heads(torch.nn.Module):
    def __init__(self, size, normalizes):
        super().__init__()
        self.layer = torch.nn.Linear(DEPTH, 12 * tile_columns(size), bias=False, dtype=torch.bfloat16)
        self.size, self.normalizes = size, normalizes

    def forward(self, x, cos, sin):
        heads = self.layer(x).unflatten(-1, (-1, self.size))
        heads = torch.nn.functional.rms_norm(heads, (self.size,)) if self.normalizes else heads
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin


@pytest.mark.parametrize(
    ("size", "normalizes", "tables", "kernels"),
    [
        (96, True, torch.bfloat16, 1),
        (128, True, torch.bfloat16, 1),
        (128, True, torch.float32, 2),
        (256, False, torch.bfloat16, 1),
        (256, True, torch.bfloat16, 2),
    ],
)
def test_a_block_takes_a_second_kernel_only_where_that_is_faster(size, normalizes, tables, kernels):
    rows = 1280  # the top of a range of lengths, for which a block's tiles are chosen
    block, (cos, sin) = tt.nn.convert(Heads(size, normalizes)), torch.zeros(2, rows, 1, size, dtype=tables)
    with planning_for("sm_90") as plans:
        block(torch.zeros(rows, DEPTH, dtype=torch.bfloat16), cos, sin)
    assert kernels_of(plans) == ["hopper_gemm", "pointwise"][:kernels]
