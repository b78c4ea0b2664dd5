"""`python -m bench`: choose the cases, warm the caches, measure, and report."""

import argparse
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from bench import calls, report, tuning
from bench.catalogue import named_suite
from bench.generation import run as generation
from bench.generation.cases import GenerationCase
from bench.race import Race
from bench.results import RESULTS, Result, Row, describe_environment, triton_in
from bench.steps import run as steps
from bench.steps.batches import MOST_ROUNDS
from bench.steps.cases import LIBRARIES, StepCase
from bench.suite import OURS, Case, Suite, find_suites
from bench.workers import package_alone

MOST_DEFAULT_JOBS = 16  # each holds a CUDA context and a case's tensors
MOST_JOB_STEPS = 100_000


def main(argv: Sequence[str] | None = None, package: str = "bench.suites") -> int:
    parser = _parser(find_suites(package))
    options = parser.parse_args(argv)
    suites = _named(parser, options, package)
    chosen = _choose(parser, options, suites)
    if options.list:
        for suite in chosen:
            print("\n".join(f"{suite.name}: {case.name} ({', '.join(case.contender_names())})" for case in suite.cases))
        return 0
    _check_setup(parser, options, chosen)

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    environment = describe_environment(options.commit)
    if options.triton:
        environment |= {"triton": str(triton_in(options.triton)), "triton of the peers": environment["triton"]}
    results = {
        suite.name: Result(suite.name, suite.about, suite.unit, environment, len(suites[suite.name].cases))
        for suite in chosen
    }
    for suite in chosen:
        results[suite.name].departures = _departures(options, suite)
    finish = partial(_finish, console, options)
    with (
        tuning.empty_tuning_cache(),
        package_alone(options.baseline) if options.baseline else nullcontext() as baseline,
    ):
        if of_calls := [suite for suite in chosen if not (_has_models(suite) or _generates(suite))]:
            calls.Run(console, package, options, baseline).measure(of_calls, results, finish)
        if of_models := [suite for suite in chosen if _has_models(suite)]:
            _measure_models(console, options, baseline, of_models, results)
        for suite in filter(_generates, chosen):
            _measure_generation(console, options, suite, results[suite.name])
            finish(results[suite.name])
        for suite in of_models:
            finish(results[suite.name])
    return int(any(row.failure for result in results.values() for row in result.rows))


def _has_models(suite: Suite) -> bool:
    return isinstance(suite.cases[0], StepCase)


def _generates(suite: Suite) -> bool:
    return isinstance(suite.cases[0], GenerationCase)


def _departures(options: argparse.Namespace, suite: Suite) -> list[str]:
    """What makes a run unfit to replace the suite's stored result."""
    names = dict.fromkeys(name for case in suite.cases for name in case.contender_names())
    taking_part = {name for case in suite.cases for name in _narrowed(case, options).contender_names()}
    departures = [f"without {name}" for name in names if name not in taking_part]
    departures += ["with a baseline"] * bool(options.baseline)
    if _has_models(suite):
        departures += ["tiny models"] * options.tiny
        if any(case.padding for case in suite.cases):
            departures += [f"jobs of {options.job_steps} steps"] * (options.job_steps != steps.JOB_STEPS)
            departures += ["caches that may not be empty"] * bool(options.caches)
    return departures


def _narrowed(case: Case | StepCase, options: argparse.Namespace) -> Any:
    names = options.contenders or case.contender_names()
    return case.against([name for name in names if _is_installed(name)])


def _is_installed(contender: str) -> bool:
    return contender not in LIBRARIES or bool(find_spec(LIBRARIES[contender]))


def _measure_models(
    console: Console,
    options: argparse.Namespace,
    baseline: Path | None,
    suites: list[Suite],
    results: dict[str, Result],
) -> None:
    """All these suites at once, so that they share one warm-up."""
    start = time.monotonic()
    cases: list[steps.Pairing] = []
    for suite in suites:
        results[suite.name].rows = [Row(case.name, group=case.group) for case in suite.cases]
        cases += zip([_narrowed(case, options) for case in suite.cases], results[suite.name].rows, strict=True)
        for name, library in LIBRARIES.items():
            if f"without {name}" in results[suite.name].departures and not _is_installed(name):
                console.print(f"{suite.name}: {name} is not installed, and is left out: pip install {library}")

    def progress(text: str) -> None:
        for suite in suites:
            results[suite.name].save(options.output)
        console.print(f"[{time.monotonic() - start:.0f} s] {text[:400]}", soft_wrap=True)

    def keep_profile(text: str) -> None:
        texts.append(text)
        (options.output / "profiles.txt").write_text("\n".join(texts), encoding="utf-8")

    texts: list[str] = []
    settings = steps.Settings(
        device="cuda" if torch.cuda.is_available() else "cpu",
        timeout=options.timeout,
        processes=max(options.jobs, 1),
        jobs_at_once=options.at_once,
        job_steps=options.job_steps,
        rounds=options.rounds or steps.ROUNDS,
        tiny=options.tiny,
        caches=options.caches and options.caches.resolve(),
        baseline=baseline,
        triton=options.triton and options.triton.resolve(),
        profile=keep_profile if options.profile else None,
    )
    steps.measure(cases, settings, progress)


def _measure_generation(console: Console, options: argparse.Namespace, suite: Suite, result: Result) -> None:
    def progress(text: str) -> None:
        result.save(options.output)
        console.print(f"[{time.monotonic() - start:.0f} s] {text[:400]}", soft_wrap=True)

    start, result.rows = time.monotonic(), [Row(case.name, group=case.group) for case in suite.cases]
    generation.measure([_narrowed(case, options) for case in suite.cases], result.rows, options, progress)


def _finish(console: Console, options: argparse.Namespace, result: Result) -> None:
    path = result.save(options.output)
    faults = [f"{row.name}: {row.failure}"[:400] for row in result.rows if row.failure]
    console.print(report.terminal_table(result))
    console.print(report.summary(result), *faults, f"Saved {path}\n", sep="\n", soft_wrap=True)
    if options.plots:
        report.plot(result, path.with_suffix(".png"))


def _parser(suites: dict[str, Suite]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time triton_tiles against torch on a GPU.")
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)} (default: all), or MxNxK")
    add("--autotune", action="store_true", help="time the autotuned plan beside the default one")
    add("--only", action="append", metavar="SUBSTRING", help="run the cases with this in their name; may be repeated")
    add("--contenders", nargs="+", metavar="NAME", help="leave out all others, but never ours")
    add("--baseline", type=Path, metavar="DIR", help="also time the triton_tiles in this checkout")
    add("--rounds", type=int, metavar="N", help=f"for models (default: {steps.ROUNDS}), or calls beside a baseline (1)")
    add("--list", action="store_true", help="name the cases and their contenders, and stop")
    add("--output", type=Path, default=RESULTS, metavar="DIR", help="where results go (default: bench/results)")
    add("--commit", help="the commit to record (default: ask git)")
    jobs = min(os.cpu_count() or 1, MOST_DEFAULT_JOBS)
    add("--jobs", type=int, default=jobs, metavar="N", help=f"processes for the warm-up; 0 skips it (default: {jobs})")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one case, or job (default: 300)")
    add("--no-plots", dest="plots", action="store_false", help="write only JSON")
    add = parser.add_argument_group("whole models").add_argument
    add("--at-once", type=int, default=1, metavar="N", help="fine-tuning jobs that share the machine (default: 1)")
    add("--job-steps", type=int, default=steps.JOB_STEPS, metavar="N", help="of a fine-tuning job (default: 200)")
    add(
        "--caches", type=Path, metavar="DIR", help="keep compiled kernels here between runs; times no first step or job"
    )
    add("--triton", type=Path, metavar="DIR", help="a folder with another Triton, for all but the peers")
    add("--profile", action="store_true", help="write kernels, and our host functions, to profiles.txt")
    add("--tiny", action="store_true", help="tiny models, to try the command; needs no GPU")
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
    parts, cases = options.only or [""], [case for suite in suites.values() for case in suite.cases]
    for part in parts:
        if not any(part in case.name for case in cases):
            parser.error(f"no case has {part!r} in its name; --list names them")
    for name in options.contenders or ():
        if name != OURS and not any(name in case.contender_names() for case in cases):
            parser.error(f"no case has the contender {name!r}; --list names them")
    filtered = [
        replace(suite, cases=[case for case in suite.cases if any(part in case.name for part in parts)])
        for suite in suites.values()
    ]
    return [suite for suite in filtered if suite.cases]


def _check_setup(parser: argparse.ArgumentParser, options: argparse.Namespace, suites: list[Suite]) -> None:
    if options.jobs < 0:
        parser.error(f"--jobs must be 0 or more, not {options.jobs}")
    if options.at_once < 1:
        parser.error(f"--at-once must be 1 or more, not {options.at_once}")
    for name, most in (("rounds", MOST_ROUNDS), ("job_steps", MOST_JOB_STEPS)):
        if (count := getattr(options, name)) is not None and not 1 <= count <= most:
            parser.error(f"--{name.replace('_', '-')} must be from 1 to {most}, not {count}")
    if options.baseline and not (options.baseline / "triton_tiles" / "__init__.py").is_file():
        parser.error(f"--baseline must be a folder that holds the package triton_tiles, and {options.baseline} is not")
    if options.triton and not triton_in(options.triton):
        parser.error(f"--triton must be a folder in which Triton is installed, and {options.triton} is not")
    for suite in suites:
        if options.baseline and not all(isinstance(case, Race | StepCase) for case in suite.cases):
            parser.error(f"the suite {suite.name!r} cannot take a --baseline")
        for name in ("tiny", "triton"):
            if getattr(options, name) and not _has_models(suite):
                parser.error(f"--{name} is for suites of whole models, and {suite.name!r} is none")
    if not 0 < options.timeout <= 86_400:
        parser.error(f"--timeout must be above 0 and at most a day, not {options.timeout:g}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("the benchmarks need a CUDA GPU, and torch finds none")
    if options.plots and not find_spec("matplotlib"):
        parser.error("plots need matplotlib: pip install -e '.[bench]', or pass --no-plots")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {options.output} for --output: {error.strerror}")
