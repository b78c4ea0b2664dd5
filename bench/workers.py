"""Cases run in other processes, because a faulty kernel ruins its CUDA context or never returns."""

import gc
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import inductor
from bench.catalogue import named_suite
from bench.suite import Case, Measurement, Suite

_starting = threading.Lock()


@dataclass(frozen=True)
class Job:
    suite: str
    case: str
    phase: str = "measure"
    locks: Path | None = None
    contenders: tuple[str, ...] | None = None
    """Those that take part beside ours; by default all."""


@dataclass(frozen=True)
class Outcome:
    measurement: Measurement | None = None
    failure: str | None = None
    worker_lost: bool = False
    value: Any = None
    """The answer to a job that is no measurement."""


class Worker:
    """A process that does one job at a time, and is replaced if a job breaks it."""

    def __init__(
        self,
        setup: Any,
        timeout: float,
        serve: Callable[[Any, Connection], None] | None = None,
        imports: Sequence[Path | None] = (),
    ) -> None:
        """The process runs `serve(setup, pipe)`. By default it serves `Job`s, and `setup` is the suites' package.

        It looks for its modules in `imports` first.
        """
        self._setup, self._timeout, self._serve = setup, timeout, serve or _serve
        self._imports = [str(folder) for folder in imports if folder]
        self._start()

    def do(self, job: object) -> Outcome:
        if self._pipe.closed:
            self._start()
        try:
            self._pipe.send(job)
            if self._pipe.poll(self._timeout):
                outcome = self._pipe.recv()
            else:
                outcome = Outcome(failure=f"no result after {self._timeout:.3g} s (see --timeout)", worker_lost=True)
        except (EOFError, OSError):
            self._process.join(5)
            outcome = Outcome(failure=f"the process died with exit code {self._process.exitcode}", worker_lost=True)
        if outcome.worker_lost:
            self.close()
        return outcome

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its compilers too
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, their_end = context.Pipe()
        self._process = context.Process(target=self._serve, args=(self._setup, their_end))
        with _starting, mock.patch.object(sys, "path", self._imports + sys.path):  # a spawned process is sent the path
            self._process.start()
        their_end.close()


@contextmanager
def package_alone(checkout: Path) -> Iterator[Path]:
    """A folder to import a checkout's triton_tiles from, without its other modules, such as its benchmarks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "triton_tiles").symlink_to(checkout.resolve() / "triton_tiles")
        yield Path(folder)


def warm_up_jobs(suites: Sequence[Suite], contenders: tuple[str, ...] | None = None) -> list[Job]:
    return [
        Job(suite.name, case.name, phase, contenders=contenders)
        for suite in suites
        for case in suite.cases
        for phase in _against(case, contenders).warm_ups()
    ]


def _against(case: Case, contenders: tuple[str, ...] | None) -> Case:
    return case if contenders is None else case.against(contenders)


def warm_up(jobs: Sequence[Job], workers: Sequence[Worker], report: Callable[[Job, Outcome], None]) -> None:
    """Share the jobs among the workers, which are then closed."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    with tempfile.TemporaryDirectory() as locks, ThreadPoolExecutor(len(workers)) as threads:

        def do(job: Job) -> None:
            worker = idle.get()
            try:
                report(job, worker.do(replace(job, locks=Path(locks))))
            finally:
                idle.put(worker)

        # One phase after the other, so that no long kernel of ours runs while Inductor is timing its candidates.
        for phase in ("compile", "tune"):
            list(threads.map(do, [job for job in jobs if job.phase == phase]))
        list(threads.map(Worker.close, workers))


def warm_up_at_home(jobs: Sequence[tuple[Job, Worker]], report: Callable[[Job, Outcome], None]) -> None:
    """Give each job to the worker that will measure its case."""
    workers = list(dict.fromkeys(worker for _, worker in jobs))
    with tempfile.TemporaryDirectory() as locks, ThreadPoolExecutor(len(workers) or 1) as threads:

        def warm(worker: Worker) -> None:
            for job in [job for job, home in jobs if home is worker]:
                report(job, worker.do(replace(job, locks=Path(locks))))

        list(threads.map(warm, workers))


def _serve(package: str, pipe: Connection) -> None:
    os.setpgrp()
    inductor.quieten()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            job = pipe.recv()
            suite = named_suite(package, job.suite)
            assert suite is not None
            outcome = _attempt(job, suite)
            if not release_gpu(collect=outcome.failure is not None):
                outcome = Outcome(outcome.measurement, outcome.failure, worker_lost=True)
            sys.stdout.flush()
            pipe.send(outcome)


def _attempt(job: Job, suite: Suite) -> Outcome:
    case = _against(next(case for case in suite.cases if case.name == job.case), job.contenders)
    try:
        if job.phase == "measure":
            return Outcome(case.measure())
        if job.phase == "tune" and job.locks:
            inductor.take_turns(job.locks)
        case.warm_ups()[job.phase]()
    except Exception as error:
        if job.phase == "measure":
            traceback.print_exc()
        return Outcome(failure=f"{type(error).__name__}: {error}")
    return Outcome()


def release_gpu(collect: bool) -> bool:
    """Free the last job's memory, and say whether the GPU is still usable."""
    if not torch.cuda.is_initialized():
        return True
    if collect:
        gc.collect()  # a traceback's cycles hold tensors and graphs
    try:
        torch.cuda.empty_cache()
        torch.rand((), device="cuda").item()  # random, since a broken capture leaves the generator unusable
    except RuntimeError:
        return False
    return True
