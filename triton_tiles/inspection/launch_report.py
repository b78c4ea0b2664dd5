"""Builds the report on one launch of any kernel. Arguments are recognised by type and by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..epilogues.ir.primitives import dtype_name
from ..kernels.gemm.pipeline import Panel
from ..kernels.gemm.shared_memory import WINDOW
from ..language import StoreStage
from ..runtime.compiler import Variant, resources
from ..runtime.plan import Descriptor, Int, Launch, RunTimeArgument, leaves, map_leaves
from .compiled_layouts import CompiledLayout, compiled_layouts


class Tiling(NamedTuple):
    """An axis of `extent` elements, cut into `whole` tiles and a `residue`."""

    axis: str
    extent: int
    tile: int

    @property
    def whole(self) -> int:
        return self.extent // self.tile

    @property
    def residue(self) -> int:
        return self.extent % self.tile


@dataclass(frozen=True)
class LaunchReport:
    """One launch's resources, tiling and layouts.

    Registers and spilled bytes are per thread, shared bytes per program. `settings` are the remaining arguments.
    """

    kernel: str
    why: str
    target: str
    programs: int
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tiling: tuple[Tiling, ...]
    transfers: tuple[str, ...]
    settings: dict[str, Any]
    layouts: tuple[CompiledLayout, ...]


def report_launch(launch: Launch, arch: str) -> LaunchReport:
    compiled = Variant.of(launch).compile(arch)
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
    settings = dict(_settings(arguments))
    tiling = _take_tiling(settings, arguments) or _lane_tiling(settings)
    return LaunchReport(
        launch.kernel.__name__,
        launch.why,
        arch,
        launch.programs,
        compiled.metadata.num_warps,
        *resources(compiled),
        tiling,
        tuple(dict.fromkeys(_transfers(arguments))),
        settings | {name: value for name, value in launch.options if name == "num_stages"},
        tuple(compiled_layouts(compiled)),
    )


def _settings(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The sizes and constants. Those in a named tuple come under their own names."""
    for name, value in arguments.items():
        if isinstance(value, StoreStage):
            if sizes := tuple(size for size in _plain(value.extent) if size is not None):
                yield "result extent", sizes
            if value.blocks:
                yield "reduced blocks", " and ".join(dict.fromkeys(times(part.block) for part in value.blocks))
        elif _is_setting(value) and hasattr(value, "_fields"):
            fields = value._asdict().items()
            yield from ((f"{name}.{field}", _plain(each)) for field, each in fields if _is_setting(each))
        elif _is_setting(value):
            yield name, _plain(value)


def _take_tiling(settings: dict[str, Any], arguments: dict[str, Any]) -> tuple[Tiling, ...]:
    """If there is a `tile` of `m`, `n` and perhaps `k`, move them out of the settings."""
    name = next((name for name in settings if name.rpartition(".")[2] == "tile"), "")
    extents = {axis: settings[axis] for axis in "mnk" if axis in settings}
    if isinstance(a := arguments.get("a"), Panel):  # with TMA, only a descriptor knows K. A quantised one counts bytes.
        panel = arguments["b_panels"][0] if a.scales else a
        descriptor = next(leaf for _, leaf in leaves(panel.descriptors) if isinstance(leaf, Descriptor))
        extents["k"] = _matrices(descriptor)[-1 if panel.k_major else -2]
    if not isinstance(tile := settings.get(name), tuple) or len(tile) != len(extents):
        return ()
    for taken in (name, "result extent", *extents):
        settings.pop(taken, None)
    sizes = list(zip(extents.values(), tile, strict=True))
    if isinstance(a, Panel) and arguments["staging"].transposed:  # the kernel's m and n are the product's n and m
        width = arguments["staging"].trimmed_width
        sizes[:2] = (sizes[1][0], width.value if width else tile[1]), sizes[0]
    return tuple(Tiling(axis, *each) for axis, each in zip(extents, sizes, strict=True))


def _lane_tiling(settings: dict[str, Any]) -> tuple[Tiling, ...]:
    """The tiling of a convolution in registers, which has one tile for each lane."""
    if not settings.keys() >= {"result extent", "sweep", "strip"}:
        return ()
    *_, height, width = settings["result extent"]
    return Tiling("height", height, settings["sweep"].outputs), Tiling("width", width, settings["strip"].outputs)


def _transfers(arguments: dict[str, Any]) -> Iterator[str]:
    if getattr(arguments.get("staging"), "transposed", False):
        yield "swapped: `a` is the product's B, `b_panels` is its A, and the accumulators are transposed"
    if getattr(arguments.get("schedule"), "epilogue_warps", False):
        yield "stage: none, as two epilogue warps take the rounded sums, and load and store for themselves"
    if segments := arguments.get("segments"):
        starts = ", ".join(str(max(each.row.value, each.column.value)) for each in segments)
        yield f"concatenated: each tile reads one of the `segments`, which start at columns {starts}"
    for name, value in arguments.items():
        panels = [value] if isinstance(value, Panel) else value if name == "b_panels" else []
        if any(panel.gathered for panel in panels):
            yield f"{name}: none, as the producer gathers its rows with cp.async"
            continue
        if panels and arguments["a"].scales and arguments["b_panels"][0].scales:
            block = times(panels[0].scales[0].block)
            yield f"{name}: none for its scales, one for each {block}: the producer copies them"
        for _, leaf in leaves(value):
            if isinstance(leaf, Descriptor):
                shape = _matrices(leaf)
                blocks = times(leaf.block[-len(shape) :]) + ", cut off at each group's end" * (shape != leaf.shape)
                yield f"{name}: {times(shape)} {dtype_name(leaf.dtype)} in blocks of {blocks}"


def _matrices(descriptor: Descriptor) -> tuple[int, ...]:
    """The tensor's own shape, which that of a ragged descriptor is not."""
    is_ragged = descriptor.shape[::2] == (WINDOW.value + 1, WINDOW.value)
    return (descriptor.shape[1] - 1, descriptor.shape[3]) if is_ragged else descriptor.shape


def times(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _is_setting(value: Any) -> bool:
    """Whether it is made of sizes and constants, and not of tensors or functions."""
    parts = [leaf for _, leaf in leaves(value) if leaf is not None]
    return bool(parts) and all(isinstance(x, Int) or not (isinstance(x, RunTimeArgument) or callable(x)) for x in parts)


def _plain(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Int) else leaf, value)
