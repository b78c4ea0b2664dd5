"""The kernels that run between the products of a linear cross-entropy. Both usually have next to nothing to do."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..language import make_tile_iterator, math
from ..language.iterator import TileIterator
from ..language.ordering import await_earlier_kernels

# A logit that is `d` above its row's shift is stored as exp(d). Past this limit it is stored as `limit - d`, which is
# negative. The limit leaves room to add up a row's exponentials, and to divide by their sum.
LARGEST_EXPONENT = tl.constexpr(60.0)
_LARGEST_SUM = tl.constexpr(1e26)  # just under exp(LARGEST_EXPONENT)

# A rewritten row is scaled to this magnitude, so that small probabilities survive in fp16.
_ROW_MAGNITUDE = tl.constexpr(4096.0)


class TokenVectors(NamedTuple):
    """Pointers to one value for each token, or None for a term that the loss lacks.

    A token's loss is `label_weight * nll + smoothing_weight * smoothed_nll + z_weight * logsumexp ** 2`.
    """

    label: Any
    label_weight: Any
    smoothing_weight: Any
    z_weight: Any
    loss_gradient: Any
    shift: Any  # with `others`, only if the scores are exponentials
    others: Any  # the sum of a row's exponentials, without the label's
    # Written by the kernel:
    nll: Any
    smoothed_nll: Any  # the sum of every class's negated log-probability, times the class's weight
    logsumexp: Any
    row_scale: Any


@triton.jit
def _load(vector: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if vector is None:
        return 0.0
    else:
        return tl.load(vector + rows, inside, 0)


@triton.jit
def _as_logits(scores: tl.tensor, tokens: TokenVectors) -> tl.tensor:
    """The logits that scores stand for, less the row's shift if it has one."""
    values = math.convert(scores, tokens.nll.dtype.element_ty)
    if tokens.shift is not None:
        values = tl.where(values < 0, LARGEST_EXPONENT - values, tl.log(values))
    return values


@triton.jit
def _class_weights(class_weights: tl.tensor, tile: TileIterator, classes: tl.tensor) -> tl.tensor:
    if class_weights is None:
        return 1.0
    else:
        return tl.load(class_weights + tile.indices(1), tile.indices(1) < classes, 0)


@triton.jit
def _rewrite_rows(
    first: TileIterator,
    classes: tl.tensor,
    tokens: TokenVectors,
    inside: tl.tensor,
    label_score: tl.tensor,
    class_weights: tl.tensor,
    softcap: tl.tensor,
) -> None:
    """Overwrite whole rows with their gradients, after a first pass that finds their softmax's denominators."""
    rows, label_logit = first.indices(0), _as_logits(label_score, tokens)
    total, weighted_logits = tl.zeros_like(label_logit), tl.zeros_like(label_logit)
    peak = tl.full(rows.shape, -3e38, label_logit.dtype)  # finite, so that a tile of -inf makes no NaN
    all_weights = tl.zeros_like(label_logit)
    tile = first
    for _ in range(first.tiles()):
        exists = tile.indices(1) < classes
        logits = tl.where(exists, _as_logits(tile.load(), tokens), float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        total = total * math.exp(peak - higher) + tl.sum(math.exp(logits - higher), 1, keep_dims=True)
        peak = higher
        if tokens.smoothing_weight is not None:
            weights = tl.where(exists, _class_weights(class_weights, tile, classes), 0.0)
            weighted_logits += tl.sum(tl.where(exists, logits * weights, 0.0), 1, keep_dims=True)
            all_weights += tl.sum(weights, 1, keep_dims=True)
        tile = tile.next()

    log_total = tl.log(total)
    logsumexp = _load(tokens.shift, rows, inside) + peak + log_total
    tl.store(tokens.nll + rows, peak - label_logit + log_total, inside)
    tl.store(tokens.logsumexp + rows, logsumexp, inside)
    if tokens.smoothing_weight is not None:
        tl.store(tokens.smoothed_nll + rows, all_weights * logsumexp - weighted_logits, inside)

    label, label_weight = _load(tokens.label, rows, inside), _load(tokens.label_weight, rows, inside)
    smoothing_weight = _load(tokens.smoothing_weight, rows, inside)
    total_weight = label_weight + smoothing_weight * all_weights
    softmax_weight = total_weight + 2 * _load(tokens.z_weight, rows, inside) * logsumexp
    bound = math.maximum(tl.abs(total_weight), tl.abs(softmax_weight))
    magnification = tl.where(bound == 0, 0.0, math.divide(tl.full((1, 1), _ROW_MAGNITUDE, bound.dtype), bound))
    tl.store(tokens.row_scale + rows, _load(tokens.loss_gradient, rows, inside) * bound * (1 / _ROW_MAGNITUDE), inside)
    softmax_weight = math.divide(softmax_weight, total)
    tile = first
    for _ in range(first.tiles()):
        logits = _as_logits(tile.load(), tokens)
        gradient = softmax_weight * math.exp(logits - peak) - tl.where(tile.indices(1) == label, label_weight, 0.0)
        if tokens.smoothing_weight is not None:
            gradient -= smoothing_weight * _class_weights(class_weights, tile, classes)
        if softcap is not None:
            tanh = logits * (1 / softcap).to(logits.dtype)
            gradient *= 1 - tanh * tanh
        tile.store(math.convert(gradient * magnification, label_score.dtype))
        tile = tile.next()


@triton.jit
def cross_entropy_gradient(
    scores: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    pitch: tl.tensor,
    tokens: TokenVectors,
    class_weights: tl.tensor,
    softcap: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Turn `count` rows of scores, in place, into the gradient of their logits divided by each row's `row_scale`.

    The scores are logits, or exponentials of logits less a shift, which is the label's logit. A row of exponentials
    is already proportional to its gradient everywhere but at the label, so only that element is written, unless the
    row overflowed. Rows are padded to `pitch`.
    """
    await_earlier_kernels()
    start = tl.program_id(0) * tile[0]
    first = make_tile_iterator(scores, (count, pitch), (pitch, 1), (start, 0), tile, 1)
    rows = first.indices(0)
    inside = rows < count
    label_pointers = scores + rows * pitch + _load(tokens.label, rows, inside)
    label_score = tl.load(label_pointers, inside, 1.0)
    tl.debug_barrier()  # every warp reads the label's score before any overwrites it

    if tokens.shift is None:
        _rewrite_rows(first, classes, tokens, inside, label_score, class_weights, softcap)
    else:
        others, label_weight = _load(tokens.others, rows, inside), _load(tokens.label_weight, rows, inside)
        nll = libdevice.log1p(others)
        logsumexp = _load(tokens.shift, rows, inside) + nll
        z_slope = 2 * _load(tokens.z_weight, rows, inside) * logsumexp
        softmax_weight = label_weight + z_slope
        shift_is_right = tl.abs(math.convert(label_score, others.dtype) - 1) < 0.5
        is_proportional = shift_is_right & (others < _LARGEST_SUM) & ((softmax_weight != 0) | (label_weight == 0))
        if tl.min(is_proportional.to(tl.int32)) == 1:
            at_label = tl.where(softmax_weight == 0, 0.0, (z_slope - label_weight * others) / softmax_weight)
            row_scale = _load(tokens.loss_gradient, rows, inside) * softmax_weight / (1 + others)
            tl.store(label_pointers, math.convert(at_label, label_score.dtype), inside)
            tl.store(tokens.nll + rows, nll, inside)
            tl.store(tokens.logsumexp + rows, logsumexp, inside)
            tl.store(tokens.row_scale + rows, row_scale, inside)
        else:
            _rewrite_rows(first, classes, tokens, inside, label_score, class_weights, softcap)


@triton.jit
def scale_unless_one(values: tl.tensor, size: tl.tensor, factor_pointer: tl.tensor, tile: tl.constexpr) -> None:
    """Multiply a vector by a number in place. The programs take its tiles in turn, and touch none if that is 1."""
    await_earlier_kernels()
    factor = tl.load(factor_pointer)
    if factor != 1:
        for start in range(tl.program_id(0).to(size.dtype) * tile, size, tl.num_programs(0) * tile):
            part = make_tile_iterator(values, (size,), (1,), (tl.multiple_of(start, tile),), (tile,), 0)
            part.store(math.convert(math.convert(part.load(), factor.dtype) * factor, values.dtype.element_ty))
