"""Rearranges the elements that one lane holds. A tuple of tensors stands for its registers, and indexing it is free."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def deinterleave(tile: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Split a tile into `tile[:, i::count]` for each `i`. `count` is a power of two."""
    parts: tl.tuple = (tile,)
    for _ in tl.static_range(log2(count)):
        halves = [part.reshape(part.shape[0], part.shape[1] // 2, 2).split() for part in parts]
        parts = [half[0] for half in halves] + [half[1] for half in halves]
    return parts


@triton.jit
def interleave(parts: tl.tuple) -> tl.tensor:
    """Join the parts column by column: the reverse of `deinterleave`."""
    for _ in tl.static_range(log2(len(parts))):
        pairs: tl.tuple = ()
        for index in tl.static_range(len(parts) // 2):
            pairs += (tl.interleave(parts[index], parts[index + len(parts) // 2]),)
        parts = pairs
    return parts[0]


@triton.jit
def _dropping(words: tl.tuple, count: tl.constexpr, condition: tl.tensor) -> tl.tuple:
    """Drop the first `count` words where the condition holds, and the last `count` elsewhere."""
    kept: tl.tuple = ()
    for index in tl.static_range(len(words) - count):
        kept += (tl.where(condition, words[index + count], words[index]),)
    return kept


@triton.jit
def shifted(words: tl.tuple, skew: tl.tensor) -> tl.tuple:
    """Shift a run of 32-bit words down by `skew` bytes, which is under 16. The result is four words shorter."""
    words = _dropping(_dropping(words, 2, (skew & 8) > 0), 1, (skew & 4) > 0)
    moved: tl.tuple = ()
    for index in tl.static_range(len(words) - 1):
        pair = words[index + 1].to(tl.uint64) << 32 | words[index].to(tl.uint64)
        moved += ((pair >> ((skew & 3) * 8).to(tl.uint64)).to(tl.uint32),)
    return moved
