"""Measures the suites of single calls: warm the caches side by side, then time one case at a time."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bench.results import Result, Row
from bench.suite import BASELINE, Suite
from bench.workers import Job, Outcome, Worker, warm_up, warm_up_at_home, warm_up_jobs

Homes = dict[tuple[str, str], Worker]
"""By the names of a suite and a case, the worker that measures it."""


class Run:
    def __init__(self, console: Console, package: str, options: argparse.Namespace, baseline: Path | None) -> None:
        """`baseline` is the folder that the baseline imports its package from."""
        self._console, self._package, self._options, self._baseline = console, package, options, baseline
        self._contenders = options.contenders and tuple(options.contenders)

    def measure(self, suites: list[Suite], results: dict[str, Result], finish: Callable[[Result], None]) -> None:
        for resident, neighbours in itertools.groupby(sorted(suites, key=self._is_resident), key=self._is_resident):
            group = list(neighbours)
            with ExitStack() as stack:
                count = self._options.jobs // (2 if self._baseline else 1) if resident else 1
                homes = self._homes(group, count, stack, None)
                baseline_homes = self._homes(group, count, stack, self._baseline) if self._baseline else {}
                if not resident:
                    self._fill_caches(group)
                elif count > 1:
                    self._warm_up_residents(group, homes, baseline_homes)
                for suite in group:
                    self._measure_suite(suite, homes, baseline_homes, results[suite.name])
                    finish(results[suite.name])

    def _is_resident(self, suite: Suite) -> bool:
        """Beside a baseline all are, so that both packages warm up at once."""
        return suite.resident or self._baseline is not None

    def _worker(self, stack: ExitStack, imports: Path | None = None) -> Worker:
        return stack.enter_context(closing(Worker(self._package, self._options.timeout, imports=[imports])))

    def _homes(self, suites: list[Suite], count: int, stack: ExitStack, imports: Path | None) -> Homes:
        cases = [(suite.name, case.name) for suite in suites for case in suite.cases]
        workers = [self._worker(stack, imports) for _ in cases[: max(count, 1)]]
        return dict(zip(cases, itertools.cycle(workers)))

    def _fill_caches(self, suites: list[Suite]) -> None:
        jobs = warm_up_jobs(suites, self._contenders)
        count = min(self._options.jobs, len({(job.suite, job.case) for job in jobs}))
        if count > 1:
            with self._warming(len(jobs)) as done, ExitStack() as stack:
                warm_up(jobs, [self._worker(stack) for _ in range(count)], done)

    def _warm_up_residents(self, suites: list[Suite], homes: Homes, baseline_homes: Homes) -> None:
        jobs = [(job, homes[job.suite, job.case]) for job in warm_up_jobs(suites, self._contenders)]
        if baseline_homes:
            jobs += [(job, baseline_homes[job.suite, job.case]) for job in warm_up_jobs(suites, contenders=())]
        with self._warming(len(jobs)) as done:
            warm_up_at_home(jobs, done)

    @contextmanager
    def _warming(self, total: int) -> Iterator[Callable[[Job, Outcome], None]]:
        with _progress(self._console, "warm-up", total) as step:
            yield lambda job, outcome: step(f"{job.phase} {job.suite} {job.case}", outcome.failure)

    def _measure_suite(self, suite: Suite, homes: Homes, baseline_homes: Homes, result: Result) -> None:
        with _progress(self._console, suite.name, len(suite.cases)) as step:
            for case in suite.cases:
                job, home = Job(suite.name, case.name, contenders=self._contenders), homes[suite.name, case.name]
                if baseline_homes:
                    row = self._in_turn(job, home, baseline_homes[suite.name, case.name])
                else:
                    outcome = home.do(job)
                    row = Row(case.name, outcome.measurement, outcome.failure)
                row.group = case.group
                result.rows.append(row)
                result.save(self._options.output)
                step(case.name + (f": {row.ratio:.2f}" if row.ratio else ""), row.failure)

    def _in_turn(self, job: Job, home: Worker, baseline_home: Worker) -> Row:
        """Our median round, with the baseline's median time beside it."""
        ours, theirs = [], []
        for _ in range(self._options.rounds or 1):
            if not (outcome := home.do(job)).measurement:
                return Row(job.case, failure=outcome.failure)
            ours.append(outcome.measurement)
            if not (outcome := baseline_home.do(Job(job.suite, job.case, contenders=()))).measurement:
                return Row(job.case, ours[-1], f"{BASELINE}: {outcome.failure}")
            theirs.append(outcome.measurement)
        measured = sorted(ours, key=lambda each: each.ours)[len(ours) // 2]
        measured.beside[BASELINE] = statistics.median_high(each.ours for each in theirs)
        if measured.peak_gib and theirs[0].peak_gib:
            measured.figures[f"memory / {BASELINE}"] = measured.peak_gib / theirs[0].peak_gib
        return Row(job.case, measured)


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
