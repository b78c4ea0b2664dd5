"""One run of the suite: warm up all processes side by side, then time one model at a time."""

import argparse
import random
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.accuracy import PEER_LIMIT
from bench.steps import report
from bench.steps.cases import CASES, EAGER, OURS, OURS_LOGITS, PROCESSES, TRAINING
from bench.steps.networks import CONVNETS, ENCODERS
from bench.steps.process import Setup, serve
from bench.steps.results import Entry, StepsResult
from bench.workers import Outcome, Worker

TRAINING_SECONDS, INFERENCE_SECONDS = 0.25, 0.12
REQUEST_SECONDS = 60  # of anything but a warm-up, so that a kernel that hangs is soon given up
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")


@dataclass
class Process:
    worker: Worker
    network: str
    jobs: list[tuple[str, str]]
    """Its cases and contenders."""


class Run:
    def __init__(self, result: StepsResult, options: argparse.Namespace, device: str, scratch: Path) -> None:
        self._result, self._options, self._device, self._scratch = result, options, device, scratch
        self._start = time.monotonic()
        self._writing, self._checking = threading.Lock(), threading.Lock()

    def measure(self) -> None:
        with ExitStack() as stack:
            processes = self._processes(stack)
            _side_by_side(lambda each: each.worker.do(("start",)), processes)
            self._say(f"started {len(processes)} processes")
            _side_by_side(self._warm_up, sorted(processes, key=_slowest_first), self._options.jobs)
            for process in processes:
                self._warm_up_again(process)
            for network in dict.fromkeys(process.network for process in processes):
                self._measure_network([process for process in processes if process.network == network])

    def _processes(self, stack: ExitStack) -> list[Process]:
        options, processes = self._options, []
        for network in dict.fromkeys(CASES[case].network.name for case in self._result.cases):
            cases = {case: each for case, each in self._result.cases.items() if CASES[case].network.name == network}
            for names in PROCESSES:
                if jobs := [(case, name) for case, entries in cases.items() for name in names if name in entries]:
                    caches = (options.caches or self._scratch).resolve() / re.sub(r"\W", "-", f"{network}-{names[0]}")
                    locks = self._scratch if options.jobs > 1 else None
                    setup = Setup(jobs[0][0], names, self._device, options.tiny, caches, locks)
                    worker = stack.enter_context(closing(Worker(setup, options.timeout, serve)))
                    processes.append(Process(worker, network, jobs))
        return processes

    def _warm_up(self, process: Process) -> None:
        deadline = time.monotonic() + self._options.timeout
        for index, (case, name) in enumerate(process.jobs):
            is_cold = index == 0 and not self._options.caches
            if (left := deadline - time.monotonic()) > 0:
                self._warm_up_job(process, case, name, left, is_cold)
            else:
                self._result.cases[case][name].failure = "its process had no time left to warm it up (see --timeout)"
        if process.jobs[0][1] in PROCESSES[0]:
            with self._checking:  # the model in fp32 takes much memory
                self._check_ours(process, last_try=False)
        self._park(process)

    def _warm_up_again(self, process: Process) -> None:
        """Alone, for the jobs that ran out of memory beside the others."""
        jobs = [job for job in process.jobs if OUT_OF_MEMORY.search(self._result.cases[job[0]][job[1]].failure or "")]
        for case, name in jobs:
            self._warm_up_job(process, case, name, self._options.timeout, is_cold=False)
        if jobs:
            self._park(process)

    def _warm_up_job(self, process: Process, case: str, name: str, timeout: float, is_cold: bool) -> None:
        entry, outcome = self._result.cases[case][name], process.worker.do(("warm_up", case, name), timeout)
        entry.failure = outcome.failure
        if outcome.failure:
            self._say(f"warm-up of {case}, {name} FAILED: {outcome.failure}")
        else:
            entry.sizes, entry.first_step = outcome.value["sizes"], outcome.value["seconds"] if is_cold else None
        self._save()

    def _park(self, process: Process) -> None:
        if any(not self._result.cases[case][name].failure for case, name in process.jobs):
            self._ask(process, "park")
            self._say(f"warmed up {process.network}, {process.jobs[0][1]}")
        else:
            process.worker.close()

    def _measure_network(self, processes: list[Process]) -> None:
        homes = {job: process for process in processes for job in process.jobs}
        cases = [case for case in self._result.cases if CASES[case].network.name == processes[0].network]
        _side_by_side(lambda process: self._ask(process, "restore"), _running(processes))
        for process in processes:
            self._check_ours(process, last_try=True)
        for case in cases:
            self._compare_with_eager(case)
            self._time(case, homes)
            if CASES[case].mode == TRAINING and len(cases) > 1:
                _side_by_side(lambda process: self._ask(process, "drop_optimizer"), _running(processes))
        for case in cases:  # last, because the profiler leaves launches slower
            for name, entry in self._working(case).items():
                if name in self._options.kernels:
                    outcome = self._ask(homes[case, name], "kernels", case, name)
                    entry.kernels = outcome.value or []
                    if outcome.failure:
                        self._say(f"profile of {case}, {name} FAILED: {outcome.failure}")
        self._save()
        _side_by_side(lambda process: process.worker.close(), processes)

    def _check_ours(self, process: Process, last_try: bool) -> None:
        for case in dict.fromkeys(case for case, _ in process.jobs):
            entries = {name: entry for name, entry in self._working(case).items() if not (entry.errors or entry.wrong)}
            if names := [name for name in entries if name in (OURS, OURS_LOGITS) and (case, name) in process.jobs]:
                outcome = self._ask(process, "check", case, names)
                if outcome.failure and not last_try and OUT_OF_MEMORY.search(outcome.failure):
                    continue
                for name in names:
                    verdict = f"its check failed: {outcome.failure}" if outcome.failure else outcome.value[name]
                    if isinstance(verdict, str):
                        entries[name].wrong = verdict
                    else:
                        entries[name].errors = verdict

    def _compare_with_eager(self, case: str) -> None:
        """Enough to show that a peer computes the same function."""
        entries = self._working(case)
        for entry in entries.values() if EAGER in entries else ():
            if not all(abs(a / b - 1) <= PEER_LIMIT for a, b in zip(entry.sizes, entries[EAGER].sizes, strict=True)):
                entry.wrong = f"its first results have the norms {entry.sizes}, and eager's {entries[EAGER].sizes}"

    def _time(self, case: str, homes: dict[tuple[str, str], Process]) -> None:
        seconds = TRAINING_SECONDS if CASES[case].mode == TRAINING else INFERENCE_SECONDS
        for name, entry in self._working(case).items():
            outcome = self._ask(homes[case, name], "peak_gib", case, name)
            entry.peak_gib, entry.failure = outcome.value, outcome.failure
        for _ in range(self._options.rounds):
            working = list(self._working(case).items())
            for name, entry in random.sample(working, len(working)):
                outcome = self._ask(homes[case, name], "sample", case, name, seconds)
                entry.failure = outcome.failure
                entry.samples += [] if outcome.failure else [outcome.value]
        self._save()
        times = [f"{name} {entry.ms:.1f}" for name, entry in self._result.cases[case].items() if entry.counts]
        self._say(f"{case}, in ms: {', '.join(times)}")

    def _working(self, case: str) -> dict[str, Entry]:
        return {name: entry for name, entry in self._result.cases[case].items() if not entry.failure}

    def _ask(self, process: Process, *request: Any) -> Outcome:
        is_quick = process.worker.is_running and self._device == "cuda"  # a new process has to start and compile
        return process.worker.do(request, min(REQUEST_SECONDS, self._options.timeout) if is_quick else None)

    def _save(self) -> None:
        with self._writing:
            self._result.save(self._options.output)
            if lists := report.kernel_lists(self._result):
                (self._options.output / f"{self._result.name}-kernels.md").write_text(lists + "\n", encoding="utf-8")

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:.0f} s] {text[:400]}\n", end="", flush=True)


def _running(processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if process.worker.is_running]


def _slowest_first(process: Process) -> tuple[bool, bool, bool]:
    """Convolutional networks have the most kernels to compile, and Liger the fewest."""
    case, name = process.jobs[0]
    group = CASES[case].network.group
    return name in PROCESSES[-1], group != CONVNETS, group == ENCODERS


def _side_by_side(work: Callable[[Process], object], processes: list[Process], most: int | None = None) -> None:
    with ThreadPoolExecutor(most or len(processes) or 1) as threads:
        list(threads.map(work, processes))
