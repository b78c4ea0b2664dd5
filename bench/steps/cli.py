"""`python -m bench.steps`: choose the cases and contenders, measure, and report."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.results import RESULTS, describe_environment
from bench.steps import report
from bench.steps.cases import CONTENDERS, LIGER, OURS, PARTS, entries_of
from bench.steps.results import Entry, StepsResult
from bench.steps.run import Run

MOST_DEFAULT_JOBS = 24


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    options.kernels = [] if options.kernels is None else options.kernels or [OURS]
    if LIGER in options.contenders and not find_spec("liger_kernel"):
        print("Liger is left out: pip install liger-kernel")
        options.contenders = [name for name in options.contenders if name != LIGER]
    cases = _choose(parser, options)
    if options.list:
        print("\n".join(f"{case}: {' '.join(entries)}" for case, entries in cases.items()))
        return 0
    _check_setup(parser, options)

    result = StepsResult(describe_environment(options.commit), options.jobs, options.tiny, cases, options.part)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        Run(result, options, "cuda" if torch.cuda.is_available() else "cpu", Path(scratch)).measure()
    print(f"\n{report.tables(result)}\n\nSaved {result.save(options.output)}")
    return int(not all(entry.counts for entries in cases.values() for entry in entries.values()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.steps", description="Time whole models' steps on a GPU.")
    add = parser.add_argument
    add("--part", choices=PARTS, help="in place of the dense models: a mixture of experts, or LoRA on int4")
    add("--only", nargs="+", default=[""], metavar="SUBSTRING", help="run the cases with one of these in their name")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these")
    add("--skip", nargs="+", default=[], metavar="SUBSTRING:CONTENDER", help="leave a contender out of some cases")
    add("--kernels", nargs="*", choices=CONTENDERS, help="list these contenders' kernels (with no name: ours)")
    add("--list", action="store_true", help="name the cases and their contenders, and stop")
    add("--output", type=Path, default=RESULTS, metavar="DIR", help="where results go (default: bench/results)")
    add("--commit", help="the commit to record (default: ask git)")
    jobs = min(3 * (os.cpu_count() or 1) // 2, MOST_DEFAULT_JOBS)
    add("--jobs", type=int, default=jobs, metavar="N", help=f"processes that warm up at once (default: {jobs})")
    add("--caches", type=Path, metavar="DIR", help="keep compiled kernels here between runs; times no first step")
    add("--rounds", type=int, default=3, metavar="N", help="samples of each step (default: 3)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one process's warm-up (default: 300)")
    add("--tiny", action="store_true", help="tiny models, to try the command; needs no GPU")
    return parser


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, dict[str, Entry]]:
    known, skipped = entries_of(options.part), set()
    for text in options.skip:
        part, _, name = text.rpartition(":")
        if name not in CONTENDERS or not any(part in case for case in known):
            parser.error(f"--skip takes part of a case's name and a contender, as ViT:compiled, not {text!r}")
        skipped |= {(case, name) for case in known if part in case}
    for part in options.only:
        if not any(part in case for case in known):
            parser.error(f"no case has {part!r} in its name; --list names them")
    cases = {
        case: {name: Entry() for name in names if name in options.contenders and (case, name) not in skipped}
        for case, names in known.items()
        if any(part in case for part in options.only)
    }
    if not any(cases.values()):
        parser.error("none of these contenders takes part in these cases; --list names those that do")
    return {case: entries for case, entries in cases.items() if entries}


def _check_setup(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("jobs", "rounds"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be 1 or more, not {getattr(options, name)}")
    if not 0 < options.timeout <= 86_400:
        parser.error(f"--timeout must be above 0 and at most a day, not {options.timeout:g}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("the benchmarks need a CUDA GPU, and torch finds none; --tiny runs without one")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {options.output} for --output: {error.strerror}")
