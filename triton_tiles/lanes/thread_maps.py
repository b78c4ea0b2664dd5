"""CUTLASS's pitch-linear thread maps that divide a tile among threads. Pairs are (contiguous, strided)."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from .checks import Pair, divide, integer, limit_size, pair
from .core import LaneMap, call_text

Start = Callable[[np.ndarray], tuple[Any, Any]]


class ThreadMap(LaneMap):
    """Each thread touches a block of `access_shape` at `initial_offset(thread) + iteration * delta`.

    Registers run through the block, then the contiguous iterations, then the strided ones. `shape` is the C++ `Shape`;
    `tile` is what the map is meant to cover, which differs for a transpose.
    """

    storage_shape: Pair | None = None
    warp_arrangement: Pair | None = None

    def __init__(
        self,
        name: str,
        shape: Pair,
        threads: int,
        access_shape: Pair,
        iterations: Pair,
        delta: Pair,
        start: Start,
        tile: Sequence[int] | None = None,
    ) -> None:
        self.shape, self.access_shape, self.iterations, self.delta = shape, access_shape, iterations, delta
        self.elements_per_access = access_shape[0]
        limit_size(name, threads * max(1, prod(iterations) * prod(access_shape)))
        self._starts = np.stack(np.broadcast_arrays(*start(np.arange(threads))), axis=-1)
        steps = _positions(iterations)[:, None] * delta + _positions(access_shape)
        super().__init__(
            self._starts[:, None] + steps.reshape(-1, 2),
            tile or shape,
            vector=self.elements_per_access,
            order=(0, 1),
            axes=("contiguous", "strided"),
            name=name,
        )

    def initial_offset(self, thread: int) -> Pair:
        """The first element that `thread` touches."""
        self._check_thread(thread)
        contiguous, strided = self._starts[thread].tolist()
        return contiguous, strided


def _positions(shape: Pair) -> np.ndarray:
    """Every (contiguous, strided) position of `shape`, the contiguous one running fastest."""
    strided, contiguous = np.indices(shape[::-1]).reshape(2, -1)
    return np.stack([contiguous, strided], axis=-1)


class _VectorThreadMap(ThreadMap):
    """Each access is a vector along a line. A subclass gives the iterations, the delta and where a thread starts."""

    def __init__(self, shape: Sequence[int], threads: int, elements_per_access: int = 1) -> None:
        shape, threads = pair("shape", shape), integer("threads", threads)
        vector = integer("elements_per_access", elements_per_access)
        name = call_text(self, shape=shape, threads=threads, elements_per_access=vector)
        super().__init__(name, shape, threads, (vector, 1), *self._walk(shape, threads, vector))

    def _walk(self, shape: Pair, threads: int, vector: int) -> tuple[Pair, Pair, Start]:
        raise NotImplementedError


class PitchLinearStripminedThreadMap(_VectorThreadMap):
    """Consecutive threads take consecutive vectors, wrapping to the next strided line. Coalesces by construction."""

    def _walk(self, shape: Pair, threads: int, vector: int) -> tuple[Pair, Pair, Start]:
        across = divide("the contiguous extent", shape[0], "elements_per_access", vector)
        if threads >= across:
            lines = divide("threads", threads, "the vectors in a line", across)
            iterations, delta = (1, -(-shape[1] // lines)), (1, lines)
        else:
            iterations = divide("the vectors in a line", across, "threads", threads), shape[1]
            delta = threads * vector, 1
        self.storage_shape = shape[0], iterations[1] * delta[1]
        return iterations, delta, lambda thread: (thread % across * vector, thread // across)


class PitchLinearTilePolicyStripminedThreadContiguous(_VectorThreadMap):
    """Each thread takes its own stretch of every line. Delta is 1 even with vectors, which then overlap."""

    def _walk(self, shape: Pair, threads: int, vector: int) -> tuple[Pair, Pair, Start]:
        each = divide("the contiguous extent", shape[0], "threads * elements_per_access", threads * vector)
        return (each, shape[1]), (1, 1), lambda thread: (thread * each * vector, 0)


class PitchLinearTilePolicyStripminedThreadStrided(_VectorThreadMap):
    """Each thread takes whole lines. Delta is 1 even with vectors, which then overlap."""

    def _walk(self, shape: Pair, threads: int, vector: int) -> tuple[Pair, Pair, Start]:
        lines = divide("the strided extent", shape[1], "threads", threads)
        return (shape[0] // vector, lines), (1, 1), lambda thread: (0, thread * lines)


class PitchLinear2DThreadTileStripminedThreadMap(ThreadMap):
    """Strip-mining with a 4×4 block in place of the vector."""

    def __init__(self, shape: Sequence[int], threads: int, thread_tile: Sequence[int] = (4, 4)) -> None:
        shape, threads = pair("shape", shape), integer("threads", threads)
        if pair("thread_tile", thread_tile) != (4, 4):
            raise ValueError(f"CUTLASS defines this map only for thread_tile (4, 4), got {tuple(thread_tile)}")
        across, down = divide("the contiguous extent", shape[0], "the thread tile's width", 4), shape[1] // 4
        divide("the tile's size", prod(shape), "threads * 16", threads * 16)
        if threads >= across:
            lines = divide("threads", threads, "the blocks in a line", across)
            iterations = 1, divide("the lines of blocks", down, "the lines that the threads span", lines)
            delta = shape[0], lines * 4
        else:
            iterations = divide("the blocks in a line", across, "threads", threads), down
            delta = threads * 4, 1  # As in C++; a strided delta of 4 would cover the tile.
        super().__init__(
            call_text(self, shape=shape, threads=threads, thread_tile=(4, 4)),
            shape=shape,
            threads=threads,
            access_shape=(4, 4),
            iterations=iterations,
            delta=delta,
            start=lambda thread: (thread % across * 4, thread // across * 4),
        )
