"""What a group of threads asks of memory: an offset and a predicate for each register."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .checks import integer, log2

WARP_SIZE = 32
SECTOR_BYTES = 32
BANKS = 32


class Request(NamedTuple):
    """One instruction of one warp: its active lanes, and the first byte that each touches."""

    warp: int
    instruction: int
    lanes: np.ndarray
    addresses: np.ndarray


@dataclass(frozen=True, eq=False)
class Access:
    """Element `offsets` and a `mask`, both [thread, register]. Up to `vector` registers move in one instruction."""

    offsets: np.ndarray
    mask: np.ndarray
    vector: int = 1

    def __post_init__(self) -> None:
        if self.offsets.ndim != 2 or self.offsets.dtype.kind not in "iu":
            raise ValueError("offsets must be integers indexed [thread, register]")
        if self.mask.shape != self.offsets.shape or self.mask.dtype != bool:
            raise ValueError(f"mask must be booleans of the offsets' shape, {self.offsets.shape}")
        integer("vector", self.vector)

    def touched(self) -> np.ndarray:
        """The offsets that pass the mask, with repeats."""
        return self.offsets[self.mask]

    def load(self, memory: np.ndarray) -> np.ndarray:
        """Reads a fragment, [thread, register], from flat `memory`. Masked registers are zero."""
        self._check_bounds(memory)
        fragment = np.zeros(self.offsets.shape, memory.dtype)
        fragment[self.mask] = memory[self.touched()]
        return fragment

    def store(self, memory: np.ndarray, fragment: np.ndarray) -> None:
        """Writes the unmasked registers of `fragment` to flat `memory`, converting to its type."""
        self._check_bounds(memory)
        if fragment.shape != self.offsets.shape:
            raise ValueError(f"fragment must be [thread, register] = {self.offsets.shape}, got {fragment.shape}")
        memory[self.touched()] = fragment[self.mask]

    def _check_bounds(self, memory: np.ndarray) -> None:
        if memory.ndim != 1:
            raise ValueError(f"memory must be a flat array, got shape {memory.shape}")
        stray = self.mask & ((self.offsets < 0) | (self.offsets >= memory.size))
        if stray.any():
            thread, register = np.argwhere(stray)[0]
            raise IndexError(
                f"thread {thread}, register {register} touches offset {self.offsets[thread, register]}, "
                f"outside a memory of {memory.size} elements"
            )


@dataclass(frozen=True)
class Swizzle:
    """Triton's shared-memory swizzle: in row r, vector v moves to `v ^ (r // per_phase % max_phase)`."""

    vector: int
    per_phase: int
    max_phase: int

    def __post_init__(self) -> None:
        for name in ("vector", "per_phase", "max_phase"):
            log2(name, integer(name, getattr(self, name)))

    def __call__(self, contiguous: np.ndarray, strided: np.ndarray) -> np.ndarray:
        """The swizzled contiguous position."""
        return contiguous ^ (strided // self.per_phase % self.max_phase * self.vector)


def check_swizzle(swizzle: Swizzle | None) -> Swizzle | None:
    if swizzle is not None and not isinstance(swizzle, Swizzle):
        raise TypeError(f"swizzle must be a Swizzle(vector, per_phase, max_phase), got {swizzle!r}")
    return swizzle
