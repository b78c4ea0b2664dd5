"""`python -m bench.cost_model measure` on an H100 or an H200, and then `fit` on any machine."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.cost_model import timings
from bench.cost_model.fit import Verdict, by_family, fit, held_out, judge
from bench.cost_model.measure import compiled, measure
from bench.cost_model.products import FAMILIES, products
from bench.cost_model.timings import Timing
from bench.results import RESULTS, describe_environment, save_json
from triton_tiles.plans.product.cost_model import FITTED
from triton_tiles.runtime.device import describe_device

NAME = "cost-model"
_STORED = sorted(RESULTS.glob(f"{NAME}*.json"))
_FEWEST_PRODUCTS = 7


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.cost_model", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure", help="time configurations of random products")
    measuring.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    measuring.add_argument("--products", type=int, default=14, help="of each family")
    measuring.add_argument("--configs", type=int, default=8, help="for each product")
    measuring.add_argument("--output", type=Path, default=RESULTS, help="a folder")
    measuring.add_argument("--commit", help="to record, where there is no .git")
    fitting = commands.add_parser("fit", help="print the constants, and judge them on products that were left out")
    fitting.add_argument("files", type=Path, nargs="*", default=_STORED)
    options = parser.parse_args(arguments)

    if options.command == "measure":
        if not torch.cuda.is_available() or describe_device(torch.device("cuda")).arch != "sm_90":
            parser.error("measuring needs an H100 or an H200")
        if min(options.products, options.configs) < 1:
            parser.error("--products and --configs must be at least 1")
        return int(any(timing.failures for timing in _measure(options)))
    if missing := [path for path in options.files if not path.is_file()]:
        parser.error(f"there are no timings at {missing[0]}; `measure` makes them")
    runs = [timings.load(path) for path in options.files]
    if max(map(len, by_family([x for run in runs for x in run]).values()), default=0) < _FEWEST_PRODUCTS:
        parser.error(f"a fit needs timings of at least {_FEWEST_PRODUCTS} products of one family")
    _fit(runs)
    return 0


def _measure(options: argparse.Namespace) -> list[Timing]:
    started = time.monotonic()
    drawn = products(options.products, describe_device(torch.device("cuda")), options.families)
    environment, found = describe_environment(options.commit), []
    name = "{}-triton-{}.{}".format(NAME, *timings.triton_version(environment))
    has_every_family = set(options.families) == set(FAMILIES)
    options.output.mkdir(parents=True, exist_ok=True)
    runs = compiled(drawn, options.configs)
    print(f"Compiled after {time.monotonic() - started:.0f} s.", flush=True)
    for timing in measure(drawn, runs):
        found.append(timing)
        is_complete = has_every_family and len(found) == len(drawn)
        path = save_json(timings.as_json(found, environment), options.output, name, is_complete)
        _report(timing)
    print(f"Wrote {path} after {time.monotonic() - started:.0f} s.")
    return found


def _report(timing: Timing) -> None:
    title = f"{timing.product.shape} {timing.product.kind}"
    for config, why in timing.failures.items():
        print(f"{title}: {config.name} FAILED: {why}", flush=True)
    if timing.ours:
        (default, *_), best = timing.ours.values(), min(timing.ours, key=timing.ours.__getitem__)
        ratios = f"default {timing.peer / default:.2f}, best {timing.peer / timing.ours[best]:.2f} of torch"
        print(f"{title}: {ratios} ({best.name})", flush=True)


def _fit(runs: list[list[Timing]]) -> None:
    """Each file is divided on its own, so that a product that was timed on two cards is on one side only."""
    fitted, judges = ([x for run in runs for x in held_out(run)[side] if x.ours] for side in (0, 1))
    costs = fit(fitted)
    print("FITTED = FittedCosts(", *(f"    {prices}," for prices in costs), ")", sep="\n")
    print(f"\nOn {len(judges)} timings of products that the fit did not see, as geometric mean and worst:")
    for family, own in by_family(judges).items():
        print(f"  {family} ({len(own)})")
        _print_verdict("today's constants", judge(own, FITTED))
        _print_verdict("these", judge(own, costs))


def _print_verdict(name: str, verdict: Verdict) -> None:
    fastest, peer = ("{:.3f}, {:.3f}".format(*ratios) for ratios in verdict)
    print(f"    {name}: {fastest} of the fastest configuration; {peer} of torch")
