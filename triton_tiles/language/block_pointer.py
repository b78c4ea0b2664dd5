"""A block pointer made of plain pointers and masks, with the arguments of the one that Triton 3.9 removed."""

from typing import Any

import triton
import triton.language as tl

from ..runtime.frontend import aggregate, as_tuple, is_tensor


@triton.constexpr_function
def _checked_axes(boundary_check: Any, rank: int) -> int:
    """The axes to check, as a bit for each."""
    axes = [boundary_check] if isinstance(boundary_check, int) else list(boundary_check or ())
    axes = [getattr(axis, "value", axis) for axis in axes]
    if any(not 0 <= axis < rank for axis in axes):
        raise ValueError(f"boundary_check is {tuple(axes)}, but the block has {rank} axes")
    return sum(1 << axis for axis in set(axes))


@triton.constexpr_function
def _padding(option: str | None, dtype: tl.dtype) -> float:
    if option not in (None, "", "zero", "nan"):
        raise ValueError(f'padding_option must be "", "zero" or "nan", not {option!r}')
    if option == "nan" and not dtype.is_floating():
        raise ValueError(f'padding_option "nan" needs a floating-point type, not {dtype}')
    return float("nan") if option == "nan" else 0.0


@aggregate
class BlockPointer:
    """A window of `block_shape` at `offsets` in a strided tensor of `shape`. `dtype` is that of `base`."""

    base: tl.tensor
    shape: tl.tuple
    strides: tl.tuple
    offsets: tl.tuple
    block_shape: tl.tuple
    dtype: tl.constexpr

    @triton.jit
    def _steps(self, axis: tl.constexpr) -> tl.tensor:
        """0, 1, 2, ... along one axis of the block."""
        # Not a reshape: across one, Triton 3.6 forgets that the indices are contiguous, and stops vectorising.
        steps = tl.arange(0, self.block_shape[axis])
        for other in tl.static_range(len(self.block_shape)):
            if other != axis:
                steps = tl.expand_dims(steps, other)
        return steps

    @triton.jit
    def _indices(self, axis: tl.constexpr) -> tl.tensor:
        """The coordinates along an axis of the tensor. A block with fewer axes than the tensor spans the last ones."""
        block_axis: tl.constexpr = axis - len(self.shape) + len(self.block_shape)
        return self.offsets[axis] if block_axis < 0 else self.offsets[axis] + self._steps(block_axis)

    @triton.jit
    def _pointers(self) -> tl.tensor:
        # Only the corner moves when the block advances, so the compiler hoists the rest out of a loop.
        corner, within = self.base, 0
        for axis in tl.static_range(len(self.shape)):
            corner += self.offsets[axis] * self.strides[axis]
            within += self._steps(axis) * self.strides[axis]
        return corner + within

    @triton.jit
    def _inside(self, axes: tl.constexpr) -> tl.tensor:
        """Which elements lie inside the tensor, along each axis whose bit is set in `axes`."""
        inside = True
        for axis in tl.static_range(len(self.shape)):
            if axes >> axis & 1:
                index = self._indices(axis)
                inside &= (index >= 0) & (index < self.shape[axis])
        return inside

    @triton.jit
    def _moved(self, axis: tl.constexpr, step: tl.tensor) -> "BlockPointer":
        offsets: tl.tuple = ()
        for other in tl.static_range(len(self.offsets)):
            offset = self.offsets[other]
            offsets += (offset + tl.cast(step, offset.dtype) if other == axis else offset,)
        return BlockPointer(self.base, self.shape, self.strides, offsets, self.block_shape, self.dtype)

    @triton.jit
    def advance(self, offsets: tl.tuple) -> "BlockPointer":
        steps = as_tuple(offsets)
        tl.static_assert(len(steps) == len(self.offsets), "advance needs one offset for each axis of the block")
        for axis in tl.static_range(len(steps)):
            self = self._moved(axis, steps[axis])
        return self


@triton.jit
def make_block_ptr(
    base: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    offsets: tl.tuple,
    block_shape: tl.constexpr,
    order: tl.constexpr = None,
) -> BlockPointer:
    """Make a block pointer. `order` is not needed: the compiler finds the contiguous axis from the strides."""
    rank: tl.constexpr = len(as_tuple(block_shape))
    tl.static_assert(
        len(as_tuple(shape)) == rank and len(as_tuple(strides)) == rank and len(as_tuple(offsets)) == rank,
        "shape, strides, offsets and block_shape must have the same length",
    )
    wide_strides = [tl.cast(stride, tl.int64) for stride in as_tuple(strides)]
    start = [offset + tl.cast(0, tl.int32) for offset in as_tuple(offsets)]
    return BlockPointer(base, as_tuple(shape), wide_strides, start, as_tuple(block_shape), base.dtype)


@triton.jit
def advance(base: BlockPointer, offsets: tl.tuple) -> BlockPointer:
    """A new block pointer, moved by one number of elements along each axis. They may be negative."""
    return base.advance(offsets)


@triton.jit
def load(
    pointer: BlockPointer | tl.tensor,
    mask: tl.tensor = None,
    other: tl.tensor = None,
    boundary_check: tl.constexpr = None,
    padding_option: tl.constexpr = None,
    cache_modifier: tl.constexpr = None,
    eviction_policy: tl.constexpr = None,
    volatile: tl.constexpr = False,
) -> tl.tensor:
    """The block, padded past the edges of the axes in `boundary_check`. For ordinary pointers it is `tl.load`."""
    if is_tensor(pointer):
        tl.static_assert(boundary_check is None and padding_option is None, "ordinary pointers take a mask")
        return tl.load(
            pointer, mask, other, cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile
        )
    else:
        tl.static_assert(mask is None and other is None, "a block pointer takes boundary_check, not mask or other")
        return tl.load(
            pointer._pointers(),
            pointer._inside(_checked_axes(boundary_check, len(pointer.shape))),
            _padding(padding_option, pointer.dtype.element_ty),
            cache_modifier=cache_modifier,
            eviction_policy=eviction_policy,
            volatile=volatile,
        )


@triton.jit
def store(
    pointer: BlockPointer | tl.tensor,
    value: tl.tensor,
    mask: tl.tensor = None,
    boundary_check: tl.constexpr = None,
    cache_modifier: tl.constexpr = None,
    eviction_policy: tl.constexpr = None,
) -> None:
    """Store the block, but not past the edges of the axes in `boundary_check`. For ordinary pointers, `tl.store`."""
    if is_tensor(pointer):
        tl.static_assert(boundary_check is None, "ordinary pointers take a mask")
        tl.store(pointer, value, mask, cache_modifier=cache_modifier, eviction_policy=eviction_policy)
    else:
        tl.static_assert(mask is None, "a block pointer takes boundary_check, not mask")
        inside = pointer._inside(_checked_axes(boundary_check, len(pointer.shape)))
        tl.store(pointer._pointers(), value, inside, cache_modifier=cache_modifier, eviction_policy=eviction_policy)
