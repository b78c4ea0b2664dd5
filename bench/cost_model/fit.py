"""Fits the cost model's constants to timings, and judges the choices that they lead to."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from bench.cost_model.timings import Timing
from triton_tiles.plans.product.cost_model import FITTED, FittedCosts, microseconds
from triton_tiles.plans.product.sm90.candidates import with_margin
from triton_tiles.plans.product.sm90.workload import workload

_CLOSE, _FAR = 1.12, 1.3  # times the best time. Slower configurations are never chosen, and count for less.
_PULL = 0.01  # towards `FITTED`, which keeps those that the timings say little of
_USUAL_ERROR = 0.02  # larger ones count by their size, and not by its square
_COMMON_SHARE = 0.8  # of a product's mean error, which is taken off: only differences within it decide a choice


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
    """By robust least squares on the logarithms of the times. A configuration with a tail is left out."""
    rows = [(number, each, config) for number, each in enumerate(timings) for config in each.ours if not config.tail]
    loads = [workload(each.product.device, each.product.problem, config) for _, each, config in rows]
    work = tree_map(lambda *counts: np.array(counts, float), *loads)
    products = np.unique([number for number, _, _ in rows], return_inverse=True)[1]
    times, best = np.array([(each.ours[config], min(each.ours.values())) for _, each, config in rows]).T
    weights = np.select([times < _CLOSE * best, times < _FAR * best], [1, 0.6], 0.25)
    start, structure = tree_flatten(FITTED)

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        errors = np.log(microseconds(work, tree_unflatten(np.exp(logarithms) * start, structure)) / times)
        means = np.bincount(products, weights * errors) / np.bincount(products, weights)
        return np.concatenate([_PULL * logarithms, weights * (errors - _COMMON_SHARE * means[products])])

    found = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-4)
    return tree_unflatten([float(f"{value:.3g}") for value in np.exp(found.x) * start], structure)


def judge(timings: Sequence[Timing], costs: FittedCosts) -> Verdict:
    """Of the choice among the configurations that were timed."""
    chosen = [
        x.ours[min(x.ours, key=partial(with_margin, x.product.device, x.product.problem, costs))] for x in timings
    ]

    def against(others: list[float]) -> tuple[float, float]:
        ratios = [other / time for other, time in zip(others, chosen, strict=True)]
        return statistics.geometric_mean(ratios), min(ratios)

    return Verdict(against([min(x.ours.values()) for x in timings]), against([x.peer for x in timings]))
