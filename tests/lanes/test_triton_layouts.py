"""The blocked, mma and wgmma models, and the bank model, against the Triton compiler's own answers."""

from itertools import product

import pytest
import torch

import triton_tiles as tt
from tests.support import planning_for
from triton_tiles import lanes
from triton_tiles.inspection.compiled_layouts import model_of
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.listings import placements

gl = pytest.importorskip("triton.experimental.gluon.language")
libtriton = pytest.importorskip("triton._C.libtriton")

SHAPES = [(16, 8), (64, 16), (32, 128), (128, 128), (256, 64)]


@pytest.fixture(scope="module")
def builder():
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    made = libtriton.gluon_ir.GluonOpBuilder(context)
    # Triton 3.9 crashes on counting conflicts unless the builder stands inside a module.
    module = made.create_module()
    function = made.get_or_insert_function(module, "f", made.get_function_ty([], []), "public", False)
    module.push_back(function)
    made.set_insertion_point_to_start(function.add_entry_block())
    yield made  # noqa: PT022 (the context must outlive the builder)


def assert_same_bases(builder, model, layout):
    linear = builder.to_linear_layout(layout._to_ir(builder), list(model.tile))
    bases = lanes.linear_bases(model)
    assert (bases.lane, bases.warp) == (linear.lane_bases, linear.warp_bases), model
    # Triton's versions differ in whether they keep registers that only repeat another.
    assert list(filter(any, bases.register)) == list(filter(any, linear.reg_bases)), model


def test_blocked(builder):
    choices = [1, 1], [1, 8], [4, 2]
    for shape, *fields in product(SHAPES, choices, ([4, 8], [32, 1]), ([4, 1], [2, 4]), ([1, 0], [0, 1])):
        assert_same_bases(builder, lanes.BlockedLayout(shape, *fields), gl.BlockedLayout(*fields))
    for shape, *fields in [((512,), [2], [32], [4], [0]), ((8, 16, 32), [1, 2, 1], [2, 4, 4], [2, 1, 2], [1, 2, 0])]:
        assert_same_bases(builder, lanes.BlockedLayout(shape, *fields), gl.BlockedLayout(*fields))


def test_mma(builder):
    for shape, warps in product(SHAPES, ([1, 1], [2, 2], [4, 1], [2, 4])):
        assert_same_bases(
            builder, lanes.MmaAccumulator(shape, warps), gl.NVMMADistributedLayout([2, 0], warps, [16, 8])
        )


@pytest.mark.triton_version
def test_the_fp64_accumulator_of_an_fp32_product(builder):
    """Its instruction is m16n8 in Triton 3.6 and m8n8 in 3.9, so the compiled kernel says which to check."""
    with planning_for("sm_90") as plans:
        tt.matmul(torch.empty(137, 53), torch.empty(53, 75))
    compiled = Variant.of(plans[0].launches[0]).compile("sm_90")
    (found,) = (each for each in placements(compiled) if each.role == "accumulator")
    assert (found.dtype, found.kind) == ("f64", "nvidia_mma")
    instruction = found.fields["instrShape"]
    layout = gl.NVMMADistributedLayout([2, 0], found.fields["warpsPerCTA"], instruction)
    assert_same_bases(builder, model_of(found), layout)
    for shape, warps in product(SHAPES, ([1, 1], [2, 2], [4, 1], [2, 4])):
        layout = gl.NVMMADistributedLayout([2, 0], warps, instruction)
        assert_same_bases(builder, lanes.MmaAccumulator(shape, warps, instruction[0]), layout)


def test_mma_has_two_heights():
    assert lanes.MmaAccumulator((8, 8), instruction_rows=8).elements(5) == [(1, 2), (1, 3)]
    with pytest.raises(ValueError, match="instruction_rows must be 8 or 16, got 32"):
        lanes.MmaAccumulator((32, 8), instruction_rows=32)


def test_wgmma(builder):
    for shape, warps, columns in product(SHAPES, ([4, 1], [8, 1], [4, 2]), (8, 32, 128)):
        layout = gl.NVMMADistributedLayout([3, 0], warps, [16, columns, 16])
        assert_same_bases(builder, lanes.WgmmaAccumulator(shape, warps, columns), layout)


@pytest.mark.parametrize("swizzle", [(8, 1, 1), (8, 1, 2), (8, 2, 4), (8, 1, 8)])
@pytest.mark.parametrize("threads", [[32, 1], [16, 2], [8, 4], [4, 8]])
def test_bank_conflicts(builder, swizzle, threads):
    shape, fields = [32, 8 * 8], ([1, 8], threads, [1, 1], [1, 0])
    # Triton reports the extra passes of one phase.
    extra = builder.get_shared_bank_conflicts(
        gl.BlockedLayout(*fields)._to_ir(builder), gl.SwizzledSharedLayout(*swizzle, [1, 0])._to_ir(builder), shape, 16
    )
    access = lanes.BlockedLayout(shape, *fields).access(swizzle=lanes.Swizzle(*swizzle), vector=8)
    assert lanes.bank_conflicts(access, 2).ways == extra + 1
