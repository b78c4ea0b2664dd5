"""Attention of one new token to a cache of keys and values, split along the cache as in Flash-Decoding.

    attend_to_cache    a program for each KV head and split    the group's queries x its slots -> partial results
    finish_attention   a program for each query head           partials + the new token -> the result
                       and one for each KV head                the new token -> its slot

The cache's addresses and sizes are read from device memory. So one CUDA graph serves every length and every cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..language import math
from ..language.iterator import TileIterator, make_tile_iterator, view_iterator
from ..language.ordering import await_earlier_kernels, prefetch_bytes
from ..language.store_stage import StoreStage, store_tile
from ..language.view import View, pointers_at
from ..runtime.frontend import launch_may_overlap
from .pointwise import tile_coordinates

_LOWEST = tl.constexpr(-1e38)  # the maximum of no scores. With -inf, the difference of two would be NaN.


class Heads(NamedTuple):
    """Sizes known at compile time. `group` query heads share each of the `kv` heads. Tiles are powers of two."""

    kv: int
    group: int
    key_size: int
    value_size: int
    group_tile: int
    key_tile: int
    value_tile: int


class Cache(NamedTuple):
    """One layer's. The token at position `p` is in slot `p % capacity`, so a full cache forgets its oldest.

    `storage` holds the address of the keys, that of the values, and the capacity. Both are dense, and
    (batch, KV heads, capacity, size). `sequence` holds the number of earlier tokens, the address of a dense boolean
    (batch, width) mask that is false for padding, and that width. Later tokens are never padding.
    """

    storage: tl.tensor
    sequence: tl.tensor


class Partials(NamedTuple):
    """For each query head and split: the largest score, the sum of the weights, and the weighted sum of values."""

    maxima: tl.tensor
    totals: tl.tensor
    sums: tl.tensor
    splits: tl.tensor


@triton.jit
def _slots(
    address: tl.tensor,
    dtype: tl.constexpr,
    head: tl.tensor,
    capacity: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> TileIterator:
    """Walks a KV head's keys or values from slot `first` to slot `end`."""
    base = tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)
    base += head.to(tl.int64) * capacity * size
    return make_tile_iterator(base, (end, size), (size, 1), (first, 0), tile, 0, overhang="end")


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    scores = products * scale.to(tl.float32)
    if softcap is not None:
        scores = softcap.to(tl.float32) * math.tanh(scores / softcap.to(tl.float32))
    return scores


@triton.jit
def _share(filled: tl.tensor, split: tl.tensor, splits: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The first slot of a split, and its end."""
    share = tl.cdiv(filled, splits * tile) * tile
    return split * share, tl.minimum(split * share + share, filled)


@triton.jit
def _prefetch_first_tile(
    cache: Cache, kv_head: tl.tensor, split: tl.tensor, splits: tl.tensor, slot_bytes: tl.tuple, tile: tl.constexpr
) -> None:
    """While earlier kernels end. If they still change what is read here, the prefetch is only useless."""
    length, capacity = tl.load(cache.sequence, volatile=True), tl.load(cache.storage + 2, volatile=True)
    first, end = _share(tl.minimum(length, capacity).to(tl.int32), split, splits, tile)
    for index in tl.static_range(2):
        start = tl.load(cache.storage + index, volatile=True) + (kv_head * capacity + first) * slot_bytes[index]
        prefetch_bytes(start, tl.minimum(end - first, tile) * slot_bytes[index])


@triton.jit
def attend_to_cache(
    query: View,
    cache: Cache,
    partials: Partials,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    heads: Heads,
    tile: tl.constexpr,
) -> None:
    """A group's queries are the rows of one tile, so each key and value is loaded once."""
    kv_head, split = tl.program_id(0) // partials.splits, tl.program_id(0) % partials.splits
    if launch_may_overlap():
        size: tl.constexpr = query.pointer.dtype.element_ty.primitive_bitwidth // 8
        slot_bytes: tl.constexpr = (heads.key_size * size, heads.value_size * size)
        _prefetch_first_tile(cache, kv_head, split, partials.splits, slot_bytes, tile)
    await_earlier_kernels()
    batch, first_query = kv_head // heads.kv, kv_head % heads.kv * heads.group
    extent = (first_query + heads.group, heads.key_size)
    query_tile: tl.constexpr = (heads.group_tile, heads.key_tile)
    queries = view_iterator(query, (batch,), extent, (first_query, 0), query_tile, 0, "end").load()

    length, capacity = tl.load(cache.sequence).to(tl.int32), tl.load(cache.storage + 2).to(tl.int32)
    mask_width = tl.load(cache.sequence + 2)
    mask = tl.load(cache.sequence + 1).to(tl.pointer_type(tl.int8)) + batch * mask_width
    next_slot, oldest = length % tl.maximum(capacity, 1), length + 1 - tl.minimum(window, capacity)
    first, end = _share(tl.minimum(length, capacity), split, partials.splits, tile)

    dtype: tl.constexpr = queries.dtype
    keys = _slots(cache.storage, dtype, kv_head, capacity, first, end, heads.key_size, (tile, heads.key_tile))
    values = _slots(cache.storage + 1, dtype, kv_head, capacity, first, end, heads.value_size, (tile, heads.value_tile))
    maxima = tl.full((heads.group_tile,), _LOWEST, tl.float32)
    totals = tl.zeros((heads.group_tile,), tl.float32)
    sums = tl.zeros((heads.group_tile, heads.value_tile), tl.float32)
    for start in range(first, end, tile):
        slots = start + tl.arange(0, tile)
        positions = length - next_slot + tl.where(slots < next_slot, slots, slots - capacity)
        is_seen = (slots < end) & (positions >= oldest)
        is_seen &= tl.load(mask + positions, is_seen & (positions < mask_width), 1) != 0
        products = tl.dot(queries, keys.advance(start - first).load().T, input_precision="ieee")
        scores = tl.where(is_seen[None, :], _scores(products, scale, softcap), -float("inf"))

        earlier, maxima = maxima, tl.maximum(maxima, tl.max(scores, 1))
        weights, decay = math.exp(scores - maxima[:, None]), math.exp(earlier - maxima)
        totals = totals * decay + tl.sum(weights, 1)
        block = values.advance(start - first).load()
        sums = tl.dot(weights.to(dtype), block, sums * decay[:, None], input_precision="ieee")

    members = tl.arange(0, heads.group_tile)
    rows, inside = (kv_head * heads.group + members) * partials.splits + split, members < heads.group
    tl.store(partials.maxima + rows, maxima, inside)
    tl.store(partials.totals + rows, totals, inside)
    columns = tl.arange(0, heads.value_tile)
    tl.store(partials.sums + rows[:, None] * heads.value_tile + columns[None, :], sums, inside[:, None])


@triton.jit
def _load_head(view: View, batch: tl.tensor, head: tl.tensor, size: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    return view_iterator(view, (batch,), (head + 1, size), (head, 0), (1, tile), 1, "none, end").load()


@triton.jit
def _append(key: View, value: View, cache: Cache, kv_head: tl.tensor, heads: Heads) -> None:
    batch, head = kv_head // heads.kv, kv_head % heads.kv
    new_key = _load_head(key, batch, head, heads.key_size, heads.key_tile)
    new_value = _load_head(value, batch, head, heads.value_size, heads.value_tile)
    capacity = tl.load(cache.storage + 2).to(tl.int32)
    slot = tl.load(cache.sequence).to(tl.int32) % tl.maximum(capacity, 1)  # with no cache, the stores are masked
    dtype: tl.constexpr = new_key.dtype
    keys = _slots(cache.storage, dtype, kv_head, capacity, slot, capacity, heads.key_size, new_key.shape)
    values = _slots(cache.storage + 1, dtype, kv_head, capacity, slot, capacity, heads.value_size, new_value.shape)
    keys.store(new_key)
    values.store(new_value)


@triton.jit
def finish_attention(
    query: View,
    key: View,
    value: View,
    sinks: View,
    cache: Cache,
    partials: Partials,
    scale: tl.tensor,
    softcap: tl.tensor,
    stage: StoreStage,
    heads: Heads,
    split_tile: tl.constexpr,
) -> None:
    """The new token is one more split, and so is a sink, which has a score and no value."""
    await_earlier_kernels()
    row = tl.program_id(0)
    if row >= stage.extent[-2]:
        _append(key, value, cache, row - stage.extent[-2], heads)
        return
    batch, head = row // (heads.kv * heads.group), row % (heads.kv * heads.group)
    new_query = _load_head(query, batch, head, heads.key_size, heads.key_tile)
    new_key = _load_head(key, batch, head // heads.group, heads.key_size, heads.key_tile)
    new_value = _load_head(value, batch, head // heads.group, heads.value_size, heads.value_tile)

    first, end = row * partials.splits, (row + 1) * partials.splits
    splits = first + tl.arange(0, split_tile)
    maxima = tl.load(partials.maxima + splits, splits < end, _LOWEST)
    totals = tl.load(partials.totals + splits, splits < end, 0.0)
    extent = (end, heads.value_tile)
    tile: tl.constexpr = (split_tile, heads.value_tile)
    sums = make_tile_iterator(partials.sums, extent, (heads.value_tile, 1), (first, 0), tile, 0, overhang="end").load()

    score = _scores(tl.sum(new_query.to(tl.float32) * new_key.to(tl.float32)), scale, softcap)
    sink = _LOWEST if sinks is None else tl.load(pointers_at(sinks, (head,))).to(tl.float32)
    maximum = tl.maximum(tl.maximum(tl.max(maxima), score), sink)
    weight, decays = math.exp(score - maximum), math.exp(maxima - maximum)
    total = tl.sum(totals * decays) + weight + math.exp(sink - maximum)
    result = (tl.sum(sums * decays[:, None], 0)[None, :] + weight * new_value.to(tl.float32)) / total
    coordinates = tile_coordinates(row, row * 0, stage.extent[-2], stage.extent[-1], (1, heads.value_tile))
    store_tile(stage, coordinates, (result,))
