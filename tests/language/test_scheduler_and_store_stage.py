"""The scheduler and the store stage, from an ordinary launch."""

import itertools
import traceback

import pytest
import torch
import triton
import triton.language as tl

from tests.language.kernels import launches, list_tiles, outer_product, outer_product_stage
from tests.support import quarters, surrounded

pytestmark = launches


@pytest.mark.parametrize("group", [1, 3])
def test_every_tile_comes_once_and_in_groups(group, device):
    places = torch.full((2 * 5 * 3, 3), -1, dtype=torch.int32, device=device)
    list_tiles[(4,)](places, 2, 70, 65, group)
    every_tile = itertools.product(range(2), range(5), range(3))
    expected = sorted(every_tile, key=lambda tile: (tile[0], tile[1] // group, tile[2], tile[1]))
    assert places.tolist() == [list(tile) for tile in expected]


def test_a_stage_from_the_host_loads_arguments_masks_and_reduces():
    u, v, bias, y, peaks = quarters(37), quarters(21), quarters(21) - 9, surrounded(quarters(37, 21)), quarters(37)
    outer_product[(3,)](u, v, 37, 21, outer_product_stage(y, peaks, 0.5, bias))
    assert torch.equal(y, torch.outer(u, v) * 0.5 + bias)
    assert torch.equal(peaks, y.amax(1))
    assert y._base.isnan().sum() == y._base.numel() - y.numel()


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_an_unknown_reduction_is_refused_with_the_known_ones(reduction):
    u, y = quarters(4), quarters(4, 4)
    stage = outer_product_stage(y, quarters(4), 0.5, u)
    stage = stage._replace(results=(stage.results[0], stage.results[1]._replace(reduction=tl.constexpr(reduction))))
    with pytest.raises((triton.TritonError, ValueError)) as caught:
        outer_product[(1,)](u, u, 4, 4, stage)
    message = "".join(traceback.format_exception(caught.value))
    assert f'"sum", "amax", "amin" or "logsumexp", not {reduction!r}' in message
