"""Estimates the time of a configuration of the Hopper kernel, by putting a price on each count of its workload."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ...runtime.device import Device
from .problem import Problem
from .sm90.config import HopperConfig
from .sm90.workload import (
    Fetching,
    Multiplying,
    Overheads,
    SharedMemory,
    Storing,
    Traffic,
    Waiting,
    Workload,
    workload,
)

_SHARP = 16  # the order of a norm that is nearly the maximum


class Power(NamedTuple):
    """A busy card lowers its clock. These shares of the average multiprocessor's work are added to the time."""

    multiplying: float
    fetching: float
    shared_memory: float


class Factors(NamedTuple):
    shared_port: float  # how much longer a fetch takes where `is_crowded`
    lone_store: float  # and a store where `is_lone`
    exposed_store: float  # the share of a ping-pong's store that delays the other consumer
    overlap: float  # the order of the norm in which the programs' time and the memory's blend


class FittedCosts(NamedTuple):
    """Microseconds for one of each count, and some ratios. `python -m bench.cost_model` fits them to timings."""

    multiplying: Multiplying
    fetching: Fetching
    shared_memory: SharedMemory
    waiting: Waiting
    storing: Storing
    traffic: Traffic
    overheads: Overheads
    power: Power
    factors: Factors


FITTED = FittedCosts(
    Multiplying(
        area=0.554,
        area_in_three_stages=0.00589,
        promoted_area=0.162,
        lone_promoted_area=0.314,
        area_with_column_scales=0.1,
        int4=0.8,
        mxfp4=1.0,
        fp8=0.8,
        int4_for_warp_mma=0.6,
        mxfp4_for_warp_mma=0.9,
    ),
    Fetching(at_128=0.757, at_64=0.846, at_32=0.931, at_16=1.44, paired=0.566, multicast=0.733, multicast_at_16=0.809),
    SharedMemory(written=0.108, read=0.302),
    Waiting(barriers=0.0815, latency=1.07),
    Storing(
        tiles=0.0465,
        grouped_tiles=0.012,
        bytes=0.696,
        transposed_bytes=0.839,
        partial_sums=2.07,
        staged_bytes=0.0167,
        unstaged_bytes=1.27,
        unstaged_transposed_bytes=3.0,
        operations=0.00823,
        special_functions=0.37,
        reductions_along_rows=0.25,
        reductions_down_columns=2.89,
    ),
    Traffic(read=0.226, read_again=0.0644, written=0.308, written_at_16=0.449),
    Overheads(
        launches=1.67,
        late_starts=0.308,
        late_reductions=1.2,
        clusters=0.246,
        tables=4.36,
        fixups=0.234,
        fixup_area=1.97,
        reductions=0.0985,
        parts=0.212,
        partial_megabytes=0.268,
        copies=0.678,
        copied_megabytes=0.649,
    ),
    Power(multiplying=0.0812, fetching=0.15, shared_memory=0.216),
    Factors(shared_port=0.232, lone_store=0.0209, exposed_store=0.274, overlap=3.22),
)


def estimate(device: Device, problem: Problem, config: HopperConfig, costs: FittedCosts = FITTED) -> float:
    """Microseconds, for all of the configuration's launches."""
    if not config.tail:
        return microseconds(workload(device, problem, config), costs)
    start, tail = config.tail
    time = estimate(device, problem.rows(0, start), config._replace(tail=None), costs)
    return time + estimate(device, problem.rows(start, problem.mnk[0] - start), tail, costs)


def microseconds(work: Workload, costs: FittedCosts) -> float:
    """It is only arithmetic, so that the fit can pass an array for each count."""
    factors = costs.factors
    multiplying = _priced(work.multiplying, costs.multiplying)
    fetching = _priced(work.fetching, costs.fetching) * (1 + factors.shared_port * work.is_crowded)
    limits = multiplying, fetching, _priced(work.shared_memory, costs.shared_memory)
    main_loops = work.steps * _norm(_SHARP, *limits, *map(operator.mul, work.waiting, costs.waiting))

    store = _priced(work.storing, costs.storing) * (1 + factors.lone_store * work.is_lone)
    in_turn = main_loops + work.tiles * store
    overlapped = _norm(_SHARP, main_loops, in_turn / 2) + store * (1 + factors.exposed_store * (work.tiles - 1))
    programs = work.is_ping_pong * overlapped + (1 - work.is_ping_pong) * in_turn
    programs += work.mean_steps * _priced(limits, costs.power)

    # A last wave of few programs cannot use the memory's bandwidth, however short of it the earlier waves were.
    memory, (of_programs, of_memory) = _priced(work.traffic, costs.traffic), work.last_wave
    earlier = _norm(factors.overlap, programs * (1 - of_programs), memory * (1 - of_memory))
    last = _norm(factors.overlap, programs * of_programs, memory * of_memory)
    return _priced(work.overheads, costs.overheads) + earlier + last


def _priced(counts: Sequence[float], prices: Sequence[float]) -> float:
    return sum(map(operator.mul, counts, prices))


def _norm(order: float, *times: float) -> float:
    return sum(time**order for time in times) ** (1 / order)
