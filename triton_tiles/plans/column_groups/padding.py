"""When the Hopper kernel's own store stage takes groups of columns that are no power of two, such as heads of 96.

Its tile is as wide as a few groups, so it multiplies nothing in vain. The store stage pads each to a power of two.
"""

import math

from triton import next_power_of_2

from ...runtime.device import Device
from ...runtime.sizes import at_longest
from ..product.spec import GemmSpec
from ..store import Store
from ..strided import Strided, ceil_div

TILE_ROWS = 128
_PADDED_COLUMNS = 256
_NARROWEST_BLOCK = 16  # columns, which TMA stores as a whole sector of 32 bytes
_LEAST_BUSY = 0.85  # of the multiprocessors. Below that, a free choice of tile gains more than a second kernel costs.


def tile_columns(group: int) -> int:
    return _PADDED_COLUMNS // next_power_of_2(group) * group


def suits_a_padded_tile(device: Device, spec: GemmSpec, group: int) -> bool:
    needs_padding = group & (group - 1) != 0 and group % _NARROWEST_BLOCK == 0 and group < _PADDED_COLUMNS
    return needs_padding and suits_the_widest_tile(device, spec, group)


def suits_the_widest_tile(device: Device, spec: GemmSpec, group: int) -> bool:
    """Whether it is one plain product in 16 bits, which Hopper's widest tiles of whole groups would spread evenly."""
    is_plain = spec.is_plain and len(spec.terms[0].bs) == 1 and spec.dtype.itemsize == 2
    if device.arch != "sm_90" or not is_plain:
        return False
    *batch, rows, columns = at_longest(spec.shape)
    tiles = math.prod(batch) * ceil_div(rows, TILE_ROWS) * ceil_div(columns, tile_columns(group))
    room = ceil_div(tiles, device.multiprocessors) * device.multiprocessors * TILE_ROWS * tile_columns(group)
    return math.prod(batch) * rows * columns > _LEAST_BUSY * room


def without_padding(x: Strided) -> Strided | None:
    """A tensor whose groups lie end to end in memory, as plain columns."""
    grouping = x.grouping
    if not grouping or (grouping.between, grouping.within, grouping.repeat) != (grouping.width, 1, 1):
        return None
    return x._replace(shape=(*x.shape[:-1], x.shape[-1] // grouping.size * grouping.width), grouping=None)


def suits_padding(store: Store) -> bool:
    """Whether TMA can move all that is of full size: results as wide as the product, and no argument but tables."""
    if store.group != next_power_of_2(store.filled) or store.has_blocks:
        return False
    if any(output.reduction for output in store.program.outputs):
        return False
    grouped_alike = [x.grouping and x.grouping.width == store.filled and without_padding(x) for x in store.results]
    matrices = [x for x in store.arguments if x.strides[-2] and x.strides[-1]]
    return all(grouped_alike) and all(x.grouping and not x.grouping.between for x in matrices)
