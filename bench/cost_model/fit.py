"""Fits the cost model's constants to timings, and judges the choices that they lead to."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from bench.cost_model.timings import Timing
from triton_tiles.plans.product.cost_model import FITTED, FittedCosts, estimate
from triton_tiles.plans.product.sm90.candidates import ranked

_CLOSE = 1.3  # a configuration that takes longer than this times the best is never chosen, and counts for less
_PULL = 0.02  # towards `FITTED`, which keeps those that the timings say little of


class Verdict(NamedTuple):
    """Others' time over that of the chosen configuration, each as its geometric mean and its worst."""

    fastest: tuple[float, float]
    peer: tuple[float, float]


def by_family(timings: Sequence[Timing]) -> dict[str, list[Timing]]:
    families: dict[str, list[Timing]] = {}
    for timing in timings:
        families.setdefault(timing.product.family, []).append(timing)
    return families


def held_out(timings: Sequence[Timing]) -> tuple[list[Timing], list[Timing]]:
    """Those to fit to, and those to judge by. Seven is prime to every cycle in the order of a family's products."""
    fitted, judges = list[Timing](), list[Timing]()
    for family in by_family(timings).values():
        for index, timing in enumerate(family):
            (judges if index % 7 in (2, 5) else fitted).append(timing)
    return fitted, judges


def fit(timings: Sequence[Timing]) -> FittedCosts:
    """By least squares on the logarithms of the times."""

    def costs(logarithms: np.ndarray) -> FittedCosts:
        return FittedCosts(*(np.exp(logarithms) * FITTED).tolist())

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([_PULL * logarithms, *(_errors(each, costs(logarithms)) for each in timings)])

    found = least_squares(residuals, np.zeros(len(FITTED)), bounds=(-2, 2), ftol=1e-3)
    return FittedCosts(*(float(f"{value:.3g}") for value in costs(found.x)))


def _errors(timing: Timing, costs: FittedCosts) -> np.ndarray:
    """Only differences within a product decide a choice, so most of its mean error is taken off."""
    times = np.array(list(timing.ours.values()))
    errors = np.log([estimate(timing.product.device, timing.product.problem, x, costs) for x in timing.ours] / times)
    weights = np.where(times < _CLOSE * times.min(), 1, 0.3)
    return weights * (errors - 0.7 * np.average(errors, weights=weights))


def judge(timings: Sequence[Timing], costs: FittedCosts) -> Verdict:
    """Of the choice among the configurations that were timed."""
    return _verdict(timings, [x.ours[ranked(x.product.device, x.product.problem, x.ours, costs)[0]] for x in timings])


def judge_defaults(timings: Sequence[Timing]) -> Verdict:
    """Of what ran by default when they were timed, whether a rule by hand chose it or the cost model."""
    return _verdict(timings, [next(iter(x.ours.values())) for x in timings])


def _verdict(timings: Sequence[Timing], chosen: Sequence[float]) -> Verdict:
    def against(others: list[float]) -> tuple[float, float]:
        ratios = [other / time for other, time in zip(others, chosen, strict=True)]
        return statistics.geometric_mean(ratios), min(ratios)

    return Verdict(against([min(x.ours.values()) for x in timings]), against([x.peer for x in timings]))
