"""Pictures of which thread holds each element. Imported on first use, since matplotlib is optional."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from .access import WARP_SIZE
from .checks import limit_size

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.colors import to_rgba_array
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch, Rectangle
    from matplotlib.ticker import MultipleLocator
except ImportError as error:
    raise ImportError("drawing needs matplotlib: pip install matplotlib") from error

# Okabe and Ito's colour-blind-safe set, with a wine red in place of black.
PALETTE = to_rgba_array(["#56B4E9", "#E69F00", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7", "#882255"])[:, :3]
GREY = (0.82, 0.82, 0.82)
_PLOT_INCHES = 9.0
_LARGEST_CELL_INCHES = 0.34


class Ownership(Protocol):
    """What a picture needs of a lane model. The models import this module, so it names none of them."""

    coords: np.ndarray
    mask: np.ndarray
    tile: tuple[int, ...]
    axes: tuple[str, ...]
    threads: int
    registers: int

    @property
    def warps(self) -> int: ...


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot. Save it with `savefig`."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", bbox_inches="tight")
        return buffer.getvalue()


def canvas(width: float, height: float, title: str, notes: Sequence[str] = ()) -> tuple[Picture, Axes]:
    """A figure whose plot measures `width` by `height` inches."""
    lines = [line for text in (title, *notes) for line in textwrap.wrap(text, 105)]
    full_width, full_height = max(width + 2, 9), height + 1.7 + 0.17 * len(lines)
    picture = Picture(figsize=(full_width, full_height), dpi=110)
    plot = picture.add_axes(((1 - width / full_width) / 2, 1.3 / full_height, width / full_width, height / full_height))
    plot.set_title("\n".join(lines), fontsize=9, parse_math=False)
    plot.tick_params(labelsize=8)
    return picture, plot


def add_legend(picture: Picture, handles: Sequence[Patch]) -> None:
    if handles:
        anchor = 0.5, 0.8 / picture.get_figheight()
        picture.legend(handles=handles, loc="upper center", bbox_to_anchor=anchor, ncols=6, fontsize=8, frameon=False)


def ink_for(colour: Sequence[float] | np.ndarray) -> str:
    return "black" if np.dot(colour[:3], (0.3, 0.59, 0.11)) > 0.45 else "white"


def _runs(grid: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """(row, first column, length) of each horizontal run of one non-negative value."""
    for row, values in enumerate(grid):
        edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
        yield from ((row, a, b - a) for a, b in pairwise(edges) if values[a] >= 0)


def _colours(model: Ownership, by: str, labels: np.ndarray) -> np.ndarray:
    if by == "register":
        return colormaps["cividis"](labels / max(1, model.registers - 1))[..., :3]
    if by == "warp":
        return PALETTE[labels % len(PALETTE)]
    whiteness = (1 - labels % WARP_SIZE / (WARP_SIZE - 1))[..., None] * 0.65
    return PALETTE[labels // WARP_SIZE % len(PALETTE)] * (1 - whiteness) + whiteness


def _outline(plot: Axes, labels: np.ndarray, corner: np.ndarray, width: float) -> None:
    """Lines between cells of different owners."""
    for axis, ends in ((0, [(0, 1), (1, 1)]), (1, [(1, 0), (1, 1)])):
        cells = (np.argwhere(np.diff(labels, axis=axis)) + corner)[:, None, ::-1] - 0.5
        plot.add_collection(LineCollection(list(cells + ends), colors="white", linewidths=width))


def _hatch(plot: Axes, cells: np.ndarray, corner: np.ndarray, pattern: str, label: str) -> list[Patch]:
    if not cells.any():
        return []
    boxes = [
        np.array([(x, y), (x + n, y), (x + n, y + 1), (x, y + 1)]) + corner[::-1] - 0.5 for y, x, n in _runs(cells - 1)
    ]
    plot.add_collection(PolyCollection(boxes, facecolors="none", edgecolors="#444444", linewidths=0, hatch=pattern))
    return [Patch(facecolor="white", edgecolor="#444444", hatch=pattern, label=label)]


def _write_labels(plot: Axes, labels: np.ndarray, image: np.ndarray, corner: np.ndarray, cell: np.ndarray) -> bool:
    """Numbers every run, if the numbers are legible."""
    runs = list(_runs(labels))
    if not 0 < len(runs) <= 2048:
        return False
    narrowest = min(length / len(str(labels[y, x])) for y, x, length in runs)
    points = min(8, cell[0] * 72 * 0.8, cell[1] * 72 * narrowest * 1.35)
    if points < 4.5:
        return False
    for y, x, length in runs:
        at = corner[1] + x + (length - 1) / 2, corner[0] + y
        plot.text(*at, str(labels[y, x]), ha="center", va="center_baseline", size=points, color=ink_for(image[y, x]))
    return True


def _plane(model: Ownership) -> tuple[np.ndarray, np.ndarray, Sequence[str]]:
    """Coordinates, tile and axis names as (down, across). Leading axes stack; a pitch-linear line runs across."""
    coords, tile = model.coords, np.array(model.tile)
    if len(tile) != 2:
        down = np.zeros(coords.shape[:2], np.int64)
        for axis in range(len(tile) - 1):
            down = down * tile[axis] + coords[..., axis]
        names = "leading axes" if len(tile) > 2 else "", "last axis"
        return np.stack([down, coords[..., -1]], axis=-1), np.array([tile[:-1].prod(), tile[-1]]), names
    if model.axes[0] == "contiguous":
        return coords[..., ::-1], tile[::-1], model.axes[::-1]
    return coords, tile, model.axes


def draw_ownership(model: Ownership, by: str, title: str, notes: Sequence[str], mark_missed: bool = True) -> Picture:
    thread, register = np.meshgrid(np.arange(model.threads), np.arange(model.registers), indexing="ij")
    choices = {"thread": thread, "warp": thread // WARP_SIZE, "register": register}
    if by not in choices:
        raise ValueError(f'by must be "thread", "warp" or "register", got {by!r}')
    coords, tile, names = _plane(model)
    corner: np.ndarray = coords.min((0, 1), initial=0)
    size: np.ndarray = np.maximum(coords.max((0, 1), initial=0) + 1, tile) - corner
    limit_size("the picture", int(size.prod()))

    live = tuple((coords[model.mask] - corner).T)
    visits = np.zeros(tuple(size), int)
    labels: np.ndarray = np.full_like(visits, np.iinfo(visits.dtype).max)
    np.add.at(visits, live, 1)
    np.minimum.at(labels, live, choices[by][model.mask])
    labels[visits == 0] = -1
    masked, inside = np.zeros_like(visits, bool), np.zeros_like(visits, bool)
    masked[tuple((coords[~model.mask] - corner).T)] = True
    masked &= visits == 0
    inside[-corner[0] : tile[0] - corner[0], -corner[1] : tile[1] - corner[1]] = True
    image = np.where(visits[..., None] > 0, _colours(model, by, labels), np.where(masked[..., None], GREY, 1.0))

    # Cells are square, unless that would make a thin tile a hairline.
    cell = np.maximum(min(_LARGEST_CELL_INCHES, _PLOT_INCHES / size.max()), np.minimum(0.2, 1.2 / size))
    picture, plot = canvas(size[1] * cell[1], size[0] * cell[0], title, notes)
    (top, left), (bottom, right) = corner - 0.5, corner + size - 0.5
    plot.imshow(image, extent=(left, right, bottom, top), aspect="auto", interpolation="nearest")
    if cell.min() > 0.03:
        _outline(plot, labels, corner, min(1.0, cell.min() * 6))
    numbered = _write_labels(plot, labels, image, corner, cell)
    plot.add_patch(Rectangle((-0.5, -0.5), tile[1], tile[0], fill=False, linewidth=1.5, clip_on=False, zorder=4))
    for axis, name, length in zip((plot.yaxis, plot.xaxis), names, cell, strict=True):
        axis.set_major_locator(MultipleLocator(2 ** max(0, np.ceil(np.log2(0.4 / length)))))
        axis.set_label_text(name, fontsize=9, parse_math=False)
    plot.spines[:].set_visible(False)

    handles = _owner_legend(model, by, numbered)
    handles += [Patch(color=GREY, label="masked")] if masked.any() else []
    handles += _hatch(plot, inside & (visits == 0) & ~masked & mark_missed, corner, "xxx", "missed")
    handles += _hatch(plot, visits > 1, corner, "///", "repeated")
    handles += _hatch(plot, ~inside & (visits > 0) & mark_missed, corner, "...", "outside")
    add_legend(picture, handles)
    return picture


def _owner_legend(model: Ownership, by: str, numbered: bool) -> list[Patch]:
    if by == "register":
        ends = sorted({0, model.registers // 2, max(0, model.registers - 1)})
        return [Patch(color=tuple(_colours(model, by, np.array(end))), label=f"register {end}") for end in ends]
    handles = [
        Patch(color=tuple(colour), label="warp " + ", ".join(map(str, range(first, model.warps, len(PALETTE))[:4])))
        for first, colour in enumerate(PALETTE[: model.warps])
    ]
    if by == "thread":
        handles.append(Patch(color="none", label="numbers are threads" if numbered else "lanes run light to dark"))
    return handles
