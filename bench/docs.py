"""`python -m bench.docs`: remake the tables of docs/benchmarks.md, and the plots, from bench/results."""

import argparse
import os
from pathlib import Path

from bench import report
from bench.catalogue import SHAPE
from bench.results import RESULTS, Result
from bench.steps import report as steps_report
from bench.steps.results import SUITE as STEPS
from bench.steps.results import StepsResult
from bench.tuning import SUFFIX

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
BEGIN, END = "<!-- results: made by python -m bench.docs -->", "<!-- end of results -->"
OLDER_TRITON = "triton-3.6"  # a folder of results, for the suites whose plans differ there
_NO_SUITES = ("lanes", "cost-model")  # checks of the lane models, and the timings that the cost model is fitted to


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
    sections = [_section(path, page) for path in result_files(directory)] or ["No results are recorded."]
    return "\n\n".join([before + BEGIN, *sections, END + after])


def update(page: Path, directory: Path) -> None:
    page.write_text(render(page, directory), encoding="utf-8")
    for path in result_files(directory):
        if not path.stem.startswith(STEPS):
            report.plot(Result.load(path), path.with_suffix(".png"))


def _section(path: Path, page: Path) -> str:
    if path.stem.startswith(STEPS):
        steps = StepsResult.load(path)
        command = "python -m bench.steps" + (f" --part {steps.part}" if steps.part else "")
        source = f"`{command}` on {report.escape(report.provenance(steps.environment))}"
        return "\n\n".join([f"### {steps.name}", source, steps_report.tables(steps)])
    result = Result.load(path)
    plot = Path(os.path.relpath(path.with_suffix(".png"), page.parent)).as_posix()
    command = f"python -m bench {result.suite.replace(SUFFIX, ' --autotune')}"
    paragraphs = [
        f"### {result.suite}",
        result.about,
        f"`{command}` on {report.escape(report.provenance(result.environment))} [Plot]({plot}).",
        report.markdown_table(result),
        report.escape(report.summary(result)),
    ]
    if (older := path.parent / OLDER_TRITON / path.name).is_file():
        result = Result.load(older)
        paragraphs.append(report.escape(f"On {report.provenance(result.environment)} {report.summary(result)}"))
    return "\n\n".join(filter(None, paragraphs))


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.docs", description=__doc__).parse_args()
    update(PAGE, RESULTS)
