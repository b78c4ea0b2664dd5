"""The forward pass of attention."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...language import math
from ...language.ordering import await_earlier_kernels
from ...language.store_stage import StoreStage, run_epilogue
from ...language.view import View, write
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

_VANISHING = tl.constexpr(-104.0)  # below it, exp is zero in fp32


class Results(NamedTuple):
    """The backward pass reads the `copy`, as the caller may change the output."""

    output: View
    copy: View | None
    logsumexp: View | None
    weights: View | None


@triton.jit
def attend(
    operands: Operands,
    scoring: StoreStage,
    sinks: View,
    dropout: Dropout,
    results: Results,
    statistics: Statistics,
    heads: Heads,
    m: tl.tensor,
    n: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """The epilogue of `scoring` gives the logits. A sink is one more logit of its row, which has no value."""
    await_earlier_kernels()
    head, first_row = place(heads, m, tile[0])
    rows = first_row + tl.arange(0, tile[0])
    queries = tokens_of(operands.query, head, m, heads.key_size, tile[0], heads.key_tile).advance(first_row).load()
    keys, values = keys_and_values(operands, heads, head, n, tile[1])

    maxima, totals = tl.full((tile[0],), -float("inf"), tl.float32), tl.zeros((tile[0],), tl.float32)
    if not is_none(sinks):
        maxima = math.maximum(maxima, read_rows(sinks, head, rows, m).to(tl.float32))
        totals += 1
    sums = tl.zeros((tile[0], heads.value_tile), tl.float32)
    firsts, ends = tl.zeros((tile[0],), n.dtype) + n, tl.zeros((tile[0],), n.dtype)
    for start in range(0, n, tile[1]):
        at = head + (rows[:, None], start + tl.arange(0, tile[1])[None, :])
        logits = _logits(queries, keys.advance(start).load(), scoring, heads, at, n)
        peaks = tl.max(logits, 1)
        earlier, maxima = maxima, tl.maximum(maxima, peaks)
        shifts = tl.where(maxima == -float("inf"), 0, maxima)
        weights, decays = math.exp(logits - shifts[:, None]), math.exp(earlier - shifts)
        totals = totals * decays + tl.sum(weights, 1)
        weights = dropped(weights, dropout, heads, at, m, n)
        sums = dot(weights, values.advance(start).load(), sums * decays[:, None], heads)

        vanishes = peaks - maxima < _VANISHING
        firsts = tl.where(vanishes, firsts, tl.where(earlier - maxima < _VANISHING, start, tl.minimum(firsts, start)))
        ends = tl.where(vanishes, ends, start + tile[1])

    normalisers = 1 / totals
    output = sums * normalisers[:, None]
    tokens_of(results.output, head, m, heads.value_size, tile[0], heads.value_tile).advance(first_row).store(output)
    if not is_none(statistics):
        tokens_of(results.copy, head, m, heads.value_size, tile[0], heads.value_tile).advance(first_row).store(output)
        write_rows(statistics.maxima, head, rows, m, maxima)
        write_rows(statistics.normalisers, head, rows, m, normalisers)
        write_rows(statistics.firsts, head, rows, m, firsts)
        write_rows(statistics.ends, head, rows, m, ends)
    if not is_none(results.logsumexp):
        write_rows(results.logsumexp, head, rows, m, maxima + tl.log(totals))
    if not is_none(results.weights):
        for start in range(0, n, tile[1]):
            at = head + (rows[:, None], start + tl.arange(0, tile[1])[None, :])
            logits = _logits(queries, keys.advance(start).load(), scoring, heads, at, n)
            weights = math.exp(logits - maxima[:, None]) * normalisers[:, None]
            write(results.weights, at, (None, None, m, n), dropped(weights, dropout, heads, at, m, n))


@triton.jit
def _logits(
    queries: tl.tensor, keys: tl.tensor, scoring: StoreStage, heads: Heads, at: tl.tuple, n: tl.tensor
) -> tl.tensor:
    logits = run_epilogue(scoring, at, (dot(queries, keys.T, None, heads),))[0]
    return tl.where(at[3] < n, logits.to(tl.float32), -float("inf"))
