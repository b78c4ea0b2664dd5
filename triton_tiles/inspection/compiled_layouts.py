"""A compiled kernel's register layouts as lane models."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import lanes
from ..runtime.listings import Placement, placements


@dataclass(frozen=True)
class CompiledLayout:
    """How a tile that is a "load", an "accumulator" or a "store" is spread over threads.

    `encoding` is the compiler's text. `model` is None where there is no lane model, as for AMD's warps of 64.
    """

    role: str
    shape: tuple[int, ...]
    dtype: str
    encoding: str
    model: lanes.LaneMap | None

    @cached_property
    def cutlass(self) -> lanes.ThreadMap | None:
        """The CUTLASS thread map that gives each element to the same thread, if there is one."""
        return lanes.cutlass_equivalent(self.model) if self.model else None


def compiled_layouts(compiled: Any) -> list[CompiledLayout]:
    modelled = compiled.metadata.target.warp_size == 32
    return [
        CompiledLayout(*placement, model_of(placement) if modelled else None)
        for placement in placements(compiled)
        if placement.role != "assembly"
    ]


def model_of(placement: Placement) -> lanes.LaneMap | None:
    shape, fields = placement.shape, placement.fields
    match placement.kind, fields.get("versionMajor"), len(shape):
        case "blocked", _, _:
            levels = (fields[name] for name in ("sizePerThread", "threadsPerWarp", "warpsPerCTA", "order"))
            return lanes.BlockedLayout(shape, *levels)
        case "linear", _, _:
            return lanes.LinearLayout(fields["register"], fields["lane"], fields["warp"], shape)
        case "nvidia_mma", 2, 2 if fields["instrShape"] in ([16, 8], [8, 8]):
            return lanes.MmaAccumulator(shape, fields["warpsPerCTA"], fields["instrShape"][0])
        case "nvidia_mma", 2, 3:  # a batch, whose matrices lie alike: in further registers, or in further warps
            return lanes.MmaAccumulator(shape[1:], fields["warpsPerCTA"][1:])
        case "nvidia_mma", 3, 2:
            return lanes.WgmmaAccumulator(shape, fields["warpsPerCTA"], fields["instrShape"][1])
    return None
