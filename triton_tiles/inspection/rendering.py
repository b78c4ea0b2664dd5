"""An explanation for a terminal and for a notebook. All text is shown as text, never as markup."""

import base64
import io
import shutil
import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from ..lanes import LaneMap
from .compiled_layouts import CompiledLayout
from .launch_report import LaunchReport, Tiling, times

_WIDEST = 120
_LONGEST_SETTING = 160  # some are whole tables
_MOST_PICTURES = 12  # each takes a moment to draw, and a model's worth would swell a notebook


class Row(NamedTuple):
    label: str
    lines: list[str]
    model: LaneMap | None = None


class Section(NamedTuple):
    title: str
    rows: list[Row]


def section(number: int, report: LaunchReport, repeats: int) -> Section:
    spills = f"{report.spilled_bytes:,} bytes spilled" if report.spilled_bytes else "no spills"
    settings = ", ".join(
        f"{name}={textwrap.shorten(str(value), _LONGEST_SETTING, placeholder=' …')}"
        for name, value in report.settings.items()
    )
    rows = [
        Row("why", [report.why]),
        Row("grid", [f"{report.programs:,} × {report.warps} warps"]),
        Row("tiles", [_tiles(tiling) for tiling in report.tiling]),
        Row("resources", [f"{report.registers} registers, {spills}, {report.shared_bytes:,} bytes of shared memory"]),
        Row("settings", [settings] if settings else []),
        Row("TMA", list(report.transfers)),
        *map(_layout, report.layouts),
    ]
    title = f"{number}. {report.kernel}" + f", {repeats} times" * (repeats > 1)
    return Section(title, [row for row in rows if row.lines])


def _tiles(tiling: Tiling) -> str:
    residue = f" + residue {tiling.residue}" if tiling.residue else ""
    return f"{tiling.axis}: {tiling.extent:,} = {tiling.whole:,} × {tiling.tile}{residue}"


def _layout(layout: CompiledLayout) -> Row:
    lines = [f"{times(layout.shape)} {layout.dtype}: {layout.model or layout.encoding}"]
    if layout.cutlass:
        lines.append(f"= CUTLASS's {layout.cutlass}")
    return Row(layout.role, lines, layout.model)


def for_terminal(summary: str, sections: Sequence[Section]) -> RenderableType:
    panels = []
    for title, rows in sections:
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for row in rows:
            table.add_row(Text(row.label), Text("\n".join(row.lines)))
        panels.append(Panel(table, title=Text(title, "bold"), title_align="left"))
    return Group(Text(summary), *panels)


def as_text(renderable: RenderableType) -> str:
    text, width = io.StringIO(), min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(renderable)
    return text.getvalue().rstrip()


def as_html(summary: str, sections: Sequence[Section]) -> str:
    """The explanation for a notebook, where each two-dimensional lane model expands into its picture."""
    cell = 'style="text-align: left; vertical-align: top"'
    parts, pictures = [f"<p>{escape(summary)}</p>"], 0
    for title, rows in sections:
        parts.append(f'<table style="margin: 1em 0"><tr><th colspan="2" {cell}>{escape(title)}</th></tr>')
        for label, lines, model in rows:
            text = "<br>".join(map(escape, lines))
            if model and len(model.tile) == 2 and pictures < _MOST_PICTURES and (png := model._repr_png_()):
                image = (
                    f'<img alt="{escape(repr(model))}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
                )
                text += f"<details><summary>picture</summary>{image}</details>"
                pictures += 1
            parts.append(f"<tr><th {cell}>{escape(label)}</th><td {cell}>{text}</td></tr>")
        parts.append("</table>")
    return "\n".join(parts)
