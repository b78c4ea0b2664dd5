"""`python -m bench.lanes`: check the lane models against the GPU, and write lanes.json."""

import argparse
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.lanes import attention, casts, copies, counters, gathers, owners
from bench.lanes.comparison import Figures
from bench.results import RESULTS, describe_environment

_MOST_JOBS = 16
_MAPS_PER_PROCESS = 4
_TIMED = ("transpose", "transpose, padded", "lanes across lines")

# The name of a check, the function that makes it, and the cases that one process takes.
Task = tuple[str, Callable[[str], Figures], Sequence[str]]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.lanes", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=RESULTS, metavar="DIR", help="where lanes.json goes (default: bench/results)")
    add("--commit", help="the commit to record (default: ask git)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each stage (default: 300)")
    options = parser.parse_args(argv)

    # This process never touches CUDA, so that it can fork. A fault on the GPU then spoils only one child.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        environment, hopper = pool.apply(_survey, (options.commit,))
    if not environment:
        parser.error("the checks need an NVIDIA GPU")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {error}")

    partial = options.output / "lanes.partial.json"
    checks: dict[str, dict[str, Figures]] = {}
    start = time.monotonic()
    for check, cases in _outcomes(hopper, options.timeout):
        checks.setdefault(check, {}).update(cases)
        text = json.dumps({"environment": environment, "checks": checks}, indent=1, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")
        for name, figures in cases.items():
            verdict = "ok" if figures["passed"] else f"FAILED {'; '.join(_complaints(figures))}"
            print(f"{time.monotonic() - start:5.1f} s  {check}: {name}: {verdict}", flush=True)
    passed = all(figures["passed"] for cases in checks.values() for figures in cases.values())
    print("Saved", partial.replace(options.output / "lanes.json") if passed else partial)
    return int(not passed)


def _survey(commit: str | None) -> tuple[dict[str, str], bool]:
    if not torch.cuda.is_available() or torch.version.hip:
        return {}, False
    return describe_environment(commit), torch.cuda.get_device_capability() == (9, 0)


def _outcomes(hopper: bool, timeout: float) -> Iterator[tuple[str, dict[str, Figures]]]:
    maps = list(copies.MAPS)
    tasks: list[Task] = [
        *(
            ("accumulators", owners.check_accumulators, [name])
            for name in (owners.CASES if hopper else owners.PORTABLE)
        ),
        *(("loads", owners.check_loads, [name]) for name in owners.PORTABLE),
        *(("gathered rows", gathers.check_gather, [name]) for name in gathers.CASES if hopper),
        *(("attention", attention.check_attention, [name]) for name in attention.CASES),
        *(("casts", casts.check_cast, [name]) for name in casts.CASES if hopper),
        *(
            ("copies", copies.check_copy, maps[i : i + _MAPS_PER_PROCESS])
            for i in range(0, len(maps), _MAPS_PER_PROCESS)
        ),
        ("wrong map", copies.check_wrong_map, maps[:1]),
    ]
    yield from _in_children(tasks, timeout)
    # Counters and timings need the GPU to themselves.
    try:
        yield "counters", counters.check_counters(timeout)
    except Exception:
        yield "counters", {"ncu": _failure()}
    yield from _in_children([("timings", copies.check_timing, _TIMED)], timeout)


def _in_children(tasks: Sequence[Task], timeout: float) -> Iterator[tuple[str, dict[str, Figures]]]:
    jobs, deadline = min(len(tasks), os.cpu_count() or 1, _MOST_JOBS), time.monotonic() + timeout
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        pending = [pool.apply_async(_attempt, task[1:]) for task in tasks]
        for (check, _, names), outcome in zip(tasks, pending, strict=True):
            try:
                yield check, outcome.get(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                yield (
                    check,
                    {name: {"passed": False, "error": [f"crashed, or took over {timeout} s"]} for name in names},
                )


def _attempt(function: Callable[[str], Figures], names: Sequence[str]) -> dict[str, Figures]:
    torch.set_num_threads(1)  # a forked child has none of its parent's worker threads
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = function(name)
        except Exception:
            outcomes[name] = _failure()
    return outcomes


def _failure() -> Figures:
    return {"passed": False, "error": traceback.format_exc().splitlines()}


def _complaints(figures: dict[str, Any]) -> list[str]:
    if "error" in figures:
        return [line for line in figures["error"] if line[:1].strip()][-6:]
    parts = {name: part for name, part in figures.items() if isinstance(part, dict)}
    wrong = figures.get("mismatches") or [name for name, part in parts.items() if not part.get("passed")]
    return [f"{name} {json.dumps(parts[name])[:300]}" for name in wrong]
