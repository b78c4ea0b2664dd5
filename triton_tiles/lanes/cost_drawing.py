"""Pictures of sectors and bank conflicts."""

from collections.abc import Sequence

import numpy as np

from .access import BANKS, SECTOR_BYTES, Request
from .drawing import GREY, PALETTE, Patch, Picture, add_legend, canvas, colormaps, ink_for

_LINE_BYTES = 128
_MOST_ROWS = 32
_ROW_INCHES = 0.22


def draw_sectors(request: Request | None, access_bytes: int, title: str) -> Picture:
    """The bytes that one request uses, within the sectors that it fetches."""
    if request is None:
        return canvas(8, _ROW_INCHES, "Every access is masked")[0]
    lines, row = np.unique(request.addresses // _LINE_BYTES, return_inverse=True)
    column = request.addresses % _LINE_BYTES
    image = np.ones((len(lines), _LINE_BYTES, 3))
    image[row[:, None], (column // SECTOR_BYTES * SECTOR_BYTES)[:, None] + np.arange(SECTOR_BYTES)] = GREY
    image[row[:, None], column[:, None] + np.arange(access_bytes)] = PALETTE[0]

    fetched = len(np.unique(request.addresses // SECTOR_BYTES))
    note = f"Warp {request.warp}, instruction {request.instruction} fetches {fetched}:"
    picture, plot = canvas(8, len(lines) * _ROW_INCHES, title, [note])
    plot.imshow(image, extent=(0, _LINE_BYTES, len(lines) - 0.5, -0.5), aspect="auto", interpolation="nearest")
    plot.vlines(range(0, _LINE_BYTES, SECTOR_BYTES), -0.5, len(lines) - 0.5, color="black", linewidth=0.6)
    plot.hlines(np.arange(1, len(lines)) - 0.5, 0, _LINE_BYTES, color="white")
    if access_bytes > 1:
        for index in np.unique(request.addresses, return_index=True)[1]:
            at = column[index] + access_bytes / 2, row[index]
            plot.text(*at, str(request.lanes[index]), ha="center", va="center", size=min(8, 3 * access_bytes))
    plot.set_xticks(range(0, _LINE_BYTES + 1, SECTOR_BYTES))
    plot.set_yticks(range(len(lines)), [str(line * _LINE_BYTES) for line in lines])
    plot.set_xlabel("byte within the 128-byte line", fontsize=9)
    plot.set_ylabel("address", fontsize=9)
    add_legend(picture, [Patch(color=tuple(PALETTE[0]), label="used, by lane"), Patch(color=GREY, label="wasted")])
    return picture


def draw_banks(phases: Sequence[tuple[Request, np.ndarray]], title: str, note: str) -> Picture:
    """The words that each phase wants from each bank, for the phases around the worst."""
    if not phases:
        return canvas(8, _ROW_INCHES, "Every access is masked")[0]
    worst = int(np.argmax([depth.max() for _, depth in phases]))
    shown = phases[worst // _MOST_ROWS * _MOST_ROWS :][:_MOST_ROWS]
    depths = np.array([depth for _, depth in shown])
    # One scale for every picture, so that two can be compared: 1 word is pale, 32 are dark.
    image = colormaps["cividis_r"](np.log2(np.maximum(depths, 1)) / np.log2(BANKS))[..., :3]
    image[depths == 1], image[depths == 0] = 0.6 + 0.4 * PALETTE[0], 1.0

    if len(shown) < len(phases):
        note += f" ({len(shown)} of {len(phases)} phases shown)"
    picture, plot = canvas(7, len(shown) * _ROW_INCHES, title, [note])
    plot.imshow(image, aspect="auto", interpolation="nearest")
    for row, bank in np.argwhere(depths):
        ink = ink_for(image[row, bank])
        plot.text(bank, row, str(depths[row, bank]), ha="center", va="center", size=7, color=ink)
    labels = [f"w{phase.warp} i{phase.instruction} {phase.lanes[0]}-{phase.lanes[-1]}" for phase, _ in shown]
    plot.set_yticks(range(len(shown)), labels, fontsize=7)
    plot.set_xticks(range(0, BANKS, 4))
    plot.set_xlabel("bank: distinct words wanted, for each warp (w), instruction (i) and group of lanes", fontsize=9)
    return picture
