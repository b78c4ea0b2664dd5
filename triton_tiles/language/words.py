"""Two neighbouring 16-bit elements as one int32, by which TMA can move the halves of an interleaved tensor together."""

import triton
import triton.language as tl


@triton.jit
def unpack(word: tl.tensor, half: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return (word >> 16 * half).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def pack(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return first.to(tl.uint16, bitcast=True).to(tl.int32) | second.to(tl.uint16, bitcast=True).to(tl.int32) << 16
