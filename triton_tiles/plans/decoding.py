"""Plans one token's attention to a cache. No choice here depends on the cache's length, which is not known."""

import torch

from ..epilogues.ir.composition import identity
from ..kernels import decoding as kernels
from ..runtime.device import Device
from ..runtime.plan import Int, Plan
from .builder import PlanBuilder
from .job import Job
from .names import kernel_name
from .store import store_into, store_stage
from .strided import power_of_two

LARGEST_HEAD, LARGEST_GROUP = 256, 64
_MOST_SPLITS = 32
_PROGRAMS_PER_SM = 2


def plan_decoding(job: Job) -> Plan:
    """See `ops.decoding.attention.attend_and_append` for the operands."""
    (query, key, value, storage, sequence, *sinks), (scale, *softcap) = job.operands, job.arguments
    (batch, query_heads, key_size), (_, kv_heads, value_size), (window,) = query.shape, value.shape, job.settings
    sizes = query_heads // kv_heads, key_size, value_size
    heads = kernels.Heads(kv_heads, *sizes, *(power_of_two(size, 16, LARGEST_HEAD) for size in sizes))
    # As many as fill one wave.
    splits = min(max(_PROGRAMS_PER_SM * job.device.multiprocessors // (batch * kv_heads), 1), _MOST_SPLITS)
    rows = batch * query_heads

    builder = PlanBuilder(job.device, job.slots)
    result = builder.result((batch, query_heads, value_size), query.dtype)
    shapes = (rows, splits), (rows, splits), (rows, splits, heads.value_tile)
    maxima, totals, sums = (builder.workspace(shape, torch.float32).pointer() for shape in shapes)
    partials = kernels.Partials(maxima, totals, sums, Int(splits))
    cache = kernels.Cache(storage.pointer(), sequence.pointer())
    scoring = scale.pointer(), softcap[0].pointer() if softcap else None
    views = [x.view(spanning=(0, 1, 2)) for x in (query, key, value)]

    tile, stages = _tile_and_stages(job.device, max(heads.key_tile, heads.value_tile) * query.dtype.itemsize)
    builder.launch(
        kernels.attend_to_cache,
        batch * kv_heads * splits,
        (views[0], cache, partials, Int(window), *scoring, heads, tile),
        f"each KV head's cache in {splits} splits",
        name=kernel_name("attend_to_cache", (heads.group_tile, tile, heads.key_tile)),
        num_warps=4,
        num_stages=stages,
        **builder.overlap,
    )
    matrix = result._replace(shape=(rows, value_size), strides=(value_size, 1))
    store = store_into([matrix], identity(torch.float32, query.dtype), matrix.shape, ())
    with store_stage(builder, store, (1, heads.value_tile)) as stage:
        sink_view = sinks[0].view(spanning=(0,)) if sinks else None
        arguments = (*views, sink_view, cache, partials, *scoring, stage, heads, power_of_two(splits, 4, _MOST_SPLITS))
        why = "the splits and the new token, which joins the cache"
        programs = rows + batch * kv_heads
        builder.launch(kernels.finish_attention, programs, arguments, why, num_warps=4, **builder.overlap)
    return builder.finish()


def _tile_and_stages(device: Device, slot_bytes: int) -> tuple[int, int]:
    """Slots in a tile, and tiles in flight. Keys and values then take at most half of a large card's shared memory."""
    tile_bytes, stages = (16 << 10, 3) if device.shared_bytes >= 160 << 10 else (8 << 10, 2)
    return power_of_two(tile_bytes // slot_bytes, 16, 64), stages
