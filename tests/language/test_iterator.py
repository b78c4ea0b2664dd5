"""The device iterator against the lane model, which is checked against CUTLASS, and against torch's indexing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.language.kernels import gather_rows, launches, load_neighbour, load_pairs, record_mask, steer_masks, walk
from tests.support import surrounded
from triton_tiles import lanes, layouts

pytestmark = launches

LAYOUTS = [layouts.PitchLinear(), layouts.RowMajor(), layouts.ColumnMajor()]
LAYOUTS += [layouts.RowMajorInterleaved(4), layouts.ColumnMajorInterleaved(2)]


def model_of(layout, tile, **arguments):
    thread_map = lanes.PitchLinearStripminedThreadMap(layout.pitch_linear_shape(tile), 32)
    return lanes.PredicatedTileIterator(tile=tile, layout=layout, thread_map=thread_map, **arguments)


def as_tile(model, values):
    """From [thread, access] to the tile's own rows and columns."""
    coordinates = model.lane_map().coords.reshape(-1, 2)
    tile = np.zeros(model.tile, values.dtype)
    tile[tuple((coordinates - coordinates.min(0)).T)] = values.ravel()
    return tile


@pytest.mark.parametrize("residue", ["first", "last"])
@pytest.mark.parametrize("advance_rank", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_offsets_and_masks_are_the_models(layout, advance_rank, residue, device):
    tile, stride, shift = (8, 16), 200, 5
    # The last has no residue. All overhang along the other axis.
    walks = [((36, 42), (32, 4)), ((36, 52), (32, 4))] if advance_rank else [((36, 42), (0, 32)), ((40, 42), (8, 32))]
    for extent, offset in walks:
        settings = {"advance_rank": advance_rank, "extent": extent, "stride": stride, "residue": residue}
        model = model_of(layout, tile, threadblock_offset=offset, **settings)
        model.add_pointer_offset(shift)
        source = torch.arange(64 * stride, dtype=torch.int32, device=device)
        records = torch.full((3, 8, *tile), -7, dtype=torch.int32, device=device)
        walk[(1,)](source, *records, extent, stride, offset, shift, tile, advance_rank, layout, residue)
        offsets, masks, values = records.cpu().numpy()

        count = -(-(extent[advance_rank] - offset[advance_rank]) // tile[advance_rank])
        for step in range(count):
            expected_offsets, expected_mask = as_tile(model, model.offsets()), as_tile(model, model.get_mask())
            np.testing.assert_array_equal(offsets[step], expected_offsets)
            np.testing.assert_array_equal(masks[step], expected_mask)
            np.testing.assert_array_equal(values[step], np.where(expected_mask, expected_offsets, -1))
            model.advance()
        assert (offsets[count:] == -7).all()


def test_mask_control_is_the_models(device):
    target = torch.zeros(4, 64, dtype=torch.int32, device=device)
    masks = torch.zeros(5, 4, 8, dtype=torch.int32, device=device)
    steer_masks[(1,)](target, masks, 3, 13, 1)

    def set_mask(model):
        model.set_mask(np.arange(32)[:, None] % 3 == 0)

    enable, clear = lanes.PredicatedTileIterator.enable_mask, lanes.PredicatedTileIterator.clear_mask
    changes = [(enable, False), (enable, True), (clear, True), (set_mask, False), (set_mask, True)]
    for found, (change, advances) in zip(masks.cpu().numpy(), changes, strict=True):
        model = model_of(layouts.RowMajor(), (4, 8), advance_rank=1, extent=(3, 13), residue="last")
        change(model)
        if advances:
            model.advance()
        np.testing.assert_array_equal(found, as_tile(model, model.get_mask()))
    assert target.sum() == target[:3, :8].sum() == 24


def counting(*shape, device):
    """1, 2, 3, ... in the middle of memory that holds 999."""
    return surrounded(torch.arange(1, 1 + np.prod(shape), dtype=torch.int32, device=device).view(shape), fill=999)


def test_a_row_index_gathers_and_masks_rows_outside_the_extent(device):
    source, index = counting(5, 10, device=device), torch.tensor([4, 0, 0, 5, 2, -1, 3, 1], device=device)
    found = source.new_zeros(3, 8, 4)
    gather_rows[(1,)](source, index, found, 5, 10, source.stride(0))
    assert torch.equal(found.transpose(0, 1).flatten(1), F.pad(source, (0, 2, 1, 1), value=-1)[index + 1])


@pytest.mark.parametrize(("axis", "shift"), [(0, -3), (0, 2), (1, -2), (1, 0), (1, 3)])
@pytest.mark.parametrize("distance", [-1, 2])
def test_a_halo_is_the_padded_tensor_shifted(axis, shift, distance, device):
    source, corner = counting(6, 9, device=device), [1 + distance, 1]
    found = source.new_zeros(4, 8)
    load_neighbour[(1,)](source, found, (6, 9), source.stride(0), (1, 1), distance, axis, shift)
    corner[axis] += shift
    assert torch.equal(found, F.pad(source, (8,) * 4, value=-1)[8 + corner[0] :, 8 + corner[1] :][:4, :8])


@pytest.mark.parametrize("shift", [-2, 0, 4])
def test_a_lane_loads_a_vector_of_its_halo(shift, device):
    source = counting(16, device=device)
    found = source.new_zeros(16)
    load_pairs[(1,)](source, found, 16, shift)
    assert torch.equal(found, F.pad(source, (4, 4), value=-1)[4 + shift :][:16])


@pytest.mark.parametrize(
    ("overhang", "kept"),
    [("both", np.s_[1:3, 2:6]), ("end", np.s_[:3, :6]), ("none", np.s_[:]), ("start, end", np.s_[1:, :6])],
)
def test_only_the_sides_that_overhang_are_checked(overhang, kept, device):
    found, expected = torch.zeros(2, 4, 8, dtype=torch.int32, device=device)
    record_mask[(1,)](found, overhang)
    expected[kept] = 1
    assert torch.equal(found, expected)
