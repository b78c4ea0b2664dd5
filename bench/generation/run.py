"""Warms all contenders up at once, each in its own process and from empty caches, and then times one at a time."""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.generation.cases import BF16, GenerationCase
from bench.generation.process import Ours, Peers, Setup, serve
from bench.results import Row
from bench.workers import Worker


class _Process:
    """With the rows that its figures go into. If it dies or fails to warm up, it is asked nothing more."""

    def __init__(self, worker: Worker, rows: dict[GenerationCase, Row]) -> None:
        self.worker, self.rows = worker, rows
        self.first_call: float | None = None
        self.is_lost = False

    def warm_up(self) -> None:
        self.first_call = self.ask(list(self.rows.values()), "warm_up")
        self.is_lost = self.first_call is None

    def ask(self, rows: Sequence[Row], *job: Any) -> Any:
        """The answer, or None. A failure is then one of these `rows`."""
        if self.is_lost:
            for row in rows:
                row.failure = row.failure or "its process had failed"
            return None
        outcome = self.worker.do(job)
        self.is_lost = outcome.worker_lost
        for row in rows:
            row.failure = row.failure or outcome.failure
        return outcome.value


def measure(
    cases: Sequence[GenerationCase], rows: Sequence[Row], options: argparse.Namespace, progress: Callable[[str], None]
) -> None:
    """The formats of one model, batch and prompt have the same peers, which are in bf16."""
    for_ours: dict[tuple[str, str], dict[GenerationCase, Row]] = {}
    for_peers: dict[GenerationCase, dict[GenerationCase, Row]] = {}
    for case, row in zip(cases, rows, strict=True):
        for_ours.setdefault((case.model, case.format), {})[case] = row
        if case.peers:
            for_peers.setdefault(replace(case, format=BF16), {})[case] = row
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compilers = max((os.cpu_count() or 1) // (len(for_ours) + len(for_peers)), 1)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, ExitStack() as stack:

        def started(kind: Any, own: Sequence[GenerationCase], rows: dict[GenerationCase, Row]) -> _Process:
            setup = Setup(kind, tuple(own), device, options.tiny, Path(caches), compilers)
            return _Process(stack.enter_context(closing(Worker(setup, options.timeout, serve))), rows)

        peers = [started(Peers, [case], shared) for case, shared in sorted(for_peers.items(), key=_tokens)]
        ours = [started(Ours, list(own), own) for own in for_ours.values()]
        _warm_up(ours + peers)
        progress(f"{len(ours) + len(peers)} processes are warm")
        _time(ours, peers, options, progress)


def _tokens(item: tuple[GenerationCase, Any]) -> int:
    return item[0].batch * item[0].prompt


def _warm_up(processes: Sequence[_Process]) -> None:
    with ThreadPoolExecutor(len(processes)) as threads:
        list(threads.map(_Process.warm_up, processes))


def _time(
    ours: Sequence[_Process], peers: Sequence[_Process], options: argparse.Namespace, progress: Callable[[str], None]
) -> None:
    """A process ends after its turn, which leaves its memory to the next."""
    profiles = []
    for process in ours:
        for index, (case, row) in enumerate(process.rows.items()):
            row.measurement = process.ask([row], "measure", case)
            if row.measurement and process.first_call and index == 0:
                row.measurement.figures["first call, s"] = process.first_call
            if row.measurement and options.profile:
                profiles.append(process.ask([row], "profile", case) or "")
                (options.output / "generation-profiles.txt").write_text("\n".join(profiles), encoding="utf-8")
            progress(f"{row.name}: {row.failure or 'timed'}")
        process.worker.close()
    for process in peers:
        times = process.ask(list(process.rows.values()), "measure")
        process.worker.close()
        for row in process.rows.values():
            if row.measurement and times:
                row.measurement.peers = times
                row.measurement.figures |= (
                    {"compiled's first call, s": process.first_call} if process.first_call else {}
                )
            progress(f"{row.name}: {row.failure or format(row.ratio, '.2f')}")
