"""Plans a linear cross-entropy: how its tokens are cut into chunks, and the kernels between its products."""

from ..kernels.loss import TokenVectors, cross_entropy_gradient, scale_unless_one
from ..runtime.device import Device
from ..runtime.plan import Int, Plan
from .builder import PlanBuilder
from .names import kernel_name
from .strided import VECTOR_BYTES, Strided, ceil_div, extent, power_of_two

_TILE_ELEMENTS, _WARPS = 4096, 8

# Each chunk reads and writes the whole weight gradient and rounds it once more, so chunks are few and long.
_USUAL_CHUNKS, _MOST_CHUNKS = 3, 8
_FEWEST_ROWS = 1024  # with fewer, adding to the weight gradient waits for memory
_SMALL_CHUNK_BYTES, _LARGE_CHUNK_BYTES = 2**26, 2**30
_TILE_ROWS, _TILE_WIDTHS = 128, (192, 256)  # of a large product


def chunk_rows(device: Device, tokens: int, row_bytes: int, features: int) -> int:
    """The tokens in each chunk but the last. A token's scores take `row_bytes`."""
    size = tokens * row_bytes
    chunks = min(_USUAL_CHUNKS, ceil_div(size, _SMALL_CHUNK_BYTES), tokens // _FEWEST_ROWS)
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


def plan_cross_entropy_gradient(
    device: Device,
    classes: int,
    scores: Strided,
    class_weights: Strided | None,
    softcap: Strided | None,
    *vectors: Strided | None,
) -> Plan:
    """Plan the kernel that turns scores into their gradient, in place.

    `scores` is a contiguous matrix whose rows are padded past `classes`. `vectors` are the `TokenVectors`.
    """
    builder, (count, pitch) = PlanBuilder(device, 3 + len(vectors)), scores.shape
    columns = power_of_two(pitch, 256, _TILE_ELEMENTS)
    tile = (_TILE_ELEMENTS // columns, columns)
    arguments = (
        scores.pointer(),
        Int(count),
        Int(classes),
        Int(pitch, VECTOR_BYTES // scores.dtype.itemsize, scores.needs_64_bits),
        TokenVectors(*(x and x._replace(alignment=x.dtype.itemsize).pointer() for x in vectors)),
        class_weights and class_weights.pointer(),
        softcap and softcap.pointer(),
        tile,
    )
    why = "scores to their gradient, in place"
    name, programs = kernel_name("cross_entropy_gradient", tile), ceil_div(count, tile[0])
    builder.launch(cross_entropy_gradient, programs, arguments, why, name=name, num_warps=_WARPS, **builder.overlap)
    return builder.finish()


def plan_scale_unless_one(device: Device, values: Strided, factor: Strided) -> Plan:
    """Plan the scaling of a contiguous vector, in one wave of programs, so that doing nothing takes no time."""
    builder, (size,) = PlanBuilder(device, 2), values.shape
    arguments = (
        values.pointer(),
        Int(size, extent(size, [(values, 0)]).multiple_of, wide=True),
        factor.pointer(),
        _TILE_ELEMENTS,
    )
    programs = min(ceil_div(size, _TILE_ELEMENTS), 8 * device.multiprocessors)
    why = "times the loss's gradient, unless that is 1"
    builder.launch(scale_unless_one, programs, arguments, why, num_warps=_WARPS, **builder.overlap)
    return builder.finish()
