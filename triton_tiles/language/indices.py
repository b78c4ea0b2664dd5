"""What epilogues do with an element's index: draw a random number for it, and rank it for `argmax`."""

import triton
import triton.language as tl


@triton.jit
def uniform(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A number in [0, 1) that depends only on two int64 values, so that a backward pass can draw it again.

    Philox would cost several times a whole GELU. This is three multiply-xorshift rounds with the constants of
    Wellons's `triple32` hash, and half of the seed goes in before each of the first two.
    """
    bits = index.to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ bits >> 17) * 0xED5AD4BB + ((seed >> 32) + (index >> 32)).to(tl.uint32)
    bits = (bits ^ bits >> 11) * 0xAC4C1B51
    bits = (bits ^ bits >> 15) * 0x31848BAB
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the fp32 `x` does, with NaN on top and both zeros equal."""
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(x != x, 0x7FFFFFFF, tl.where(x < 0, -magnitude, magnitude))
