"""CUTLASS's thread maps that divide a tile among warps, then lanes. Pairs are (contiguous, strided)."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .checks import Pair, divide, divide_at_least_once, integer, pair
from .core import call_text
from .thread_maps import ThreadMap


class WarpThreadMap(ThreadMap):
    """A warp makes one access shaped `warp_thread_arrangement`; subclasses say how warps share the accesses."""

    warp_arrangement: Pair
    _striped = False

    def __init__(
        self, shape: Sequence[int], threads: int, warp_thread_arrangement: Sequence[int], elements_per_access: int = 1
    ) -> None:
        shape, threads = pair("shape", shape), integer("threads", threads)
        lanes = pair("warp_thread_arrangement", warp_thread_arrangement)
        vector = integer("elements_per_access", elements_per_access)
        across = divide("the contiguous extent", shape[0], "elements_per_access", vector)
        quotient = divide_at_least_once if self._striped else divide
        accesses = (
            quotient("the vectors in a line", across, "the warp's contiguous threads", lanes[0]),
            quotient("the strided extent", shape[1], "the warp's strided threads", lanes[1]),
        )
        warp_count = divide_at_least_once("threads", threads, "the threads in a warp", prod(lanes))
        warps = self.warp_arrangement = self._arrange(warp_count, accesses)
        iterations = _iterations(accesses, warps)
        # A raked warp owns one slab of lines; striped warps interleave.
        lines_between_warps = lanes[1] if self._striped else lanes[1] * iterations[1]

        def start(thread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            warp, lane = np.divmod(thread, prod(lanes))
            return (
                (warp % warps[0] * lanes[0] * iterations[0] + lane % lanes[0]) * vector,
                warp // warps[0] * lines_between_warps + lane // lanes[0],
            )

        super().__init__(
            call_text(self, shape=shape, threads=threads, warp_thread_arrangement=lanes, elements_per_access=vector),
            shape=shape,
            threads=threads,
            access_shape=(vector, 1),
            iterations=iterations,
            delta=(lanes[0] * vector, lanes[1] * warps[1] if self._striped else lanes[1]),
            start=start,
        )

    def _arrange(self, warps: int, accesses: Pair) -> Pair:
        raise NotImplementedError


def _iterations(accesses: Pair, warps: Pair) -> Pair:
    return (
        divide_at_least_once("the contiguous warp accesses", accesses[0], "the warps along them", warps[0]),
        divide_at_least_once("the strided warp accesses", accesses[1], "the warps along them", warps[1]),
    )


def _strided_first(warps: int, accesses: Pair) -> Pair:
    strided = min(warps, accesses[1])
    return warps // strided, strided


class PitchLinearWarpRakedThreadMap(WarpThreadMap):
    """Each warp rakes its own rectangle. Warps split the strided axis first, and nothing checks that they divide it."""

    def _arrange(self, warps: int, accesses: Pair) -> Pair:
        return _strided_first(warps, accesses)


class PitchLinearStridedWarpRakedThreadMap(WarpThreadMap):
    """Raked, but warps split the contiguous axis first. CUTLASS uses it for NCxHWx."""

    def _arrange(self, warps: int, accesses: Pair) -> Pair:
        # C++ instantiates the plain raked map, and so rejects whatever that one rejects.
        _iterations(accesses, _strided_first(warps, accesses))
        contiguous = min(warps, accesses[0])
        return contiguous, warps // contiguous


class PitchLinearWarpStripedThreadMap(WarpThreadMap):
    """Warps interleave along the strided axis. Usually wrong once they outnumber the strided warp accesses."""

    _striped = True

    def _arrange(self, warps: int, accesses: Pair) -> Pair:
        if warps <= accesses[1]:
            return 1, warps
        strided = warps // accesses[1]
        return divide_at_least_once("the contiguous warp accesses", accesses[0], "the strided warps", strided), strided
