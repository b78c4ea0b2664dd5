"""`LaneMap`, the base of every model: which element each register of each thread holds."""

from collections.abc import Sequence
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .access import WARP_SIZE, Access, Swizzle, check_swizzle
from .checks import divide, integer, integers, limit_size

if TYPE_CHECKING:
    from .drawing import Picture


class Coverage(NamedTuple):
    """Elements of the tile touched never or more than once, and distinct elements touched beyond it."""

    missed: int
    repeated: int
    outside: int


class Drawable:
    """Shows as a picture in a notebook where matplotlib is installed, and as text elsewhere."""

    def draw(self) -> "Picture":
        raise NotImplementedError

    def _repr_png_(self) -> bytes | None:
        return self.draw()._repr_png_() if find_spec("matplotlib") else None


def call_text(model: object, **arguments: Any) -> str:
    """The constructor call that makes `model`."""
    return f"{type(model).__name__}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


class LaneMap(Drawable):
    """A map from threads to elements: `coords[thread, register]` is a coordinate in a tile of shape `tile`.

    `mask` switches registers off. `vector` consecutive registers move in one access. `order` lists the axes from the
    contiguous one outward, as Triton does, and defaults to row-major. `axes` names them in pictures.
    """

    def __init__(
        self,
        coords: ArrayLike,
        tile: Sequence[int],
        *,
        mask: ArrayLike = True,
        vector: int = 1,
        order: Sequence[int] | None = None,
        axes: Sequence[str] = ("row", "column"),
        name: str | None = None,
    ) -> None:
        self.coords = np.array(coords)
        if self.coords.ndim != 3 or self.coords.dtype.kind not in "iu":
            raise ValueError("coords must be integers indexed [thread, register, axis]")
        self.coords = self.coords.astype(np.int64, copy=False)
        self.coords.flags.writeable = False
        self.threads, self.registers, rank = self.coords.shape
        self.tile = integers("tile", tile, rank, minimum=0)
        self.mask = np.broadcast_to(np.array(mask, bool), self.coords.shape[:2])
        self.vector = integer("vector", vector)
        self.order = tuple(reversed(range(rank))) if order is None else tuple(order)
        if sorted(self.order) != list(range(rank)):
            raise ValueError(f"order must list each of the {rank} axes once, got {self.order}")
        self.axes = tuple(axes)
        self.name = name or f"LaneMap(tile={self.tile}, threads={self.threads}, registers={self.registers})"

    def __repr__(self) -> str:
        return self.name

    def elements(self, thread: int) -> list[tuple[int, ...]]:
        """The coordinates that `thread` touches, in register order."""
        self._check_thread(thread)
        return [tuple(coord) for coord in self.coords[thread][self.mask[thread]].tolist()]

    def owners(self, coord: Sequence[int]) -> list[tuple[int, int]]:
        """Every (thread, register) that touches `coord`."""
        found = (self.coords == integers("coord", coord, len(self.tile), minimum=None)).all(-1) & self.mask
        return [(thread, register) for thread, register in np.argwhere(found).tolist()]

    def owner_grid(self) -> np.ndarray:
        """The lowest thread that touches each element of the tile, or -1."""
        limit_size("the tile", prod(self.tile))
        live = self.mask & self._inside()
        grid = np.full(self.tile, self.threads)
        np.minimum.at(grid, tuple(self.coords[live].T), np.nonzero(live)[0])
        return np.where(grid == self.threads, -1, grid)

    def coverage(self) -> Coverage:
        """Counts of missed, repeated and outside elements. All are zero when each element has exactly one owner."""
        inside = self._inside()
        _, visits = np.unique(np.ravel_multi_index(self.coords[self.mask & inside].T, self.tile), return_counts=True)
        outside = np.unique(self.coords[self.mask & ~inside], axis=0)
        return Coverage(prod(self.tile) - len(visits), int((visits > 1).sum()), len(outside))

    def defects(self) -> list[str]:
        """What keeps this map from covering its tile exactly once, in words."""
        phrases = ("of the tile are never touched", "are touched more than once", "beyond the tile are touched")
        return [f"{count} elements {phrase}" for count, phrase in zip(self.coverage(), phrases, strict=True) if count]

    def access(
        self,
        *,
        stride: int | None = None,
        padding: int = 0,
        swizzle: Swizzle | None = None,
        offset: int = 0,
        vector: int | None = None,
    ) -> Access:
        """The addresses when the tile starts at `offset` and its contiguous runs lie `stride + padding` apart."""
        width = self.tile[self.order[0]]
        pitch = (width if stride is None else integer("stride", stride, 0)) + integer("padding", padding, 0)
        contiguous = self.coords[..., self.order[0]]
        strided = np.zeros_like(contiguous)
        for axis in reversed(self.order[1:]):
            strided = strided * self.tile[axis] + self.coords[..., axis]
        if swizzle := check_swizzle(swizzle):
            divide("the contiguous extent", width, "the swizzle's span", swizzle.vector * swizzle.max_phase)
            contiguous = swizzle(contiguous, strided)
        offsets = integer("offset", offset, None) + strided * pitch + contiguous
        return Access(offsets, self.mask, self.vector if vector is None else vector)

    def load(self, tile: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
        """Each thread's registers, [thread, register], from an array indexed like the tile, converted to `dtype`."""
        fragment = np.zeros(self.mask.shape, tile.dtype if dtype is None else dtype)
        fragment[self.mask] = tile[self._index(tile)]
        return fragment

    def store(self, tile: np.ndarray, fragment: np.ndarray) -> None:
        """Writes each thread's registers into an array indexed like the tile, converting to its type."""
        if fragment.shape != self.mask.shape:
            raise ValueError(f"fragment must be [thread, register] = {self.mask.shape}, got {fragment.shape}")
        tile[self._index(tile)] = fragment[self.mask]

    def draw(self, by: str = "thread") -> "Picture":
        """A matplotlib figure of the tile, coloured `by` "thread", "warp" or "register"."""
        from .drawing import draw_ownership

        return draw_ownership(self, by, self.name, self.defects())

    @property
    def warps(self) -> int:
        """Hardware warps of 32 threads, the last one perhaps partly filled."""
        return -(-self.threads // WARP_SIZE)

    def _inside(self) -> np.ndarray:
        return np.all((self.coords >= 0) & (self.coords < self.tile), axis=-1)

    def _index(self, array: np.ndarray) -> tuple[np.ndarray, ...]:
        if array.shape != self.tile:
            raise ValueError(f"the array has shape {array.shape}, but the tile is {self.tile}")
        stray = self.mask & ~self._inside()
        if stray.any():
            thread, register = np.argwhere(stray)[0]
            coord = tuple(self.coords[thread, register].tolist())
            raise IndexError(f"thread {thread}, register {register} touches {coord}, outside the tile {self.tile}")
        return tuple(self.coords[self.mask].T)

    def _check_thread(self, thread: int) -> None:
        if integer("thread", thread, 0) >= self.threads:
            raise ValueError(f"thread must be below {self.threads}, got {thread}")


class TileCursor(Drawable):
    """Base of the iterators: all threads' copies of one C++ iterator, moved together."""

    def access(self, pointer_offset: int = 0) -> Access:
        """The addresses and predicates at the current position."""
        raise NotImplementedError

    def lane_map(self) -> LaneMap:
        """The current position as coordinates."""
        raise NotImplementedError

    def defects(self) -> list[str]:
        """What the C++ gets wrong with these arguments at the current position, in words."""
        raise NotImplementedError

    def load(self, memory: np.ndarray, pointer_offset: int = 0) -> np.ndarray:
        """Reads a fragment, [thread, register], from flat `memory`. Masked registers are zero."""
        return self.access(pointer_offset).load(memory)

    def store(self, memory: np.ndarray, fragment: np.ndarray, pointer_offset: int = 0) -> None:
        """Writes the unmasked registers of `fragment` to flat `memory`."""
        self.access(pointer_offset).store(memory, fragment)

    def draw(self, by: str = "thread") -> "Picture":
        """A matplotlib figure of the current position, coloured `by` "thread", "warp" or "register"."""
        from .drawing import draw_ownership

        return draw_ownership(self.lane_map(), by, repr(self), self.defects(), mark_missed=False)


def check_model(model: object) -> LaneMap:
    if not isinstance(model, LaneMap):
        hint = "; an iterator's is its lane_map()" * isinstance(model, TileCursor)
        raise TypeError(f"expected a lane model, got {type(model).__name__}{hint}")
    return model
