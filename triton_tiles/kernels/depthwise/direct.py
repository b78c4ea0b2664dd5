"""The definition of the forward pass and of the input gradient, one tap at a time, at any coordinates."""

import triton
import triton.language as tl

from ...language import View
from ...language.iterator import view_iterator
from .registers import Images, filter_taps, widen


@triton.jit
def first_filter(channel: tl.tensor, window: tl.constexpr) -> tl.tensor:
    """The first of the `window.summed_channels` filters that contribute to a channel of the result."""
    return channel * window.summed_channels


@triton.jit
def source_channel(channel: tl.tensor, member: tl.tensor, window: tl.constexpr) -> tl.tensor:
    """The source channel that the `member`th of those filters slides over."""
    if window.multiplier == 1:
        return channel
    elif window.transposed:
        return first_filter(channel, window) + member
    else:
        return channel // window.multiplier


@triton.jit
def _term(output: tl.tensor, index: tl.tensor, window: tl.constexpr, across: tl.constexpr) -> tl.tuple:
    """The tap and the source position of an output's term `index` along one axis, and whether it has that term."""
    axis: tl.constexpr = window.columns if across else window.rows
    if not window.transposed:
        return index, output * axis.stride + index * axis.dilation - axis.before, True
    elif axis.stride > axis.dilation:  # fewer source positions than taps lie under the filter
        reach = (output + axis.before) % axis.stride + index * axis.stride
        exists = (reach % axis.dilation == 0) & (reach < axis.span)
        return reach // axis.dilation, (output + axis.before) // axis.stride - index, exists
    else:
        distance = output + axis.before - index * axis.dilation
        return index, distance // axis.stride, distance % axis.stride == 0


@triton.jit
def direct_sum(
    source: Images,
    weight: View,
    batch: tl.tuple,
    channel: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    window: tl.constexpr,
) -> tl.tensor:
    """Add the convolution at `rows` and `columns` to `total`."""
    for member in range(window.summed_channels):
        plane = batch + (source_channel(channel, member, window),)
        place = batch + (first_filter(channel, window) + member,)
        for i in range(window.terms[0]):
            r, y, has_row = _term(rows, i, window, across=False)
            for j in range(window.terms[1]):
                s, x, has_column = _term(columns, j, window, across=True)
                exists = has_row & has_column
                pixels = view_iterator(source.view, plane, (source.height, source.width), (y, x), (), 1, "both")
                taps = filter_taps(weight, place, (r, s), window, "end")
                pixel, tap = pixels.clear_mask(exists == 0).load(), taps.load()
                total = tl.where(exists, total + widen(pixel) * widen(tap), total)
    return total
