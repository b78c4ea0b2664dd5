"""Plans a linear cross-entropy, or log-probabilities: the chunks of tokens, and the kernels round the products.

No kernel is told anything about the number of tokens as it compiles, so one serves every length.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.loss.gradient import cross_entropy_gradient, label_logits, scale_unless_one
from ..kernels.loss.log_probs import GroupSums, LogProbResults, finish_log_probs
from ..kernels.loss.tokens import Targets, TokenVectors, largest_magnitude, sum_losses, weigh_tokens
from ..language.view import View
from ..runtime.device import Device
from ..runtime.plan import Int
from ..runtime.sizes import least
from .builder import PlanBuilder
from .names import kernel_name
from .strided import VECTOR_BYTES, Strided, ceil_div, extent, power_of_two

_TILE_ELEMENTS, _TILE_TOKENS, _WARPS = 4096, 2048, 8
_TILE_OF_GROUPS = 4, 512  # wide, as each step along a row waits for its loads

# Each chunk reads and writes the whole weight gradient and rounds it once more, so chunks are few and long.
LOSS_CHUNKS, LOG_PROB_CHUNKS = 3, 4  # as a rule. With 4, a chunk and its workspaces hold under a third of the logits.
_MOST_CHUNKS = 8
_FEWEST_ROWS = 1024  # with fewer, adding to the weight gradient waits for memory
_SMALL_CHUNK_BYTES, _LARGE_CHUNK_BYTES = 2**26, 2**30
_TILE_ROWS, _TILE_WIDTHS = 128, (192, 256)  # of a large product


def chunk_rows(device: Device, tokens: int, row_bytes: int, features: int, usual_chunks: int) -> int:
    """The tokens in each chunk but the last. A token's scores take `row_bytes`."""
    size = tokens * row_bytes
    chunks = min(usual_chunks, ceil_div(size, _SMALL_CHUNK_BYTES), tokens // _FEWEST_ROWS)
    chunks = min(max(chunks, ceil_div(size, _LARGE_CHUNK_BYTES)), _MOST_CHUNKS)
    if chunks <= 1:
        return max(tokens, 1)
    # An input gradient has few tiles and a long K, so a chunk grows a little if that fills the last wave.
    tile_rows = ceil_div(tokens, _TILE_ROWS)
    even = ceil_div(tile_rows, chunks)

    def total_time(rows: int) -> float:
        whole, rest = divmod(tile_rows, rows)
        return whole * _product_time(device, rows, features) + _product_time(device, rest, features)

    return _TILE_ROWS * min(range(even, even + even // 8 + 1), key=total_time)


def _product_time(device: Device, tile_rows: int, columns: int) -> float:
    """Waves times the tile's width, for the better width. Tiles that fill less than a wave share out their K."""

    def waves(tiles: int) -> float:
        programs = device.multiprocessors
        return 1 / (programs // tiles) if 0 < tiles < programs else ceil_div(tiles, programs)

    return min(width * waves(tile_rows * ceil_div(columns, width)) for width in _TILE_WIDTHS)


def plan_weigh_tokens(
    builder: PlanBuilder,
    classes: int,
    ignore_index: int,
    target: Strided,
    class_weights: Strided | None,
    result_gradient: Strided | None,
    label_smoothing: Strided | None,
    z_loss: Strided | None,
    mean_divisor: Strided | None,
    *vectors: Strided | None,
) -> None:
    """The labels are the plan's result."""
    tokens = _token_vectors(vectors)._replace(label=_pointer(builder.result(target.shape, torch.int32)))
    ignored = Int(ignore_index, wide=True)
    targets = Targets(_vector(target), Int(target.shape[0]), ignored, Int(classes), _pointer(class_weights))
    options = (_pointer(label_smoothing), _pointer(z_loss))
    arguments = (targets, _vector(result_gradient), *options, tokens, _pointer(mean_divisor), _TILE_TOKENS)
    why = "check the targets, and weigh each token's terms"
    _launch(builder, weigh_tokens, 1, arguments, why, debug=True, sanitize_overflow=False)  # `debug` keeps assertions


def plan_label_logits(
    builder: PlanBuilder, x: Strided, weight: Strided, bias: Strided | None, *vectors: Strided | None
) -> None:
    count, features = x.shape
    tile = _tile(features, 1024)
    views = (x.view(spanning=(0, 1)), weight.view(spanning=(0, 1)), _vector(bias))
    arguments = (*views, Int(count), extent(features, [(x, 1), (weight, 1)]), _token_vectors(vectors), tile)
    why = "each label's logit, which shifts its row"
    _launch(builder, label_logits, ceil_div(count, tile[0]), arguments, why, name=kernel_name("label_logits", tile))


def plan_cross_entropy_gradient(
    builder: PlanBuilder,
    classes: int,
    scores: Strided,
    class_weights: Strided | None,
    softcap: Strided | None,
    *vectors: Strided | None,
) -> None:
    """`scores` is a contiguous matrix whose rows are padded past `classes`."""
    count, pitch = scores.shape
    tile = _tile(pitch, _TILE_ELEMENTS)
    arguments = (
        scores.pointer(),
        Int(count),
        Int(classes),
        Int(pitch, VECTOR_BYTES // scores.dtype.itemsize, wide=True),
        _token_vectors(vectors),
        _pointer(class_weights),
        _pointer(softcap),
        tile,
    )
    why, name = "scores to their gradient, in place", kernel_name("cross_entropy_gradient", tile)
    _launch(builder, cross_entropy_gradient, ceil_div(count, tile[0]), arguments, why, name=name)


def plan_largest_magnitude(builder: PlanBuilder, values: Strided) -> None:
    result = builder.result((1, 1), values.dtype)
    arguments = (_pointer(values), Int(values.shape[0]), _pointer(result), _TILE_TOKENS)
    _launch(builder, largest_magnitude, 1, arguments, "the largest of the rows' scales")


def plan_sum_losses(
    builder: PlanBuilder,
    classes: int,
    reduces: int,
    result: Strided,
    class_weights: Strided | None,
    mean_divisor: Strided | None,
    *vectors: Strided | None,
) -> None:
    sizes = (Int(TokenVectors(*vectors).counted.shape[0]), Int(classes))
    inputs = (_pointer(class_weights), _token_vectors(vectors), _pointer(mean_divisor))
    _launch(builder, sum_losses, 1, (_pointer(result), *sizes, *inputs, bool(reduces), _TILE_TOKENS), "the loss")


def plan_finish_log_probs(
    builder: PlanBuilder, counted: Strided, inverse_temperature: Strided, *tensors: Strided
) -> None:
    """The `tensors` are contiguous: the results, and then the matrices of each `GroupSums`."""
    first, each = len(LogProbResults._fields), len(GroupSums._fields) - 1
    parts = tuple(
        GroupSums(Int(tensors[start].shape[1], wide=True), *map(_pointer, tensors[start : start + each]))
        for start in range(first, len(tensors), each)
    )
    count, results = counted.shape[0], LogProbResults(*map(_pointer, tensors[:first]))
    arguments = (parts, Int(count), _pointer(counted), _pointer(inverse_temperature), results, _TILE_OF_GROUPS)
    why = "the groups' sums to each token's results"
    _launch(builder, finish_log_probs, ceil_div(count, _TILE_OF_GROUPS[0]), arguments, why)


def plan_scale_unless_one(builder: PlanBuilder, values: Strided, factor: Strided) -> None:
    """`values` is contiguous. There is one wave of programs, so that doing nothing takes no time."""
    size = math.prod(values.shape)
    multiple_of = math.gcd(values.shape[-1], VECTOR_BYTES // values.dtype.itemsize)
    arguments = (values.pointer(), Int(size, multiple_of, wide=True), _pointer(factor), _TILE_ELEMENTS)
    programs = least(ceil_div(size, _TILE_ELEMENTS), 8 * builder.device.multiprocessors)
    _launch(builder, scale_unless_one, programs, arguments, "times the loss's gradient, unless that is 1")


def _launch(builder: PlanBuilder, kernel: Any, programs: int, arguments: Sequence[Any], why: str, **rest: Any) -> None:
    builder.launch(kernel, programs, arguments, why, num_warps=_WARPS, **builder.overlap, **rest)


def _tile(columns: int, widest: int) -> tuple[int, int]:
    width = power_of_two(columns, 256, widest)
    return _TILE_ELEMENTS // width, width


def _pointer(x: Strided | None) -> Any:
    """Aligned only to its elements, wherever a chunk starts. A number stays one."""
    return x and x._replace(alignment=min(x.alignment, x.dtype.itemsize)).pointer()


def _vector(x: Strided | None) -> Any:
    return x and View(_pointer(x), (Int(x.strides[0], wide=True),))


def _token_vectors(vectors: Sequence[Strided | None]) -> TokenVectors:
    return TokenVectors(*map(_pointer, vectors))
