"""`python -m bench`: choose the cases, warm the caches, measure, and report."""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bench import report, tuning
from bench.catalogue import named_suite
from bench.results import RESULTS, Result, Row, describe_environment
from bench.suite import Suite, find_suites
from bench.workers import Job, Outcome, Worker, residents, warm_up, warm_up_jobs

MOST_DEFAULT_JOBS = 16  # each holds a CUDA context and a case's tensors


def main(argv: Sequence[str] | None = None, package: str = "bench.suites") -> int:
    parser = _parser(find_suites(package))
    options = parser.parse_args(argv)
    suites = _named(parser, options, package)
    chosen = _choose(parser, options, suites)
    if options.list:
        print("\n".join(f"{suite.name}: {case.name}" for suite in chosen for case in suite.cases))
        return 0
    _check_setup(parser, options)

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    environment = describe_environment(options.commit)
    failed = False
    with tuning.empty_tuning_cache(), closing(Worker(package, options.timeout)) as worker:
        _warm(console, chosen, package, options)
        for resident, neighbours in itertools.groupby(chosen, key=lambda suite: suite.resident):
            group = list(neighbours)
            with _residents(console, group if resident else [], package, options) as homes:
                for suite in group:
                    result = Result(suite.name, suite.about, suite.unit, environment, len(suites[suite.name].cases))
                    path = _measure(console, suite, lambda job: homes.get(job, worker).do(job), result, options.output)
                    console.print(report.terminal_table(result), report.summary(result), f"Saved {path}\n", sep="\n")
                    if options.plots:
                        report.plot(result, path.with_suffix(".png"))
                    failed |= any(row.failure for row in result.rows)
    return int(failed)


def _parser(suites: dict[str, Suite]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time triton_tiles against torch on a GPU.")
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)} (default: all), or MxNxK")
    add("--autotune", action="store_true", help="time the autotuned plan beside the default one")
    add("--only", default="", metavar="SUBSTRING", help="run only the cases with this in their name")
    add("--list", action="store_true", help="name the cases and stop")
    add("--output", type=Path, default=RESULTS, metavar="DIR", help="where results go (default: bench/results)")
    add("--commit", help="the commit to record (default: ask git)")
    jobs = min(os.cpu_count() or 1, MOST_DEFAULT_JOBS)
    add("--jobs", type=int, default=jobs, metavar="N", help=f"processes for the warm-up; 0 skips it (default: {jobs})")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for one case (default: 300)")
    add("--no-plots", dest="plots", action="store_false", help="write only JSON")
    return parser


def _named(parser: argparse.ArgumentParser, options: argparse.Namespace, package: str) -> dict[str, Suite]:
    known, suites = find_suites(package), {}
    for name in options.suites or known:
        if not (suite := named_suite(package, name + tuning.SUFFIX * options.autotune)):
            parser.error(f"unknown suite {name!r}; the suites are {', '.join(known)}, or a shape like 4096x4096x4096")
        if options.suites and not suite.cases:
            parser.error(f"the suite {name!r} has nothing to autotune")
        suites[suite.name] = suite
    return suites


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace, suites: dict[str, Suite]) -> list[Suite]:
    named = suites.values()
    filtered = [replace(suite, cases=[case for case in suite.cases if options.only in case.name]) for suite in named]
    if not (chosen := [suite for suite in filtered if suite.cases]):
        parser.error(f"no case has {options.only!r} in its name; --list names them")
    return chosen


def _check_setup(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.jobs < 0:
        parser.error(f"--jobs must be 0 or more, not {options.jobs}")
    if not 0 < options.timeout <= 86_400:
        parser.error(f"--timeout must be above 0 and at most a day, not {options.timeout:g}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and torch finds none")
    if options.plots and not find_spec("matplotlib"):
        parser.error("plots need matplotlib: pip install -e '.[bench]', or pass --no-plots")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {options.output} for --output: {error.strerror}")


def _warm(console: Console, suites: list[Suite], package: str, options: argparse.Namespace) -> None:
    jobs = warm_up_jobs([suite for suite in suites if not suite.resident])
    count = min(options.jobs, len({(job.suite, job.case) for job in jobs}))
    if count < 2:
        return
    with _progress(console, "warm-up", len(jobs)) as step, ExitStack() as stack:

        def done(job: Job, outcome: Outcome) -> None:
            step(f"{job.phase} {job.suite} {job.case}", outcome.failure)

        warm_up(jobs, [stack.enter_context(closing(Worker(package, options.timeout))) for _ in range(count)], done)


@contextmanager
def _residents(
    console: Console, suites: list[Suite], package: str, options: argparse.Namespace
) -> Iterator[dict[Job, Worker]]:
    """The cases that have a process of their own, warmed up."""
    if min(options.jobs, sum(len(suite.cases) for suite in suites)) < 2:
        yield {}
        return
    with ExitStack() as stack:
        with _progress(console, "warm-up", len(warm_up_jobs(suites))) as step:

            def done(job: Job, outcome: Outcome) -> None:
                step(f"{job.phase} {job.suite} {job.case}", outcome.failure)

            start = partial(Worker, package, options.timeout)
            homes = stack.enter_context(residents(suites, start, options.jobs, done))
        yield homes


def _measure(console: Console, suite: Suite, do: Callable[[Job], Outcome], result: Result, directory: Path) -> Path:
    with _progress(console, suite.name, len(suite.cases)) as step:
        for case in suite.cases:
            outcome = do(Job(suite.name, case.name))
            result.rows.append(row := Row(case.name, outcome.measurement, outcome.failure))
            path = result.save(directory)
            step(case.name + (f": {row.ratio:.2f}" if row.ratio else ""), row.failure)
    return path


@contextmanager
def _progress(console: Console, title: str, total: int) -> Iterator[Callable[[str, str | None], None]]:
    """Yields a function to call after each step. A terminal gets a bar, and anything else a line per step."""
    start = time.monotonic()
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)

        def step(text: str, failure: str | None) -> None:
            bar.advance(task)
            if failure or not console.is_terminal:
                where = f"[{title} {bar.tasks[0].completed:.0f}/{total}, {time.monotonic() - start:.0f} s]"
                console.print(f"{where} {text}" + (f" FAILED: {failure}" if failure else ""), soft_wrap=True)

        yield step
