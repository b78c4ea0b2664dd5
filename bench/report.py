"""A result as a table, for the terminal and for the docs, and as a plot."""

import math
import re
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.table import Column, Table
from rich.text import Text

from bench.results import Result, Row


def cells(row: Row, unit: str) -> dict[str, str]:
    """The row's text, by column heading."""
    if (measured := row.measurement) is None:
        return {"case": row.name, f"ours, {unit}": "failed"}
    text = {"case": row.name, f"ours, {unit}": number(measured.ours)}
    text |= {f"{name}, {unit}": number(time) for name, time in measured.peers.items()}
    if row.ratio is not None:
        text["ratio"] = f"{row.ratio:.2f}"
    text |= {f"vs {name}": f"{time / measured.ours:.2f}" for name, time in measured.beside.items()}
    if measured.noise is not None:
        text["noise"] = f"{measured.noise:.1%}"
    return text | {name: number(figure) for name, figure in measured.figures.items()}


def grid(result: Result) -> tuple[list[str], list[list[str]]]:
    rows = [cells(row, result.unit) for row in result.rows]
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    return headings, [[row.get(heading, "") for heading in headings] for row in rows]


def summary(result: Result) -> str:
    sentences = []
    if ratios := _ratios(result):
        worst = min(ratios, key=ratios.__getitem__)
        sentences.append(f"Geometric mean {geometric_mean(ratios.values()):.3f}; worst {ratios[worst]:.3f} ({worst}).")
    measurements = [row.measurement for row in result.rows if row.measurement]
    for name in dict.fromkeys(name for each in measurements for name in each.beside):
        mean = geometric_mean(each.beside[name] / each.ours for each in measurements if name in each.beside)
        sentences.append(f"Against {name}: {mean:.3f}.")
    if not result.complete:
        failed = len(result.rows) - len(measurements)
        sentences.append(f"Incomplete: {len(measurements)} of {result.case_count} cases measured, {failed} failed.")
    return " ".join(sentences)


def provenance(environment: dict[str, str]) -> str:
    return "{card}, torch {torch}, Triton {triton}, commit {commit}, {date}.".format_map(environment)


def terminal_table(result: Result) -> Table:
    headings, rows = grid(result)
    columns = [Column(Text(heading), justify="right" if i else "left") for i, heading in enumerate(headings)]
    table = Table(*columns, title=Text(result.suite), title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def markdown_table(result: Result) -> str:
    return markdown(*grid(result))


def markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [[*map(escape, headings)], ["---", *["--:"] * (len(headings) - 1)], *([*map(escape, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    return re.sub(r"([\\|<>*\[\]`])", r"\\\1", " ".join(text.split()))


def plot(result: Result, path: Path) -> None:
    """A bar for each case: its ratio, or its time in a suite with no peer."""
    from matplotlib.figure import Figure

    ratios = _ratios(result)
    bars = ratios or {row.name: row.measurement.ours for row in result.rows if row.measurement}
    values = [bars.get(row.name, 0.0) for row in result.rows]
    figure = Figure(figsize=(9, 1.4 + 0.27 * len(values)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:orange" if ratios and value < 1 else "tab:blue" for value in values]
    drawn = axes.barh([row.name for row in result.rows], values, color=colours)
    axes.bar_label(drawn, [f"{value:.2f}" if value else "failed" for value in values], padding=3)
    if ratios:
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xlabel("fastest peer's time / ours" if ratios else result.unit)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    figure.suptitle(f"{result.suite}: {provenance(result.environment)}", fontsize=9, parse_math=False)
    figure.savefig(path, dpi=90)


def _ratios(result: Result) -> dict[str, float]:
    return {row.name: row.ratio for row in result.rows if row.ratio is not None}


def number(value: float | str) -> str:
    """Three significant digits, or more where the value has more before its point."""
    if isinstance(value, str | int) or value <= 0:
        return str(value)
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
