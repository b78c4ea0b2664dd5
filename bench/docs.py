"""`python -m bench.docs`: remake the summaries in docs/benchmarks.md, and the plots, from bench/results."""

import argparse
import os
from pathlib import Path
from statistics import geometric_mean

from bench import report
from bench.catalogue import SHAPE
from bench.results import RESULTS, Result, Row

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
BEGIN, END = "<!-- results: made by python -m bench.docs -->", "<!-- end of results -->"
OLDER_TRITON = "triton-3.6"  # a folder of results, for the suites whose plans differ there
MEMORY_PEERS = ("compiled", "torch.compile")
_NO_SUITES = ("lanes", "cost-model", "convergence")  # the results of commands of their own


def result_files(directory: Path) -> list[Path]:
    """The complete results of suites. A shape of the user's own is no suite."""
    files = [
        path for path in directory.glob("*.json") if path.suffixes == [".json"] and not path.stem.startswith(_NO_SUITES)
    ]
    return sorted([path for path in files if not SHAPE.match(path.stem)], key=lambda path: path.stem)


def render(page: Path, directory: Path) -> str:
    """The page's text, with today's results between its markers."""
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs the line {BEGIN} and, after it, {END}")
    files = result_files(directory)
    of_models = [path for path in files if any(row.entries for row in Result.load(path).rows)]
    of_calls = [path for path in files if path not in of_models]
    older = [path for path in (directory / OLDER_TRITON / each.name for each in of_calls) if path.is_file()]
    of_calls = sorted(of_calls + older, key=lambda path: path.stem)
    jobs = [result for result in map(Result.load, of_models) if any(map(_has_job, result.rows))]
    tables = [*map(report.markdown_table, jobs), _table(of_models, page), _table(of_calls, page)]
    return "\n\n".join([before + BEGIN, *(list(filter(None, tables)) or ["No results are recorded."]), END + after])


def update(page: Path, directory: Path) -> None:
    page.write_text(render(page, directory), encoding="utf-8")
    for path in result_files(directory):
        report.plot(Result.load(path), path.with_suffix(".png"))


def _has_job(row: Row) -> bool:
    return any(entry.job for entry in row.entries.values())


def _table(files: list[Path], page: Path) -> str:
    """A line for each suite, or for each group of its cases."""
    lines = []
    for path in files:
        result = Result.load(path)
        title, source = _title(path, page), _source(result)
        for group, rows in report.groups(result).items():
            cells = [report.escape(text) for text in (*_figures(rows, result.unit), source)]
            lines.append([f"{title}: {report.escape(group)}" if group else title, *cells])
            title, source = report.escape(path.stem), ""
    headings = ["Suite", "Ratio: mean, worst", "Against; where it differs, its mean (range)", "Card, Triton, commit"]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines]) if lines else ""


def _title(path: Path, page: Path) -> str:
    """A link to the cases, and an anchor for other pages."""
    link = f"[{path.stem}]({Path(os.path.relpath(path, page.parent)).as_posix()})"
    return link if path.parent.name == OLDER_TRITON else f'<a name="{path.stem}"></a>{link}'


def _source(result: Result) -> str:
    card = result.environment["card"].removeprefix("NVIDIA ").split()[0]
    return f"{card}, {result.environment['triton']}, {result.environment['commit']}"


def _figures(rows: list[Row], unit: str) -> tuple[str, str]:
    ratios = [row.ratio for row in rows if row.ratio is not None]
    if not ratios:
        times = [f"{row.name}: {report.number(row.measurement.ours)} {unit}" for row in rows if row.measurement]
        return "", "; ".join(times)
    against = []
    for name, each in report.ratios_by_contender(rows).items():
        text = name
        if each != ratios:
            text += f" {geometric_mean(each):.2f}" + f" ({min(each):.2f}–{max(each):.2f})" * (len(each) > 1)
        if name in MEMORY_PEERS and (shares := report.memory_shares(rows, name)):
            text += f", in {geometric_mean(shares):.2f} of its memory"
        against.append(text)
    return f"{geometric_mean(ratios):.2f}, {min(ratios):.2f}", "; ".join(against)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.docs", description=__doc__).parse_args()
    update(PAGE, RESULTS)
