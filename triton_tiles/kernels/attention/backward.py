"""The backward pass of attention, which computes the weights again.

With weights p and their gradients g, the logits' gradients are p * (g - delta), where delta is the row's sum of p * g.
That sum is also the product of the output and its gradient, which takes no walk along the keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...language import math
from ...language.ordering import await_earlier_kernels
from ...language.store_stage import StoreStage, run_epilogue, store_tile
from ...language.view import View, read
from ...runtime.frontend import is_none
from .parts import (
    Dropout,
    Heads,
    Operands,
    Statistics,
    dot,
    dropped,
    keys_and_values,
    place,
    read_rows,
    tokens_of,
    write_rows,
)

_ROWS_SEARCHED = tl.constexpr(1024)  # at once


class Incoming(NamedTuple):
    """The gradients of the forward pass's results."""

    output: View
    logsumexp: View | None
    weights: View | None


class Softmax(NamedTuple):
    """How the weights came about. The accumulators of `derivative` are the scores and their logits' gradients."""

    scoring: StoreStage
    derivative: StoreStage
    dropout: Dropout | None
    statistics: Statistics


@triton.jit
def _weights(scores: tl.tensor, softmax: Softmax, at: tl.tuple, m: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Before dropout. The tile may have its rows along either axis."""
    logits = run_epilogue(softmax.scoring, at, (scores,))[0].to(tl.float32)
    maxima = read_rows(softmax.statistics.maxima, at[:2], at[2], m)
    normalisers = read_rows(softmax.statistics.normalisers, at[:2], at[2], m)
    return tl.where((at[2] < m) & (at[3] < n), math.exp(logits - maxima) * normalisers, 0.0)


@triton.jit
def _weight_gradients(
    products: tl.tensor, incoming: Incoming, softmax: Softmax, heads: Heads, at: tl.tuple, m: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """From the `products` of the output's gradient and the values."""
    if not is_none(incoming.weights):
        products += read(incoming.weights, at, (None, None, m, n)).to(tl.float32)
    return dropped(products, softmax.dropout, heads, at, m, n)


@triton.jit
def _score_gradients(
    scores: tl.tensor, gradients: tl.tensor, softmax: Softmax, at: tl.tuple, m: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """From the logits' `gradients`."""
    gradients = run_epilogue(softmax.derivative, at, (scores, gradients))[0]
    return tl.where((at[2] < m) & (at[3] < n), gradients, 0.0)


@triton.jit
def query_gradients(
    operands: Operands,
    output: View,
    softmax: Softmax,
    sinks: View,
    incoming: Incoming,
    deltas: View,
    query_gradient: View,
    sink_gradient: View,
    argument_gradients: StoreStage,
    heads: Heads,
    m: tl.tensor,
    n: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Also writes the `deltas`, and the gradients of the sinks and of the logits' arguments, such as a trained bias."""
    await_earlier_kernels()
    head, first_row = place(heads, m, tile[0])
    rows = first_row + tl.arange(0, tile[0])
    queries = tokens_of(operands.query, head, m, heads.key_size, tile[0], heads.key_tile).advance(first_row).load()
    outputs = tokens_of(output, head, m, heads.value_size, tile[0], heads.value_tile).advance(first_row).load()
    given = tokens_of(incoming.output, head, m, heads.value_size, tile[0], heads.value_tile).advance(first_row).load()
    keys, values = keys_and_values(operands, heads, head, n, tile[1])
    first, end = 0, n
    if is_none(argument_gradients):
        first = tl.min(tl.where(rows < m, read_rows(softmax.statistics.firsts, head, rows, m), n)) // tile[1] * tile[1]
        end = tl.minimum(tl.max(tl.where(rows < m, read_rows(softmax.statistics.ends, head, rows, m), 0)), n)

    delta = tl.sum(outputs.to(tl.float32) * given.to(tl.float32), 1)
    if not is_none(incoming.logsumexp):
        delta -= read_rows(incoming.logsumexp, head, rows, m).to(tl.float32)
    if not is_none(incoming.weights):
        for start in range(first, end, tile[1]):
            at = head + (rows[:, None], start + tl.arange(0, tile[1])[None, :])
            weights = _weights(dot(queries, keys.advance(start).load().T, None, heads), softmax, at, m, n)
            own = _weight_gradients(tl.zeros_like(weights), incoming, softmax, heads, at, m, n)
            delta += tl.sum(tl.where(at[3] < n, weights * own, 0.0), 1)
    write_rows(deltas, head, rows, m, delta)
    if not is_none(sink_gradient):
        logits = read_rows(sinks, head, rows, m).to(tl.float32) - read_rows(softmax.statistics.maxima, head, rows, m)
        shares = math.exp(logits) * read_rows(softmax.statistics.normalisers, head, rows, m)
        write_rows(sink_gradient, head, rows, m, -shares * delta)

    sums = tl.zeros((tile[0], heads.key_tile), tl.float32)
    for start in range(first, end, tile[1]):
        at = head + (rows[:, None], start + tl.arange(0, tile[1])[None, :])
        block = keys.advance(start).load()
        scores, products = dot(queries, block.T, None, heads), dot(given, values.advance(start).load().T, None, heads)
        gradients = _weight_gradients(products, incoming, softmax, heads, at, m, n) - delta[:, None]
        gradients *= _weights(scores, softmax, at, m, n)
        if not is_none(argument_gradients):
            own_place = first_row // tile[0], tl.cast(start, n.dtype) // tile[1]
            store_tile(argument_gradients, head + own_place + at[2:], (scores, gradients))
        sums = dot(_score_gradients(scores, gradients, softmax, at, m, n), block, sums, heads)
    tokens_of(query_gradient, head, m, heads.key_size, tile[0], heads.key_tile).advance(first_row).store(sums)


@triton.jit
def _rows_that_see(
    statistics: Statistics, head: tl.tuple, first_key: tl.tensor, end_key: tl.tensor, m: tl.tensor
) -> tl.tuple:
    """The first query that may have a weight on any of these keys, and the end of such queries."""
    first, end = m, m * 0
    for start in range(0, m, _ROWS_SEARCHED):
        rows = start + tl.arange(0, _ROWS_SEARCHED)
        sees = (rows < m) & (read_rows(statistics.firsts, head, rows, m) < end_key)
        sees &= read_rows(statistics.ends, head, rows, m) > first_key
        first = tl.minimum(first, tl.min(tl.where(sees, rows, m)))
        end = tl.maximum(end, tl.max(tl.where(sees, rows + 1, 0)))
    return first, end


@triton.jit
def key_gradients(
    operands: Operands,
    softmax: Softmax,
    incoming: Incoming,
    deltas: View,
    key_gradient: View,
    value_gradient: View,
    heads: Heads,
    m: tl.tensor,
    n: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """One query head's share of either gradient or both, which are (batch, KV heads, group, tokens, size).

    The scores are transposed here, so that the weights are a left operand, which can stay in registers.
    """
    await_earlier_kernels()
    head, first_key = place(heads, n, tile[1])
    keys, values = keys_and_values(operands, heads, head, n, tile[1])
    key_block, value_block = keys.advance(first_key).load(), values.advance(first_key).load()
    queries = tokens_of(operands.query, head, m, heads.key_size, tile[0], heads.key_tile)
    output_gradients = tokens_of(incoming.output, head, m, heads.value_size, tile[0], heads.value_tile)
    first, end = _rows_that_see(softmax.statistics, head, first_key, first_key + tile[1], m)

    key_sums = tl.zeros((tile[1], heads.key_tile), tl.float32)
    value_sums = tl.zeros((tile[1], heads.value_tile), tl.float32)
    for start in range(first // tile[0] * tile[0], end, tile[0]):
        at = head + (start + tl.arange(0, tile[0])[None, :], first_key + tl.arange(0, tile[1])[:, None])
        block, given = queries.advance(start).load(), output_gradients.advance(start).load()
        scores = dot(key_block, block.T, None, heads)
        weights = _weights(scores, softmax, at, m, n)
        if not is_none(value_gradient):
            value_sums = dot(dropped(weights, softmax.dropout, heads, at, m, n), given, value_sums, heads)
        if not is_none(key_gradient):
            gradients = _weight_gradients(dot(value_block, given.T, None, heads), incoming, softmax, heads, at, m, n)
            gradients = weights * (gradients - read_rows(deltas, head, at[2], m))
            key_sums = dot(_score_gradients(scores, gradients, softmax, at, m, n), block, key_sums, heads)

    member = head[0], head[1] // heads.group, head[1] % heads.group
    if not is_none(key_gradient):
        tokens_of(key_gradient, member, n, heads.key_size, tile[1], heads.key_tile).advance(first_key).store(key_sums)
    if not is_none(value_gradient):
        results = tokens_of(value_gradient, member, n, heads.value_size, tile[1], heads.value_tile)
        results.advance(first_key).store(value_sums)
