"""Finds which of a tensor's sizes and strides grow with the batch and the sequence, and which lengths share a plan.

A wrong guess does no harm: a recording serves only tensors that have the very form that it was made for.
"""

import functools
from collections.abc import Sequence

from ...runtime.sizes import Monomial

MOST_TOKENS_PLANNED_EXACTLY = 16
_RANGES_PER_OCTAVE, _NARROWEST_RANGE, _WIDEST_RANGE = 4, 16, 1024
OCTAVES = [1 << power for power in range(4, 18)]  # the tops of those that are prepared


def most_tokens(tokens: int) -> int:
    """The top of the range that holds this number of tokens. Tiles are chosen for that."""
    octave = 1 << (tokens - 1).bit_length() - 1
    width = min(max(octave // _RANGES_PER_OCTAVE, _NARROWEST_RANGE), _WIDEST_RANGE)
    return -(-tokens // width) * width


def top_of_octave(tokens: int) -> int:
    """As `most_tokens`, for ranges so wide that all of them together need few kernels."""
    return max(1 << (tokens - 1).bit_length(), OCTAVES[0])


def ranges_near(tokens: int, count: int) -> list[int]:
    """The tops of its own range, and of `count` on either side."""
    tops = [most_tokens(MOST_TOKENS_PLANNED_EXACTLY + 1)]
    while len(tops) <= count or tops[-count - 1] < tokens:
        tops.append(most_tokens(tops[-1] + 1))
    return tops[-2 * count - 1 :]


@functools.lru_cache(64)  # the tensors of a step have few layouts
def symbolic_layout(
    shape: Sequence[int], strides: Sequence[int], batch: int, length: int, likeliest: int
) -> tuple[tuple[Monomial, ...], tuple[Monomial, ...]]:
    """The sizes and the strides, in the batch size and the length. A batch of 1 is no symbol.

    Where several axes could hold the length, as when it equals the number of heads, the `likeliest` does.
    """
    sizes = _symbolic_shape(shape, batch, length, likeliest)
    steps, inner = [Monomial(stride) for stride in strides], Monomial(1)
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        if strides[axis] and strides[axis] % inner.at(batch, length) == 0:
            steps[axis] = inner._replace(factor=strides[axis] // inner.at(batch, length))
        if strides[axis]:
            (_, *powers), (_, *more) = steps[axis], sizes[axis]
            inner = Monomial(1, powers[0] + more[0], powers[1] + more[1])
    return tuple(sizes), tuple(steps)


def _symbolic_shape(shape: Sequence[int], batch: int, length: int, likeliest: int) -> list[Monomial]:
    """For (batch, ..., length, ..., columns), or for rows of which each token has as many."""
    sizes, tokens = [Monomial(size) for size in shape], batch * length
    axes = [*range(max(len(shape) - 1, 1) if shape else 0)]
    if likeliest in axes and (shape[likeliest] == length or (likeliest == 0 and shape[0] % tokens == 0)):
        axes = [likeliest]
    if batch > 1 and len(shape) > 2 and shape[0] == batch and any(shape[axis] == length for axis in axes if axis):
        sizes[0], axes = Monomial(1, 1, 0), [axis for axis in axes if axis]
    if along := [axis for axis in axes if shape[axis] == length]:
        sizes[along[-1]] = Monomial(1, 0, 1)
    elif along := [axis for axis in axes if shape[axis] and shape[axis] % tokens == 0]:
        sizes[along[0]] = Monomial(shape[along[0]] // tokens, int(batch > 1), 1)
    return sizes
