"""CUTLASS's predicated tile iterator, on a block pointer."""

from typing import Any

import triton
import triton.language as tl

from ..layouts import MatrixLayout
from ..runtime.frontend import aggregate
from .block_pointer import BlockPointer
from .view import View, pointers_at

# Triton 3.6 fails on a bare string as a default.
_LAST = tl.constexpr("last")
_BOTH = tl.constexpr("both")


@triton.constexpr_function
def _is_first(residue: str) -> bool:
    if residue not in ("first", "last"):
        raise ValueError(f'residue must be "first" or "last", not {residue!r}')
    return residue == "first"


@triton.constexpr_function
def _strided_axis(layout: MatrixLayout) -> int:
    if not isinstance(layout, MatrixLayout):
        raise ValueError(f"layout must be one of the five matrix layouts, such as RowMajor(), not {layout!r}")
    return layout.strided_axis


@triton.constexpr_function
def _checked_axes(overhang: str, side: str, rank: int) -> int:
    """A bit for each axis along which a tile may overhang `side`. Triton 3.6 cannot pass a tuple of strings."""
    sides = [word.strip() for word in str(overhang).split(",")]
    sides *= rank if len(sides) == 1 else 1
    if len(sides) != rank or any(each not in ("both", "start", "end", "none") for each in sides):
        raise ValueError(f'overhang must be "both", "start", "end" or "none", once or for each axis, not {overhang!r}')
    return sum(1 << axis for axis, each in enumerate(sides) if each in (side, "both"))


@triton.constexpr_function
def _gathers(pointer: tl.tensor, offset: Any, tile: Any) -> bool:
    """Whether the tile's parts have places of their own, and not one corner."""
    return len(tile) < len(offset) or any(len(each.shape) for each in (pointer, *offset))


@triton.jit
def _fixed_pointers(block: BlockPointer, advance_rank: tl.constexpr) -> tl.tensor:
    """Each element's address, less the offset along the advance axis: the part that a loop need not compute again."""
    pointers = block.base
    for axis in tl.static_range(len(block.shape)):
        if axis != advance_rank:
            pointers += block._indices(axis) * block.strides[axis]
    tile_axis: tl.constexpr = advance_rank - len(block.shape) + len(block.block_shape)
    if tile_axis >= 0:
        pointers += block._steps(tile_axis) * block.strides[advance_rank]
    return pointers


@aggregate
class TileIterator:
    """Walks a tensor tile by tile along `advance_rank`. It never changes: methods return a new iterator.

    The residue is the partial tile. Every other tile may be loaded or stored with `whole=True`, which drops the mask
    along the advance axis. An access is on where it is `chosen` and, if `bounded`, inside the extent. The two
    `checks_` fields have a bit for each axis along which that side of the extent is checked. If it `gathers`, the
    block's base is `_fixed_pointers`.
    """

    block: BlockPointer
    advance_rank: tl.constexpr
    tile_length: tl.constexpr
    residue_first: tl.constexpr
    strided_axis: tl.constexpr
    interleave: tl.constexpr
    gathers: tl.constexpr
    checks_start: tl.constexpr
    checks_end: tl.constexpr
    chosen: tl.tensor
    bounded: tl.tensor

    @triton.jit
    def _with(self, block: BlockPointer, chosen: tl.tensor, bounded: tl.tensor) -> "TileIterator":
        return TileIterator(
            block,
            self.advance_rank,
            self.tile_length,
            self.residue_first,
            self.strided_axis,
            self.interleave,
            self.gathers,
            self.checks_start,
            self.checks_end,
            chosen,
            tl.cast(bounded, tl.int1),
        )

    @triton.jit
    def _step(self) -> tl.tensor:
        """The current tile's length. Once a residue has gone first, whole tiles remain."""
        if self.residue_first:
            residue = self.remaining() % self.tile_length
            return tl.where(residue == 0, self.tile_length, residue)
        else:
            return self.tile_length

    @triton.jit
    def _mask(self, starts: tl.constexpr, ends: tl.constexpr, axis: tl.constexpr, shift: tl.tensor) -> tl.tensor:
        """Which accesses are on, `shift` elements along `axis` from the tile, if these sides are checked."""
        inside = True
        for each in tl.static_range(len(self.block.shape)):
            if (starts | ends) >> each & 1:
                # The bounds move, not the indices, so that all the loads of a halo share them.
                index, start, end = self.block._indices(each), 0, self.block.shape[each]
                if each == axis:
                    start, end = -shift, end - shift
                if (starts & ends) >> each & 1:
                    inside &= (index >= start) & (index < end)
                else:
                    inside &= index >= start if starts >> each & 1 else index < end
        if self.residue_first and ends >> self.advance_rank & 1:
            inside &= self.indices(self.advance_rank) - self.block.offsets[self.advance_rank] < self._step()
        return self.chosen & (inside | (self.bounded == 0))

    @triton.jit
    def remaining(self) -> tl.tensor:
        """Elements from the current tile's start to the extent."""
        return self.block.shape[self.advance_rank] - self.block.offsets[self.advance_rank]

    @triton.jit
    def whole_tiles(self) -> tl.tensor:
        """How many of the remaining tiles are whole."""
        return self.remaining() // self.tile_length

    @triton.jit
    def tiles(self) -> tl.tensor:
        """How many tiles remain, the residue among them."""
        return self.whole_tiles() + (self.remaining() % self.tile_length > 0)

    @triton.jit
    def indices(self, axis: tl.constexpr) -> tl.tensor:
        """The tile's coordinates along an axis, shaped to broadcast over the tile."""
        return self.block._indices(axis)

    @triton.jit
    def pointers(self) -> tl.tensor:
        """The address of each element of the tile, masked or not."""
        block = self.block
        if self.interleave != 1:
            across, along = self.indices(self.strided_axis), self.indices(1 - self.strided_axis)
            groups = across // self.interleave * block.strides[self.strided_axis]
            return block.base + groups + across % self.interleave + along.to(groups.dtype) * self.interleave
        elif self.gathers:
            return block.base + block.offsets[self.advance_rank] * block.strides[self.advance_rank]
        else:
            return block._pointers()

    @triton.jit
    def get_mask(self, whole: tl.constexpr = False) -> tl.tensor:
        """Which accesses are on."""
        kept: tl.constexpr = -1 - (1 << self.advance_rank) if whole else -1
        return self._mask(self.checks_start & kept, self.checks_end & kept, -1, 0)

    @triton.jit
    def set_mask(self, mask: tl.tensor) -> "TileIterator":
        """Exactly these accesses are on. Later tiles keep the mask, within the extent."""
        return self._with(self.block, tl.broadcast(tl.cast(mask, tl.int1), self.chosen)[0], False)

    @triton.jit
    def enable_mask(self) -> "TileIterator":
        """Every access of the current tile is on, outside the extent too."""
        return self.set_mask(tl.cast(True, tl.int1))

    @triton.jit
    def clear_mask(self, condition: tl.tensor = True) -> "TileIterator":
        """If the condition holds, every access is off, in later tiles too."""
        return self._with(self.block, self.chosen & (tl.cast(condition, tl.int1) == 0), self.bounded)

    @triton.jit
    def add_pointer_offset(self, elements: tl.tensor) -> "TileIterator":
        """Moves every address, and no mask."""
        old = self.block
        block = BlockPointer(old.base + elements, old.shape, old.strides, old.offsets, old.block_shape, old.dtype)
        return self._with(block, self.chosen, self.bounded)

    @triton.jit
    def load(self, whole: tl.constexpr = False, other: tl.tensor = 0.0) -> tl.tensor:
        """The current tile, with `other` where the mask is off."""
        return tl.load(self.pointers(), self.get_mask(whole), other)

    @triton.jit
    def load_halo(
        self,
        axis: tl.constexpr,
        shift: tl.constexpr,
        whole: tl.constexpr = False,
        other: tl.tensor = 0.0,
        access_size: tl.constexpr = 1,
    ) -> tl.tensor:
        """The tile that lies `shift` elements along `axis` from the current one, with `other` outside the extent.

        A negative shift checks the start. The end is checked unless `whole` promises that the halo does not pass it.
        With an `access_size`, each element of a gather stands for that many along `axis`, under its one predicate.
        """
        tl.static_assert(axis >= 0 and axis < len(self.block.shape), "axis must be an axis of the extent")
        tl.static_assert(self.interleave == 1, "an interleaved layout has no halo")
        distance = shift  # a tensor now, so that Triton generates `_mask` once for many shifts
        pointers = self.pointers() + distance * self.block.strides[axis]
        if access_size > 1:
            tl.static_assert(len(self.block.block_shape) == 0, "access_size needs an iterator whose tile is ()")
            pointers += tl.arange(0, access_size) * self.block.strides[axis]
        starts: tl.constexpr = self.checks_start | (1 << axis if shift < 0 else 0)
        ends: tl.constexpr = self.checks_end & (-1 - (1 << axis)) | (0 if whole else 1 << axis)
        return tl.load(pointers, self._mask(starts, ends, axis, distance), other)

    @triton.jit
    def store(self, value: tl.tensor, whole: tl.constexpr = False) -> None:
        """Store the current tile where the mask is on."""
        tl.store(self.pointers(), value, self.get_mask(whole))

    @triton.jit
    def advance(self, elements: tl.tensor) -> "TileIterator":
        """The iterator moved along the advance axis by any number of elements, which may be negative."""
        step = elements  # a tensor now, as in `load_halo`
        return self._with(self.block._moved(self.advance_rank, step), self.chosen, True)

    @triton.jit
    def next(self) -> "TileIterator":
        """The iterator at the next tile."""
        return self.advance(self._step())


@triton.jit
def make_tile_iterator(
    pointer: tl.tensor,
    extent: tl.tuple,
    strides: tl.tuple | tl.tensor,
    offset: tl.tuple,
    tile: tl.constexpr,
    advance_rank: tl.constexpr,
    layout: tl.constexpr = None,
    residue: tl.constexpr = _LAST,
    overhang: tl.constexpr = _BOTH,
) -> TileIterator:
    """An iterator whose first tile starts at `offset`. Address arithmetic is 64-bit where a stride is.

    `strides` has one entry per axis; with one of the five matrix layouts, it is the leading dimension alone. A
    residue taken "first", as CUTLASS does, leaves later tiles only as aligned as the extent is.

    To gather, give blocks for the pointer or for offsets, and leave leading axes out of `tile`: their offsets are
    then indices. `overhang` names the sides of the extent that a tile may pass, and only those are checked.
    """
    rank: tl.constexpr = len(extent)
    tl.static_assert(advance_rank >= 0 and advance_rank < rank, "advance_rank must be an axis of the extent")
    tl.static_assert(len(tile) <= rank, "the tile has more axes than the extent")
    strided_axis: tl.constexpr = 0 if layout is None else _strided_axis(layout)
    interleave: tl.constexpr = 1 if layout is None else layout.interleave
    steps = strides if layout is None else (1, strides) if strided_axis == 1 else (strides, 1)
    start: tl.tuple = ()
    for axis in tl.static_range(rank):
        # An offset must be as wide as the extent that it walks to.
        start += (offset[axis] + tl.cast(0, tl.int32) * extent[axis],)
    block = BlockPointer(pointer, extent, steps, start, tile, pointer.dtype)
    gathers: tl.constexpr = interleave == 1 and _gathers(pointer, start, tile)
    if gathers:
        block = BlockPointer(_fixed_pointers(block, advance_rank), extent, steps, start, tile, pointer.dtype)
    return TileIterator(
        block,
        advance_rank,
        1 if advance_rank < rank - len(tile) else tile[advance_rank - rank + len(tile)],
        _is_first(residue),
        strided_axis,
        interleave,
        gathers,
        _checked_axes(overhang, "start", rank),
        _checked_axes(overhang, "end", rank),
        tl.full(tile, True, tl.int1),
        tl.cast(True, tl.int1),
    )


@triton.jit
def view_iterator(
    view: View,
    batch: tl.tuple,
    extent: tl.tuple,
    offset: tl.tuple,
    tile: tl.constexpr,
    advance_rank: tl.constexpr,
    overhang: tl.constexpr,
) -> TileIterator:
    """An iterator over a view's last axes, which must not be broadcast, at coordinates `batch` along its first."""
    strides = view.strides[-len(extent) :]
    return make_tile_iterator(pointers_at(view, batch), extent, strides, offset, tile, advance_rank, overhang=overhang)
