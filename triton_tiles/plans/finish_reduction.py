"""Plans the kernel that ends a reduction, of which each tile has left a partial result."""

from collections.abc import Sequence

from ..kernels.finish_reduction import finish_reduction
from ..runtime.plan import Int
from ..runtime.sizes import at_longest
from .builder import PlanBuilder
from .names import kernel_name
from .strided import Strided, ceil_div, extent, power_of_two


def partial_reduction(reduction: str) -> str:
    """The store stage's reduction that an output's comes to."""
    return {"mean": "sum", "max": "amax", "min": "amin"}.get(reduction, reduction)


def finish_partials(
    builder: PlanBuilder, reduction: str, pairs: Sequence[tuple[Strided, Strided]], elements: int
) -> None:
    """Each pair is a matrix of partial results, all of one shape, and the result that its rows are reduced to."""
    first, _ = pairs[0]
    parts, size = first.shape
    columns = power_of_two(at_longest(size) // builder.device.multiprocessors, 8, 128)
    rows, warps = (min(64, 4096 // columns), 4) if parts <= 128 else (8192 // columns, 8)  # two, for few compiles
    tile = rows, columns
    arguments = (
        tuple(partials.pointer() for partials, _ in pairs),
        tuple(result.pointer() for _, result in pairs),
        Int(parts, wide=first.needs_64_bits),
        extent(size, [(first, -1)]),
        Int(elements) if reduction == "mean" else None,
        partial_reduction(reduction),
        tile,
    )
    why = f"{reduction} of {parts} partial results each, in a fixed order"
    name, programs = kernel_name(f"finish_{partial_reduction(reduction)}", tile), len(pairs) * ceil_div(size, columns)
    builder.launch(finish_reduction, programs, arguments, why, name=name, num_warps=warps, **builder.overlap)
