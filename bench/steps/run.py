"""Measures cases of whole models: start their processes, warm them up, then time one model at a time."""

import random
import re
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.results import Entry, Row
from bench.steps import check, profiles
from bench.steps.cases import EAGER, PEERS, UNDER_COMPILE, StepCase
from bench.steps.process import Setup, serve
from bench.suite import BASELINE, Measurement
from bench.workers import Worker

JOB_STEPS, ROUNDS = 200, 5
CHECKS_AT_ONCE = 4  # a model in fp32 takes much memory
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")

Pairing = tuple[StepCase, Row]
"""A case, and the row that its figures go to."""


@dataclass(frozen=True)
class Settings:
    device: str
    timeout: float
    processes: int
    """Models take their turn in waves of at most this many processes."""
    jobs_at_once: int = 1
    job_steps: int = JOB_STEPS
    rounds: int = ROUNDS
    tiny: bool = False
    caches: Path | None = None
    """Kept between runs, in place of empty ones."""
    baseline: Path | None = None
    """The folder that the baseline imports its package from."""
    triton: Path | None = None
    """The folder that all but the peers import Triton from. Inductor is made for torch's own."""
    profile: Callable[[str], None] | None = None
    """Takes the text of each profile of ours."""


@dataclass(eq=False)
class Process:
    """One contender on one model."""

    worker: Worker
    contender: str
    cases: list[Pairing]


def measure(cases: Sequence[Pairing], settings: Settings, progress: Callable[[str], None]) -> None:
    """Fill in the rows, and call `progress` whenever they have gained figures."""
    for case, row in cases:
        row.entries = {name: Entry() for name in (*case.contenders, *[BASELINE] * bool(settings.baseline))}
    for models in _waves(cases, settings.processes):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as stack:
            Wave(settings, progress, Path(scratch), stack).measure(models)


def _waves(cases: Sequence[Pairing], most_processes: int) -> Iterator[list[list[Pairing]]]:
    """For each wave, the cases of each of its models."""
    models: dict[str, list[Pairing]] = {}
    for case, row in cases:
        models.setdefault(case.network.name, []).append((case, row))
    wave: list[list[Pairing]] = []
    for model in models.values():
        if wave and sum(len(_contenders(each)) for each in (*wave, model)) > most_processes:
            yield wave
            wave = []
        wave.append(model)
    yield wave


def _contenders(cases: list[Pairing]) -> list[str]:
    return list(dict.fromkeys(name for _, row in cases for name in row.entries))


class Wave:
    def __init__(self, settings: Settings, progress: Callable[[str], None], scratch: Path, stack: ExitStack) -> None:
        self._settings, self._progress, self._scratch, self._stack = settings, progress, scratch, stack
        self._reporting, self._checking = threading.Lock(), threading.Semaphore(CHECKS_AT_ONCE)

    def measure(self, models: list[list[Pairing]]) -> None:
        teams = [{name: self._process(cases, name) for name in _contenders(cases)} for cases in models]
        processes = [process for team in teams for process in team.values()]
        _side_by_side(lambda process: self._ask(process, process.cases[0][1], "start"), processes)
        self._report(f"started {len(processes)} processes")

        # Jobs that share the machine do so with their like, and the longest start first.
        processes.sort(key=lambda process: (process.contender not in UNDER_COMPILE, process.contender))
        jobs = [process for process in processes if process.cases[0][0].padding]
        self._warm_up_all(jobs, self._settings.jobs_at_once)
        self._warm_up_all([process for process in processes if process not in jobs], self._settings.processes)

        for cases, team in zip(models, teams, strict=True):
            for case, row in cases:
                self._time(case, row, team)
        profiled = [
            process
            for process in processes
            if any(process.contender in self._profiled(case, row) for case, row in process.cases)
        ]
        _side_by_side(lambda process: process.worker.do(("start_profiler",)), profiled)
        for cases, team in zip(models, teams, strict=True):  # last, because the profiler leaves launches slower
            for case, row in cases:
                if self._profiled(case, row):
                    self._profile(case, row, team)
        _side_by_side(lambda process: process.worker.close(), processes)

    def _process(self, cases: list[Pairing], contender: str) -> Process:
        settings, network = self._settings, cases[0][0].network
        caches = settings.caches or Path(tempfile.mkdtemp(dir=self._scratch))
        setup = Setup(
            network,
            contender,
            settings.device,
            settings.tiny,
            caches,
            self._scratch,
            settings.job_steps,
            settings.rounds,
        )
        package = settings.baseline if contender == BASELINE else None
        worker = Worker(setup, settings.timeout, serve, [package, None if contender in PEERS else settings.triton])
        own_cases = [(case, row) for case, row in cases if contender in row.entries]
        return Process(self._stack.enter_context(closing(worker)), contender, own_cases)

    def _warm_up_all(self, processes: list[Process], most: int) -> None:
        at_once = min(most, len(processes))
        _side_by_side(lambda process: self._warm_up(process, at_once, not self._settings.caches), processes, at_once)
        for process in processes:
            entries = [row.entries[process.contender] for _, row in process.cases]
            if at_once > 1 and any(OUT_OF_MEMORY.search(entry.failure or "") for entry in entries):
                for _, row in process.cases:
                    row.entries[process.contender] = Entry()
                self._warm_up(process, at_once=1, is_cold=False)

    def _warm_up(self, process: Process, at_once: int, is_cold: bool) -> None:
        for index, (case, row) in enumerate(process.cases):
            entry = row.entries[process.contender]
            if self._update(process, row, "warm_up", case, at_once):
                seconds, entry.at_once = entry.job or entry.first_step or 0, at_once
                if index or not is_cold:
                    entry.first_step = entry.job = None
                self._report(f"{case.name}, {process.contender}: warmed up in {seconds:.1f} s")
        for case, row in process.cases:
            if process.contender not in (*PEERS, BASELINE) and not case.padding:
                with self._checking:
                    self._update(process, row, "check", case)

    def _time(self, case: StepCase, row: Row, team: dict[str, Process]) -> None:
        _compare(case, row)
        for name in _working(row):
            self._ask(team[name], row, "settle", case)
        for round_index in range(self._settings.rounds):
            names = _working(row)
            for name in random.sample(names, len(names)):
                if ms := self._ask(team[name], row, "sample", case, round_index):
                    row.entries[name].samples.append(ms)
        for name in _working(row):
            self._update(team[name], row, "after_rounds", case, _median_round(row.entries[name]))
        ours = next(iter(row.entries))
        if self._settings.profile and (text := self._ask(team[ours], row, "host_profile", case)):
            self._settings.profile(f"{case.name}, {ours}\n{text}")
        _side_by_side(lambda name: self._ask(team[name], row, "rest", case), _working(row))
        conclude(row)
        times = [f"{name} {entry.ms:.1f}" for name, entry in row.entries.items() if entry.ms]
        self._report(f"{case.name}, in ms: {', '.join(times)}")

    def _profile(self, case: StepCase, row: Row, team: dict[str, Process]) -> None:
        """A failure here leaves the times valid."""
        ours = next(iter(row.entries))
        for name in self._profiled(case, row):
            entry = row.entries[name]
            outcome = team[name].worker.do(("kernel_profile", case, _median_round(entry)))
            if outcome.failure:
                self._report(f"the profile of {case.name}, {name} FAILED: {outcome.failure}")
                continue
            vars(entry).update(outcome.value)
            if self._settings.profile:
                self._settings.profile(f"{case.name}, {name}\n{profiles.kernel_list(entry.kernels)}\n")
            if name != ours:
                entry.kernels = []
        self._report(f"{case.name}: profiled")

    def _profiled(self, case: StepCase, row: Row) -> list[str]:
        """All contenders of a fine-tuning job; in other cases, only if profiles were asked for."""
        return _working(row) if case.padding or self._settings.profile else []

    def _ask(self, process: Process, row: Row, *request: Any) -> Any:
        """The answer, or None if the contender has failed. A failure ends its process, and so its untimed cases."""
        if row.entries[process.contender].failure:
            return None
        outcome = process.worker.do(request)
        if outcome.failure:
            for _, each in process.cases:
                if each is row or not each.entries[process.contender].samples:
                    each.entries[process.contender].failure = outcome.failure
            self._report(f"{row.name}, {process.contender} FAILED: {outcome.failure}")
        return outcome.value

    def _update(self, process: Process, row: Row, *request: Any) -> bool:
        figures = self._ask(process, row, *request)
        vars(row.entries[process.contender]).update(figures or {})
        return figures is not None

    def _report(self, text: str) -> None:
        with self._reporting:
            self._progress(text)


def conclude(row: Row) -> None:
    """Give the row the measurement and the failure that its entries amount to."""
    faults = [f"{name}: {entry.failure or entry.wrong}" for name, entry in row.entries.items() if not entry.counts]
    row.failure = "; ".join(faults) or None
    (_, ours), *others = row.entries.items()
    if not (ours.counts and ours.ms):
        return
    row.measurement = Measurement(ours.ms, errors=ours.errors, peak_gib=ours.peak_gib)
    for name, entry in others:
        if entry.counts and entry.ms:
            times = row.measurement.peers if name in PEERS else row.measurement.beside
            times[name] = entry.ms
            if ours.peak_gib and entry.peak_gib:
                row.measurement.figures[f"memory / {name}"] = ours.peak_gib / entry.peak_gib


def _compare(case: StepCase, row: Row) -> None:
    """Against eager, or where that is left out, against another peer, the baseline or ours."""
    names = _working(row)
    if reference := next((name for name in (EAGER, *PEERS, BASELINE, *names) if name in names), None):
        for name in names:
            if how := check.disagreement(case, row.entries[name], row.entries[reference]):
                row.entries[name].wrong = f"{how} for {reference}"


def _median_round(entry: Entry) -> int:
    return entry.samples.index(statistics.median_low(entry.samples))


def _working(row: Row) -> list[str]:
    return [name for name, entry in row.entries.items() if not entry.failure]


def _side_by_side(work: Callable[[Any], object], items: Sequence[Any], most: int | None = None) -> None:
    with ThreadPoolExecutor(most or len(items) or 1) as threads:
        list(threads.map(work, items))
