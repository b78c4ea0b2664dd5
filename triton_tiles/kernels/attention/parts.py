"""What the passes of attention share. A `head` is the pair (sample, query head), and the scores are m x n."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...language import indices, math
from ...language.iterator import TileIterator, view_iterator
from ...language.view import View, read, write
from ...runtime.frontend import is_none


class Heads(NamedTuple):
    """`group` of the `count` query heads share a head of keys and values. Tiles are powers of two."""

    count: tl.tensor
    group: int
    key_size: int
    value_size: int
    key_tile: int
    value_tile: int
    precision: str


class Operands(NamedTuple):
    """Each is (batch, heads, tokens, size)."""

    query: View
    key: View
    value: View


class Dropout(NamedTuple):
    seed: tl.tensor
    rate: float


class Statistics(NamedTuple):
    """What the forward pass keeps for each query. Its weights are zero outside the keys from `firsts` to `ends`.

    A weight is `exp(logit - maximum) * normaliser`. One logsumexp would lose the normaliser of a fully masked row.
    """

    maxima: View
    normalisers: View
    firsts: View
    ends: View


@triton.jit
def place(heads: Heads, length: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """This program's head, and the first token of its tile."""
    tiles = tl.cdiv(length, tile)
    matrix = tl.program_id(0) // tiles
    return (matrix // heads.count, matrix % heads.count), tl.program_id(0) % tiles * tile


@triton.jit
def tokens_of(
    view: View, head: tl.tuple, length: tl.tensor, size: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr
) -> TileIterator:
    """Walks a head's tokens, in tiles of `rows` x `columns`."""
    return view_iterator(view, head, (length, size), (0, 0), (rows, columns), 0, "end")


@triton.jit
def keys_and_values(operands: Operands, heads: Heads, head: tl.tuple, n: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    shared = head[0], head[1] // heads.group
    keys = tokens_of(operands.key, shared, n, heads.key_size, tile, heads.key_tile)
    return keys, tokens_of(operands.value, shared, n, heads.value_size, tile, heads.value_tile)


@triton.jit
def read_rows(view: View, head: tl.tuple, rows: tl.tensor, m: tl.tensor) -> tl.tensor:
    """Of a tensor that has one element for each query."""
    return read(view, head + (rows,), (None, None, m))


@triton.jit
def write_rows(view: View, head: tl.tuple, rows: tl.tensor, m: tl.tensor, values: tl.tensor) -> None:
    write(view, head + (rows,), (None, None, m), values)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, heads: Heads) -> tl.tensor:
    """`sums + a @ b`, with `a` rounded to the type of `b`."""
    if heads.precision == "tf32":
        a, b = math.round_to_tf32(a), math.round_to_tf32(b)
    return tl.dot(a.to(b.dtype), b, sums, input_precision=heads.precision)


@triton.jit
def dropped(x: tl.tensor, dropout: Dropout, heads: Heads, at: tl.tuple, m: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Dropout of the weights `at` (sample, head, rows, columns). It is linear, and so its own derivative."""
    if not is_none(dropout):
        index = ((at[0].to(tl.int64) * heads.count + at[1]) * m + at[2]) * n + at[3]
        is_kept = indices.uniform(tl.load(dropout.seed), index) >= dropout.rate
        x = tl.where(is_kept, x * (1 / (1 - dropout.rate)), 0.0)
    return x
