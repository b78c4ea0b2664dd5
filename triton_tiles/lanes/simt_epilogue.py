"""CUTLASS's four iterators that carry SIMT accumulators into row-major shared memory. Pairs are (row, column)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from ..layouts import MatrixLayout
from .access import WARP_SIZE, Access
from .checks import Pair, divide, divide_at_least_once, integer, integers, limit_size, log2, pair, truncate
from .core import LaneMap, TileCursor, call_text

_ELEMENT_BYTES = 4


@dataclass(kw_only=True, eq=False, repr=False)
class _SimtIterator(TileCursor):
    """Lanes form a `lanes` grid numbered by `lane_layout`, and each owns blocks of `lane_mma` accumulators."""

    lanes: Pair
    lane_layout: MatrixLayout
    lane_mma: Pair
    stride: int
    _vector_stores: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.lane_layout, MatrixLayout):
            raise ValueError(f"lane_layout must be a matrix layout, such as RowMajor(), got {self.lane_layout!r}")
        self.lanes, self.lane_mma = pair("lanes", self.lanes), pair("lane_mma", self.lane_mma)
        self.stride = integer("stride", self.stride)
        self.shape: Pair
        self._pointer: np.ndarray
        width = self.lane_mma[1]
        self.padding = 0, 0 if self._vector_stores else 4 * width + 1
        # C++ counts its pointer in accesses, so strides and offsets round to whole ones.
        self._unit = width if self._vector_stores else 1
        log2("the vector of lane_mma columns", self._unit)
        self._pitch = self.stride // self._unit * self._unit
        self._base = 0

    def __repr__(self) -> str:
        return call_text(
            self, lanes=self.lanes, lane_layout=self.lane_layout, lane_mma=self.lane_mma, stride=self.stride
        )

    def add_pointer_offset(self, elements: int) -> None:
        """Moves every address."""
        self._pointer += integer("elements", elements, None) // self._unit * self._unit

    def lane_map(self) -> LaneMap:
        """Where a store lands, as (row, column) of shared memory."""
        access = self.access()
        coords = np.stack(np.divmod(access.offsets, self.stride), axis=-1)
        return LaneMap(coords, self.shape, mask=access.mask, vector=access.vector, name=repr(self))

    def defects(self) -> list[str]:
        """What the C++ gets wrong with these arguments, in words."""
        found = []
        if self._pitch != self.stride:
            found.append(f"stride {self.stride} is rounded down to {self._pitch}, a whole number of vectors")
        _, writes = np.unique(self.access().touched(), return_counts=True)
        if repeated := np.count_nonzero(writes > 1):
            found.append(f"{repeated} addresses are written more than once")
        return found

    def _lane_positions(self, lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        line, within = np.divmod(lane, self.lane_layout.pitch_linear_shape(self.lanes)[0])
        return self.lane_layout.from_pitch_linear((within, line))

    def _set_base(self, smem_base_bytes: int) -> None:
        base = integer("smem_base_bytes", smem_base_bytes, None)
        self._base = divide("smem_base_bytes", base, "the element's size", _ELEMENT_BYTES)

    def _whole_accesses(self, elements: int) -> int:
        return truncate(integer("pointer_offset", elements, None), self._unit) * self._unit


@dataclass(kw_only=True, eq=False, repr=False)
class _RowIterator(_SimtIterator):
    """Moves one accumulator row of each lane at a time; a warp's tile takes `iterations` of them."""

    warp_shape: Pair

    def __post_init__(self) -> None:
        super().__post_init__()
        rows, columns = self.warp_shape = pair("warp_shape", self.warp_shape)
        self.iterations = divide("the warp's rows", rows, "the lane rows", self.lanes[0])
        self.fragment_elements = divide("the warp's columns", columns, "the lane columns", self.lanes[1])
        self.shape = self.lanes[0], columns
        limit_size("a fragment", prod(self.shape))
        width = self.lane_mma[1]
        self._row, lane_column = self._lane_positions(np.arange(prod(self.lanes)))
        self._column = lane_column * width
        self._pointer = self._row * self._pitch + self._column
        self._register = np.arange(self.fragment_elements)
        self._steps = self._register // width * self.lanes[1] * width + self._register % width
        self._stored = self._register < self.fragment_elements // width * width

    def add_tile_offset(self, tile_offset: Sequence[int]) -> None:
        """Moves by whole tiles of `shape`."""
        rows, columns = pair("tile_offset", tile_offset, None)
        self._pointer += rows * self.shape[0] * self._pitch + self._whole_accesses(columns * self.shape[1])

    def access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `store` writes, [lane, fragment element]."""
        return self._at(self._steps + self._base, self._stored, pointer_offset)

    def load_access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `load` reads, which C++ does not always make the ones that `store` writes."""
        return self.access(pointer_offset)

    def load(self, memory: np.ndarray, pointer_offset: int = 0) -> np.ndarray:
        """Reads a fragment, [lane, fragment element]. Elements that C++ leaves alone are zero."""
        return self.load_access(pointer_offset).load(memory)

    def defects(self) -> list[str]:
        """What the C++ gets wrong with these arguments, in words."""
        found = super().defects()
        if lost := np.count_nonzero(~self._stored):
            found.append(f"the last {lost} elements of each fragment are never stored")
        if not np.array_equal(self.access().touched(), self.load_access().touched()):
            found.append("load does not read back what store wrote")
        return found

    def _at(self, steps: np.ndarray, mask: np.ndarray, pointer_offset: int) -> Access:
        offsets = self._pointer[:, None] + steps + self._whole_accesses(pointer_offset)
        return Access(offsets, np.broadcast_to(mask, offsets.shape), self._unit)


class TileIteratorSimt(_RowIterator):
    """The GEMM epilogue's iterator: scalar stores, into rows that the caller widens by `padding`."""

    def load_access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `load` reads: C++ counts vectors here, but through a pointer to scalars."""
        vectors = self.fragment_elements // self.lane_mma[1]
        return self._at(self._register * self.lanes[1], self._register < vectors, pointer_offset)


@dataclass(kw_only=True, eq=False, repr=False)
class TileIteratorSimtDirectConv(_RowIterator):
    """Vector stores into unpadded rows. Elements are 4 bytes, and only `store` adds `smem_base_bytes`."""

    smem_base_bytes: int = 0
    _vector_stores = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_base(self.smem_base_bytes)

    def load_access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `load` reads, without the base address."""
        return self._at(self._steps, self._stored, pointer_offset)


@dataclass(kw_only=True, eq=False, repr=False)
class TileIteratorSimtCanonical(_RowIterator):
    """Writes the warp's tile in matrix order, one row per lane and step, masking each element by `extent`."""

    extent: Pair | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.extent = None if self.extent is None else pair("extent", self.extent, 0)
        self._row *= self.shape[0]
        self._pointer = self._row * self.stride + self._column

    def add_tile_offset(self, tile_offset: Sequence[int]) -> None:
        """Moves by single rows and by whole warp widths."""
        rows, columns = pair("tile_offset", tile_offset, None)
        self._row += rows
        self._column += columns * self.shape[1]
        self._pointer += rows * self.stride + columns * self.shape[1]

    def advance(self) -> None:
        """Moves to the next row."""
        self.add_tile_offset((1, 0))

    def access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `store` writes and `load` reads, [lane, fragment element]."""
        inside = True if self.extent is None else np.all(self._coords() < self.extent, axis=-1)
        return self._at(self._steps, self._stored & inside, pointer_offset)

    def lane_map(self) -> LaneMap:
        """The coordinates that the predicates stand for."""
        return LaneMap(self._coords(), self.extent or self.warp_shape, mask=self.access().mask, name=repr(self))

    def defects(self) -> list[str]:
        """What the C++ gets wrong with these arguments, in words."""
        found = super().defects()
        if self.lanes[0] not in (1, self.iterations):
            outcome = "overlap" if self.iterations > self.lanes[0] else "leave gaps"
            found.append(f"lanes start {self.lanes[0]} rows apart but write {self.iterations} each, so they {outcome}")
        return found

    def _coords(self) -> np.ndarray:
        return np.stack(np.broadcast_arrays(self._row[:, None], self._column[:, None] + self._steps), axis=-1)


@dataclass(kw_only=True, eq=False, repr=False)
class TileIteratorSimtDirect2dConv(_SimtIterator):
    """Stores each thread's (N, H, W, C) patch of a depthwise convolution; shared memory has one row per pixel.

    Register i of `access()` carries fragment element `fragment_index[i]`. There is no load.
    """

    thread_output: Sequence[int]
    threadblock_output: Sequence[int]
    threads: int
    smem_base_bytes: int = 0
    _vector_stores = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_base(self.smem_base_bytes)
        images, height, width, channels = integers("thread_output", self.thread_output, 4)
        _, block_height, block_width, block_channels = integers("threadblock_output", self.threadblock_output, 4)
        vector = self._unit
        vectors = divide("the thread's channels", channels, "the lane_mma columns", vector)
        self.iterations = images * height * width, vectors
        self.fragment_elements = images * height * width * channels
        self.shape = block_height * block_width, block_channels
        limit_size("the accumulator", integer("threads", self.threads) * self.fragment_elements)

        thread = np.arange(self.threads)
        patch = thread // divide_at_least_once("the block's channels", block_channels, "the thread's", channels)
        down, across = np.divmod(patch, divide_at_least_once("the block's width", block_width, "the thread's", width))
        _, lane_column = self._lane_positions(thread % WARP_SIZE)
        self._pointer = (down * height * block_width + across * width) * self._pitch + lane_column * vector

        y, x, piece, element = np.indices((height, width, vectors, vector)).reshape(4, -1)
        self._steps = ((y * block_width + x) * (block_channels // vector) + piece) * vector + element
        # As in C++, the pixel is not scaled by the vectors that it holds.
        self.fragment_index = (y * width + x + piece) * vector + element

    def access(self, pointer_offset: int = 0) -> Access:
        """The addresses that `store` writes, [thread, register]."""
        offsets = self._pointer[:, None] + self._steps + self._base + self._whole_accesses(pointer_offset)
        return Access(offsets, np.ones(offsets.shape, bool), self._unit)

    def store(self, memory: np.ndarray, fragment: np.ndarray, pointer_offset: int = 0) -> None:
        """Writes `fragment`, [thread, fragment element], to flat `memory`."""
        if fragment.shape != (expected := (len(self._pointer), self.fragment_elements)):
            raise ValueError(f"fragment must be [thread, fragment element] = {expected}, got {fragment.shape}")
        super().store(memory, fragment[:, self.fragment_index], pointer_offset)

    def load(self, memory: np.ndarray, pointer_offset: int = 0) -> np.ndarray:
        """Refused: the C++ class only stores."""
        raise TypeError("TileIteratorSimtDirect2dConv has no load; read shared memory with a thread map")

    def defects(self) -> list[str]:
        """What the C++ gets wrong with these arguments, in words."""
        found = super().defects()
        if lost := self.fragment_elements - len(np.unique(self.fragment_index)):
            found.append(f"{lost} elements of each fragment are never stored")
        if self._pitch != self.shape[1] and len(self._steps) > self.iterations[1] * self._unit:
            found.append(f"a thread's pixels lie {self.shape[1]} apart, whatever the stride ({self.stride})")
        return found
