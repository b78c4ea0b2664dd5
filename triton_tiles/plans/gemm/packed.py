"""Plans a product with packed operands. The portable kernel's iterators walk them as they lie."""

from collections.abc import Sequence

from ...layouts import ColumnMajorInterleaved, RowMajorInterleaved
from ...runtime.plan import Plan
from ..builder import PlanBuilder
from ..job import Job
from ..store import make_store, plan_empty
from ..strided import Strided
from .portable import choose_portable, launch_portable
from .problem import make_product

NOT_PACKED = -1
PackedLayout = RowMajorInterleaved | ColumnMajorInterleaved


def described(stored: Sequence[int], settings: Sequence[int], operand: int) -> tuple[PackedLayout | None, tuple]:
    """The layout and the shape of an operand whose data has the shape `stored`.

    The settings are the interleaved axis of `a` and its size along it, and then the same for each `b`.
    """
    axis, size = settings[2:] if operand else settings[:2]
    if axis == NOT_PACKED:
        return None, tuple(stored)
    _, other, interleave = map(int, stored)
    if axis:
        return ColumnMajorInterleaved(interleave), (other, size)
    return RowMajorInterleaved(interleave), (size, other)


def _as_matrix(data: Strided, settings: Sequence[int], operand: int) -> tuple[Strided, PackedLayout | None]:
    """Along the interleaved axis, its stride is from group to group. With one group it is an ordinary matrix."""
    layout, shape = described(data.shape, settings, operand)
    if layout is None:
        return data, None
    if (data.shape[1] > 1 and data.strides[1] != layout.interleave) or (layout.interleave > 1 and data.strides[2] != 1):
        raise ValueError(f"each group of a packed matrix must be contiguous, but its data has strides {data.strides}")
    has_groups = data.shape[0] > 1
    across, along = data.strides[0] if has_groups else 1, layout.interleave
    matrix = data._replace(shape=shape, strides=(along, across) if layout.strided_axis else (across, along))
    return matrix, layout if has_groups else None


def plan_packed_gemm(job: Job) -> Plan:
    (a, a_layout), *others = (_as_matrix(data, job.settings, index) for index, data in enumerate(job.operands))
    bs, b_layout = [b for b, _ in others], others[0][1]
    shape = (*a.shape[:-2], *bs[0].shape[:-2], a.shape[-2], bs[0].shape[-1])  # a packed matrix has no batch axes
    builder = PlanBuilder(job.device, job.slots)
    store = make_store(builder, job.program, shape, job.arguments, job.out)
    if 0 in shape:
        plan_empty(builder, store)
    else:
        product, why = make_product(a, bs, store), "portable kernel: an operand is interleaved"
        config = choose_portable(job.device, product, job.tf32)
        launch_portable(builder, product, config, job.tf32, why, (a_layout, b_layout))
    return builder.finish()
